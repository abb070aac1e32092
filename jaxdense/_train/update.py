"""Applies gradients to a state: one flag for the whole step, then updates in place."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._base.arguments import as_floating
from .._base.misses import missing
from .._kernels.counters import Count
from .._kernels.finite import all_finite
from .._kernels.normalize import rounded
from .._kernels.product import Factors
from .._kernels.update import Limit, safe_sqrt
from .._nn.layer import Role
from .._optim.parameters import by_rule
from .._optim.protocol import Gradients, Parameter, Step
from .state import (
    GOOD_STEPS,
    TrainState,
    as_state,
    is_dynamic,
    moments_of,
    parameters,
    updates_of,
    with_rules,
)

GOOD_STEPS_TO_DOUBLE = 2000
# Far above what float16 can use, and far from overflowing float32.
LARGEST_DYNAMIC_SCALE = 2.0**64
_LOW_TYPES = (jnp.bfloat16, jnp.float16)

# For each rule, its schedule's rate for this step, or None if it has no schedule.
Rates = tuple[Array | None, ...]


def scheduled_rates(state: TrainState) -> Rates:
    updates = updates_of(state, state.step, state.skipped)
    return tuple(rule.scheduled_rate(updates) for rule in by_rule(parameters(state)))


def gradient_limit(state: TrainState, rates: Rates, loss_scale: Array | None) -> Limit:
    """The least of the optimisers' limits."""
    limits = [
        rule.gradient_limit(dtype, rate, state.lr_scale, loss_scale)
        for (rule, own), rate in zip(by_rule(parameters(state)).items(), rates, strict=True)
        for dtype in dict.fromkeys(leaf.value.dtype for leaf in own.values())
    ]
    if len(limits) != 1:
        limits = [
            Limit({"limit": jnp.array([each.value() for each in limits] or [1], float).min()})
        ]
    return limits[0]._replace(operands=lax.stop_gradient(limits[0].operands))


def matching_leaves(name: str, tree: Any, leaves: Sequence[Parameter]) -> list[Any]:
    given = jax.tree.leaves(tree)
    if len(given) != len(leaves):
        raise ValueError(f"{name} has {len(given)} leaves, expected state.params' {len(leaves)}.")
    for (path, array), leaf in zip(jax.tree_util.tree_leaves_with_path(tree), leaves, strict=True):
        if path != leaf.path or jnp.shape(array) != leaf.value.shape:
            raise ValueError(
                f"{name}{jax.tree_util.keystr(path)} has shape {jnp.shape(array)}, "
                f"expected that of {leaf.name}, {leaf.value.shape}."
            )
    return given


def _unrounded(new: Array, master: Array, gradient: Any) -> Array:
    """`new`, unless it is only a cast of a trained array. Small steps would be lost in that."""
    if new.dtype != master.dtype:
        return jnp.where(new == rounded(master, new.dtype), master, new.astype(master.dtype))
    casts = [(new == rounded(master, t).astype(new.dtype)).all() for t in _LOW_TYPES]
    is_trained = isinstance(gradient, Factors) or (gradient != 0).any()
    return jnp.where(jnp.stack(casts).any() & is_trained, master, new)


def _new_statistics(
    leaves: Sequence[Parameter], params: Any, gradients: Gradients
) -> dict[int, Array]:
    """The leaves that the forward pass may have changed. A bare array may be a statistic too."""
    return {
        p: _unrounded(jnp.asarray(new), leaf.value, gradients[p])
        if p in gradients and jnp.issubdtype(jnp.result_type(new), jnp.floating)
        else jnp.asarray(new, leaf.value.dtype)
        for p, (leaf, new) in enumerate(zip(leaves, jax.tree.leaves(params), strict=True))
        if (leaf.role is Role.STATISTIC or leaf.is_bare)
        and leaf.rule is not None
        and new is not leaf.value
    }


def _with_values(own: dict[int, Parameter], values: dict[int, Array]) -> dict[int, Parameter]:
    return {
        p: dataclasses.replace(leaf, value=values.get(p, leaf.value)) for p, leaf in own.items()
    }


def _counted(state: TrainState, finite: Array) -> dict[str, Any]:
    counted = Count()(step=state.step, skipped=state.skipped, finite=finite)
    counters = {"step": counted["new_step"], "skipped": counted["new_skipped"]}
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


@missing("update")
def take_step(
    state: TrainState,
    leaves: Sequence[Parameter],
    gradients: Gradients,
    params: Any,
    rates: Rates,
    loss_scale: Array | None = None,
) -> TrainState:
    """The next state. `params` has the new statistics; `gradients` still carry `loss_scale`."""
    statistics = _new_statistics(leaves, params, gradients)
    floating = [a for a in statistics.values() if jnp.issubdtype(a.dtype, jnp.floating)]
    # Every update waits for this flag, and so for every reader of its weights. That is also what
    # lets XLA update them without a copy.
    finite = all_finite([*gradients.values()], gradient_limit(state, rates, loss_scale), floating)

    step, skipped, accumulator = state.step, state.skipped, state._accumulator
    if accumulator:
        good = step - skipped
        gradients = accumulator.with_newest(gradients, loss_scale, good)
        step, skipped, loss_scale = updates_of(state, step, skipped), jnp.zeros_like(skipped), None

    trained = by_rule(leaves)
    clip_scale = None
    if state.clip_norm is not None:
        squares = sum(
            rule.squares(own, gradients, loss_scale) for rule, own in trained.items() if own
        )
        norm = safe_sqrt(jnp.asarray(squares, float))
        is_short = norm <= state.clip_norm
        clip_scale = jnp.where(is_short, 1, state.clip_norm) / jnp.where(is_short, 1, norm)
        finite &= jnp.isfinite(norm) & (state.clip_norm >= 0)

    steps = {
        rule: Step(finite, step, skipped, loss_scale, clip_scale, state.lr_scale, rate, state._ema)
        for (rule, own), rate in zip(trained.items(), rates, strict=True)
        if own
    }
    prepared = {}
    for rule, own_step in steps.items():
        own = _with_values(trained[rule], statistics)
        prepared[rule], is_finite = rule.prepared(own, gradients, own_step)
        finite = finite if is_finite is True else finite & is_finite

    applies = finite
    if accumulator:
        applies &= accumulator.is_full(good)
        accumulator = accumulator.after(gradients, finite, good)
    values = {p: leaf.value for p, leaf in enumerate(leaves)}
    values |= {p: jnp.where(finite, new, values[p]) for p, new in statistics.items()}
    frozen = {p: leaf.value for p, leaf in enumerate(leaves) if not leaf.is_trained}
    moments = moments_of(state).in_types_of(list(values.values()))
    moments, rules = moments.averaged(frozen, state._ema, applies), {}
    for rule, own_step in steps.items():
        stepped, moments, rules[rule] = rule.apply(
            _with_values(trained[rule], values),
            prepared[rule],
            moments,
            own_step._replace(finite=applies),
        )
        values |= stepped
    return dataclasses.replace(
        with_rules(state, rules),
        params=jax.tree.unflatten(jax.tree.structure(state.params), values.values()),
        _moments=moments.arrays,
        _accumulator=accumulator,
        **_counted(state, finite),
    )


def update(state: TrainState, grads: Any, *, params: Any = None) -> TrainState:
    """One optimiser step.

    In order: add ``l1 * sign(w) + 2 * l2 * w``; clamp to ``clip_value``; scale to ``clip_norm``;
    step; subtract ``learning_rate * weight_decay * w``. If a gradient, a new statistic or the rate
    is not finite, or so large that the step would overflow, nothing changes but the counters and a
    dynamic loss scale.

    Args:
        grads: unscaled, in the form of ``state.params``.
        params: ``state.params`` with new running statistics, as `forward_train` returns them.
    """
    leaves = parameters(as_state(state))
    given = matching_leaves("grads", grads, leaves)
    if params is not None:
        matching_leaves("params", params, leaves)
    gradients: Gradients = {
        position: as_floating("each of grads", given[position]).astype(leaf.value.dtype)
        for position, leaf in enumerate(leaves)
        if leaf.is_trained
    }
    params = state.params if params is None else params
    return take_step(state, leaves, gradients, params, scheduled_rates(state))
