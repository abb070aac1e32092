"""Derivatives of any order.

The tangent of an op is another op, `Tangent`, which the reference defines. Reverse mode transposes
it into the op's native `backward`, so the tangent itself is never computed. Without a `backward`
it becomes `Cotangent`, again defined by the reference. Both are ops, so they nest.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters import ad

from .abstract import sharded_like
from .backend import use_backend
from .batching import over_groups
from .op import Op, bind, one_group, primitive, row_paths
from .trees import Path, by_path, in_form_of, paths_of


def _inexact(tree: Any) -> dict[Path, Any]:
    return {path: a for path, a in by_path(tree).items() if jnp.issubdtype(a.dtype, jnp.floating)}


def _moved(operands: Any, moving: Any) -> Any:
    """The operands with the leaves of `moving`, which has their form and None for the rest."""
    return in_form_of(operands, by_path(operands) | by_path(moving))


@dataclasses.dataclass(frozen=True)
class _Derivative(Op):
    """Its operand `primals` holds the base's operands."""

    base: Op

    @property
    def rows(self) -> tuple[Path, ...]:
        roles = (("primals",), ("tangents",), ("kept",), ("cotangents",), ())
        return tuple(role + path for role in roles for path in row_paths(self.base))

    @property
    def feature_axes(self) -> int:
        return self.base.feature_axes

    @property
    def numbers_rows(self) -> bool:
        return self.base.numbers_rows


@dataclasses.dataclass(frozen=True)
class Tangent(_Derivative):
    """The tangents of the base's floating results. `kept` only waits for the transposition."""

    def results(self, primals: Any, **_: Any) -> Any:
        results = self.base.results(**primals)
        return in_form_of(results, _inexact(results))

    def reference(self, primals: Any, tangents: Any, kept: Any) -> Any:
        moving = in_form_of(tangents, by_path(primals))
        _, results = jax.jvp(
            lambda values: self.base.reference(**_moved(primals, values)), [moving], [tangents]
        )
        return in_form_of(self.results(one_group(primals, 0)), by_path(results))


@dataclasses.dataclass(frozen=True)
class Cotangent(_Derivative):
    """The gradients of the base's `wanted` operands, in the form of its operands."""

    wanted: tuple[Path, ...]

    def results(self, primals: Any, **_: Any) -> Any:
        specs = by_path(primals)
        return in_form_of(primals, {path: specs[path] for path in self.wanted})

    def reference(self, primals: Any, cotangents: Any) -> Any:
        moving = in_form_of(self.results(one_group(primals, 0)), by_path(primals))
        return pull_back(self.base.reference, primals, moving, cotangents)


def pull_back(function: Callable[..., Any], operands: Any, moving: Any, cotangents: Any) -> Any:
    """The gradients of `moving`, a part of the operands, from those of a part of the results."""

    def given_results(values: Any) -> Any:
        return in_form_of(cotangents, by_path(function(**_moved(operands, values))))

    return jax.vjp(given_results, moving)[1](cotangents)[0]


def _jvp(
    primals: Sequence[Array],
    tangents: Sequence[Any],
    *,
    op: Op,
    tree: Any,
    groups: int,
    backend: str,
) -> tuple[list[Array], list[Any]]:
    operands = tree.unflatten(primals)
    inexact, own = _inexact(operands), op.results(**one_group(operands, groups))
    moving = tree.unflatten(
        tangent if type(tangent) is not ad.Zero and path in inexact else None
        for path, tangent in zip(paths_of(tree), tangents, strict=True)
    )
    if composition := op.composition:
        with use_backend(backend):
            both = jax.jvp(
                lambda values: over_groups(composition, _moved(operands, values), groups),
                [in_form_of(moving, by_path(operands))],
                [moving],
            )
        values, changes = (jax.tree.leaves(in_form_of(own, by_path(each))) for each in both)
        return values, changes

    results = bind(op.for_gradient(), operands, groups=groups, backend=backend)
    known = {}
    if jax.tree.leaves(moving) and _inexact(own):
        kept = {name: results[name] for name in op.keeps}
        given = {"primals": operands, "tangents": moving, "kept": kept}
        known = by_path(bind(Tangent(op), given, groups=groups, backend=backend))
    outputs = by_path(in_form_of(own, by_path(results)))
    return list(outputs.values()), [
        sharded_like(known[path], jax.typeof(output))
        if path in known
        else ad.Zero(jax.typeof(output).to_tangent_aval())
        for path, output in outputs.items()
    ]


def _gradients(op: Op, operands: Any, kept: Any, cotangents: Any, wanted: list[Path]) -> Any:
    """One group's gradients, from the op's kernels if it has them."""
    cotangents = {name: given for name, given in cotangents.items() if jax.tree.leaves(given)}
    names = list(dict.fromkeys(path[0] for path in wanted))
    native = op.backward(operands | kept, cotangents, names) if set(op.keeps) <= set(kept) else None
    return native or Cotangent(op, tuple(wanted))(primals=operands, cotangents=cotangents)


def _transpose(
    cotangents: Sequence[Any], *arrays: Any, op: Op, tree: Any, groups: int, backend: str
) -> list[Array | None]:
    operands = dict(zip(paths_of(tree), arrays, strict=True))
    linear = {path: a.aval for path, a in operands.items() if ad.is_undefined_primal(a)}
    results = op.results(**one_group(tree.unflatten((operands | linear).values()), groups))
    given = jax.tree.unflatten(
        jax.tree.structure(results),
        [None if type(cotangent) is ad.Zero else cotangent for cotangent in cotangents],
    )
    if not jax.tree.leaves(given):
        return [None] * len(arrays)
    # If the op itself is linear, any point will do.
    zeros = {
        path: None if isinstance(op, Tangent) else ad.instantiate_zeros(ad.Zero(aval))
        for path, aval in linear.items()
    }

    def of_one_group(known: Any, given: Any) -> Any:
        if not isinstance(op, Tangent):
            return _gradients(op, known, {}, given, list(linear))
        wanted = [path[1:] for path in linear]
        return {"tangents": _gradients(op.base, known["primals"], known["kept"], given, wanted)}

    with use_backend(backend):
        known = tree.unflatten((operands | zeros).values())
        gradients = by_path(over_groups(of_one_group, {"known": known, "given": given}, groups))

    def fitted(gradient: Array, aval: Any) -> Array:
        shared = [axis for axis in range(groups) if aval.shape[axis] != gradient.shape[axis]]
        return sharded_like(gradient.sum(shared, keepdims=True) if shared else gradient, aval)

    return [fitted(gradients[path], linear[path]) if path in linear else None for path in operands]


ad.primitive_jvps[primitive] = _jvp
ad.primitive_transposes[primitive] = _transpose
