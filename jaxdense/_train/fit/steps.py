"""The compiled parts of `fit`. Each takes many batches, which saves a call from Python for each."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ..._nn.forward import forward
from ...ops._loss import Loss, counted, weighed
from ..objective import Apply, mean_loss
from ..state import TrainState
from ..step import train_step
from .feed import Batches

Metrics = tuple[tuple[str, Callable[[Any, Any], Any]], ...]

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


def _ballast(state: TrainState) -> Array:
    """Work that XLA can count, so that the host is free to read the next batches.

    On a CPU, a program of under 1,000 operations holds up its caller, and ours count as none.
    """
    return jnp.arange(2048) + state.step


def _shares(loss: Any, outputs: Any, targets: Any, weights: Array | None) -> tuple[Any, Any]:
    """The rows' weights in the mean loss, and in a metric. None stands for equal ones."""
    if not isinstance(loss, Loss):
        return weights, weights
    operands = counted(loss, outputs, targets, weights)
    return weighed(loss, outputs, operands)[2], operands.get("weights")


def _total(weights: Array | None, x: Any) -> Any:
    return len(jax.tree.leaves(x)[0]) if weights is None else weights.sum()


@functools.partial(jax.jit, static_argnames=("loss", "apply"), donate_argnums=0)
def train_batches(
    state: TrainState, batches: Batches, *, loss: Any, apply: Apply | None
) -> tuple[TrainState, Array, Array | None]:
    """Also returns each batch's loss and its weight, and `_ballast`."""

    def step(state: TrainState, x: Any, targets: Any, weights: Any) -> tuple[TrainState, Any]:
        state, value = train_step(state, x, targets, loss=loss, weights=weights, apply=apply)
        if isinstance(loss, Loss) and (loss.class_weights or loss.ignore_label is not None):
            outputs = outputs_of.eval_shape(state.params, state.key, x, apply)
            weights = _shares(loss, outputs, targets, weights)[0]
        return state, (value, _total(weights, x))

    ballast = _ballast(state) if batches.rows is None else None
    # An `apply` may be slow to compile, and its steps are long enough.
    return *_over(batches, step, state, 2, 1 if apply else _STEPS_A_ROUND), ballast


@functools.partial(jax.jit, static_argnames="apply")
def outputs_of(params: Any, key: Array | None, x: Any, apply: Apply | None) -> Any:
    return forward(params, x) if apply is None else apply(params, x, key, False)[0]


def accuracy(outputs: Array, targets: Array) -> Array:
    return outputs.argmax(-1) == (targets.argmax(-1) if targets.ndim == outputs.ndim else targets)


def binary_accuracy(outputs: Array, targets: Array) -> Array:
    return (outputs > 0) == (targets > 0.5)


def _mean_of(name: str, values: Any, rows: int, weights: Array | None) -> Array:
    expected = (rows,) if weights is None else weights.shape
    if jnp.shape(values)[: len(expected)] != expected:
        raise ValueError(
            f"the metric {name!r} gave shape {jnp.shape(values)}, expected one value a row, "
            f"{expected}."
        )
    of_rows = jnp.asarray(values, float).reshape(*expected, -1).mean(-1)
    if weights is None:
        return of_rows.mean()
    total = weights.sum()
    return jnp.where(weights == 0, 0, of_rows * weights).sum() / jnp.where(total == 0, 1, total)


@functools.partial(jax.jit, static_argnames=("loss", "apply", "metrics"))
def evaluate(
    state: TrainState, batches: Batches, *, loss: Any, apply: Apply | None, metrics: Metrics
) -> Array:
    """Each batch's weights in the loss and in the metrics, its loss and its metrics."""

    def step(_: None, x: Any, targets: Any, weights: Array | None) -> tuple[None, Any]:
        outputs, rows = outputs_of(state.params, state.key, x, apply), len(jax.tree.leaves(x)[0])
        value = mean_loss(loss, outputs, targets, weights)
        shares = _shares(loss, outputs, targets, weights)
        means = [
            _mean_of(name, metric(outputs, targets), rows, shares[1]) for name, metric in metrics
        ]
        return None, [*(_total(each, x) for each in shares), value, *means]

    return _over(batches, step, None, 3 + len(metrics))[1]
