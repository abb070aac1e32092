import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdense as jd

from ..support import (
    assert_close,
    assert_kernels_agree,
    assert_kernels_give,
    normal,
    optional,
    plainly,
    reference,
)
from .test_conv import with_gradients


def by_torch(function, x):
    torch = optional("torch")
    tensor = torch.tensor(x, requires_grad=True)
    y = function(tensor)
    y.backward(torch.tensor(normal(*y.shape, seed=9)))
    return y.detach().numpy(), [tensor.grad.numpy()]


@pytest.mark.parametrize("kind", ["max", "avg"])
@pytest.mark.parametrize("seed", range(9))
@pytest.mark.sampled(3, "extended")
def test_pools_match_pytorch(kind, seed):
    rng, axes = np.random.default_rng(seed), seed % 3 + 1
    window, strides = rng.integers([[2], [1]], [[5], [4]], (2, axes)).tolist()
    x = normal(2, 75, *rng.integers(7, 11, axes), seed=seed).round()  # with many equal values
    options = {
        "padding": [int(rng.integers(n // 2 + 1)) for n in window],
        "ceil_mode": seed % 2 == 1,
    }
    options |= {"dilation": seed // 5 + 1} if kind == "max" else {"count_include_pad": seed > 4}
    pool = getattr(optional("torch").nn.functional, f"{kind}_pool{axes}d")
    expected = by_torch(lambda t: pool(t, window, strides, **options), x)
    ours = getattr(jd.ops, f"{kind}_pool")
    run = with_gradients(lambda x: ours(x, window, strides=strides, channels_first=True, **options))
    assert_kernels_give(expected, run, x)
    if kind == "avg" or np.prod(window) <= 32:
        assert_close(plainly(run, x), expected)


def test_images_so_large_that_a_cuda_thread_takes_several_channels():
    def layers(x, w):
        y = jd.ops.conv(x, w, padding=1, groups=150, algorithm="direct")
        return y + jd.ops.max_pool(x, 2, strides=1, padding="SAME")

    assert_kernels_agree(with_gradients(layers), normal(1, 48, 48, 150), normal(3, 3, 1, 150))


def test_ceil_mode_keeps_a_window_that_is_larger_than_the_input():
    def pools(x):
        both = jd.ops.max_pool, jd.ops.avg_pool
        return jnp.stack([pool(x, 3, strides=2, ceil_mode=True) for pool in both]).ravel()

    assert_kernels_give(np.array([4, 2.5]), pools, np.float32([1, 2, 3, 4]).reshape(1, 2, 2, 1))
    assert_kernels_agree(with_gradients(pools), normal(1, 2, 2, 1))


@pytest.mark.parametrize("options", [{}, {"padding": 1}, {"ceil_mode": True}], ids=str)
def test_windows_side_by_side_in_plain_jax(options):
    run, x = with_gradients(lambda x: jd.ops.avg_pool(x, (3, 2), **options)), normal(2, 8, 5, 3)
    assert_close(plainly(run, x), reference(run, x))


def test_same_padding_matches_lax():
    x = normal(2, 7, 6, 3)
    expected = jax.lax.reduce_window(x, -np.inf, jax.lax.max, (1, 3, 2, 1), (1, 2, 1, 1), "SAME")
    assert_close(jd.ops.max_pool(x, (3, 2), strides=(2, 1), padding="SAME"), expected, 0.0)


def test_a_window_of_minus_infinity_and_one_with_nan():
    def pool(x):
        y, pull_back = jax.vjp(
            lambda x: jd.ops.max_pool(x.reshape(1, -1, 1), 3, padding=[(1, 0)]).ravel(), x
        )
        return y, pull_back(np.ones(2, np.float32))[0]

    expected = np.array([-np.inf, np.nan]), np.array([1, 0, 0, 1, 0])
    x = np.float32([-np.inf, -np.inf, 1, np.nan, 2])
    assert_kernels_give(expected, pool, x)
    assert_close(plainly(pool, x), expected, 0.0)


def test_lrn_known_values():
    expected = np.array([0.594581, 0.594581, 1.189029])
    assert_kernels_give(expected, lambda x: jd.ops.lrn(x, 1), np.float32([1, 1, 2]), tolerance=1e-6)


@pytest.mark.parametrize("size", [2, 5, 50])
def test_lrn_matches_pytorch(size):
    x, lrn = 3 * normal(2, 21, 3), optional("torch").nn.functional.local_response_norm
    # PyTorch puts the longer side of an even window first.
    expected = by_torch(lambda t: lrn(t.flip(1), size, 0.3, 0.6, 0.5).flip(1), x)
    ours = with_gradients(
        lambda x: jd.ops.lrn(x, size, alpha=0.3, beta=0.6, k=0.5, channels_first=True)
    )
    assert_kernels_give(expected, ours, x)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: jd.ops.max_pool(x, 5), "larger than the padded input"),
        (lambda x: jd.ops.max_pool(x, 2, strides=0), "strides is 0"),
        (lambda x: jd.ops.max_pool(x, 2, padding=-1), "cannot crop"),
        (lambda x: jd.ops.avg_pool(x, 2, padding=2), "nothing but padding"),
        (lambda x: jd.ops.avg_pool(x[0], 2), "1 to 3 spatial axes"),
        (lambda x: jd.ops.lrn(x, 0), "size is 0"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(ValueError, match=message):
        call(normal(1, 4, 3))
