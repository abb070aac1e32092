"""Differentiates an objective under the loss scale."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .._kernels.product import Factors
from .._optim.protocol import Gradients
from .factors import with_factors
from .objective import Objective
from .state import TrainState, active_loss_scale, as_state, parameters, step_key
from .update import Rates, matching_leaves, take_step


def _scaled(value: Any, scale: Array | None) -> Array:
    if jnp.shape(value) != ():
        raise ValueError(
            f"the loss has shape {jnp.shape(value)}, expected a scalar. Take its mean."
        )
    return value if scale is None else value * scale


def value_and_grad(
    objective: Callable[..., Any], state: TrainState, *args: Any, has_aux: bool = False
) -> tuple[Any, Any]:
    """``jax.value_and_grad(objective)(state.params, *args)``, under the loss scale.

    The scale is applied to the objective, and taken off the gradients.

    Returns:
        ``(value, grads)``, or ``((value, aux), grads)`` with ``has_aux``.
    """
    scale = active_loss_scale(as_state(state))

    def scaled(params: Any) -> tuple[Array, Any]:
        result = objective(params, *args)
        if has_aux != (isinstance(result, tuple | list) and len(result) == 2):
            expected = "a pair (value, aux)" if has_aux else "a scalar, or has_aux=True"
            raise TypeError(f"objective returned a {type(result).__name__}, expected {expected}.")
        return _scaled(result[0] if has_aux else result, scale), result

    grads, result = jax.grad(scaled, has_aux=True, allow_int=True)(state.params)
    if scale is None:
        return result, grads
    return result, jax.tree.map(
        lambda g: g if g.dtype == jax.dtypes.float0 else (g / scale).astype(g.dtype), grads
    )


def step_by_gradients(
    state: TrainState, objective: Objective, rates: Rates
) -> tuple[TrainState, Array]:
    """The next state and the loss, for any model, optimiser and device."""
    leaves, structure = parameters(state), jax.tree.structure(state.params)
    scale = active_loss_scale(state)

    def scaled(trained: dict[int, Array]) -> tuple[Array, Any]:
        given = [trained.get(position, leaf.value) for position, leaf in enumerate(leaves)]
        value, params = objective(jax.tree.unflatten(structure, given), lambda: step_key(state))
        returned = matching_leaves("the params that apply returned", params, leaves)
        changed = {p: new for p, new in enumerate(returned) if new is not given[p]}
        return _scaled(value, scale), (value, changed)

    trained = {position: leaf.value for position, leaf in enumerate(leaves) if leaf.is_trained}
    result, pull_back, (value, changed) = jax.vjp(scaled, trained, has_aux=True)

    def backward() -> Gradients:
        return pull_back(jnp.ones_like(result))[0]

    # The global clip and the accumulator need each gradient, and outside `jit` no code is dead.
    if state.clip_norm is None and not state._accumulator and isinstance(result, jax.core.Tracer):
        gradients = with_factors(backward)
    else:
        gradients = backward()
    for position, gradient in gradients.items():
        rule = leaves[position].rule
        if isinstance(gradient, Factors) and not (rule and rule.takes_factors):
            gradients[position] = gradient.gradient
    params = [changed.get(position, leaf.value) for position, leaf in enumerate(leaves)]
    return take_step(state, leaves, gradients, params, rates, scale), value
