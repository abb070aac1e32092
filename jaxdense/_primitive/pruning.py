"""Lets a forward pass keep results on the chance that its backward pass can use them.

A backward pass chooses by its cotangent, which is not known before. ``jax.jit`` then removes dead
code, and with it the kept results that were not chosen.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.core import JaxprEqn, Literal
from jax.interpreters.partial_eval import DynamicJaxprTracer, dce_rules
from jax.sharding import AxisType

from .._base.arguments import is_traced
from .op import one_group, primitive
from .trees import by_path


def hides_cotangents(operand: Array) -> bool:
    """Whether the backward pass of an op on it would not recognise a constant cotangent.

    A ``jit`` or ``scan`` inside a ``grad`` has its backward pass recorded on its own. On an
    explicit mesh and in ``shard_map``, JAX passes the constant through a cast.
    """
    kinds = set(jax.typeof(operand).sharding.mesh.axis_types)
    return isinstance(operand, DynamicJaxprTracer) or not kinds <= {AxisType.Auto}


def is_known_one(scalar: Any) -> bool:
    """Whether it is the constant 1, with which ``jax.grad`` begins."""
    if isinstance(scalar, DynamicJaxprTracer) and isinstance(scalar.val, Literal):
        scalar = scalar.val.val
    return not is_traced(scalar) and bool(jax.device_get(scalar) == 1)


def _prune(are_read: Sequence[bool], *rest: Any) -> tuple[list[bool], JaxprEqn | None]:
    call = rest[-1]  # in JAX 0.12, flags for mutable operands come before it
    if not any(are_read):
        return [False] * len(call.invars), None
    op, tree, groups = (call.params[name] for name in ("op", "tree", "groups"))
    if op.keeps and not all(are_read):
        operands = one_group(tree.unflatten(each.aval for each in call.invars), groups)
        results = dict(zip(by_path(op.results(**operands)), call.outvars, strict=True))
        lean = op.keeping_only({path[0] for path in itertools.compress(results, are_read)})
        if lean != op:
            left = [results[path] for path in by_path(lean.results(**operands))]
            call = call.replace(outvars=left, params=call.params | {"op": lean})
    return [True] * len(call.invars), call


dce_rules[primitive] = _prune
