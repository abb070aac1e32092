"""Encodings of coordinates: sines and cosines, and a multiresolution hash grid."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._primitive import Arrays, Op, Site, Spec, Substitute, like
from .._primitive.derivatives import pull_back

# As in ffi/ops/frequencies/op.h and ffi/ops/hash_grid/op.h.
MAX_FREQUENCIES, MAX_LEVELS, MAX_DIMENSIONS = 64, 128, 4
_PRIMES = 1, 2654435761, 805459861, 3674653429
# The 64-bit sums that one launch adds to on a GPU. They must stay in its second-level cache.
_SUMS_AT_ONCE = 1 << 20


def _along_last(values: Any, like: Array) -> Array:
    return jnp.expand_dims(jnp.asarray(values, like.dtype), range(like.ndim - 1))


@dataclasses.dataclass(frozen=True)
class Waves(Op):
    """For each coordinate, then each ``f < count``: ``sin(2^f pi x)`` and ``cos(2^f pi x)``."""

    count: int
    dtype: Any

    target = "frequencies"
    rows = ("x", "y")

    def results(self, x: Spec) -> dict[str, Spec]:
        return {"y": Spec((*x.shape[:-1], 2 * self.count * x.shape[-1]), self.dtype)}

    def reference(self, x: Array) -> Arrays:
        half_turns = x[..., None] * _along_last(2.0 ** np.arange(self.count), x[..., None])
        angles = (half_turns - 2 * jnp.round(half_turns / 2)) * math.pi  # only pi is rounded
        y = jnp.stack([jnp.sin(angles), jnp.cos(angles)], -1)
        return {"y": y.reshape(self.results(like(x))["y"].shape).astype(self.dtype)}

    def backward(self, saved: Arrays, cotangents: Arrays, wanted: Collection[str]) -> Arrays:
        return {"x": WavesBackward(self)(**saved, dy=cotangents["y"])["dx"]}


@dataclasses.dataclass(frozen=True)
class WavesBackward(Op):
    forward: Waves

    target = "frequencies"
    rows = ("x", "dy", "dx")

    def results(self, x: Spec, dy: Spec) -> dict[str, Spec]:
        return {"dx": like(x)}

    def reference(self, x: Array, dy: Array) -> Arrays:
        return {"dx": pull_back(self.forward.reference, {"x": x}, {"x": x}, {"y": dy})["x"]}


class Level(NamedTuple):
    scale: float  # a float32
    side: int  # 0 if the level is hashed
    size: int


@functools.cache
def grid_levels(
    dimensions: int, count: int, log2_size: int, base_resolution: int, per_level_scale: float
) -> tuple[Level, ...]:
    levels = []
    for level in range(count):
        if math.log2(base_resolution) + level * math.log2(per_level_scale) >= 30:
            raise ValueError(
                f"level {level} would have 2**30 or more cells along an axis. "
                "Lower levels, base_resolution or per_level_scale."
            )
        scale = float(np.float32(base_resolution * per_level_scale**level - 1))
        side = math.ceil(scale) + 1
        size = min(-(-(side**dimensions) // 8) * 8, 2**log2_size)
        levels.append(Level(scale, side if side**dimensions <= size else 0, size))
    return tuple(levels)


def _upper_half(values: Array) -> Array:
    """So few digits that its product with another such number is exact."""
    info = jnp.finfo(values.dtype)
    return jax.lax.stop_gradient(jax.lax.reduce_precision(values, info.nexp, info.nmant // 2))


def _cells(x: Array, scales: Array) -> tuple[Array, Array]:
    """The whole part and the fraction of ``scales * x + 0.5``, whose product is never rounded."""
    nearby, high_x, high_scales = jnp.floor(scales * x + 0.5), _upper_half(x), _upper_half(scales)
    low_x, low_scales = x - high_x, scales - high_scales
    rest = high_scales * high_x - nearby + high_scales * low_x + low_scales * high_x
    rest = rest + low_scales * low_x + 0.5
    cells = nearby.astype(jnp.int32) + jnp.floor(rest).astype(jnp.int32)
    cells = jnp.where(jnp.abs(nearby) < 2**30, cells, 0)
    return jax.lax.bitcast_convert_type(cells, jnp.uint32), rest - jnp.floor(rest)


@dataclasses.dataclass(frozen=True)
class Lookup(Op):
    """Each level's interpolation of `table` at x. ``ffi/ops/hash_grid/cell.h`` is its twin."""

    levels: tuple[Level, ...]
    features: int
    smoothstep: bool
    dtype: Any

    target = "hash_grid"
    rows = ("x", "y")

    def attributes(self) -> dict[str, Any]:
        bits = ((int(np.float32(scale).view(np.uint32)), *rest) for scale, *rest in self.levels)
        return super().attributes() | {"levels": tuple(itertools.chain(*bits))}

    def results(self, x: Spec, table: Spec) -> dict[str, Spec]:
        return {"y": Spec((*x.shape[:-1], len(self.levels) * self.features), self.dtype)}

    def _corners(self, x: Array) -> Iterator[tuple[Array, Array]]:
        """Each corner's entries and weights, ``[..., levels]``."""
        scales, sides, sizes = zip(*self.levels, strict=True)
        axes = [x[..., d, None] for d in range(x.shape[-1])]
        cells, shares = zip(
            *(_cells(axis, _along_last(scales, axis)) for axis in axes), strict=True
        )
        if self.smoothstep:
            shares = tuple(f * f * (3 - 2 * f) for f in shares)

        def by_level(values: Any) -> Array:
            return _along_last(np.array(values, np.uint32), cells[0])

        steps = [
            by_level([side**d if side else _PRIMES[d] for side in sides]) for d in range(len(axes))
        ]
        for corner in itertools.product((0, 1), repeat=len(axes)):
            terms = [(cells[d] + up) * steps[d] for d, up in enumerate(corner)]
            index = jnp.where(by_level(sides), sum(terms), functools.reduce(jnp.bitwise_xor, terms))
            weight: Any = math.prod(
                f if up else 1 - f for f, up in zip(shares, corner, strict=True)
            )
            yield by_level(np.cumsum(sizes) - sizes) + index % by_level(sizes), weight

    def reference(self, x: Array, table: Array) -> Arrays:
        entries, weights = (jnp.stack(each) for each in zip(*self._corners(x), strict=True))
        y = (weights[..., None] * table[entries]).sum(0)
        return {"y": y.reshape(self.results(like(x), like(table))["y"].shape).astype(self.dtype)}

    def backward(self, saved: Arrays, cotangents: Arrays, wanted: Collection[str]) -> Arrays:
        dy, gradients = cotangents["y"], {}
        if "x" in wanted:
            gradients["x"] = LookupBackward(self)(**saved, dy=dy)["dx"]
        if "table" in wanted:
            gradients["table"] = LookupBackward(self)(x=saved["x"], dy=dy)["dtable"]
        return gradients


@dataclasses.dataclass(frozen=True)
class LookupBackward(Op):
    """The gradient of x if it is given the `table`, and else that of the table."""

    forward: Lookup

    target = "hash_grid_backward"
    rows = ("x", "dy", "dx")

    def results(self, x: Spec, table: Spec | None = None, **_: Spec) -> dict[str, Spec]:
        entries = sum(level.size for level in self.forward.levels)
        return (
            {"dx": like(x)}
            if table
            else {"dtable": Spec((entries, self.forward.features), x.dtype)}
        )

    def reference(self, x: Array, dy: Array, table: Array | None = None, **_: Array) -> Arrays:
        name = "table" if table is None else "x"
        if table is None:
            table = jnp.zeros_like(x, shape=self.results(like(x))["dtable"].shape)
        operands = {"x": x, "table": table}
        found = pull_back(self.forward.reference, operands, {name: operands[name]}, {"y": dy})
        return {f"d{name}": found[name]}

    def expansion(self, site: Site, **operands: Spec) -> Substitute:
        """A GPU's fixed point takes its unit from the `largest` gradient."""
        if site.kernels == "cpu" or operands.keys() & {"table", "largest"}:
            return None
        return lambda x, dy: self(
            x=x, dy=dy, largest=jnp.where(jnp.isfinite(dy), jnp.abs(dy), 0).max().astype(x.dtype)
        )

    def scratch(self, site: Site, **operands: Spec) -> Spec | None:
        if "largest" not in operands:
            return None
        sizes = [level.size * self.forward.features for level in self.forward.levels]
        return Spec((2, max(*sizes, min(sum(sizes), _SUMS_AT_ONCE)), 2), np.uint32)
