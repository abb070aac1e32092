"""`max_pool` and `avg_pool`."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from .._base.arguments import arithmetic_type, static_flag
from .._kernels.pool import Pool, places_of_taps
from .._kernels.windows import Windows, as_images, in_layout, per_axis, windows_over


def _windows(
    x: Array, window: Any, strides: Any, padding: Any, dilation: Any, ceil_mode: bool
) -> Windows:
    window = per_axis("window", window, x.ndim - 2)
    strides, ceil_mode = window if strides is None else strides, static_flag("ceil_mode", ceil_mode)
    windows = windows_over(x.shape[1:-1], window, strides, padding, dilation, ceil_mode)
    if min(map(min, windows.padding)) < 0:
        raise ValueError(f"padding is {padding!r}, but a pool cannot crop. Slice x first.")
    for axis, size in enumerate(windows.input):
        places = places_of_taps(windows, axis)
        if not ((places >= 0) & (places < size)).any(1).all():
            raise ValueError(
                f"padding is {padding!r}, which leaves a window with nothing but padding."
            )
    return windows


def max_pool(
    x: ArrayLike,
    window: int | Sequence[int],
    *,
    strides: int | Sequence[int] | None = None,
    padding: str | int | Sequence[Any] = "VALID",
    dilation: int | Sequence[int] = 1,
    ceil_mode: bool = False,
    channels_first: bool = False,
) -> Array:
    """The maximum of each window. Its gradient goes to the first of equal values; NaN wins.

    Args:
        x: ``[batch, *spatial, channels]``, with one to three spatial axes.
        window: one size, or one for each axis, like ``strides`` (by default the window) and
            ``dilation``.
        padding: as for `conv`, but never negative.
        ceil_mode: keep a last window that reaches past the padding, as PyTorch does.
        channels_first: ``x`` and the result are ``[batch, channels, *spatial]``.
    """
    x = as_images(x, channels_first)
    op = Pool(_windows(x, window, strides, padding, dilation, ceil_mode), is_max=True)
    return in_layout(op(x=x)["y"], channels_first)


def avg_pool(
    x: ArrayLike,
    window: int | Sequence[int],
    *,
    strides: int | Sequence[int] | None = None,
    padding: str | int | Sequence[Any] = "VALID",
    dilation: int | Sequence[int] = 1,
    ceil_mode: bool = False,
    channels_first: bool = False,
    count_include_pad: bool = False,
) -> Array:
    """The mean of each window. The other arguments are those of `max_pool`.

    Args:
        count_include_pad: count the padding as zeros. By default it is left out.
    """
    x = as_images(x, channels_first)
    windows, counts = _windows(x, window, strides, padding, dilation, ceil_mode), []
    for axis, size in enumerate(windows.input):
        low, high = (
            windows.padding[axis] if static_flag("count_include_pad", count_include_pad) else (0, 0)
        )
        places = places_of_taps(windows, axis)
        counts.append(((places >= -low) & (places < size + high)).sum(1))
    shares = jnp.asarray(1 / functools.reduce(np.multiply.outer, counts), arithmetic_type(x.dtype))
    return in_layout(Pool(windows, is_max=False)(x=x, shares=shares)["y"], channels_first)
