"""Gradients that wait for the update."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from .._base.record import Record
from .protocol import Gradients, Parameter


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, init=False)
class Accumulator(Record):
    """It has no counter: of `good` finite steps, ``good % every`` are in its means."""

    means: tuple[Array | None, ...]  # for each of the model's leaves
    every: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, leaves: Sequence[Parameter], every: int) -> "Accumulator":
        return cls(means=(None,) * len(leaves), every=every).fitted_to(leaves)

    def fitted_to(self, leaves: Sequence[Parameter]) -> "Accumulator":
        """With a mean for each trained leaf, in its type."""

        def fitted(leaf: Parameter, mean: Array | None) -> Array | None:
            if not leaf.is_trained:
                return None
            return jnp.zeros_like(leaf.value) if mean is None else mean.astype(leaf.value.dtype)

        return dataclasses.replace(self, means=tuple(map(fitted, leaves, self.means)))

    def with_newest(self, gradients: Gradients, loss_scale: Array | None, good: Array) -> Gradients:
        """The means, once they hold these gradients too."""

        def mean(old: Array | None, gradient: Array) -> Array:
            count = (good % self.every + 1).astype(gradient.dtype)
            scale = 1 if loss_scale is None else loss_scale.astype(gradient.dtype)
            return old * ((count - 1) / count) + gradient / (scale * count)  # type: ignore[operator]

        return {p: mean(self.means[p], gradient) for p, gradient in gradients.items()}

    def is_full(self, good: Array) -> Array:
        """Whether the next finite step updates."""
        return good % self.every == self.every - 1

    def after(self, means: Gradients, finite: Array, good: Array) -> "Accumulator":
        is_full = self.is_full(good)
        kept = (
            None if old is None else jnp.where(finite, jnp.where(is_full, 0, means[p]), old)
            for p, old in enumerate(self.means)
        )
        return dataclasses.replace(self, means=tuple(kept))
