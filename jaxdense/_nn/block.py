"""What dense and gated blocks share: a matrix, an activation and dropout."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array

from .._base.arguments import static_number
from .._kernels import stages
from .._kernels.activations import as_activation, as_frequency, with_coefficient
from ..ops._normalize import as_dropout_rate
from .basic import BasicLayer, Shape, option
from .layer import Role

ActivationLike = str | Callable[[Array], Array]


def _as_kind_or_function(value: Any) -> ActivationLike:
    if callable(value) and not isinstance(value, Hashable):
        raise TypeError(f"activation is {value!r}, which has no hash. Wrap it in a function.")
    return value if callable(value) else as_activation("activation", value)


BLOCK_CHECKS: dict[str, Callable[[Any], Any]] = {
    "activation": _as_kind_or_function,
    "negative_slope": lambda value: static_number("negative_slope", value),
    "dropout": lambda value: as_dropout_rate("dropout", value),
    "frequency": as_frequency,
}


class Block(BasicLayer):
    """Its first leaf is ``[in, out]``, like all its weights. The others are ``[out]``."""

    activation = option("activation")
    negative_slope = option("negative_slope")
    frequency = option("frequency")
    dropout = option("dropout")
    use_bias = option("use_bias")

    @classmethod
    def _shapes(cls, first: Shape, options: Mapping[str, Any]) -> dict[str, Shape]:
        if len(first) < 2 or 0 in first[-2:]:
            raise ValueError(f"{next(iter(cls._LEAVES))} has shape {first}, expected [in, out].")
        return {
            name: first if role is Role.WEIGHT else (*first[:-2], first[-1])
            for name, (role, _) in cls._LEAVES.items()
        }

    @property
    def in_features(self) -> int:
        return getattr(self, next(iter(self._LEAVES))).shape[-2]

    @property
    def out_features(self) -> int:
        return getattr(self, next(iter(self._LEAVES))).shape[-1]

    def _activated(self, x: Array) -> Array:
        y = self.activation(x.astype(self.dtype))
        if getattr(y, "shape", None) != x.shape:
            came = getattr(y, "shape", type(y).__name__)
            raise ValueError(
                f"the activation turned shape {x.shape} into {came}, expected the same."
            )
        return jnp.asarray(y, self.dtype)

    def _last_stages(self, training: bool) -> list[stages.Stage]:
        kind, dropout = self.activation, stages.Dropout(self.dropout if training else 0.0)
        if callable(kind):
            return [stages.Function(self._activated, self.dtype), dropout]
        activation = with_coefficient(kind, self.negative_slope, self.frequency)
        return [stages.Activation(*activation), dropout]
