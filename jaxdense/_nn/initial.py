"""A block's initial weights."""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from .._base.arguments import arithmetic_type, as_key, one_of, static_integer
from .._kernels.activations import ACTIVATIONS

Initializer = Callable[..., Array]

_INITIALIZERS: dict[str, Initializer] = {
    "xavier_uniform": jax.nn.initializers.xavier_uniform(),
    "xavier_normal": jax.nn.initializers.xavier_normal(),
    "he_uniform": jax.nn.initializers.he_uniform(),
    "he_normal": jax.nn.initializers.he_normal(),
    "zeros": jax.nn.initializers.zeros,
}


def siren(frequency: float, is_first: bool = False) -> Initializer:
    """Uniform within ``1 / in`` in the first layer, and ``sqrt(6 / in) / frequency`` after it."""

    def draw(key: Array, shape: tuple[int, int], dtype: Any) -> Array:
        limit = 1 / shape[0] if is_first else math.sqrt(6 / shape[0]) / frequency
        return jax.random.uniform(key, shape, dtype, -limit, limit)

    return draw


def initial_weights(
    key: Any, in_features: Any, out_features: Any, init: Any, options: dict[str, Any]
) -> Array:
    """For a block with these checked `options`."""
    shape = static_integer("in_features", in_features), static_integer("out_features", out_features)
    if init is None and options["activation"] == "sine":
        init = siren(options["frequency"])
    elif init is None:
        known = ACTIVATIONS.get(options["activation"])
        init = "he_uniform" if known and known.rectifies else "xavier_uniform"
    if not callable(init):
        init = _INITIALIZERS[one_of("init", init, _INITIALIZERS)]
    w = init(as_key("key", key), shape, arithmetic_type(options["param_dtype"]))
    if w.shape != shape:
        raise ValueError(f"init returned shape {w.shape}, expected {shape}.")
    return w
