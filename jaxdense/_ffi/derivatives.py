"""Derivatives of any order.

The tangent of an op is another op, `Tangent`, which the reference defines. Reverse mode transposes
it into the op's native `backward`, so the tangent itself is never computed. Without a `backward`
it becomes `Cotangent`, again defined by the reference. Both are ops, so they nest.
"""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters import ad

from .abstract import sharded_like
from .backend import use_backend
from .batching import over_groups
from .op import Arrays, Op, Spec, bind, like, one_group, primitive


def _is_inexact(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.floating)


@dataclasses.dataclass(frozen=True)
class _Derivative(Op):
    base: Op

    @property
    def order(self) -> int:
        return self.base.order + 1 if isinstance(self.base, _Derivative) else 1

    def label(self, role: str, name: str) -> str:
        """The name of a derivative, or of a kept result, beside the base's own names."""
        return f"{role}{self.order}.{name}"

    def part(self, role: str, arrays: dict[str, Any]) -> dict[str, Any]:
        prefix = self.label(role, "")
        return {k.removeprefix(prefix): v for k, v in arrays.items() if k.startswith(prefix)}

    def primals(self, arrays: dict[str, Any]) -> dict[str, Any]:
        prefixes = (self.label("d", ""), self.label("kept", ""))
        return {name: array for name, array in arrays.items() if not name.startswith(prefixes)}

    @property
    def rows(self) -> tuple[str, ...]:
        own = (self.label(role, name) for role in ("d", "kept") for name in self.base.rows)
        return (*self.base.rows, *own)

    @property
    def feature_axes(self) -> int:
        return self.base.feature_axes

    @property
    def numbers_rows(self) -> bool:
        return self.base.numbers_rows


@dataclasses.dataclass(frozen=True)
class Tangent(_Derivative):
    """The tangents of the base's floating results, under the same names."""

    def results(self, **operands: Spec) -> dict[str, Spec]:
        results = self.base.results(**self.primals(operands))
        return {name: spec for name, spec in results.items() if _is_inexact(spec)}

    def reference(self, **operands: Array) -> Arrays:
        primals, tangents = self.primals(operands), self.part("d", operands)
        moving = {name: primals[name] for name in tangents}
        _, results = jax.jvp(lambda v: self.base.reference(**primals | v), [moving], [tangents])
        return {name: results[name] for name in self.results(**one_group(operands, 0))}


@dataclasses.dataclass(frozen=True)
class Cotangent(_Derivative):
    """The gradients of the base's `wanted` operands."""

    wanted: tuple[str, ...]

    def results(self, **operands: Spec) -> dict[str, Spec]:
        return {self.label("d", name): like(operands[name]) for name in self.wanted}

    def reference(self, **operands: Array) -> Arrays:
        cotangents = self.part("d", operands)
        gradients = pull_back(self.base, self.primals(operands), cotangents, self.wanted)
        return {self.label("d", name): gradients[name] for name in self.wanted}


def pull_back(op: Op, operands: Arrays, cotangents: Arrays, wanted: Collection[str]) -> Arrays:
    """The gradients of the `wanted` operands, from the op's reference."""

    def given_results(moving: Arrays) -> Arrays:
        results = op.reference(**operands | moving)
        return {name: results[name] for name in cotangents}

    return jax.vjp(given_results, {name: operands[name] for name in wanted})[1](cotangents)[0]


def _zero_tangent(array: Array) -> ad.Zero:
    return ad.Zero(jax.typeof(array).to_tangent_aval())


def _jvp(
    primals: Sequence[Array],
    tangents: Sequence[Any],
    *,
    op: Op,
    names: tuple[str, ...],
    groups: int,
    backend: str,
) -> tuple[list[Array], list[Any]]:
    operands = dict(zip(names, primals, strict=True))
    moving = {
        name: tangent
        for name, tangent in zip(names, tangents, strict=True)
        if type(tangent) is not ad.Zero and _is_inexact(operands[name])
    }
    own = op.results(**one_group(operands, groups))
    if composition := op.composition:
        with use_backend(backend):
            results, changes = jax.jvp(
                lambda values: over_groups(composition, operands | values, groups),
                [{name: operands[name] for name in moving}],
                [moving],
            )
        return [results[name] for name in own], [changes[name] for name in own]

    results = bind(op.for_gradient(), operands, groups=groups, backend=backend)
    changes = {}
    if moving and any(map(_is_inexact, own.values())):
        tangent = Tangent(op)
        operands |= {tangent.label("kept", name): results[name] for name in op.keeps}
        operands |= {tangent.label("d", name): change for name, change in moving.items()}
        changes = bind(tangent, operands, groups=groups, backend=backend)
    return [results[name] for name in own], [
        sharded_like(changes[name], jax.typeof(results[name]))
        if name in changes
        else _zero_tangent(results[name])
        for name in own
    ]


def _gradients(op: Op, saved: Arrays, kept: Arrays, given: Arrays, wanted: list[str]) -> Arrays:
    """One group's gradients, from the op's kernels if it has them."""
    gradients = op.backward(saved | kept, given, wanted) if set(op.keeps) <= set(kept) else None
    if gradients is not None:
        return {name: gradients[name] for name in wanted}
    cotangent = Cotangent(op, tuple(wanted))
    labelled = {cotangent.label("d", name): array for name, array in given.items()}
    return cotangent.part("d", cotangent(**saved, **labelled))


def _transpose(
    cotangents: Sequence[Any],
    *arrays: Any,
    op: Op,
    names: tuple[str, ...],
    groups: int,
    backend: str,
) -> list[Array | None]:
    operands = dict(zip(names, arrays, strict=True))
    linear = {name: a.aval for name, a in operands.items() if ad.is_undefined_primal(a)}
    shapes = {name: linear.get(name, array) for name, array in operands.items()}
    results = op.results(**one_group(shapes, groups))
    given = {
        f"ct.{name}": cotangent
        for name, cotangent in zip(results, cotangents, strict=True)
        if type(cotangent) is not ad.Zero
    }
    if not given:
        return [None] * len(names)
    known = {name: array for name, array in operands.items() if name not in linear}
    if not isinstance(op, Tangent):  # the op itself is linear, so any point will do
        known |= {name: ad.instantiate_zeros(ad.Zero(aval)) for name, aval in linear.items()}

    def of_one_group(**group: Array) -> Arrays:
        own = {name.removeprefix("ct."): group.pop(name) for name in given}
        if not isinstance(op, Tangent):
            return _gradients(op, group, {}, own, list(linear))
        wanted = list(op.part("d", linear))
        gradients = _gradients(op.base, op.primals(group), op.part("kept", group), own, wanted)
        return {op.label("d", name): gradient for name, gradient in gradients.items()}

    with use_backend(backend):
        gradients = over_groups(of_one_group, known | given, groups)

    def fitted(gradient: Array, aval: Any) -> Array:
        shared = [axis for axis in range(groups) if aval.shape[axis] != gradient.shape[axis]]
        return sharded_like(gradient.sum(shared, keepdims=True) if shared else gradient, aval)

    return [fitted(gradients[name], linear[name]) if name in linear else None for name in names]


ad.primitive_jvps[primitive] = _jvp
ad.primitive_transposes[primitive] = _transpose
