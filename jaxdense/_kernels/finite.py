"""The one flag that decides whether a step is applied."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from .._base.arguments import arithmetic_type
from .._primitive import Arrays, Op, Site, Spec, Substitute
from .parts import list_scratch
from .product import Factors, WeightGradient
from .update import Limit

_MAX_ARRAYS = 64


@dataclasses.dataclass(frozen=True)
class Finite(Op):
    """Whether all members of the list `array` are finite, and the gradients below a `Limit`.

    The first arrays are pairs of factors of weight gradients that will never be stored. No element
    of such a gradient exceeds ``rows * max|a| * max|b|``, so that bound stands in for it.
    """

    exact: tuple[bool, ...]  # for each pair
    gradients: int  # so many of the first arrays are gradients or their factors
    moment_count: int  # the limit's

    target = "finite"

    def attributes(self) -> dict[str, int]:
        return super().attributes() | {"pairs": len(self.exact)}

    def results(self, **_: Spec) -> dict[str, Spec]:
        return {"finite": Spec((), jnp.bool_)}

    def reference(self, array: list[Array], **given: Array) -> Arrays:
        limit = Limit(given, self.moment_count).value()
        largest = [jnp.abs(a).max(initial=0).astype(arithmetic_type(a.dtype)) for a in array]
        bounds = [
            largest[2 * i] * largest[2 * i + 1] * math.prod(array[2 * i].shape[:-1])
            for i in range(len(self.exact))
        ]
        bounds += largest[2 * len(self.exact) : self.gradients]
        flags = [jnp.isfinite(a).all() for a in array]
        flags += [bound < limit.astype(bound.dtype) for bound in bounds]
        return {"finite": jnp.stack(flags).all()}

    def _with_stored_gradients(self, array: list[Array], **given: Array) -> Arrays:
        gradients = [
            WeightGradient(arithmetic_type(a.dtype), exact)(a=a, b=b)["y"]
            for a, b, exact in zip(array[::2], array[1::2], self.exact, strict=False)
        ]
        op = Finite((), self.gradients - len(self.exact), self.moment_count)
        return op(array=[*gradients, *array[2 * len(self.exact) :]], **given)

    def expansion(self, site: Site, **_: Spec) -> Substitute:
        # Across devices the update stores these gradients anyway, and XLA forms each only once.
        return self._with_stored_gradients if site.devices > 1 and self.exact else None

    def scratch(self, site: Site, array: list[Spec], **_: Spec) -> Spec:
        return list_scratch(site, array)


def all_finite(gradients: Sequence[Any], limit: Limit, others: Sequence[Array]) -> Array:
    """Whether the gradients, which may be `Factors`, are below the limit, and the others finite."""

    def of_type(real: Any, arrays: Sequence[Array]) -> list[Array]:
        return [a for a in arrays if arithmetic_type(a.dtype) == real and 0 not in a.shape]

    products = [g for g in gradients if isinstance(g, Factors)]
    stored, flags = [g for g in gradients if not isinstance(g, Factors)], []
    for real in (jnp.float32, jnp.float64):
        pairs = [pair for pair in products if arithmetic_type(pair.a.dtype) == real]
        limited = [factor for pair in pairs for factor in (pair.a, pair.b)] + of_type(real, stored)
        members = limited + of_type(real, others)
        for first in range(0, len(members), _MAX_ARRAYS):
            exact = tuple(pair.exact for pair in pairs[first // 2 :][: _MAX_ARRAYS // 2])
            op = Finite(exact, len(limited[first:][:_MAX_ARRAYS]), limit.moment_count)
            flags.append(op(array=members[first:][:_MAX_ARRAYS], **limit.operands)["finite"])
    return functools.reduce(jnp.logical_and, flags) if flags else jnp.asarray(True)
