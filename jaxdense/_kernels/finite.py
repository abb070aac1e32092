"""The one flag that decides whether a step is applied."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array

from .._base.arguments import arithmetic_type
from .._primitive import Arrays, Op, Site, Spec
from .parts import list_scratch
from .product import Factors, WeightGradient

_MAX_ARRAYS = 64


@dataclasses.dataclass(frozen=True)
class Finite(Op):
    """Whether all members of the list `array` are finite.

    The first arrays are pairs of factors of weight gradients that will never be stored. No element
    of such a gradient exceeds ``rows * max|a| * max|b|``, so that bound must be finite too.
    """

    exact: tuple[bool, ...]  # for each pair

    target = "finite"

    def attributes(self) -> dict[str, int]:
        return {"pairs": len(self.exact)}

    def results(self, **_: Spec) -> dict[str, Spec]:
        return {"finite": Spec((), jnp.bool_)}

    def reference(self, array: list[Array]) -> Arrays:
        largest = [jnp.abs(a).max(initial=0).astype(arithmetic_type(a.dtype)) for a in array]
        bounds = [
            largest[2 * i] * largest[2 * i + 1] * math.prod(array[2 * i].shape[:-1])
            for i in range(len(self.exact))
        ]
        flags = [jnp.isfinite(a).all() for a in (*array, *bounds)]
        return {"finite": jnp.stack(flags).all()}

    def _with_stored_gradients(self, array: list[Array]) -> Arrays:
        gradients = [
            WeightGradient(arithmetic_type(a.dtype), exact)(a=a, b=b)["y"]
            for a, b, exact in zip(array[::2], array[1::2], self.exact, strict=False)
        ]
        return Finite(())(array=[*gradients, *array[2 * len(self.exact) :]])

    def expansion(self, site: Site, **_: Spec) -> Callable[..., Arrays] | None:
        # Across devices the update stores these gradients anyway, and XLA forms each only once.
        return self._with_stored_gradients if site.devices > 1 and self.exact else None

    def scratch(self, site: Site, array: list[Spec]) -> Spec:
        return list_scratch(site, array)


def all_finite(products: Sequence[Factors], arrays: Sequence[Array]) -> Array:
    """Whether the arrays are finite, and the products would be."""
    flags = []
    for real in (jnp.float32, jnp.float64):
        pairs = [pair for pair in products if arithmetic_type(pair.a.dtype) == real]
        members = [factor for pair in pairs for factor in (pair.a, pair.b)]
        members += [a for a in arrays if arithmetic_type(a.dtype) == real and 0 not in a.shape]
        for first in range(0, len(members), _MAX_ARRAYS):
            exact = tuple(pair.exact for pair in pairs[first // 2 :][: _MAX_ARRAYS // 2])
            flags.append(Finite(exact)(array=members[first:][:_MAX_ARRAYS])["finite"])
    return functools.reduce(jnp.logical_and, flags) if flags else jnp.asarray(True)
