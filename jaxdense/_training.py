"""The training step, whole and in its parts."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from . import _stack
from ._arguments import arithmetic_type, as_floating, one_of
from ._ffi import Spec, varying_axes
from ._ffi.varying import in_mesh_order
from ._forward import as_stack, forward_train
from ._fused import step as fused
from ._parameters import Parameter
from ._state import TrainState, active_loss_scale, as_state, parameters
from ._stepping import Gradients, Rates, scheduled_rates, step_key, take_step
from .ops._factors import recording_factors
from .ops._loss import KINDS, Loss, as_mean, checked_targets
from .ops._network import NetworkGradient

Apply = Callable[[Any, Any, Any, bool], tuple[Any, Any]]
LossFunction = Callable[[Any, Any], Array]

_NETWORK_GRADIENTS = {"w": "dw", "b": "dshift", "norm_w": "dscale", "norm_b": "dbias"}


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


def _matching_leaves(name: str, tree: Any, leaves: Sequence[Parameter]) -> list[Any]:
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


def update(state: TrainState, grads: Any, *, params: Any = None) -> TrainState:
    """One optimiser step.

    In order: add ``l1 * sign(w) + 2 * l2 * w``; clamp to ``clip_value``; scale to ``clip_norm``;
    step; subtract ``learning_rate * weight_decay * w``. If a gradient or a new statistic is not
    finite, nothing changes but the counters and a dynamic loss scale.

    Args:
        grads: unscaled, in the form of ``state.params``.
        params: ``state.params`` with new running statistics, as `forward_train` returns them.
    """
    leaves = parameters(as_state(state))
    given = _matching_leaves("grads", grads, leaves)
    if params is not None:
        _matching_leaves("params", params, leaves)
    gradients: Gradients = {
        position: as_floating("each of grads", given[position]).astype(leaf.value.dtype)
        for position, leaf in enumerate(leaves)
        if leaf.is_trained
    }
    params = state.params if params is None else params
    return take_step(state, leaves, gradients, params, scheduled_rates(state))


def check_loss(params: Any, loss: Any, weights: Any, apply: Apply | None) -> None:
    if not callable(loss):
        one_of("loss", loss, KINDS)
    elif weights is not None:
        raise ValueError("weights were given, but loss is a function. Apply them inside it.")
    if apply is None:
        last = as_stack(params, "state.params", " Give apply for a model of your own.")[-1]
        if loss == "binary_cross_entropy" and last.activation == "sigmoid":
            raise ValueError(
                "the last block has the activation 'sigmoid', but losses take logits. "
                "Train with 'identity', and apply the sigmoid to predictions."
            )


def _data_axes(state: TrainState, *batch: Any) -> tuple[Any, ...]:
    """The ``shard_map`` axes that cut the batch, and along which the model is the same."""
    return in_mesh_order(
        varying_axes(*jax.tree.leaves(batch)) - varying_axes(*jax.tree.leaves(state.params))
    )


def mean_loss(
    loss: Any, outputs: Any, targets: Any, weights: Any = None, axes: tuple[Any, ...] = ()
) -> Array:
    if callable(loss):
        return jax.lax.pmean(loss(outputs, targets), axes) if axes else loss(outputs, targets)
    outputs = as_floating("the model's outputs", outputs)
    factor, operands = as_mean(
        checked_targets(loss, outputs, targets, weights), outputs.shape[:-1], axes
    )
    return jax.lax.psum(
        Loss(loss, factor=factor)(outputs=outputs, **operands)["losses"].sum(), axes
    )


def _network_step(
    state: TrainState, x: Any, targets: Any, loss: str, weights: Any, rates: Rates
) -> tuple[TrainState, Array] | None:
    """The step through one kernel, for blocks that are narrow enough."""
    blocks = as_stack(state.params)
    x = _stack.checked_input(blocks, x).astype(blocks[0].dtype)
    network = _stack.as_network(blocks, x, training=True)
    if network is None or active_loss_scale(state) is not None or varying_axes(x, targets):
        return None
    op, operands = network
    outputs = Spec((*x.shape[:-1], blocks[-1].out_features), x.dtype)
    factor, given = as_mean(checked_targets(loss, outputs, targets, weights), x.shape[:-1])
    drops = any(block.dropout for block in blocks)
    mask = _stack.mask_operands(blocks, x, step_key(state) if drops else None)
    results = NetworkGradient(op.layers, loss=Loss(loss, factor=factor))(
        x=x, **operands, **mask, **given
    )
    names = [
        f"{_NETWORK_GRADIENTS.get(path[-1].name)}{position}"
        for position, block in enumerate(blocks)
        for path, _ in jax.tree_util.tree_leaves_with_path(block)
    ]
    leaves = parameters(state)
    gradients: Gradients = {
        p: results[names[p]] for p, leaf in enumerate(leaves) if leaf.is_trained
    }
    updated = list(blocks)
    for i in op.measuring(operands):
        moments = results[f"batch_mean{i}"], results[f"batch_var{i}"]
        updated[i] = _stack.with_statistics(blocks[i], *moments, x)
    return take_step(state, leaves, gradients, updated, rates), results["value"]


def train_step(
    state: TrainState,
    x: Any,
    targets: Any,
    *,
    loss: str | LossFunction,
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
        loss: a kind of `loss`, or a function ``(outputs, targets) -> scalar``.
        weights: one a row, for a kind of `loss`.
        apply: ``(params, x, key, training) -> (outputs, params)``, if ``params`` are not blocks.

    Returns:
        The next state, and the loss before the step.
    """
    check_loss(as_state(state).params, loss, weights, apply)
    for shape in map(jnp.shape, jax.tree.leaves(x)[:1]):
        if 0 in shape:
            raise ValueError(f"x has shape {shape}, but a step needs at least one row.")
    rates = scheduled_rates(state)
    if apply is None and isinstance(loss, str):
        blocks = as_stack(state.params)
        x = _stack.checked_input(blocks, x)
        outputs = Spec((*x.shape[:-1], blocks[-1].out_features), blocks[-1].dtype)
        given = checked_targets(loss, outputs, targets, weights)
        if fused.fits(state, x, *given.values()):
            return fused.train_step(state, x, given, loss, rates, _general_step)
    return _general_step(state, x, targets, loss, weights, rates, apply)


def _general_step(
    state: TrainState,
    x: Any,
    targets: Any,
    loss: str | LossFunction,
    weights: Any,
    rates: Rates,
    apply: Apply | None = None,
) -> tuple[TrainState, Array]:
    """The step for any model, loss and device."""
    if (
        apply is None
        and isinstance(loss, str)
        and (done := _network_step(state, x, targets, loss, weights, rates))
    ):
        return done

    leaves, structure = parameters(state), jax.tree.structure(state.params)
    scale, axes = active_loss_scale(state), _data_axes(state, x, targets)
    needs_key = apply is not None or any(block.dropout for block in as_stack(state.params))
    key = step_key(state) if needs_key else None

    def objective(trained: dict[int, Array]) -> tuple[Array, Any]:
        given = [trained.get(position, leaf.value) for position, leaf in enumerate(leaves)]
        params = jax.tree.unflatten(structure, given)
        result = forward_train(params, x, key) if apply is None else apply(params, x, key, True)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(
                f"apply returned a {type(result).__name__}, expected (outputs, params)."
            )
        returned = _matching_leaves("the params that apply returned", result[1], leaves)
        changed = {p: new for p, new in enumerate(returned) if new is not given[p]}
        value = mean_loss(loss, result[0], targets, weights, axes)
        return _scaled(value, scale), (value, changed)

    with recording_factors() as factors:
        trained = {position: leaf.value for position, leaf in enumerate(leaves) if leaf.is_trained}
        stored, (value, changed) = jax.grad(objective, has_aux=True)(trained)
    gradients: Gradients = dict(stored)
    for position, gradient in stored.items():
        pair = factors.get(id(gradient))
        if pair and state.clip_norm is None and gradient.dtype == arithmetic_type(pair.a.dtype):
            gradients[position] = pair
    params = [changed.get(position, leaf.value) for position, leaf in enumerate(leaves)]
    return take_step(state, leaves, gradients, params, rates, scale), value
