"""A model and a loss as one function of the parameters."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from .._base.arguments import as_floating, one_of
from .._kernels.chain import train, train_to_loss
from .._kernels.loss import LOSSES, Loss, as_mean, checked_targets
from .._nn.chain import Chain, members_of
from .._primitive import varying_axes
from .._primitive.varying import in_mesh_order

Apply = Callable[[Any, Any, Any, bool], tuple[Any, Any]]
LossFunction = Callable[[Any, Any], Array]


def check_loss(params: Any, loss: Any, weights: Any, apply: Apply | None) -> None:
    if not callable(loss):
        one_of("loss", loss, LOSSES)
    elif weights is not None:
        raise ValueError("weights were given, but loss is a function. Apply them inside it.")
    if apply is None:
        members_of(params, "state.params", " Give apply for a model of your own.")
        last = Chain(params, training=True).numbered[-1].after
        if loss == "binary_cross_entropy" and last.activation == "sigmoid":
            raise ValueError(
                "the last block has the activation 'sigmoid', but losses take logits. "
                "Train with 'identity', and apply the sigmoid to predictions."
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
    return jax.lax.psum(Loss(loss, factor=factor).of_rows(outputs, **operands).sum(), axes)


@dataclasses.dataclass(frozen=True)
class Objective:
    """The arguments of `train_step`."""

    x: Any
    targets: Any
    loss: str | LossFunction
    weights: Any = None
    apply: Apply | None = None

    def __call__(self, params: Any, key: Callable[[], Any]) -> tuple[Array, Any]:
        """The mean loss, and the parameters with their new statistics. `key` draws the step's."""
        # The ``shard_map`` axes that cut the batch, and along which the model is the same.
        batch = jax.tree.leaves((self.x, self.targets))
        axes = in_mesh_order(varying_axes(*batch) - varying_axes(*jax.tree.leaves(params)))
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
        if callable(self.loss):
            outputs, measured = train(chain.layers, x, mask)
            return mean_loss(self.loss, outputs, self.targets, None, axes), chain.after_batch(
                measured, x
            )
        given = checked_targets(self.loss, chain.outputs_for(x), self.targets, self.weights)
        factor, given = as_mean(given, x.shape[:-1], axes)
        value, measured = train_to_loss(
            chain.layers, x, mask, Loss(self.loss, factor=factor), given
        )
        return jax.lax.psum(value, axes), chain.after_batch(measured, x)
