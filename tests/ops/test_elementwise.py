"""add, cast, fill and the softmaxes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdense as jd

from ..support import assert_close, assert_kernels_give, normal, on_every_kernel


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
@np.errstate(all="ignore")
def test_cast_is_exact_for_every_16_bit_value_and_halfway_point(dtype):
    halves = np.arange(2**16, dtype=np.uint16).view(dtype)
    wide = halves.astype(np.float32)
    between = np.concatenate(
        [wide, wide[:-1] + (wide[1:] - wide[:-1]) / 2, wide * np.float32(1.0001)]
    )

    def both_ways(halves, between):
        return jd.ops.cast(halves, jnp.float32), jd.ops.cast(between, dtype)

    for widened, narrowed in on_every_kernel(both_ways, halves, between).values():
        np.testing.assert_array_equal(widened, wide)
        np.testing.assert_array_equal(
            narrowed.astype(np.float32), between.astype(dtype).astype(np.float32)
        )


def test_add_broadcasts_and_keeps_the_first_type():
    a, b = normal(3, 5, dtype=np.float16), normal(5)
    assert jd.ops.add(a, b).dtype == np.float16
    assert_kernels_give(
        2.0 * a + b, lambda a, b: jd.ops.add(a, b, alpha=2), a, b, tolerance="float16"
    )
    assert_close(jax.grad(lambda b: jd.ops.add(a, b, beta=2).sum())(b), np.full(5, 6))


@pytest.mark.parametrize("shape", [(), 5, (0, 3), [2, 3]])
def test_fill(shape):
    assert_kernels_give(np.full(shape, -np.inf), lambda: jd.ops.fill(shape, -np.inf, jnp.bfloat16))


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
@pytest.mark.parametrize("axis", [0, (2, -3)])
def test_softmax_along_any_axes_with_masked_and_huge_logits(name, axis):
    x = 1e4 + normal(4, 3, 2)
    x[1] = -np.inf
    assert_kernels_give(getattr(jax.nn, name)(x, axis), lambda x: getattr(jd.ops, name)(x, axis), x)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: jd.ops.softmax(x, 2), ValueError, "axis is 2"),
        (lambda x: jd.ops.softmax(x, (1, -1)), ValueError, r"axis is \(1, -1\)"),
        (lambda x: jd.ops.add(x, x.T), ValueError, "does not broadcast"),
        (lambda x: jd.ops.add(x, x, alpha=x), ValueError, "alpha has shape"),
        (lambda x: jd.ops.cast(x, jnp.int32), TypeError, "dtype is"),
        (lambda x: jd.ops.cast(x, jnp.float64), TypeError, "x64 mode"),
        (lambda x: jd.ops.fill((2, -1), 0), ValueError, "shape is -1"),
    ],
)
def test_mistakes(call, error, message):
    with pytest.raises(error, match=message):
        call(normal(2, 3))
