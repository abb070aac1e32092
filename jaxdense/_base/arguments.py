"""Checks of the user's arguments. Each error says what came and what was expected."""

import math
import numbers
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .foreign import host_numbers, is_foreign, place_of

FLOATING_TYPES = tuple(map(np.dtype, (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64)))
_FLOATING_NAMES = "float16, bfloat16, float32 or float64"


def arithmetic_type(*dtypes: Any) -> np.dtype:
    """The type that sums and statistics are kept in."""
    return np.dtype(np.float64 if any(dtype == np.float64 for dtype in dtypes) else np.float32)


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def is_typed_key(value: Any) -> bool:
    return hasattr(value, "dtype") and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def one_of(name: str, value: Any, choices: Collection[Any]) -> Any:
    if not isinstance(value, str | None) or value not in choices:
        raise ValueError(f"{name} is {value!r}, expected one of {', '.join(map(repr, choices))}.")
    return value


def _narrowed(name: str, array: np.ndarray) -> np.ndarray:
    """JAX would let an integer wrap around."""
    narrow = array.astype(jax.dtypes.canonicalize_dtype(array.dtype.newbyteorder("=")), copy=False)
    if narrow is not array and (wrapped := narrow != array).any():
        index = np.argwhere(wrapped)[0]
        raise ValueError(
            f"{place_of(name, index)} has {array[*index]}, which {narrow.dtype} cannot hold."
        )
    return narrow


def as_array(name: str, value: Any, real: bool = False) -> Array:
    """With `real`, integers and booleans become floating."""
    if not isinstance(value, Array) and is_foreign(value):
        value = host_numbers(name, value)
        if value.dtype.kind in "iu":
            value = value.astype(float) if real else _narrowed(name, value)
    try:
        array = jnp.asarray(value)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"{name} must be an array of numbers, got {type(value).__name__}."
        ) from error
    return array.astype(float) if real and array.dtype.kind in "iub" else array


def refuse_pixels(name: str, dtype: Any) -> None:
    if dtype == np.uint8:
        raise TypeError(
            f"{name} has type uint8, as raw pixels do. Convert and scale it: {name} / 255."
        )


def as_floating(name: str, value: Any) -> Array:
    array = as_array(name, value)
    if array.dtype not in FLOATING_TYPES:
        raise TypeError(
            f"{name} has type {array.dtype}, expected {_FLOATING_NAMES}. "
            f"Convert it: {name}.astype(jnp.float32)."
        )
    return array


def as_rows(name: str, value: Any) -> Array:
    """A floating array whose last axis holds the features."""
    array = as_floating(name, value)
    if array.ndim == 0:
        raise ValueError(f"{name} is a scalar, expected shape [..., features].")
    return array


def floating_type(name: str, value: Any) -> np.dtype:
    try:
        dtype = None if value is None else jnp.dtype(value)
    except TypeError:
        dtype = None
    if dtype is None or dtype not in FLOATING_TYPES:
        raise TypeError(f"{name} is {value!r}, expected {_FLOATING_NAMES}.")
    if value is not float and jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise TypeError(
            f"{name} is float64, which needs JAX's x64 mode: "
            "jax.config.update('jax_enable_x64', True)."
        )
    return np.dtype(jax.dtypes.canonicalize_dtype(dtype))


def per_feature(name: str, value: Any, features: int, dtype: Any) -> Array | None:
    """An optional ``[features]`` vector, in the arithmetic type of `dtype`."""
    if value is None:
        return None
    vector = as_floating(name, value)
    if vector.shape != (features,):
        raise ValueError(f"{name} has shape {vector.shape}, expected ({features},), one a feature.")
    return vector.astype(arithmetic_type(dtype))


def static_number(
    name: str, value: Any, low: float = -math.inf, high: float = math.inf, *, ends: str = "[]"
) -> float:
    """A finite number that is known while tracing. `ends` says which bounds it may equal."""
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{name} is traced, expected a Python number. Make it a static argument.")
    is_scalar_array = isinstance(value, np.ndarray | Array) and value.ndim == 0
    if isinstance(value, bool) or not (isinstance(value, numbers.Real) or is_scalar_array):
        raise TypeError(f"{name} is {value!r}, expected a number.")
    number = float(value)
    above = number >= low if ends[0] == "[" else number > low
    below = number <= high if ends[1] == "]" else number < high
    if not (above and below and math.isfinite(number)):
        opening = "(" if low == -math.inf else ends[0]
        closing = ")" if high == math.inf else ends[1]
        raise ValueError(
            f"{name} is {number}, expected a number in {opening}{low}, {high}{closing}."
        )
    return number


def static_integer(name: str, value: Any, low: float = 1, high: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} is {value!r}, expected an integer.")
    if int(value) < low:
        raise ValueError(f"{name} is {value}, expected at least {low}.")
    if int(value) > high:
        raise ValueError(f"{name} is {value}, expected at most {high}.")
    return int(value)


def static_flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} is {value!r}, expected True or False.")
    return bool(value)


def as_scalar(name: str, value: Any) -> Array:
    """A real number that may be traced, in the widest floating type that JAX allows."""
    scalar = as_array(name, value)
    if jnp.issubdtype(scalar.dtype, jnp.complexfloating):
        raise TypeError(f"{name} has type {scalar.dtype}, expected a real number.")
    if scalar.ndim:
        raise ValueError(f"{name} has shape {scalar.shape}, expected a scalar.")
    return scalar.astype(jax.dtypes.canonicalize_dtype(np.float64))


def as_key(name: str, key: Any) -> Array:
    """One PRNG key of either kind."""
    dtype, shape = getattr(key, "dtype", None), getattr(key, "shape", ())
    is_typed = dtype is not None and is_typed_key(key)
    if not is_typed and (dtype != np.uint32 or shape[-1:] not in ((2,), (4,))):
        came = type(key).__name__ if dtype is None else f"an array of {dtype} with shape {shape}"
        raise TypeError(f"{name} is {came}, expected a PRNG key such as jax.random.key(0).")
    if batch := (shape if is_typed else shape[:-1]):
        raise ValueError(f"{name} holds {batch} keys, expected one. Use jax.vmap for several.")
    return key


def own_copy(tree: Any) -> Any:
    """Each leaf in a buffer of its own, so that donating a state harms nothing else."""

    def copy(leaf: Any) -> Any:
        if isinstance(leaf, Array):
            return leaf.copy() if not jax.typeof(leaf).weak_type else jnp.array(leaf, leaf.dtype)
        return jnp.array(as_array("each leaf", np.asarray(leaf)))

    return jax.tree.map(copy, tree)
