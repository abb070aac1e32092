"""Maximum and average pooling."""

import dataclasses
import functools
import math
from collections.abc import Collection, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from .._arguments import arithmetic_type, static_flag
from .._ffi import Arrays, Op, Spec, like
from .._ffi.derivatives import pull_back
from ._windows import Windows, as_images, in_layout, per_axis, windows_over


def _places(windows: Windows, axis: int) -> np.ndarray:
    """``[output, window]``: where each tap lies in the input."""
    starts = np.arange(windows.output[axis]) * windows.stride[axis] - windows.padding[axis][0]
    return starts[:, None] + np.arange(windows.window[axis]) * windows.dilation[axis]


@dataclasses.dataclass(frozen=True)
class _Pooling(Op):
    windows: Windows

    @property
    def feature_axes(self) -> int:
        return self.windows.axes + 1

    def attributes(self) -> dict[str, Any]:
        return self.windows.attributes()

    def _shape(self, images: Spec, spatial: tuple[int, ...]) -> tuple[int, ...]:
        return (*self.windows.rows_of(images), *spatial, images.shape[-1])


@dataclasses.dataclass(frozen=True)
class Pool(_Pooling):
    """With the operand `shares`, each window's sum times its share; else its maximum."""

    is_max: bool
    returns_chosen: bool = False

    target = "pool"
    rows = ("x", "y", "chosen")

    @property
    def keeps(self) -> tuple[str, ...]:
        return ("chosen",) if self.is_max else ()

    def results(self, x: Spec, **_: Spec) -> dict[str, Spec]:
        y = Spec(self._shape(x, self.windows.output), x.dtype)
        return (
            {"y": y, "chosen": like(y, arithmetic_type(x.dtype))}
            if self.returns_chosen
            else {"y": y}
        )

    def reference(
        self, x: Array, shares: Array | None = None, chosen: Array | None = None
    ) -> Arrays:
        windows, real = self.windows, arithmetic_type(x.dtype)
        # [*output, taps]: the input point under each tap, and whether there is one.
        point, inside = np.zeros((), int), np.ones((), bool)
        for axis, size in enumerate(windows.input):
            others = [i for i in range(2 * windows.axes) if i % windows.axes != axis]
            place = np.expand_dims(_places(windows, axis), others)
            point = point * size + place.clip(0, size - 1)
            inside = inside & (place >= 0) & (place < size)
        point, inside = point.reshape(*windows.output, -1), inside.reshape(*windows.output, -1, 1)
        flat = x.astype(real).reshape(*windows.rows_of(x), math.prod(windows.input), x.shape[-1])
        taps = jnp.where(inside, jnp.take(flat, point, -2), -jnp.inf if self.is_max else 0)
        if shares is not None:
            return {"y": (taps.sum(-2) * shares[..., None]).astype(x.dtype)}
        if chosen is None:
            chosen = jnp.maximum(taps.argmax(-2), inside.argmax(-2))  # never the padding
        y = jnp.take_along_axis(taps, chosen[..., None, :].astype(int), -2)[..., 0, :]
        return {"y": y.astype(x.dtype), "chosen": chosen.astype(real)}

    def for_gradient(self) -> Op:
        return dataclasses.replace(self, returns_chosen=self.is_max)

    def backward(self, saved: Arrays, cotangents: Arrays, wanted: Collection[str]) -> Arrays:
        if "y" not in cotangents:
            return {"x": jnp.zeros_like(saved["x"])}
        kept = {name: saved.get(name) for name in ("chosen", "shares")}
        return {"x": PoolBackward(self.windows)(dy=cotangents["y"], **kept)["dx"]}


@dataclasses.dataclass(frozen=True)
class PoolBackward(_Pooling):
    target = "pool_backward"
    rows = ("dy", "chosen", "dx")

    def results(self, dy: Spec, **_: Spec) -> dict[str, Spec]:
        return {"dx": Spec(self._shape(dy, self.windows.input), dy.dtype)}

    def reference(self, dy: Array, **given: Array) -> Arrays:
        operands = given | {"x": jnp.zeros(*self.results(like(dy))["dx"])}  # it is linear in x
        return {
            "dx": pull_back(Pool(self.windows, "chosen" in given), operands, {"y": dy}, ["x"])["x"]
        }


def _windows(
    x: Array, window: Any, strides: Any, padding: Any, dilation: Any, ceil_mode: bool
) -> Windows:
    window = per_axis("window", window, x.ndim - 2)
    strides, ceil_mode = window if strides is None else strides, static_flag("ceil_mode", ceil_mode)
    windows = windows_over(x.shape[1:-1], window, strides, padding, dilation, ceil_mode)
    if min(map(min, windows.padding)) < 0:
        raise ValueError(f"padding is {padding!r}, but a pool cannot crop. Slice x first.")
    for axis, size in enumerate(windows.input):
        places = _places(windows, axis)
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
        places = _places(windows, axis)
        counts.append(((places >= -low) & (places < size + high)).sum(1))
    shares = jnp.asarray(1 / functools.reduce(np.multiply.outer, counts), arithmetic_type(x.dtype))
    return in_layout(Pool(windows, is_max=False)(x=x, shares=shares)["y"], channels_first)
