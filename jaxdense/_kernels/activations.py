"""The activations, as ``jax.nn`` defines them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from .._base.arguments import one_of


class Activation(NamedTuple):
    function: Callable[..., Array]
    rectifies: bool  # it silences about half of its inputs, which He's initial weights make up for
    has_slope: bool = False  # the function takes `negative_slope` too


# The twin of the table in ffi/common/kinds.h.
ACTIVATIONS = {
    "identity": Activation(lambda x: x, False),
    "relu": Activation(jax.nn.relu, True),
    "leaky_relu": Activation(jax.nn.leaky_relu, True, has_slope=True),
    "sigmoid": Activation(jax.nn.sigmoid, False),
    "tanh": Activation(jnp.tanh, False),
    "silu": Activation(jax.nn.silu, True),
    "mish": Activation(jax.nn.mish, True),
    "gelu": Activation(jax.nn.gelu, True),
}


def as_activation(name: str, kind: Any) -> str:
    if isinstance(kind, str) and kind == "softmax":
        raise ValueError(
            f"{name} is 'softmax', which is not an activation here. jd.loss takes logits, so train "
            "without it, and call jd.ops.softmax where you need probabilities."
        )
    return one_of(name, kind, ACTIVATIONS)


def activate(x: Array, kind: str, negative_slope: float) -> Array:
    function, _, has_slope = ACTIVATIONS[kind]
    return function(x, negative_slope) if has_slope else function(x)
