import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxdense as jd
from jaxdense._kernels import loss as loss_kernels

from ..fused.support import both_passes
from ..support import (
    assert_close,
    assert_kernels_agree,
    assert_kernels_give,
    compiled_text,
    kernels_in,
    normal,
)

LOGITS = 5 * normal(2, 3, 11)
LABELS = np.arange(6).reshape(2, 3)
SOFT = np.asarray(jax.nn.softmax(normal(2, 3, 11, seed=1)))
WEIGHTS = np.float32([[1, 0, 2], [0.5, 3, 1]])


def value_and_grad(*args, **options):
    return jax.value_and_grad(lambda z: jd.loss(z, *args, **options))


@pytest.mark.parametrize(
    ("kind", "targets", "smoothing", "of_rows"),
    [
        (
            "cross_entropy",
            LABELS,
            0,
            lambda z: optax.softmax_cross_entropy_with_integer_labels(z, LABELS),
        ),
        (
            "cross_entropy",
            SOFT,
            0.2,
            lambda z: optax.softmax_cross_entropy(z, 0.8 * SOFT + 0.2 / 11),
        ),
        (
            "binary_cross_entropy",
            SOFT > 0.1,
            0.2,
            lambda z: optax.sigmoid_binary_cross_entropy(z, 0.8 * (SOFT > 0.1) + 0.1).mean(-1),
        ),
        ("mse", SOFT, 0, lambda z: optax.squared_error(z, SOFT).mean(-1)),
        ("huber", SOFT, 0, lambda z: optax.huber_loss(z, SOFT).mean(-1)),
    ],
)
def test_matches_optax(kind, targets, smoothing, of_rows):
    for weights in (None, WEIGHTS):
        expected = jax.value_and_grad(
            lambda z, w=weights: jax.numpy.average(of_rows(z), weights=w)
        )(LOGITS)
        ours = value_and_grad(targets, kind, weights=weights, label_smoothing=smoothing)
        assert_kernels_give(expected, ours, LOGITS)
    rows = jd.loss(
        LOGITS, targets, kind, weights=WEIGHTS, label_smoothing=smoothing, reduction="none"
    )
    assert_close(rows, WEIGHTS * of_rows(LOGITS))


@pytest.mark.parametrize("targets", [1, np.float32([0, 1, 0])])
def test_masked_logits(targets):
    expected = 0.693147, np.array([0, -0.5, 0.5])
    assert_kernels_give(
        expected, value_and_grad(targets, "cross_entropy"), np.float32([-np.inf, 0, 0])
    )


@pytest.mark.parametrize("label", [-1, 2, 2**40])
@pytest.mark.usefixtures("x64")
def test_a_stray_label_spoils_its_row_alone(label):
    expected = np.nan, np.array([[np.nan, np.nan], [-0.25, 0.25]])
    assert_kernels_give(
        expected,
        value_and_grad(np.array([label, 0]), "cross_entropy"),
        np.zeros((2, 2), np.float32),
    )


@pytest.mark.parametrize("kind", ["cross_entropy", "binary_cross_entropy", "mse"])
def test_a_row_of_weight_zero_counts_for_nothing(kind):
    value, gradient = value_and_grad(SOFT, kind, weights=WEIGHTS)(LOGITS)
    z, targets = LOGITS.copy(), SOFT.copy()
    z[0, 1], targets[0, 1] = np.inf, np.nan
    assert_kernels_give((value, gradient), value_and_grad(targets, kind, weights=WEIGHTS), z)
    assert_kernels_give((0, 0 * LOGITS), value_and_grad(targets, kind, weights=0 * WEIGHTS), z)


@pytest.mark.parametrize("targets", [{"labels": LABELS.astype(np.int32)}, {"targets": 2 * SOFT}])
def test_every_forward_pass_saves_the_same_statistics(targets):
    """The backward pass may run on other kernels, as when only it is large, under vmap."""
    op = loss_kernels.RowLosses("cross_entropy", saves=("statistics",), returns_kept=True)
    largest = LOGITS.max(-1)
    excess = np.exp(LOGITS - largest[..., None], dtype=np.float64).sum(-1) - 1
    expected = np.stack([largest, excess, np.full((2, 3), 2)][: 2 + ("targets" in targets)], -1)
    assert_kernels_give(expected, lambda z: op(outputs=z, **targets)["statistics"], LOGITS)


@pytest.mark.parametrize("power", [1, 2], ids=["from the forward pass", "from the backward pass"])
def test_derivatives_of_a_gradient_that_is_not_scaled(monkeypatch, power):
    def curvature(loss):
        gradient = jax.grad(loss if power == 1 else lambda z: loss(z) ** power)
        return gradient(LOGITS), jax.grad(lambda z: (gradient(z) * SOFT).sum())(LOGITS)

    monkeypatch.setattr(loss_kernels, "_SCALED_ELEMENTS", 0)
    of_rows = optax.softmax_cross_entropy_with_integer_labels
    expected = curvature(lambda z: jax.numpy.average(of_rows(z, LABELS), weights=WEIGHTS))
    assert_close(
        curvature(lambda z: jd.loss(z, LABELS, "cross_entropy", weights=WEIGHTS)), expected
    )


def _steps(loss):
    return lambda z: jax.lax.scan(lambda z, _: jax.value_and_grad(loss)(z)[::-1], z, length=2)


def _members(loss):
    return lambda z: jax.vmap(jax.value_and_grad(loss))(jnp.stack([z, -z]))


# Each way to differentiate a loss, and its number of passes.
DIFFERENTIATED = {
    "as the objective": (jax.value_and_grad, 1),
    "as a term": (lambda f: jax.value_and_grad(lambda z: f(z) + z.max()), 1),
    "in a scan": (_steps, 1),
    "in members": (_members, 1),
    "scaled": (lambda f: jax.value_and_grad(lambda z: 3 * f(z)), 2),
    "scaled in a scan": (lambda f: _steps(lambda z: 3 * f(z)), 2),
    "from another constant": (lambda f: lambda z: both_passes(f)([z], np.float32(-1)), 2),
    "in its own jit": (lambda f: jax.value_and_grad(jax.jit(f)), 2),
}


@pytest.mark.parametrize("how", DIFFERENTIATED)
@pytest.mark.usefixtures("on_kernels")
def test_a_cotangent_of_1_saves_a_pass_and_no_other_pays_for_it(how):
    differentiate, passes = DIFFERENTIATED[how]
    run = differentiate(lambda z: jd.loss(z, LABELS, "cross_entropy", weights=WEIGHTS))
    z = LOGITS.astype(jnp.bfloat16)
    assert_kernels_agree(run, z, tolerance="bfloat16")
    text = compiled_text(run, z)
    assert len(kernels_in(text)) == passes
    results = "".join(re.findall(r"= (.*) custom-call\(", text))
    assert re.findall(r"(\w+)\[[\d,]*11\]", results) == ["bf16"]  # only one gradient is written


@pytest.mark.parametrize("factor", [None, 3])
def test_a_gradient_outside_jit(factor):
    """Nothing removes the kept results that the backward pass has no use for."""

    def loss(z):
        value = jd.loss(z, LABELS, "cross_entropy")
        return value if factor is None else factor * value

    z = LOGITS.astype(jnp.bfloat16)
    slopes = jax.nn.softmax(np.float32(z)) - np.eye(11)[LABELS]
    assert_close(jax.grad(loss)(z), (factor or 1) * slopes / LABELS.size, "bfloat16")


@pytest.mark.parametrize(("dtype", "inner"), [("bfloat16", jax.jit), ("float16", lambda f: f)])
def test_no_gradient_is_kept_where_its_cotangent_is_hidden_or_scaled(dtype, inner):
    z = LOGITS.astype(jnp.dtype(dtype))
    _, pull_back = jax.vjp(inner(lambda z: jd.loss(z, LABELS, "cross_entropy")), z)
    assert [a.shape for a in jax.tree.leaves(pull_back)].count(z.shape) == 1  # the logits


def test_gradients_of_targets_and_weights():
    def of(loss):
        return jax.grad(loss, (0, 1))(SOFT, WEIGHTS)

    expected = of(lambda t, w: (w * optax.softmax_cross_entropy(LOGITS, t)).sum() / w.sum())
    assert_close(of(lambda t, w: jd.loss(LOGITS, t, "cross_entropy", weights=w)), expected)


def test_class_weights_may_be_traced():
    def of(by_class):
        return jd.loss(LOGITS, LABELS, "cross_entropy", class_weights=by_class)

    by_class = [float(n) for n in range(11)]
    assert_close(jax.jit(of)(by_class), of(by_class))


def test_the_result_is_float32_for_16_bit_outputs():
    assert jd.loss(np.float16([[300.0]]), np.float16([[0.0]]), "mse") == 90000


@pytest.mark.parametrize(
    ("args", "options", "error", "message"),
    [
        ((LOGITS, LABELS, "hinge"), {}, ValueError, "'hinge'.*'cross_entropy'"),
        ((LOGITS, LABELS, "mse"), {}, ValueError, "never broadcasts"),
        ((LOGITS, LABELS.T, "cross_entropy"), {}, ValueError, r"expected labels \(2, 3\)"),
        ((LOGITS, WEIGHTS, "cross_entropy"), {}, TypeError, "integer labels"),
        ((LOGITS[..., :1], LABELS, "cross_entropy"), {}, ValueError, "binary_cross_entropy"),
        ((LOGITS[:0], SOFT[:0], "mse"), {}, ValueError, "at least one row"),
        ((LOGITS, SOFT, "mse"), {"weights": SOFT}, ValueError, "weights has shape"),
        ((LOGITS, SOFT, "mse"), {"reduction": "max"}, ValueError, "'mean', 'sum', 'none'"),
        ((LOGITS, SOFT, "mse"), {"delta": 2}, ValueError, "only 'huber' has it"),
        ((LOGITS, SOFT, "huber"), {"delta": 0}, ValueError, "delta is 0"),
        ((LOGITS, SOFT, jd.Loss("huber")), {"delta": 2}, ValueError, "given beside"),
        ((LOGITS, SOFT, "cross_entropy"), {"ignore_label": 0}, ValueError, "integer labels"),
        ((LOGITS, LABELS, "cross_entropy"), {"class_weights": [1]}, ValueError, "one a class"),
        ((LOGITS, LABELS, "cross_entropy"), {"class_weights": [-1]}, ValueError, "at least 0"),
        ((LOGITS, SOFT, "mse"), {"label_smoothing": 0.1}, ValueError, "no labels"),
        (
            (LOGITS, SOFT, "cross_entropy"),
            {"label_smoothing": 2},
            ValueError,
            "label_smoothing is 2",
        ),
    ],
)
def test_mistakes(args, options, error, message):
    with pytest.raises(error, match=message):
        jd.loss(*args, **options)
