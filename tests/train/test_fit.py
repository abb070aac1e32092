import functools
import itertools
import os
import signal

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

import jaxdense as jd
from jaxdense._train.fit import feed, steps
from jaxdense._train.fit.field import DeviceRows, Field

from ..support import KEY, assert_close, assert_same, normal

X = normal(41, 4)
LABELS = X[:, :3].argmax(1)


def fresh(optimizer=None, **options):
    return jd.init_state(jd.mlp(KEY, [4, 8, 3], **options), optimizer or jd.Adam(0.05), KEY)


def fit(state=None, x=X, targets=LABELS, **options):
    defaults = {"loss": "cross_entropy", "epochs": 2, "batch_size": 16, "progress": False}
    return jd.fit(state or fresh(), x, targets, **defaults | options)


def test_it_is_train_step_on_every_row_and_the_state_stays_usable():
    state, weights, values = fresh(dropout=0.1), np.arange(41) % 3, []
    trained, history = fit(
        state,
        weights=weights,
        epochs=1,
        batch_size=2,
        shuffle=False,
        validation=(X[:5], LABELS[:5]),
    )
    step = jax.jit(functools.partial(jd.train_step, loss="cross_entropy"))
    for first in range(0, 41, 2):
        rows = slice(first, first + 2)
        state, value = step(state, X[rows], LABELS[rows], weights=weights[rows])
        values.append(value * weights[rows].sum() / weights.sum())
    logits = jd.forward(state.params, X[:5])
    assert_close(trained, state)
    expected = {
        "loss": [sum(values)],
        "val_loss": [jd.loss(logits, LABELS[:5], "cross_entropy")],
        "val_accuracy": [np.mean(logits.argmax(1) == LABELS[:5])],
        "learning_rate": [0.05],
        "skipped": [0],
    }
    assert_close(dict(history), expected)


def test_each_epoch_has_its_own_order_and_a_resumed_run_repeats_it():
    seen = []

    def apply(w, x, key, training):
        jax.debug.callback(lambda rows: seen.extend(rows.tolist()), x["row"])
        return x["values"] * w, w

    x = {"row": np.arange(41), "values": X}
    fit(jd.init_state(np.ones(4), jd.SGD(0.1)), x, X, loss="mse", apply=apply)
    jax.effects_barrier()
    assert sorted(seen[:41]) == sorted(seen[41:]) == list(range(41))
    assert seen[:41] != seen[41:]
    assert_same(fit(fit(epochs=1)[0], epochs=1)[0], fit()[0])


@pytest.mark.parametrize("kind", ["cpu", pytest.param("gpu", marks=pytest.mark.extended)])
def test_data_read_in_pieces_gives_the_same_bits_as_data_on_the_device(monkeypatch, kind):
    options = {"batch_size": 3, "validation": (X[:7], LABELS[:7]), "weights": np.arange(41) % 3}
    expected, history = fit(fresh(dropout=0.1), **options)
    monkeypatch.setattr(feed, "resident_bytes", lambda device: 0)
    monkeypatch.setattr(feed, "PIECE_BYTES", 500)  # five batches, which leaves a shorter call
    monkeypatch.setattr(feed, "_kind_of", lambda device: kind)
    lengths, train = set(), steps.train_batches

    def recorded(state, batches, **options):
        assert batches.rows is None
        lengths.add(batches.used or batches.size)
        return train(state, batches, **options)

    monkeypatch.setattr(steps, "train_batches", recorded)
    state, in_pieces = fit(fresh(dropout=0.1), **options)
    assert lengths == {5, 3, 1}
    assert_same((state, dict(in_pieces)), (expected, dict(history)))


@pytest.mark.parametrize("form", [np.asarray, jnp.asarray])
def test_a_gpu_gets_large_arrays_whole_and_checks_them_itself(monkeypatch, form):
    expected, read, first_fault = fit()[0], set(), Field.first_fault
    monkeypatch.setattr(feed, "PIECE_BYTES", 10)
    monkeypatch.setattr(feed, "_kind_of", lambda device: "gpu")
    monkeypatch.setattr(Field, "first_fault", lambda f, *a: read.add(f.name) or first_fault(f, *a))
    assert_same(fit(x=form(X))[0], expected)
    assert read == {"targets"}
    for value, name in ((np.nan, "a NaN"), (-np.inf, "an infinity")):
        with pytest.raises(ValueError, match=f"column 2 in row 4 of x has {name}"):
            fit(x=form(np.where(X[4, 2] == X, np.float32(value), X)))


def test_an_array_on_the_device_stays_there(monkeypatch):
    expected = fit()[0]
    monkeypatch.setattr(feed, "_kind_of", lambda device: "gpu")
    monkeypatch.delattr(DeviceRows, "__getitem__")
    assert_same(fit(x=jnp.asarray(X), targets=jnp.asarray(LABELS)[:, None])[0], expected)


@pytest.mark.usefixtures("x64")
def test_a_float64_models_validation_loss_keeps_its_digits():
    x = X.astype(np.float64)
    state, history = fit(fresh(dtype=jnp.float64), x, epochs=1, validation=(x, LABELS))
    expected = jd.loss(jd.forward(state.params, x), LABELS, "cross_entropy")
    assert_close(history["val_loss"], [expected], "float64")


def test_batch_norm_with_one_row_left_over():
    state, history = fit(fresh(norm="batch"), batch_size=20)
    assert state.step == 4
    assert history["loss"][1] < history["loss"][0]


def test_it_takes_what_people_have(tmp_path):
    whole = (3 * X).round()
    mapped = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float64, X.shape)
    mapped[:] = whole
    expected = fit(x=whole)[0]
    frame = pd.DataFrame(whole, index=np.arange(41)[::-1]).astype({0: "Int64", 1: np.float64})
    for x, labels in (
        (mapped, list(LABELS)),
        (frame, pd.DataFrame(LABELS)),
        (whole.astype(np.int64), pd.Series(LABELS)),
        (jnp.asarray(whole), jnp.asarray(LABELS)),
    ):
        assert_same(fit(x=x, targets=labels)[0], expected)


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_on_a_mesh(axis_type):
    mesh = jax.make_mesh((4,), ("data",), (axis_type,), devices=jax.devices("cpu"))
    options = {"validation": (X, LABELS), "plateau": jd.Plateau(patience=1)}
    state = fresh(jd.SGD(0.1), norm="batch")
    spread, history = fit(jax.device_put(state, jax.NamedSharding(mesh, jax.P())), **options)
    assert len(spread.params[0].w.devices()) == 4
    expected, plain = fit(state, **options)
    assert_close((spread, dict(history)), (expected, dict(plain)))


def test_plateau_lowers_the_rate_and_survives_a_checkpoint(tmp_path):
    optimizer = jd.SGD(1e-20)  # too small to make progress
    options = {
        "validation": (X, LABELS),
        "plateau": jd.Plateau(patience=2, factor=0.5, min_learning_rate=2e-21),
    }
    state, first = fit(fresh(optimizer), **options)
    jd.save(tmp_path / "state", state)
    _, second = fit(jd.load_state(tmp_path / "state", optimizer), epochs=8, **options)
    assert_close(
        first["learning_rate"] + second["learning_rate"],
        [1e-21 * r for r in (10, 10, 10, 5, 5, 2.5, 2.5, 2, 2, 2)],
    )


def test_keep_best_and_on_epoch():
    states = []

    def on_epoch(state, history):
        states.append(state)
        return len(history["loss"]) == 4

    # Training makes wrong labels ever worse.
    best, history = fit(
        epochs=9, validation=(X, (LABELS + 1) % 3), keep_best=True, on_epoch=on_epoch
    )
    assert len(states) == 4
    assert np.argmin(history["val_loss"]) < 3
    assert_same(best, states[np.argmin(history["val_loss"])])


def test_on_epoch_may_change_the_data_in_place():
    x = X.astype(np.float64)  # converted, so the device's array cannot share its memory

    def flip(state, history):
        x[:] *= -1

    assert_same(fit(x=x, on_epoch=flip)[0], fit(fit(epochs=1)[0], x=-X, epochs=1)[0])


def test_ctrl_c_in_the_middle_of_a_call_returns_the_state(monkeypatch):
    train = steps.train_batches

    def interrupted(*args, **options):
        result = train(*args, **options)
        os.kill(os.getpid(), signal.SIGINT)
        return result

    monkeypatch.setattr(steps, "train_batches", interrupted)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.warns(UserWarning, match="interrupted at step 2"):
        state, _ = fit()
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    assert np.isfinite(jd.forward(state.params, X)).all()


def test_ctrl_c_keeps_the_epochs_that_were_not_yet_read(monkeypatch):
    train, calls = steps.train_batches, itertools.count()
    expected = fit(epochs=2)[1]

    def interrupted(*args, **options):
        if next(calls) == 4:  # an epoch is one call for the whole batches, and one for the rest
            raise KeyboardInterrupt
        return train(*args, **options)

    monkeypatch.setattr(steps, "train_batches", interrupted)
    with pytest.warns(UserWarning, match="interrupted at step 6"):
        assert fit(epochs=9)[1] == expected


def test_an_epoch_of_skipped_steps_raises_unless_the_scale_is_falling():
    with pytest.raises(FloatingPointError, match="every step"):
        fit(x=X * 1e37)
    state, _ = fit(fresh(dtype=jnp.float16).replace(loss_scale=2.0**24), epochs=5)
    assert 3 < state.skipped < state.step


def test_progress_and_plot(capsys):
    import matplotlib

    matplotlib.use("agg")
    _, history = fit(
        fresh(jd.SGD(optax.linear_schedule(0.1, 0, 12))), progress=True, validation=(X, LABELS)
    )
    assert "epoch 2/2: 100%" in capsys.readouterr().err
    assert_close(history["learning_rate"], [0.075, 0.05])
    assert [len(axes.lines) for axes in history.plot().axes] == [2, 1, 1]


def spoil(array, row, value):
    array = array.copy()
    array[row:] = value
    return array


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"x": spoil(X, 7, np.nan)}, ValueError, "row 7 of x has a NaN"),
        (
            {"x": spoil(X, 7, np.nan), "targets": spoil(LABELS, 5, 3)},
            ValueError,
            r"row 5 of targets has a label outside \[0, 3\)",
        ),
        ({"validation": (X, spoil(LABELS, 2, -1))}, ValueError, "row 2 of validation targets"),
        ({"x": X[:0], "targets": LABELS[:0]}, ValueError, "no rows"),
        ({"targets": LABELS[1:]}, ValueError, "targets has 40 rows, but x has 41"),
        ({"targets": LABELS.astype(str)}, TypeError, "Encode"),
        ({"x": X.astype(np.uint8)}, TypeError, "x has type uint8"),
        ({"batch_size": 0}, ValueError, "batch_size is 0"),
        ({"keep_best": True}, ValueError, "needs validation"),
        ({"plateau": jd.Plateau(patience=1)}, ValueError, "needs validation"),
    ],
)
def test_mistakes(options, error, message):
    with pytest.raises(error, match=message):
        fit(**options)
