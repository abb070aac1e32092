"""A model and a loss as one function of the parameters."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from .._base.arguments import as_floating
from .._kernels.chain import train, train_to_loss
from .._kernels.masks import batch_axes
from .._nn.chain import Chain, members_of
from ..ops._loss import Loss, as_loss, averaging, counted

Apply = Callable[[Any, Any, Any, bool], tuple[Any, Any]]
LossFunction = Callable[[Any, Any], Array]


def checked_loss(params: Any, loss: Any, weights: Any, apply: Apply | None) -> Loss | LossFunction:
    if isinstance(loss, Loss) or not callable(loss):
        loss = as_loss("loss", loss)
    elif weights is not None:
        raise ValueError("weights were given, but loss is a function. Apply them inside it.")
    if apply is None:
        members_of(params, "state.params", " Give apply for a model of your own.")
        last = Chain(params, training=True).numbered[-1]
        is_binary = isinstance(loss, Loss) and loss.kind == "binary_cross_entropy"
        if is_binary and last.after.activation == "sigmoid" and not last.link.gates:
            raise ValueError(
                "the last block has the activation 'sigmoid', but losses take logits. "
                "Train with 'identity', and apply the sigmoid to predictions."
            )
    return loss


def mean_loss(
    loss: Any, outputs: Any, targets: Any, weights: Any = None, axes: tuple[Any, ...] = ()
) -> Array:
    if not isinstance(loss, Loss):
        return jax.lax.pmean(loss(outputs, targets), axes) if axes else loss(outputs, targets)
    outputs = as_floating("the model's outputs", outputs)
    op, operands = averaging(loss, outputs, counted(loss, outputs, targets, weights), axes)
    return jax.lax.psum(op.total(outputs, **operands), axes)


@dataclasses.dataclass(frozen=True)
class Objective:
    """The arguments of `train_step`."""

    x: Any
    targets: Any
    loss: Loss | LossFunction
    weights: Any = None
    apply: Apply | None = None

    def __call__(self, params: Any, key: Callable[[], Any]) -> tuple[Array, Any]:
        """The mean loss, and the parameters with their new statistics. `key` draws the step's."""
        axes = batch_axes((self.x, self.targets), params)
        if self.apply is not None:
            result = self.apply(params, self.x, key(), True)
            if not isinstance(result, tuple | list) or len(result) != 2:
                raise TypeError(
                    f"apply returned a {type(result).__name__}, expected (outputs, params)."
                )
            return mean_loss(self.loss, result[0], self.targets, self.weights, axes), result[1]

        chain = Chain(params, training=True)
        x = chain.checked_input(self.x)
        mask = chain.mask(x, key() if chain.drops else None)
        if not isinstance(self.loss, Loss):
            outputs, measured = train(chain.layers, x, mask)
            return mean_loss(self.loss, outputs, self.targets, None, axes), chain.after_batch(
                measured, x
            )
        spec = chain.outputs_for(x)
        op, given = averaging(
            self.loss, spec, counted(self.loss, spec, self.targets, self.weights), axes
        )
        value, measured = train_to_loss(chain.layers, x, mask, op, given)
        return jax.lax.psum(value, axes), chain.after_batch(measured, x)
