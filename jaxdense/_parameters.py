"""Which optimiser, if any, each leaf of a model belongs to."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from ._layer import Role, is_layer
from ._optimizers import Rule


@dataclasses.dataclass(frozen=True)
class Parameter:
    path: Any
    value: Any
    role: Role
    is_bare: bool  # not part of a block or an RNN
    rule: Rule | None  # None if the leaf is frozen

    @property
    def name(self) -> str:
        return "params" + jax.tree_util.keystr(self.path)

    @property
    def is_trained(self) -> bool:
        return self.rule is not None and self.role is not Role.STATISTIC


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


def _spread(name: str, prefix: Any, params: Any) -> list[Rule | None]:
    """One rule for each leaf of `params`, from a prefix tree of them."""
    if prefix is None or isinstance(prefix, Rule):
        return [prefix] * len(jax.tree.leaves(params))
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
        Parameter(path, value, role, is_bare, own and ((role is Role.NORM and for_norm) or own))
        for (path, value), (role, is_bare), own, for_norm in columns
    ]


def trainable_mask(params: Any) -> Any:
    """A tree like ``params`` for ``optax.masked``: false on running statistics and on integers."""
    flags = [role is not Role.STATISTIC for role, _ in _roles(params)]
    return jax.tree.unflatten(jax.tree.structure(params), flags)
