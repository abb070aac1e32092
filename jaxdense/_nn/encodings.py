"""`Frequencies` and `HashGrid`: layers that turn a few coordinates into many features."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from .._base.arguments import (
    arithmetic_type,
    as_key,
    floating_type,
    one_of,
    static_integer,
    static_number,
)
from .._kernels import encodings, stages
from .basic import TYPES, BasicLayer, Shape, layer_class, option, options_type
from .layer import Role

FrequenciesOptions = options_type(__name__, "FrequenciesOptions", ("dimensions", "count", *TYPES))


def _count_up_to(name: str, most: float) -> Any:
    return functools.partial(static_integer, name, high=most)


class _Encoding(BasicLayer):
    dimensions = option("dimensions")

    @property
    def in_features(self) -> int:
        return self.dimensions

    def _typed_stages(self, training: bool) -> Sequence[stages.Stage]:
        """Coordinates would lose too many digits in 16 bits, so they are not cast."""
        return self._stages(training)

    def _usual(self) -> dict[str, Any]:
        return self._defaults() | {"dimensions": self.dimensions}


@layer_class
class Frequencies(_Encoding):
    """For each coordinate, then each ``f < count``: ``sin(2**f pi x)`` and ``cos(2**f pi x)``.

    It maps ``[..., dimensions]`` to ``[..., 2 * count * dimensions]``, and has no leaves. Make one
    with `create`.
    """

    _Options = FrequenciesOptions
    _CHECKS: ClassVar = {
        "dimensions": functools.partial(static_integer, "dimensions"),
        "count": _count_up_to("count", encodings.MAX_FREQUENCIES),
    }

    count = option("count")

    @classmethod
    def create(
        cls, dimensions: int, count: int, *, dtype: DTypeLike | None = None
    ) -> "Frequencies":
        """An encoding with ``count`` octaves, of which there may be 64.

        Args:
            dtype: the result's type. By default it is float32, or float64 for such an ``x``.
        """
        return cls._assemble({}, cls._Options(dimensions, count, dtype, None)._asdict())

    @classmethod
    def _types(cls, options: Mapping[str, Any], current: Any = None) -> dict[str, Any]:
        dtype = None if options["dtype"] is None else floating_type("dtype", options["dtype"])
        return {"dtype": dtype, "param_dtype": None}

    @property
    def out_features(self) -> int:
        return 2 * self.count * self.dimensions

    def _encoded(self, x: Array) -> Array:
        real = arithmetic_type(x.dtype if self.dtype is None else self.dtype)
        op = encodings.Waves(self.count, real if self.dtype is None else self.dtype)
        return op(x=x.astype(real))["y"]

    def _stages(self, training: bool) -> Sequence[stages.Stage]:
        return [stages.Function(self._encoded, self.dtype, self.out_features)]


_GRID_CHECKS = {
    "dimensions": _count_up_to("dimensions", encodings.MAX_DIMENSIONS),
    "levels": _count_up_to("levels", encodings.MAX_LEVELS),
    "features": _count_up_to("features", 1 << 16),
    "log2_size": _count_up_to("log2_size", 30),
    "base_resolution": functools.partial(static_integer, "base_resolution"),
    "per_level_scale": lambda value: static_number("per_level_scale", value, 1),
    "interpolation": lambda value: one_of("interpolation", value, ("linear", "smoothstep")),
}
GridOptions = options_type(__name__, "GridOptions", (*_GRID_CHECKS, *TYPES))


def _levels_of(options: Mapping[str, Any]) -> tuple[encodings.Level, ...]:
    names = "dimensions", "levels", "log2_size", "base_resolution", "per_level_scale"
    return encodings.grid_levels(*(options[name] for name in names))


def _table_shape(options: Mapping[str, Any]) -> Shape:
    if (entries := sum(level.size for level in _levels_of(options))) >= 2**31:
        raise ValueError(f"the table would have {entries:,} entries. Lower levels or log2_size.")
    return entries, options["features"]


@layer_class
class HashGrid(_Encoding):
    """A multiresolution hash encoding, as tiny-cuda-nn defines it. Make one with `create`.

    It maps ``[..., dimensions]`` in ``[0, 1]`` to ``[..., levels * features]``. Other coordinates
    read other entries of the table, and a NaN gives NaN. Its one leaf, ``table``
    ``[entries, features]``, is never decayed, and its gradient repeats to the bit.

    Level ``l`` has ``scale = base_resolution * per_level_scale**l - 1`` as a float32,
    ``side = ceil(scale) + 1``, and ``size = min(side**dimensions, 2**log2_size)`` entries, with the
    first of those rounded up to a multiple of 8. It interpolates between the corners ``c`` of the
    cell that holds ``scale * x + 0.5``. If all corners fit, a corner's entry is
    ``sum(c[d] * side**d) % size``. Otherwise it is the XOR of ``c[d] * prime[d]``, ``% size``, with
    the primes 1, 2654435761, 805459861 and 3674653429. Both are in uint32. The levels follow each
    other in ``table`` and in the result.
    """

    table: Array

    _LEAVES: ClassVar = {"table": (Role.TABLE, 0)}
    _CHECKS, _Options = _GRID_CHECKS, GridOptions

    levels = option("levels")
    features = option("features")
    log2_size = option("log2_size")
    base_resolution = option("base_resolution")
    per_level_scale = option("per_level_scale")
    interpolation = option("interpolation")

    @classmethod
    def create(
        cls,
        key: Array,
        dimensions: int,
        *,
        levels: int = 16,
        features: int = 2,
        log2_size: int = 19,
        base_resolution: int = 16,
        per_level_scale: float = 2.0,
        interpolation: str = "linear",
        dtype: DTypeLike = jnp.float32,
        param_dtype: DTypeLike | None = None,
    ) -> "HashGrid":
        """A grid whose table is uniform within 1e-4.

        Args:
            dimensions: 1 to 4.
            interpolation: a corner's weight along each axis is the fraction ``f`` (``"linear"``) or
                ``f**2 * (3 - 2 * f)`` (``"smoothstep"``).
            dtype: the result's type. Coordinates and weights have at least float32.
        """
        sizes = dimensions, levels, features, log2_size, base_resolution, per_level_scale
        options = cls._checked(cls._Options(*sizes, interpolation, dtype, param_dtype)._asdict())
        real = arithmetic_type(options["param_dtype"])
        table = jax.random.uniform(as_key("key", key), _table_shape(options), real, -1e-4, 1e-4)
        return cls._assemble({"table": table}, options)

    @classmethod
    def _shapes(cls, first: Shape, options: Mapping[str, Any]) -> dict[str, Shape]:
        if first[-2:] != (shape := _table_shape(options)):
            raise ValueError(f"table has shape {first}, expected {shape} for these options.")
        return {"table": first}

    @property
    def out_features(self) -> int:
        return self.levels * self.features

    def _encoded(self, x: Array, table: Array) -> Array:
        levels, smooths = _levels_of(self._options._asdict()), self.interpolation == "smoothstep"
        op = encodings.Lookup(levels, self.features, smooths, self.dtype)
        return op(x=x.astype(table.dtype), table=table)["y"]

    def _stages(self, training: bool) -> Sequence[stages.Stage]:
        return [stages.Function(self._encoded, self.dtype, self.out_features, self.table)]
