"""The activations, as ``jax.nn`` defines them."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from .._base.arguments import one_of, static_number


# JAX takes these slopes from the values, which loses them in the tails.
@jax.custom_jvp
def sigmoid(x: Array) -> Array:
    e = jnp.exp(-jnp.abs(x))
    return jnp.where(x < 0, e, 1) * (1 / (1 + e))


@jax.custom_jvp
def tanh(x: Array) -> Array:
    return jnp.tanh(x)


def sigmoid_slope(x: Array) -> Array:
    e = jnp.exp(-jnp.abs(x))  # as in `sigmoid`, so XLA works it out once
    return e * jnp.square(1 / (1 + e))


def tanh_slope(x: Array) -> Array:
    return jnp.square(jnp.exp(-jnp.abs(x)) * (1 + jnp.abs(tanh(x))))  # it takes no division


sigmoid.defjvps(lambda dx, _, x: dx * sigmoid_slope(x))
tanh.defjvps(lambda dx, _, x: dx * tanh_slope(x))


def _gelu_curve(x: Array) -> tuple[Array, Array]:
    """The tanh form and its slope. Past 100 the gate is saturated. The cube must not overflow."""
    linear, square = math.sqrt(8 / math.pi), jnp.square(jnp.minimum(jnp.abs(x), 100))
    u = x * (linear + linear * 0.044715 * square)
    return x * sigmoid(u), sigmoid(u) + x * sigmoid_slope(u) * (linear + linear * 0.134145 * square)


def _of_curve(curve: Callable[[Array], tuple[Array, Array]]) -> Callable[[Array], Array]:
    """On a GPU, the slope that JAX would derive takes longer than memory does."""
    function = jax.custom_jvp(lambda x: curve(x)[0])
    function.defjvps(lambda dx, _, x: dx * curve(x)[1])
    return function


def _exact_gelu(x: Array) -> Array:
    return x * (0.5 * jax.lax.erfc(x * -math.sqrt(0.5)))


def _elu_curve(x: Array) -> tuple[Array, Array]:
    """JAX takes the slope from the value, which loses it in the tail. Here they share one exp."""
    slope = jnp.exp(jnp.where(x > 0, 0, x))
    return jnp.where(x > 0, x, jnp.tanh(x / 2) * (slope + 1)), slope


class Activation(NamedTuple):
    function: Callable[..., Array]
    rectifies: bool  # it silences about half of its inputs, which He's initial weights make up for
    has_coefficient: bool = False  # a negative slope or a frequency, as a second argument


# The twin of the table in ffi/common/kinds.h.
ACTIVATIONS = {
    "identity": Activation(lambda x: x, False),
    "relu": Activation(jax.nn.relu, True),
    "leaky_relu": Activation(jax.nn.leaky_relu, True, has_coefficient=True),
    "sigmoid": Activation(sigmoid, False),
    "tanh": Activation(tanh, False),
    "silu": Activation(lambda x: x * sigmoid(x), True),
    "mish": Activation(jax.nn.mish, True),
    "gelu": Activation(_of_curve(_gelu_curve), True),
    "softplus": Activation(jax.nn.softplus, True),
    "elu": Activation(_of_curve(_elu_curve), True),
    "exp": Activation(jnp.exp, False),
    "gelu_exact": Activation(_exact_gelu, True),
    "squared_relu": Activation(lambda x: jnp.square(jax.nn.relu(x)), True),
    "sine": Activation(lambda x, frequency: jnp.sin(frequency * x), False, has_coefficient=True),
}


def as_activation(name: str, kind: Any) -> str:
    if isinstance(kind, str) and kind == "softmax":
        raise ValueError(
            f"{name} is 'softmax', which is not an activation here. jd.loss takes logits, so train "
            "without it, and call jd.ops.softmax where you need probabilities."
        )
    return one_of(name, kind, ACTIVATIONS)


def as_frequency(frequency: Any) -> float:
    return static_number("frequency", frequency, 0, ends="()")


def with_coefficient(
    kind: Any, negative_slope: Any, frequency: Any, name: str = "activation"
) -> tuple[str, float]:
    """The kind, and the option that goes with it. All three are checked."""
    options = static_number("negative_slope", negative_slope), as_frequency(frequency)
    return as_activation(name, kind), options[kind == "sine"]


def activate(x: Array, kind: str, coefficient: float) -> Array:
    function, _, has_coefficient = ACTIVATIONS[kind]
    return function(x, coefficient) if has_coefficient else function(x)
