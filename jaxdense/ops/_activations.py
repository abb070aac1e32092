"""The activations, as ``jax.nn`` defines them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .._arguments import one_of

_FUNCTIONS: dict[str, Callable[..., Array]] = {
    "identity": lambda x: x,
    "relu": jax.nn.relu,
    "leaky_relu": jax.nn.leaky_relu,
    "sigmoid": jax.nn.sigmoid,
    "tanh": jnp.tanh,
    "silu": jax.nn.silu,
    "mish": jax.nn.mish,
    "gelu": jax.nn.gelu,
}
ACTIVATIONS = tuple(_FUNCTIONS)


def as_activation(name: str, kind: Any) -> str:
    if isinstance(kind, str) and kind == "softmax":
        raise ValueError(
            f"{name} is 'softmax', which is not an activation here. jd.loss takes logits, so train "
            "without it, and call jd.ops.softmax where you need probabilities."
        )
    return one_of(name, kind, ACTIVATIONS)


def activate(x: Array, kind: str, negative_slope: float) -> Array:
    return _FUNCTIONS[kind](x, negative_slope) if kind == "leaky_relu" else _FUNCTIONS[kind](x)
