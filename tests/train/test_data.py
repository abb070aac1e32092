"""Every value arrives as the user meant it, or an error names its place."""

import functools

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxdense as jd
from jaxdense._train.fit import data

from ..support import KEY, assert_close, assert_same, normal, optional

X = (3 * normal(16, 3)).round()
FRAME = pd.DataFrame(X, columns=list("abc"))
LABELS, VALUES = X.argmax(1), X[:, :1] * 2
REGRESSION = {"outputs": 1, "loss": "mse", "targets": VALUES}


@functools.cache
def fresh(outputs, **options):
    return jd.init_state(jd.mlp(KEY, [3, outputs], **options), jd.SGD(0.01))


def fit(x=X, targets=LABELS, outputs=3, state=None, **options):
    defaults = {"loss": "cross_entropy", "epochs": 1, "batch_size": 8, "progress": False}
    return jd.fit(state or fresh(outputs), x, targets, **defaults | options)


def spoiled(array, value, dtype=float):
    array = np.array(array, dtype)
    array[(5, 1)[: array.ndim] if array.shape[-1] > 1 else 5] = value
    return array


@pytest.mark.parametrize(
    ("given", "clean"),
    [
        ({"x": FRAME.astype("int32")}, {}),
        ({"x": X.astype(">i2")}, {}),
        ({"x": X.astype(object)}, {}),
        ({"x": FRAME.assign(b=FRAME.b > 0).values}, {"x": FRAME.assign(b=1.0 * (FRAME.b > 0))}),
        ({"targets": LABELS.astype(float)}, {}),
        ({"targets": pd.Series(LABELS, dtype="category")}, {}),
        ({"targets": LABELS > 0}, {"targets": LABELS.clip(0, 1)}),
        ({"weights": LABELS[:, None] + 1}, {"weights": LABELS + 1.0}),
        (REGRESSION | {"targets": pd.Series(VALUES[:, 0])}, REGRESSION),
        (
            REGRESSION | {"targets": np.full(16, 3 * 10**9)},
            REGRESSION | {"targets": 0 * VALUES + 3e9},
        ),
        ({"validation": (FRAME[list("cab")], LABELS), "x": FRAME}, {"validation": (X, LABELS)}),
    ],
)
def test_an_ordinary_form_trains_as_the_clean_one(given, clean):
    (state, history), expected = fit(**given), fit(**clean)
    assert_same(state, expected[0])
    assert history == expected[1]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"x": FRAME.assign(b=pd.Timestamp(0))}, TypeError, "column 'b' of x holds dates"),
        ({"x": X.astype("timedelta64[s]")}, TypeError, "x holds dates or durations"),
        ({"x": FRAME.assign(c="red")}, TypeError, "column 'c' of x .* Encode"),
        ({"x": spoiled(X, "red", object)}, TypeError, "column 1 of x .* Encode"),
        ({"x": scipy.sparse.csr_array(X)}, TypeError, "x is sparse"),
        ({"x": X + 0j}, TypeError, "x has type complex"),
        ({"x": np.ma.masked_invalid(spoiled(X, np.nan))}, ValueError, "row 5 of x is masked"),
        ({"x": FRAME * spoiled(0 * X + 1, np.nan)}, ValueError, "'b' in row 5 of x has a NaN"),
        ({"x": spoiled(X, -np.inf)}, ValueError, "column 1 in row 5 of x has an infinity"),
        ({"x": spoiled(X, 1e300)}, ValueError, r"1e\+300, which float32 cannot hold"),
        ({"targets": spoiled(LABELS, 0.5)}, ValueError, "row 5 of targets .* not whole: 0.5"),
        ({"targets": spoiled(LABELS, 2**32, int)}, ValueError, "row 5 of targets has a label"),
        ({"weights": spoiled(LABELS, np.inf)}, ValueError, "row 5 of weights has an infinity"),
        ({"weights": 0 * LABELS}, ValueError, "weights are all 0"),
        ({"weights": X}, ValueError, "weights has shape"),
        (
            {"targets": spoiled(X > 0, -1), "loss": "binary_cross_entropy"},
            ValueError,
            "row 5 of targets has -1.0, but binary_cross_entropy takes probabilities",
        ),
        (
            {"targets": spoiled(LABELS, 2**32, int), "loss": lambda outputs, _: outputs.sum()},
            ValueError,
            "row 5 of targets has 4294967296, which int32 cannot hold",
        ),
        (
            {"x": FRAME, "validation": (FRAME.set_axis(list("bdc"), axis=1), LABELS)},
            ValueError,
            "validation x has no single column 'a'",
        ),
    ],
)
def test_what_cannot_arrive_is_named(monkeypatch, options, error, message):
    monkeypatch.setattr(data, "PIECE_BYTES", 100)  # a few rows
    with pytest.raises(error, match=message):
        fit(**options)


def test_single_calls_do_not_wrap_an_integer():
    assert_close(jd.loss(np.zeros(1), np.array([3 * 10**9]), "mse"), 9e18)
    with pytest.raises(ValueError, match="targets has 4294967296, which int32 cannot hold"):
        jd.loss(np.zeros((1, 2)), np.array([2**32]), "cross_entropy")


IDENTITY = jd.DenseBlock.from_arrays(np.eye(2, dtype=np.float32))
COLUMNS = st.sampled_from(
    [
        "bool",
        "int8",
        "uint8",
        "int16",
        "int32",
        "uint32",
        "int64",
        "uint64",
        "float16",
        "float32",
        "float64",
        "boolean",
        "Int8",
        "Int64",
        "UInt64",
        "Float32",
        "Float64",
        "category",
        "object",
    ]
)


@settings(max_examples=60)
@given(st.tuples(COLUMNS, COLUMNS), st.integers(0, 62))
def test_columns_of_any_type_keep_their_values(types, power):
    def column(name):
        numeric = np.dtype(name.lower() if name[0] in "iufIUF" else int)
        limit = np.iinfo(numeric).max if numeric.kind in "iu" else 2048
        largest = 1 if name.startswith("bool") else min(2**power, limit)
        return pd.Series([0, 1, largest]).astype(name)

    frame = pd.DataFrame(dict(zip("ab", map(column, types), strict=True)))
    expected = np.float32([[float(value) for value in frame[name]] for name in frame]).T
    assert_same((jd.predict(IDENTITY, frame), jd.forward(IDENTITY, frame)), (expected, expected))


def test_predict_is_forward_in_batches():
    blocks = fresh(3).params
    assert_close(jd.predict(blocks, FRAME, batch_size=5), jd.forward(blocks, X))
    assert jd.predict(blocks, X[:0]).shape == (0, 3)
    scaled = jd.predict(2.0, {"a": X}, apply=lambda w, x, key, training: (w * x["a"] + training, w))
    assert_same(scaled, 2 * X)
    with pytest.raises(ValueError, match="row 5 of x has a NaN"):
        jd.predict(blocks, spoiled(X, np.nan))


@pytest.mark.extended
def test_tensors_of_pytorch_in_bfloat16():
    torch = optional("torch")
    assert_close(fit(torch.tensor(X, requires_grad=True).bfloat16())[0], fit()[0])
    theirs = torch.nn.GRU(2, 3).bfloat16()
    net = jd.RNN.from_state_dict("gru", theirs.state_dict())
    assert net.dtype == jnp.bfloat16
    assert_same(net.weights[0][0].w_hh, theirs.weight_hh_l0.detach().float().numpy().T)


def test_many_skipped_steps_get_a_warning():
    state = jd.init_state(fresh(3, dtype=jnp.float16).params, jd.SGD(0.01), loss_scale=1)
    with pytest.warns(UserWarning, match="jaxdense") as caught:
        _, history = fit(spoiled(X, 1e5), state=state, epochs=2)
    assert "x has 100000, which overflows float16" in str(caught[0].message)
    assert "1 of an epoch's 2 steps were skipped" in str(caught[1].message)
    assert (len(caught), history["skipped"]) == (2, [1, 1])


@pytest.mark.parametrize(
    ("monitor", "labels"), [("val_accuracy", LABELS), ("val_loss", (LABELS + 1) % 3)]
)
def test_a_plateau_forgets_a_record_of_something_else(monitor, labels):
    first = {"validation": (X, labels), "plateau": jd.Plateau(patience=1, monitor=monitor)}
    state = fit(targets=labels, state=fit(targets=labels, epochs=40)[0], **first)[0]
    state = state.replace(params=fresh(3).params)
    second = {"validation": (X, LABELS), "plateau": jd.Plateau(patience=1), "epochs": 4}
    assert fit(state=state, **second)[0].lr_scale == 1
