"""`conv_transpose`: the data gradient of a convolution, as an op of its own."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from .._base.arguments import one_of, per_feature, static_flag, static_integer
from .._kernels.activations import with_coefficient
from .._kernels.conv.passes import ConvData
from .._kernels.conv.problem import Problem
from .._kernels.normalize import Normalize
from .._kernels.product import as_factor
from .._kernels.windows import Windows, as_images, in_layout, padding_pairs, per_axis, windows_over
from ._conv import as_algorithms, as_filter


def _named_padding(name: str, extent: int, stride: int) -> tuple[int, int]:
    """So that an output is `stride` times as long, and with "VALID" holds every tap too."""
    if one_of("padding", name, ("VALID", "SAME")) == "VALID":
        return extent - 1, max(extent, stride) - 1
    total = extent + stride - 2
    low = min(extent - 1, -(-total // 2))
    return low, total - low


def _windows(shape: Any, window: Any, strides: Any, padding: Any, dilation: Any) -> Windows:
    """Those of the convolution that turns the result back into that shape."""
    steps, gaps = (
        per_axis("strides", strides, len(shape)),
        per_axis("dilation", dilation, len(shape)),
    )
    extents = Windows(shape, (), window, steps, gaps, ()).extent
    if isinstance(padding, str):
        padding = [_named_padding(padding, *each) for each in zip(extents, steps, strict=True)]
    axes = list(zip(shape, steps, extents, padding_pairs(padding, len(shape)), strict=True))
    sizes = tuple((n - 1) * step + 2 - extent + sum(pair) for n, step, extent, pair in axes)
    if min(*sizes, *shape) < 1:
        raise ValueError(f"images of {shape} would give a result of {sizes}, expected at least 1.")
    margins = [(extent - 1 - low, extent - 1 - high) for _, _, extent, (low, high) in axes]
    return windows_over(sizes, window, steps, margins, gaps)


def _reversed(w: Array, groups: int) -> Array:
    """``[*kernel, in / groups, out]`` as ``[*kernel, out / groups, in]``, with its taps flipped."""
    *kernel, inputs, _ = w.shape
    by_group = jnp.flip(w, range(len(kernel))).reshape(*kernel, inputs, groups, -1)
    return by_group.swapaxes(-1, -3).reshape(*kernel, -1, groups * inputs)


def conv_transpose(
    x: ArrayLike,
    w: ArrayLike,
    b: ArrayLike | None = None,
    *,
    strides: int | Sequence[int] = 1,
    padding: str | int | Sequence[Any] = "VALID",
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    transpose_kernel: bool = False,
    activation: str = "identity",
    negative_slope: float = 0.01,
    frequency: float = 1.0,
    algorithm: str | Sequence[str] = "auto",
    channels_first: bool = False,
) -> Array:
    """`conv` with ``strides - 1`` zeros between the points of ``x``: ``jax.lax.conv_transpose``.

    The shapes, and the options that are not listed, are those of `conv`.

    Args:
        padding: ``"SAME"`` gives ``strides`` times the size, and ``"VALID"`` adds what the window
            spans beyond a stride. Numbers pad the spread-out ``x``: PyTorch's ``padding=p`` is
            ``dilation * (kernel - 1) - p``, and its ``output_padding`` adds to the high side.
        transpose_kernel: flip the taps of ``w``, and swap ``in`` and ``out``. Then this is the
            gradient of `conv` with that ``w``, and with ``channels_first`` it takes PyTorch's.
    """
    x, groups = as_images(x, channels_first), static_integer("groups", groups)
    w = as_filter(w, x, groups, channels_first, static_flag("transpose_kernel", transpose_kernel))
    w = as_factor(w if transpose_kernel else _reversed(w, groups), x.dtype)
    outputs = w.shape[-2] * groups
    windows = _windows(x.shape[1:-1], w.shape[:-2], strides, padding, dilation)
    problem = Problem(windows, outputs, x.shape[-1], groups)
    forward, data, of_filter = as_algorithms(algorithm, problem)
    kind, coefficient = with_coefficient(activation, negative_slope, frequency)
    bias = per_feature("b", b, outputs, x.dtype)
    y = ConvData(problem=problem, algorithms=(data, forward, of_filter))(dy=x, w=w)["dx"]
    if bias is not None or kind != "identity":
        y = Normalize(activation=kind, coefficient=coefficient)(x=y, bias=bias)["y"]
    return in_layout(y, channels_first)
