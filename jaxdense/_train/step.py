"""`train_step`."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from .._base.misses import missing
from .._nn.chain import Chain
from ..ops._loss import Loss, counted
from . import gpu_step
from .gradients import step_by_gradients
from .objective import Apply, LossFunction, Objective, checked_loss
from .state import TrainState, as_state
from .update import scheduled_rates


def train_step(
    state: TrainState,
    x: Any,
    targets: Any,
    *,
    loss: str | Loss | LossFunction,
    weights: ArrayLike | None = None,
    apply: Apply | None = None,
) -> tuple[TrainState, Array]:
    """Forward pass, mean loss, gradients and `update`.

    Dropout and ``apply`` get the key ``fold_in(state.key, state.step)``.

    Jit it with the state donated, so that the parameters are updated in place. It is fastest with
    blocks and a kind of `loss`: on one GPU that is about one launch for each layer and direction.

    Args:
        x: ``[..., in]``, or whatever ``apply`` takes.
        targets: as for `loss`.
        loss: a kind of `loss`, a `Loss`, or a function ``(outputs, targets) -> scalar``.
        weights: one a row, for a kind or a `Loss`.
        apply: ``(params, x, key, training) -> (outputs, params)``, if ``params`` are not blocks.

    Returns:
        The next state, and the loss before the step.
    """
    loss = checked_loss(as_state(state).params, loss, weights, apply)
    for shape in map(jnp.shape, jax.tree.leaves(x)[:1]):
        if 0 in shape:
            raise ValueError(f"x has shape {shape}, but a step needs at least one row.")
    rates, obstacle = scheduled_rates(state), None
    if apply is None and isinstance(loss, Loss):
        chain = Chain(state.params, training=True)
        x = chain.checked_input(x)
        given = counted(loss, chain.outputs_for(x), targets, weights)
        if not (obstacle := gpu_step.obstacle(state, chain, x, given)):
            return gpu_step.train_step(state, x, given, loss, rates)
    with missing(obstacle):
        return step_by_gradients(state, Objective(x, targets, loss, weights, apply), rates)
