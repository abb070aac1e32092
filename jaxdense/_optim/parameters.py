"""Which optimiser, if any, each leaf of a model belongs to, and the moments that it starts with."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .._kernels.update import MAX_PARAMETERS
from .._nn.layer import Role, is_layer
from .moments import Layout
from .native import NativeRule
from .optax_rule import OptaxRule
from .optimizers import Optimizer
from .protocol import Parameter, Rule


def _bare_role(leaf: Any) -> Role:
    if not hasattr(leaf, "dtype") and not isinstance(leaf, float):
        return Role.STATISTIC
    if not jnp.issubdtype(jnp.result_type(leaf), jnp.floating):
        return Role.STATISTIC
    return Role.WEIGHT if jnp.ndim(leaf) >= 2 else Role.BIAS


def _roles(params: Any) -> list[tuple[Role, bool]]:
    roles: list[tuple[Role, bool]] = []
    for node in jax.tree.leaves(params, is_leaf=is_layer):
        roles += (
            [(r, False) for r in node._roles()] if is_layer(node) else [(_bare_role(node), True)]
        )
    return roles


def _children(node: Any) -> tuple[list[Any], Any]:
    children, structure = jax.tree.flatten(node, is_leaf=lambda child: child is not node)
    # A list of optimisers serves for a tuple of blocks.
    return children, len(node) if isinstance(node, list | tuple) else structure


def _spread(name: str, prefix: Any, params: Any) -> list[tuple[Rule | None, Any, int]]:
    """The rule, part and place of each leaf of `params`, from a prefix tree of rules."""
    if prefix is None or isinstance(prefix, Rule):
        return [(prefix, params, place) for place in range(len(jax.tree.leaves(params)))]
    (own, own_form), (parts, form) = _children(prefix), _children(params)
    if own_form != form:
        came, expected = (f"{f} entries" if isinstance(f, int) else f for f in (own_form, form))
        raise ValueError(f"{name} has {came}, but the parameters there have {expected}.")
    return [each for pair in zip(own, parts, strict=True) for each in _spread(name, *pair)]


def parameters_of(params: Any, rules: Any, norm_rules: Any) -> list[Parameter]:
    """The leaves in their order."""
    columns = zip(
        jax.tree_util.tree_leaves_with_path(params),
        _roles(params),
        _spread("optimizer", rules, params),
        _spread("norm_optimizer", norm_rules, params),
        strict=True,
    )
    return [
        Parameter(
            path,
            value,
            role,
            is_bare,
            *(for_norm if role is Role.NORM and own[0] and for_norm[0] else own),
        )
        for (path, value), (role, is_bare), own, for_norm in columns
    ]


def by_rule(leaves: Sequence[Parameter]) -> dict[Rule, dict[int, Parameter]]:
    """The leaves that each rule trains, by their positions."""
    trained: dict[Rule, dict[int, Parameter]] = {leaf.rule: {} for leaf in leaves if leaf.rule}
    for position, leaf in enumerate(leaves):
        if leaf.rule and leaf.is_trained:
            trained[leaf.rule][position] = leaf
    return trained


def map_rules(function: Callable[..., Any], rules: Any, *others: Any) -> Any:
    return jax.tree.map(function, rules, *others, is_leaf=lambda node: isinstance(node, Rule))


def as_rules(name: str, optimizers: Any) -> Any:
    """A prefix tree of optimisers, with a rule for each."""

    def as_rule(node: Any) -> Rule:
        if isinstance(node, Optimizer | Rule):
            return node if isinstance(node, Rule) else NativeRule.of(node)
        if hasattr(node, "init") and hasattr(node, "update"):
            return OptaxRule.of(node)
        raise TypeError(
            f"{name} holds a {type(node).__name__}, expected jd.SGD, jd.Adam, None, or an Optax "
            "transformation such as optax.lion(1e-4)."
        )

    return jax.tree.map(
        as_rule,
        optimizers,
        is_leaf=lambda node: isinstance(node, Optimizer) or hasattr(node, "init"),
    )


def zero_moments(parameter: Parameter) -> Array | None:
    count = parameter.rule.moment_count if parameter.rule and parameter.is_trained else 0
    # Stacking, unlike a new array, keeps the parameter's sharding.
    return jnp.stack([jnp.zeros_like(parameter.value)] * count) if count else None


def with_average(parameter: Parameter, moments: Array | None) -> Array | None:
    """The moments, followed by a running average that starts as the parameter."""
    if moments is None:
        return parameter.value[None].copy() if parameter.is_trained else None
    return jnp.concatenate([moments, parameter.value[None]])


def layout_for(leaves: Sequence[Parameter]) -> Layout:
    """Vectors that take their step in one call."""

    def can_join(leaf: Parameter) -> bool:
        if leaf.is_bare or leaf.rule is None or not leaf.is_trained or leaf.value.ndim != 1:
            return False
        return leaf.rule.moment_count > 0 and not any(jax.typeof(leaf.value).sharding.spec)

    kinds = {p: (leaf.rule, leaf.value.dtype) for p, leaf in enumerate(leaves) if can_join(leaf)}
    alike = [p for p, kind in kinds.items() if kind == kinds[min(kinds)]]
    return tuple((p, leaves[p].value.size) for p in alike[:MAX_PARAMETERS])


def trainable_mask(params: Any) -> Any:
    """A tree like ``params`` for ``optax.masked``: false on running statistics and on integers."""
    flags = [role is not Role.STATISTIC for role, _ in _roles(params)]
    return jax.tree.unflatten(jax.tree.structure(params), flags)
