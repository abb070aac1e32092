import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdense as jd
from jaxdense._kernels.activations import ACTIVATIONS

from ..support import (
    DTYPES,
    KEY,
    assert_close,
    assert_kernels_agree,
    assert_kernels_give,
    assert_same,
    compiled_text,
    moved_shapes,
    normal,
    on_every_kernel,
    reference,
)


@pytest.mark.parametrize(
    ("op", "x", "expected", "tolerance"),
    [
        (jd.ops.layer_norm, np.float32([1, 2, 3]), [-1.224736, 0, 1.224736], 1e-6),
        (
            jd.ops.layer_norm,
            np.float32([10000, 10001, 10002, 10003]),
            [-1.341635, -0.447212, 0.447212, 1.341635],
            1e-6,
        ),
        (jd.ops.rms_norm, np.float16([300, 400]), [0.8486, 1.132], 1e-3),
    ],
    ids=["odd width", "large mean", "squares that overflow float16"],
)
def test_known_values(op, x, expected, tolerance):
    assert_kernels_give(np.array(expected), lambda x: op(x, eps=1e-5), x, tolerance=tolerance)


def test_layer_norm_gradient_goes_through_the_statistics():
    gradient = jax.grad(lambda x: jd.ops.layer_norm(x).sum())
    assert_kernels_give(np.zeros((3, 9)), gradient, normal(3, 9), tolerance=1e-6)


@pytest.mark.parametrize("residual_type", [jnp.bfloat16, jnp.float32])
def test_the_norm_reads_the_rounded_sum(residual_type):
    x, residual = normal(5, 33, dtype=jnp.bfloat16), normal(5, 33, seed=1, dtype=residual_type)

    def fused_and_apart(x, residual):
        y, pre_norm = jd.ops.add_rms_norm(x, residual)
        return y, pre_norm, jd.ops.rms_norm(pre_norm).astype(x.dtype)

    for y, pre_norm, apart in on_every_kernel(fused_and_apart, x, residual).values():
        assert_same(pre_norm, (x.astype(np.float32) + residual).astype(residual_type))
        assert_same(y, apart)


@pytest.mark.parametrize("used", [0, 1, slice(None)])
def test_gradients_through_either_result_beside_a_float32_residual(used):
    def total(*arrays):
        results = jax.tree.leaves(jd.ops.add_layer_norm(*arrays)[used])
        return sum((r.astype(jnp.float32) * np.arange(9)).sum() for r in results)

    arrays = normal(4, 9, dtype=np.float16), normal(4, 9, seed=1), normal(9, dtype=np.float16)
    assert_kernels_agree(jax.grad(total, (0, 1, 2)), *arrays, tolerance="float16")


def test_an_ensemble_of_aligned_rows():
    def total(x, scales):
        return jnp.sin(jax.vmap(jd.ops.rms_norm, (None, 0))(x, scales)).sum()

    assert_kernels_agree(jax.value_and_grad(total, (0, 1)), normal(5, 8), normal(3, 8))


def test_batch_norm_follows_its_formula_at_a_large_mean():
    x = 1000 + normal(3, 200, 5)
    exact = x.astype(np.float64)
    mean, var = exact.mean((0, 1)), exact.var((0, 1))
    expected = (exact - mean) / np.sqrt(var + 1e-6), 0.25 * mean, 0.75 + 0.25 * var

    def op(x):
        return jd.ops.batch_norm(
            x, None, None, np.zeros(5), np.ones(5), training=True, momentum=0.75
        )

    assert_kernels_give(expected, op, x, tolerance=2e-4)  # the mean's own rounding is 3e-5


@pytest.mark.parametrize("kind", ACTIVATIONS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.usefixtures("x64")
@pytest.mark.sampled(3, "extended")
def test_activations_match_jax_nn_element_by_element(kind, dtype):
    x = np.concatenate([np.linspace(-30, 30, 601), [0, 1e-6, -1e-6, 100, -100, 1e4, -1e4]]).astype(
        dtype
    )

    def value_and_slope(function):
        return lambda x: (function(x), jax.grad(lambda x: function(x).sum())(x))

    others = {
        "exp": jnp.exp,
        "gelu_exact": lambda x: jax.nn.gelu(x, approximate=False),
        "squared_relu": lambda x: jax.nn.relu(x) ** 2,
        "sine": jnp.sin,
    }
    exact = value_and_slope(others.get(kind) or getattr(jax.nn, kind))(x.astype(np.float64))
    expected = jnp.array(exact).astype(dtype)  # exp overflows
    # In float64, jax.nn.gelu's own slope loses two digits to 1 - tanh(u)**2.
    limit = 8 * np.finfo(dtype).eps if dtype == "float32" else 1e-13
    for result in on_every_kernel(
        value_and_slope(lambda x: jd.ops.activation(x, kind)), x
    ).values():
        np.testing.assert_allclose(result, expected, rtol=limit, atol=limit)


def test_activations_keep_nan():
    results = on_every_kernel(
        lambda x: [jd.ops.activation(x, k) for k in ACTIVATIONS], np.float32("nan")
    )
    assert np.isnan(list(results.values())).all()


def test_a_donated_activation_is_in_place():
    step = jax.jit(lambda x: jd.ops.activation(x, "silu"), donate_argnums=0)
    assert step.lower(normal(64, 64)).compile().memory_analysis().temp_size_in_bytes < 1024
    assert not moved_shapes(compiled_text(step, normal(64, 64), donate_argnums=0))


@pytest.mark.usefixtures("x64")
def test_dropout_has_one_mask_for_every_type_kernel_and_key_kind():
    ones = np.ones((3, 11, 37))
    expected = reference(lambda x: jd.ops.dropout(x, 0.5, KEY), ones)
    assert set(np.unique(expected)) == {0, 2}

    def masks(key):
        def drop(x):
            return jd.ops.dropout(x, 0.5, key)

        gradient = jax.grad(lambda x: drop(x).sum())(ones)
        return [gradient, *(drop(jnp.asarray(ones, dtype)) for dtype in DTYPES)]

    assert_kernels_give([expected] * 5, masks, jax.random.PRNGKey(0), tolerance=0.0)


def test_dropout_masks_are_fair_and_independent():
    masks = [
        np.asarray(jd.ops.dropout(np.ones((400, 400)), 0.3, k)) > 0 for k in jax.random.split(KEY)
    ]
    a, b = (mask - 0.7 for mask in masks)
    assert abs(a.mean()) < 0.005
    for product in (
        a * b,
        a[1:] * a[:-1],
        a[:, 1:] * a[:, :-1],
        a * a.T - np.diag(a.diagonal() ** 2),
    ):
        assert abs(product.mean()) < 0.003
    assert_close(a.mean(0).std(), np.sqrt(0.21 / 400), 0.15)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: jd.ops.rms_norm(x.astype(int)), TypeError, "x has type int"),
        (lambda x: jd.ops.rms_norm(1.0), ValueError, "x is a scalar"),
        (lambda x: jd.ops.rms_norm("x"), TypeError, "x must be an array"),
        (
            lambda x: jd.ops.layer_norm(x, x),
            ValueError,
            r"scale has shape \(2, 3\), expected \(3,\)",
        ),
        (lambda x: jd.ops.layer_norm(x, eps=-1), ValueError, "eps is -1"),
        (lambda x: jd.ops.add_rms_norm(x, x[0]), ValueError, "residual has shape"),
        (lambda x: jd.ops.activation(x, "rleu"), ValueError, "'rleu'.*'relu'"),
        (lambda x: jd.ops.activation(x, "softmax"), ValueError, "jd.loss.*jd.ops.softmax"),
        (lambda x: jd.ops.dropout(x, 1, KEY), ValueError, r"rate is 1.0.*\[0, 1\)"),
        (lambda x: jd.ops.dropout(x, 0.5, 0), TypeError, "PRNG key"),
        (lambda x: jd.ops.dropout(x, 0.5, jax.random.split(KEY)), ValueError, "expected one"),
        (lambda x: jax.jit(lambda r: jd.ops.dropout(x, r, KEY))(0.5), TypeError, "rate is traced"),
        (lambda x: jd.ops.batch_norm(x[:1], *x, *x, training=True), ValueError, "single row"),
    ],
)
def test_mistakes(call, error, message):
    with pytest.raises(error, match=message):
        call(normal(2, 3))
