import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdense as jd
from jaxdense._kernels.activations import ACTIVATIONS
from jaxdense._primitive import modules

from ..support import (
    assert_close,
    assert_kernels_agree,
    assert_kernels_give,
    assert_same,
    compiled_text,
    kernels_in,
    normal,
    on_every_kernel,
    require,
)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((5,), (5,)),
        ((5,), (5, 3)),
        ((2, 4, 5), (5,)),
        ((2, 1, 4, 5), (3, 5, 6)),
        ((4, 5), (2, 5, 1)),
        ((3, 0), (0, 2)),
    ],
)
def test_matmul_has_numpys_shapes(a, b):
    a, b = normal(*a), normal(*b, seed=1)
    assert_kernels_give(a @ b, jd.ops.matmul, a, b)


@pytest.mark.parametrize(
    ("m", "k", "n"),
    [
        (1, 300, 1100),
        (1, 1, 1),
        (11, 40, 203),
        (13, 1030, 17),
        (301, 530, 150),
        (60, 3, 600),
        (9, 2100, 3),
    ],
)
def test_every_layout_across_block_edges(m, k, n):
    a, b = normal(m, k), normal(k, n, seed=1)

    def layouts(a, at, b, bt):
        return [
            jd.ops.matmul(left, right, transpose_a=left is at, transpose_b=right is bt)
            for left in (a, at)
            for right in (b, bt)
        ]

    assert_kernels_give([a.astype(np.float64) @ b] * 4, layouts, a, a.T, b, b.T)


@pytest.mark.parametrize("kind", ACTIVATIONS)
def test_dense_with_each_activation(kind):
    def total(x, w, b):
        return (jd.ops.dense(x, w, b, activation=kind, negative_slope=-0.2) * np.arange(19)).sum()

    assert_kernels_agree(
        jax.value_and_grad(total, (0, 1, 2)), normal(2, 4, 7), normal(7, 19), normal(19)
    )


def test_float32_weights_are_rounded_to_the_activations_type():
    x, w = normal(9, 40, dtype=jnp.bfloat16), normal(40, 24, seed=1)
    for wide, narrow in on_every_kernel(
        lambda x, w: [jd.ops.dense(x, v) for v in (w, w.astype(x.dtype))], x, w
    ).values():
        assert_same(wide, narrow)


def test_cuda_follows_the_matmul_precision():
    require(modules.load("_cuda_emulated"), "the emulator")
    a, b = normal(70, 72), normal(72, 68, seed=1)

    def layouts(a, at, b, bt):
        matmul = jd.ops.matmul
        return [matmul(a, b), matmul(at, b, transpose_a=True), matmul(a, bt, transpose_b=True)]

    def tf32(x):
        return ((x.view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32).astype(np.float64)

    with jax.default_matmul_precision("default"):
        for name, products in on_every_kernel(layouts, a, a.T, b, b.T).items():
            assert_close(products, [tf32(a) @ tf32(b) if "cuda" in name else a @ b] * 3, 2e-6, name)


@pytest.mark.usefixtures("on_kernels")
def test_an_unused_gradient_is_not_computed():
    gradient = jax.grad(lambda w, x: jnp.square(jd.ops.dense(x, w)).sum())
    assert kernels_in(compiled_text(gradient, normal(4, 3), normal(5, 4))) == ["product"] * 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: jd.ops.matmul(x, x), "inner sizes are 3 and 2"),
        (lambda x: jd.ops.dense(x, x), r"w has shape \(2, 3\), expected \(3, out\)"),
        (lambda x: jd.ops.dense(x, x.T, x[0]), r"b has shape \(3,\), expected \(2,\)"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(ValueError, match=message):
        call(normal(2, 3))
