"""The compiled parts of `fit`. Each takes many batches, which saves a call from Python for each."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ..._nn.forward import forward
from ..objective import Apply, mean_loss
from ..state import TrainState
from ..step import train_step
from .feed import Batches

# A GPU idles for some microseconds between the rounds of a loop, so a round takes several steps.
_STEPS_A_ROUND = 4


def _over(
    batches: Batches, step: Callable[..., Any], state: Any, numbers: int, unroll: int = 1
) -> tuple[Any, Array]:
    """Repeats ``state, values = step(state, *batch)``. Gives ``[batches, numbers]`` of values."""

    def one(index: Array, carry: tuple[Any, Array]) -> tuple[Any, Array]:
        state, values = step(carry[0], *batches.at(index))
        return state, carry[1].at[index].set(jnp.array(values, float))

    count = batches.size if batches.used is None else batches.used
    first = state, jnp.zeros((batches.size, numbers), float)
    return jax.lax.fori_loop(0, count, one, first, unroll=unroll if batches.used is None else None)


@functools.partial(jax.jit, static_argnames=("loss", "apply"), donate_argnums=0)
def train_batches(
    state: TrainState, batches: Batches, *, loss: Any, apply: Apply | None
) -> tuple[TrainState, Array]:
    """Also returns each batch's loss and its weight."""

    def step(state: TrainState, x: Any, targets: Any, weights: Any) -> tuple[TrainState, Any]:
        state, value = train_step(state, x, targets, loss=loss, weights=weights, apply=apply)
        return state, (value, len(jax.tree.leaves(x)[0]) if weights is None else weights.sum())

    # An `apply` may be slow to compile, and its steps are long enough.
    return _over(batches, step, state, 2, 1 if apply else _STEPS_A_ROUND)


def outputs_of(params: Any, key: Array | None, x: Any, apply: Apply | None) -> Any:
    return forward(params, x) if apply is None else apply(params, x, key, False)[0]


@functools.partial(jax.jit, static_argnames=("loss", "apply", "classifies"))
def evaluate(
    state: TrainState, batches: Batches, *, loss: Any, apply: Apply | None, classifies: bool
) -> Array:
    """Each batch's rows, its loss and, if it `classifies`, its accuracy."""

    def step(_: None, x: Any, targets: Any, weights: None) -> tuple[None, Any]:
        outputs = outputs_of(state.params, state.key, x, apply)
        measured = [len(jax.tree.leaves(x)[0]), mean_loss(loss, outputs, targets)]
        if classifies and loss == "binary_cross_entropy":
            measured.append(jnp.mean((outputs > 0) == (targets > 0.5)))
        elif classifies:
            labels = targets.argmax(-1) if targets.ndim == outputs.ndim else targets
            measured.append(jnp.mean(outputs.argmax(-1) == labels))
        return None, measured

    return _over(batches, step, None, 2 + classifies)[1]
