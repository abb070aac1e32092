"""`fit` and `predict` on iterables of batches and on lazy arrays, and what validation measures."""

import collections
import functools
import threading

import jax
import numpy as np
import pytest

import jaxdense as jd
from jaxdense._train.fit import data, feed, steps

from ..support import KEY, assert_close, assert_same, normal, optional

X = normal(44, 5)
LABELS = X[:, :3].argmax(-1)
fit = functools.partial(jd.fit, loss="cross_entropy", epochs=2, progress=False)


def fresh(**options):
    return jd.init_state(jd.mlp(KEY, [5, 9, 3], **options), jd.Adam(0.05), KEY)


def batches(*arrays, size=8):
    return [tuple(a[i : i + size] for a in arrays) for i in range(0, len(arrays[0]), size)]


@functools.cache
def on_arrays():
    return fit(fresh(), X, LABELS, batch_size=8, shuffle=False, validation=(X, LABELS))


def test_a_loader_trains_as_its_arrays_do_with_one_more_compilation_for_a_short_batch():
    torch = optional("torch")
    dataset = torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(LABELS))
    loader, threads = torch.utils.data.DataLoader(dataset, 8), threading.enumerate()
    compiled = steps.train_batches._cache_size()
    state, history = fit(fresh(), loader, validation=loader, progress=False)
    assert steps.train_batches._cache_size() - compiled <= 2
    assert {t for t in threading.enumerate() if "tqdm" not in type(t).__module__} <= set(threads)
    assert state.step == 12
    assert_close((state.params, dict(history)), (on_arrays()[0].params, dict(on_arrays()[1])))
    assert_close(jd.predict(state.params, loader), jd.predict(state.params, X))


def test_a_generator_goes_on_where_it_was_and_may_reuse_its_arrays():
    def refilling():
        x, labels = np.empty((8, 5), np.float32), np.empty(8, int)
        for x[:], labels[:] in batches(X[:40], LABELS[:40]) * 2:
            yield x, labels

    with pytest.warns(UserWarning, match="no batches for epoch 3"):
        state, history = fit(fresh(), refilling(), epochs=4, steps_per_epoch=5)
    assert len(history["loss"]) == 2
    assert_same(state, fit(fresh(), batches(X[:40], LABELS[:40]))[0])
    assert fit(fresh(), X, LABELS, batch_size=8, steps_per_epoch=2)[0].step == 4


@pytest.mark.extended
def test_batches_are_read_while_the_device_works(monkeypatch):
    results, was_busy = [], []

    def train_batches(*args, train=steps.train_batches, **options):
        results.append(train(*args, **options))
        return results[-1]

    def source():
        for _ in range(20):
            was_busy.extend(not result[1].is_ready() for result in results[-1:])
            yield np.ones((512, 1024), np.float32), np.zeros(512, int)

    monkeypatch.setattr(steps, "train_batches", train_batches)
    state = jd.init_state(jd.mlp(KEY, [1024, 1024, 3]), jd.SGD(0.0))
    with jax.default_device(cpu := jax.devices("cpu")[0]), jd.use_backend("native"):
        fit(jax.device_put(state, cpu), source(), epochs=1, steps_per_epoch=20)
    assert any(was_busy)


def test_a_sequence_of_rows_is_no_stream():
    state = fit(fresh(), collections.deque(X), LABELS, batch_size=8, shuffle=False)[0]
    assert_same(state, on_arrays()[0])


def test_faults_reach_the_user_and_name_their_batch():
    def failing():
        yield from batches(X, LABELS)[:3]
        raise OSError("the disk is gone")

    good, spoiled = batches(X, LABELS), np.where(np.arange(44)[:, None] == 19, np.nan, X)
    faults = [
        (OSError, "the disk is gone", failing(), {"steps_per_epoch": 5}),
        (ValueError, "column 0 in row 3 of batch 2's x has a NaN", batches(spoiled, LABELS), {}),
        (ValueError, "batch 0's targets has a label outside", batches(X, LABELS + 3), {}),
        (
            ValueError,
            "targets has 7 rows, but batch 1's x has 8",
            [good[0], (X[:8], LABELS[:7])],
            {},
        ),
        (ValueError, "Give steps_per_epoch", iter(good), {}),
        (ValueError, "x has no batches", iter([]), {"steps_per_epoch": 1}),
        (ValueError, "batch_size was given", iter(good), {"batch_size": 8}),
        (TypeError, "batch 0 of x is a ndarray", iter([X]), {"steps_per_epoch": 1}),
        (TypeError, "batch_size is None", X, {"targets": LABELS}),
        (TypeError, "validation can be read only once", good, {"validation": iter(good)}),
        (
            ValueError,
            "loss is a function",
            good,
            {"validation": batches(X, X[:, :3], LABELS), "loss": lambda y, t: y.sum()},
        ),
        (ValueError, "metrics are measured on validation", good, {"metrics": {"a": np.add}}),
    ]
    for kind, cause, x, options in faults:
        with pytest.raises(kind, match=cause):
            fit(fresh(), x, **options)


@pytest.mark.extended
def test_batch_norm_leaves_out_a_batch_of_one_row():
    with pytest.warns(UserWarning, match="a batch of one row"):
        assert fit(fresh(norm="batch"), batches(X[:17], LABELS[:17]))[0].step == 4


@pytest.mark.extended
def test_frames_in_batches_are_matched_by_column_name():
    frame = optional("pandas").DataFrame(X, columns=list("abcde"))
    mixed = [(x.iloc[:, :: (-1) ** i], y) for i, (x, y) in enumerate(batches(frame, LABELS))]
    state, history = fit(fresh(), mixed, validation=mixed[1:] + mixed[:1])
    assert_close((state.params, dict(history)), (on_arrays()[0].params, dict(on_arrays()[1])))


@pytest.mark.parametrize("is_streamed", [False, pytest.param(True, marks=pytest.mark.extended)])
def test_validation_with_weights_and_metrics(is_streamed):
    weights = np.where(np.arange(44) < 8, 0, np.arange(44) % 3).astype(np.float32)
    validation = batches(X, LABELS, weights) if is_streamed else (X, LABELS, weights)
    run = functools.partial(fit, fresh(), X, LABELS, batch_size=8, validation=validation)
    state, history = run(metrics={"top": lambda outputs, _: outputs.max(-1)})
    outputs = jd.predict(state.params, X)
    expected = {
        "val_loss": jd.loss(outputs, LABELS, "cross_entropy", weights=weights),
        "val_accuracy": np.average(outputs.argmax(-1) == LABELS, weights=weights),
        "val_top": np.average(outputs.max(-1), weights=weights),
    }
    assert_close({name: history[name][-1] for name in expected}, expected)
    with pytest.raises(ValueError, match=r"'all' gave shape \(\), expected one value a row"):
        run(metrics={"all": lambda outputs, _: outputs.mean()})


def test_an_h5py_file_is_read_in_pieces_with_the_same_result(tmp_path, monkeypatch):
    h5py, most = optional("h5py"), 400

    def read(self, rows, read=h5py.Dataset.__getitem__):
        values = read(self, rows)
        assert values.nbytes <= most
        return values

    expected = fit(fresh(), X, LABELS, batch_size=8)[0]
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file["x"], file["labels"] = X.astype(">f4"), LABELS[:, None].astype(np.uint8)
        monkeypatch.setattr(h5py.Dataset, "__getitem__", read)
        monkeypatch.setattr(h5py.Dataset, "__array__", None)
        for module in (data, feed):
            monkeypatch.setattr(module, "PIECE_BYTES", most)
        state = fit(fresh(), file["x"], file["labels"], batch_size=8)[0]
        outputs = jd.predict(state.params, file["x"])
    assert_same(state, expected)
    assert_close(outputs, jax.jit(jd.forward)(state.params, X))
