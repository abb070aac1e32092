"""Applies gradients to a state: one flag for the whole step, then updates in place."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ._ffi import numbered
from ._layer import Role
from ._moments import packed
from ._optimizers import Rule
from ._parameters import Parameter
from ._state import GOOD_STEPS, TrainState, is_dynamic, moments_by_leaf, parameters
from .ops._factors import Factors
from .ops._finite import all_finite
from .ops._update import MAX_PARAMETERS, GradientNorm, ProductUpdate, Update, safe_sqrt

GOOD_STEPS_TO_DOUBLE = 2000
# Far above what float16 can use, and far from overflowing float32.
LARGEST_DYNAMIC_SCALE = 2.0**64

# By the position of the leaf among the parameters.
Gradients = dict[int, Array | Factors]
# For each of `rules_of`, its schedule's rate for this step, or None if it has no schedule.
Rates = tuple[Array | None, ...]


def rules_of(leaves: Sequence[Parameter]) -> list[Rule]:
    return list(dict.fromkeys(leaf.rule for leaf in leaves if leaf.rule is not None))


def scheduled_rates(state: TrainState) -> Rates:
    rules = rules_of(parameters(state))
    return tuple(rule.scheduled_rate(state.step, state.skipped) for rule in rules)


def step_key(state: TrainState) -> Array | None:
    key = state.key
    return None if key is None else jax.random.fold_in(key, state.step)


@dataclasses.dataclass(frozen=True)
class _Batch:
    """Parameters that take their step in one call."""

    rule: Rule
    positions: list[int]
    decayed: int


def _batches(leaves: Sequence[Parameter], positions: Sequence[int]) -> Iterator[_Batch]:
    alike: dict[Any, list[int]] = {}
    for position in positions:
        alike.setdefault((leaves[position].rule, leaves[position].value.dtype), []).append(position)
    for (rule, _), members in alike.items():
        for first in range(0, len(members), MAX_PARAMETERS):
            chosen = members[first : first + MAX_PARAMETERS]
            decayed = sum(1 << i for i, p in enumerate(chosen) if leaves[p].role is Role.WEIGHT)
            yield _Batch(rule, chosen, decayed)


def _new_statistics(leaves: Sequence[Parameter], params: Any) -> dict[int, Array]:
    """The leaves that the forward pass may have changed. A bare array may be a statistic too."""
    return {
        position: jnp.asarray(new, leaf.value.dtype)
        for position, (leaf, new) in enumerate(zip(leaves, jax.tree.leaves(params), strict=True))
        if (leaf.role is Role.STATISTIC or leaf.is_bare)
        and leaf.rule is not None
        and new is not leaf.value
    }


def _clip_scale(
    state: TrainState,
    leaves: Sequence[Parameter],
    gradients: dict[int, Array],
    loss_scale: Array | None,
) -> Array | None:
    if state.clip_norm is None or not gradients:
        return None
    squares = (
        GradientNorm(batch.decayed)(
            **numbered([{"gradient": gradients[p], "w": leaves[p].value} for p in batch.positions]),
            settings=batch.rule.settings,
            loss_scale=loss_scale,
        )["squares"]
        for batch in _batches(leaves, list(gradients))
    )
    return state.clip_norm / jnp.maximum(safe_sqrt(jnp.asarray(sum(squares))), state.clip_norm)


def _counted(state: TrainState, finite: Array) -> dict[str, Any]:
    counters = {"step": state.step + 1, "skipped": state.skipped + ~finite}
    if not is_dynamic(state):
        return counters
    good_steps = state._progress[GOOD_STEPS] + 1
    doubles = good_steps >= GOOD_STEPS_TO_DOUBLE
    scale = state.loss_scale * jnp.where(finite, jnp.where(doubles, 2, 1), 0.5)
    return counters | {
        "loss_scale": jnp.clip(scale, 1, LARGEST_DYNAMIC_SCALE).astype(jnp.float32),
        "_progress": state._progress.at[GOOD_STEPS].set(
            jnp.where(finite & ~doubles, good_steps, 0)
        ),
    }


def take_step(
    state: TrainState,
    leaves: Sequence[Parameter],
    gradients: Gradients,
    params: Any,
    rates: Rates,
    loss_scale: Array | None = None,
) -> TrainState:
    """The next state. `params` has the new statistics; `gradients` still carry `loss_scale`."""
    statistics = _new_statistics(leaves, params)
    products = {p: g for p, g in gradients.items() if isinstance(g, Factors)}
    stored = {p: g for p, g in gradients.items() if not isinstance(g, Factors) and g.size}
    floating = [a for a in statistics.values() if jnp.issubdtype(a.dtype, jnp.floating)]
    # Every update waits for this flag, and so for every reader of its weights. That is also what
    # lets XLA update them without a copy.
    finite = all_finite(list(products.values()), [*stored.values(), *floating])

    values = [leaf.value for leaf in leaves]
    moments = [
        m if m is None else m.astype(v.dtype)
        for m, v in zip(moments_by_leaf(state), values, strict=True)
    ]
    for position, statistic in statistics.items():
        values[position] = jnp.where(finite, statistic, values[position])
    shared = {
        "lr_scale": state.lr_scale,
        "loss_scale": loss_scale,
        "clip_scale": _clip_scale(state, leaves, stored, loss_scale),
        "step": state.step,
        "skipped": state.skipped,
        "finite": finite,
    }
    settings = {
        rule: shared | {"settings": rule.settings, "learning_rate": rate}
        for rule, rate in zip(rules_of(leaves), rates, strict=True)
    }

    for p, factors in products.items():
        rule = leaves[p].rule
        assert rule is not None
        fused = ProductUpdate(rule.moment_count, rule.nesterov, factors.exact)
        new = fused(a=factors.a, b=factors.b, w=values[p], moments=moments[p], **settings[rule])
        values[p], moments[p] = new["new_w"], new.get("new_moments")
    in_pack, new_pack = [position for position, _ in state._layout], None
    for batch in _batches(leaves, sorted(stored, key=lambda p: p not in in_pack)):
        # Unless `replace` has since given its vectors different optimisers, the pack stays whole.
        pack = state._moments[-1] if batch.positions[: len(in_pack)] == in_pack else None
        count = 0 if pack is None else len(in_pack)
        members = [
            {"gradient": stored[p], "w": values[p], "moments": None if i < count else moments[p]}
            for i, p in enumerate(batch.positions)
        ]
        op = Update(batch.rule.moment_count, batch.rule.nesterov, batch.decayed, count)
        pack = pack if pack is None else pack.astype(values[in_pack[0]].dtype)
        new = op(**numbered(members), moments=pack, **settings[batch.rule])
        new_pack = new.get("new_moments", new_pack)
        for i, p in enumerate(batch.positions):
            values[p], moments[p] = new[f"new_w{i}"], new.get(f"new_moments{i}")

    return dataclasses.replace(
        state,
        params=jax.tree.unflatten(jax.tree.structure(state.params), values),
        _moments=packed(moments, state._layout, new_pack),
        **_counted(state, finite),
    )
