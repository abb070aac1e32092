"""`conv`, and the checks of its arguments."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from .._base.arguments import as_floating, one_of, per_feature, static_integer
from .._kernels.activations import with_coefficient
from .._kernels.conv.passes import Conv
from .._kernels.conv.problem import ALGORITHMS, PASSES, Problem
from .._kernels.product import as_factor
from .._kernels.windows import as_images, in_layout, windows_over


def as_algorithms(algorithm: Any, problem: Problem) -> tuple[str, ...]:
    names = tuple(algorithm) if isinstance(algorithm, list | tuple) else (algorithm,) * len(PASSES)
    if len(names) != len(PASSES):
        raise ValueError(
            f"algorithm is {algorithm!r}, expected one name, or one for each of {PASSES}."
        )
    for name in names:
        if reason := problem.why_not(one_of("algorithm", name, ("auto", *ALGORITHMS))):
            raise ValueError(f"the algorithm {name!r} does not fit: {reason}.")
    return names


def as_filter(
    w: Any, x: Array, groups: int, channels_first: bool, is_swapped: bool = False
) -> Array:
    """With its channels last. If it `is_swapped`, its last axis has the channels of x."""
    w = as_floating("w", w)
    grouped, whole = ("out / groups", "in") if is_swapped else ("in / groups", "out")
    layout = (
        f"[{whole}, {grouped}, *kernel]" if channels_first else f"[*kernel, {grouped}, {whole}]"
    )
    given = f"w has shape {w.shape}, expected {layout}"
    if w.ndim != x.ndim or 0 in w.shape:
        raise ValueError(f"{given} with {x.ndim - 2} kernel axes.")
    if channels_first:
        w = jnp.moveaxis(w, (0, 1), (-1, -2))
    inputs, outputs = x.shape[-1], w.shape[-2] * groups if is_swapped else w.shape[-1]
    if inputs % groups or outputs % groups:
        raise ValueError(
            f"{inputs} input and {outputs} output channels do not divide into {groups} groups."
        )
    if (w.shape[-1] if is_swapped else w.shape[-2] * groups) != inputs:
        wanted = f"in = {inputs}" if is_swapped else f"in / groups = {inputs // groups}"
        raise ValueError(f"{given} with {wanted}, since x has {inputs} channels.")
    return w


def conv(
    x: ArrayLike,
    w: ArrayLike,
    b: ArrayLike | None = None,
    *,
    strides: int | Sequence[int] = 1,
    padding: str | int | Sequence[Any] = "VALID",
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    activation: str = "identity",
    negative_slope: float = 0.01,
    frequency: float = 1.0,
    algorithm: str | Sequence[str] = "auto",
    channels_first: bool = False,
) -> Array:
    """Cross-correlation: ``y[p] = activation(sum_t x[p * strides + t * dilation] @ w[t] + b)``.

    Args:
        x: ``[batch, *spatial, channels]``, with one to three spatial axes.
        w: ``[*kernel, in / groups, out]``. It is rounded to ``x``'s type.
        b: ``[out]``; zeros if omitted.
        padding: ``"VALID"``, ``"SAME"``, ``"SAME_LOWER"``, an integer, or a ``(low, high)`` pair
            for each axis. Negative padding crops.
        algorithm: ``"auto"`` (by the shapes alone), ``"implicit_gemm"``, ``"gemm"``, ``"direct"``,
            ``"winograd"`` (3 x 3, stride 1), ``"fft"`` or ``"xla"``; or a triple of them, for the
            forward pass, the data gradient and the filter gradient.
        channels_first: ``x`` is ``[batch, channels, *spatial]`` and ``w`` is
            ``[out, in / groups, *kernel]``, as in PyTorch.
    """
    x, groups = as_images(x, channels_first), static_integer("groups", groups)
    w = as_factor(as_filter(w, x, groups, channels_first), x.dtype)
    windows = windows_over(x.shape[1:-1], w.shape[:-2], strides, padding, dilation)
    problem = Problem(windows, x.shape[-1], w.shape[-1], groups)
    epilogue = with_coefficient(activation, negative_slope, frequency)
    op = Conv(*epilogue, problem=problem, algorithms=as_algorithms(algorithm, problem))
    y = op(x=x, w=w, bias=per_feature("b", b, w.shape[-1], x.dtype))["y"]
    return in_layout(y, channels_first)
