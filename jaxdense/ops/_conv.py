"""`conv`, and the checks of its arguments."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from .._base.arguments import as_floating, one_of, per_feature, static_integer, static_number
from .._kernels.activations import as_activation
from .._kernels.conv.passes import Conv
from .._kernels.conv.problem import ALGORITHMS, PASSES, Problem
from .._kernels.product import as_factor
from .._kernels.windows import as_images, in_layout, windows_over


def _algorithms(algorithm: Any, problem: Problem) -> tuple[str, ...]:
    names = tuple(algorithm) if isinstance(algorithm, list | tuple) else (algorithm,) * len(PASSES)
    if len(names) != len(PASSES):
        raise ValueError(
            f"algorithm is {algorithm!r}, expected one name, or one for each of {PASSES}."
        )
    for name in names:
        if reason := problem.why_not(one_of("algorithm", name, ("auto", *ALGORITHMS))):
            raise ValueError(f"the algorithm {name!r} does not fit: {reason}.")
    return names


def checked_conv(
    x: Any,
    w: Any,
    *,
    strides: Any = 1,
    padding: Any = "VALID",
    dilation: Any = 1,
    groups: int = 1,
    activation: str = "identity",
    negative_slope: float = 0.01,
    algorithm: Any = "auto",
    channels_first: bool = False,
) -> tuple[Conv, Array, Array]:
    """The op, and x and w with their channels last."""
    x = as_images(x, channels_first)
    w = as_floating("w", w)
    groups = static_integer("groups", groups)
    layout = "[out, in / groups, *kernel]" if channels_first else "[*kernel, in / groups, out]"
    given = f"w has shape {w.shape}, expected {layout}"
    if w.ndim != x.ndim or 0 in w.shape:
        raise ValueError(f"{given} with {x.ndim - 2} kernel axes.")
    if channels_first:
        w = jnp.moveaxis(w, (0, 1), (-1, -2))
    inputs, outputs = x.shape[-1], w.shape[-1]
    if inputs % groups or outputs % groups:
        raise ValueError(
            f"{inputs} input and {outputs} output channels do not divide into {groups} groups."
        )
    if w.shape[-2] * groups != inputs:
        raise ValueError(
            f"{given} with in / groups = {inputs // groups}, since x has {inputs} channels."
        )
    problem = Problem(
        windows_over(x.shape[1:-1], w.shape[:-2], strides, padding, dilation),
        inputs,
        outputs,
        groups,
    )
    op = Conv(
        as_activation("activation", activation),
        static_number("negative_slope", negative_slope),
        problem=problem,
        algorithms=_algorithms(algorithm, problem),
    )
    return op, x, as_factor(w, x.dtype)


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
    op, x, w = checked_conv(
        x,
        w,
        strides=strides,
        padding=padding,
        dilation=dilation,
        groups=groups,
        activation=activation,
        negative_slope=negative_slope,
        algorithm=algorithm,
        channels_first=channels_first,
    )
    return in_layout(
        op(x=x, w=w, bias=per_feature("b", b, w.shape[-1], x.dtype))["y"], channels_first
    )
