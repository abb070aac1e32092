"""Maximum and average pooling."""

import dataclasses
import functools
import math
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._base.arguments import arithmetic_type
from .._primitive import Arrays, Keeping, Op, Site, Spec, Substitute, like
from .._primitive.derivatives import pull_back
from .windows import Windows

# In plain JAX each tap is a term of its own, and many compile slowly.
_PLAIN_TAPS = 32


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

    @property
    def _has_few_taps(self) -> bool:
        return math.prod(self.windows.window) <= _PLAIN_TAPS

    def _per_axis(self, images: Array, spatial: Sequence[Any], others: Any) -> list[Any]:
        return [others] * (images.ndim - self.feature_axes) + [*spatial, others]

    def _padded(self, images: Array, margins: Sequence[tuple[int, int, int]]) -> Array:
        """Before, after and between the points of each spatial axis. Negative margins crop."""
        config = self._per_axis(images, margins, (0, 0, 0))
        return jax.lax.pad(images, jnp.zeros((), images.dtype), config)

    def _reach(self) -> list[tuple[int, int]]:
        """The padding that the windows cover. After the input it is negative if they stop short."""
        windows = self.windows
        first, last = (
            self._margins((0,) * windows.axes),
            self._margins([n - 1 for n in windows.window]),
        )
        return [(-before, -after) for (before, _), (_, after) in zip(first, last, strict=True)]

    def _window_sums(self, x: Array) -> Array:
        windows, of = self.windows, functools.partial(self._per_axis, x)
        geometry = of(windows.window, 1), of(windows.stride, 1), of(self._reach(), (0, 0))
        return jax.lax.reduce_window(x, 0.0, jax.lax.add, *geometry, None, of(windows.dilation, 1))

    def _margins(self, tap: Sequence[int]) -> list[tuple[int, int]]:
        """For each axis, the input points before this tap's first place, and after its last."""
        places = (places_of_taps(self.windows, axis)[:, i] for axis, i in enumerate(tap))
        return [
            (int(own[0]), size - 1 - int(own[-1]))
            for own, size in zip(places, self.windows.input, strict=True)
        ]

    def _shape(self, images: Spec, spatial: tuple[int, ...]) -> tuple[int, ...]:
        return (*self.windows.rows_of(images), *spatial, images.shape[-1])


@dataclasses.dataclass(frozen=True)
class Pool(_Pooling, Keeping):
    """With the operand `shares`, each window's sum times its share; else its maximum."""

    is_max: bool

    target = "pool"
    rows = ("x", "y", "chosen")

    @property
    def keeps(self) -> tuple[str, ...]:
        return ("chosen",) if self.is_max else ()

    def results(self, x: Spec, **_: Spec) -> dict[str, Spec]:
        y = Spec(self._shape(x, self.windows.output), x.dtype)
        return (
            {"y": y, "chosen": like(y, arithmetic_type(x.dtype))} if self.returns_kept else {"y": y}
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

    def plain(self, site: Site, **operands: Spec) -> Substitute:
        """Without the reference's gathers, XLA makes one pass of it."""
        return self._average if not self.is_max else self._largest if self._has_few_taps else None

    def _average(self, x: Array, shares: Array) -> Arrays:
        sums = self._window_sums(x.astype(shares.dtype))
        return {"y": (sums * jnp.broadcast_to(shares[..., None], sums.shape)).astype(x.dtype)}

    def _largest(self, x: Array) -> Arrays:
        def under(tap: tuple[int, ...], images: Array) -> Array:
            reach = self._padded(images, [(-low, -high, 0) for low, high in self._margins(tap)])
            strides = self._per_axis(x, self.windows.stride, 1)
            return jax.lax.slice(reach, [0] * x.ndim, reach.shape, strides)

        y, chosen = jnp.array(-jnp.inf, x.dtype), jnp.zeros((), arithmetic_type(x.dtype))
        taps = list(enumerate(np.ndindex(self.windows.window)))
        for number, tap in reversed(taps):  # so that the first of equals wins
            value = under(tap, x)
            wins = under(tap, jnp.ones(x.shape, bool)) & ((value >= y) | jnp.isnan(value))
            y, chosen = jnp.where(wins, value, y), jnp.where(wins, number, chosen)
        return {"y": y, "chosen": chosen}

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

    def plain(self, site: Site, **operands: Spec) -> Substitute:
        if "shares" in operands:
            return self._spread
        return self._to_chosen if self._has_few_taps else None

    def _spread(self, dy: Array, shares: Array) -> Arrays:
        terms = dy.astype(shares.dtype) * jnp.broadcast_to(shares[..., None], dy.shape)
        windows, first = self.windows, dy.ndim - self.feature_axes
        if windows.window == windows.stride == windows.extent:  # no point is in two windows
            for axis, size in enumerate(windows.window, first):
                terms = jnp.repeat(terms, size, axis)
            dx = self._padded(terms, [(-before, -after, 0) for before, after in self._reach()])
        else:
            x = jax.ShapeDtypeStruct(self._shape(like(dy), windows.input), terms.dtype)
            (dx,) = jax.linear_transpose(self._window_sums, x)(terms)
        return {"dx": dx.astype(dy.dtype)}

    def _to_chosen(self, dy: Array, chosen: Array) -> Arrays:
        def term(number: int, tap: tuple[int, ...]) -> Array:
            ends = zip(self._margins(tap), self.windows.stride, strict=True)
            own = jnp.where(chosen == number, dy.astype(chosen.dtype), 0)
            return self._padded(own, [(*margins, stride - 1) for margins, stride in ends])

        terms = (term(*each) for each in enumerate(np.ndindex(self.windows.window)))
        return {"dx": jnp.asarray(sum(terms), dy.dtype)}
