"""Maximum and average pooling."""

import dataclasses
import math
from collections.abc import Collection
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._base.arguments import arithmetic_type
from .._primitive import Arrays, Op, Spec, like
from .._primitive.derivatives import pull_back
from .windows import Windows


def places_of_taps(windows: Windows, axis: int) -> np.ndarray:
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
            place = np.expand_dims(places_of_taps(windows, axis), tuple(others))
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
        forward = Pool(self.windows, "chosen" in given).reference
        return {"dx": pull_back(forward, operands, {"x": operands["x"]}, {"y": dy})["x"]}
