"""The compiled parts of `fit`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .._forward import forward
from .._state import TrainState
from .._training import Apply, mean_loss, train_step


@functools.partial(jax.jit, static_argnames=("loss", "apply"), donate_argnums=0)
def train_batches(
    state: TrainState, batches: Any, count: int, *, loss: Any, apply: Apply | None
) -> tuple[TrainState, Array]:
    """Steps on the first `count` of the stacked batches, which saves a call from Python for each.

    Also returns the weighted sum of the finite losses, and the sum of their weights.
    """

    def step(index: Array, carry: tuple[TrainState, Array]) -> tuple[TrainState, Array]:
        x, targets, weights = jax.tree.map(lambda stacked: stacked[index], batches)
        state, value = train_step(carry[0], x, targets, loss=loss, weights=weights, apply=apply)
        weight = len(jax.tree.leaves(x)[0]) if weights is None else weights.sum()
        terms = jnp.stack([value.astype(jnp.float32), 1]) * jnp.float32(weight)
        return state, carry[1] + jnp.where(jnp.isfinite(value), terms, 0)

    return jax.lax.fori_loop(0, count, step, (state, jnp.zeros(2, jnp.float32)))


def predict(state: TrainState, x: Any, apply: Apply | None) -> Any:
    return (
        forward(state.params, x) if apply is None else apply(state.params, x, state.key, False)[0]
    )


@functools.partial(jax.jit, static_argnames=("loss", "apply", "classifies"))
def evaluate(
    state: TrainState, x: Any, targets: Any, *, loss: Any, apply: Apply | None, classifies: bool
) -> dict[str, Array]:
    outputs = predict(state, x, apply)
    measured = {"val_loss": mean_loss(loss, outputs, targets)}
    if classifies and loss == "binary_cross_entropy":
        measured["val_accuracy"] = jnp.mean((outputs > 0) == (targets > 0.5))
    elif classifies:
        labels = targets.argmax(-1) if targets.ndim == outputs.ndim else targets
        measured["val_accuracy"] = jnp.mean(outputs.argmax(-1) == labels)
    return measured
