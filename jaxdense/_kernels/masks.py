"""Dropout's mask: a hash of seed, stream, row and column. ``ffi/math/dropout.h`` is its twin."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._base.arguments import as_key
from .._primitive import Arrays, varying_axes
from .._primitive.varying import in_mesh_order

_GOLDEN_RATIO = np.uint32(0x9E3779B9)


def _scramble(x: Array, salt: Any) -> Array:
    x = (x ^ x >> 16) * np.uint32(0x85EBCA6B) ^ salt
    x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
    return x ^ x >> 16


def kept(
    shape: tuple[int, ...], rate: float, seed: Array, stream: int, first_row: Array | None
) -> Array:
    """Which elements of an array of that shape survive."""
    salt = np.uint32((stream + 1) * int(_GOLDEN_RATIO) % 2**32)
    key0 = _scramble(seed[0] + salt, seed[1])
    key1 = _scramble(seed[1] + key0, salt)
    row = jnp.arange(math.prod(shape[:-1]), dtype=jnp.uint32).reshape(*shape[:-1], 1)
    counter = (row if first_row is None else row + first_row) * _GOLDEN_RATIO
    column = jnp.arange(shape[-1], dtype=jnp.uint32).reshape((1,) * (len(shape) - 1) + shape[-1:])
    bits = _scramble(
        column * _GOLDEN_RATIO + _scramble(counter + key0, key1), _scramble(counter + key1, ~key0)
    )
    return bits >> 8 >= np.uint32(int(rate * 2**24))


def seed_of(key: Any) -> Array:
    """The two words of a PRNG key that the hash starts from."""
    words = jax.random.key_data(as_key("key", key))
    return words if words.shape == (2,) else words[:2] * _GOLDEN_RATIO ^ words[-2:]


def batch_axes(x: Any, *shared: Any) -> tuple[Any, ...]:
    """The ``shard_map`` axes that cut the batch: x varies along them, and `shared` does not."""
    return in_mesh_order(varying_axes(*jax.tree.leaves(x)) - varying_axes(*jax.tree.leaves(shared)))


def operands(x: Array, key: Any, *shared: Any) -> Arrays:
    """The seed, and inside ``shard_map`` the number of this device's first row."""
    seed = seed_of(key)
    if not (axes := batch_axes(x, seed, *shared)):
        return {"seed": seed}
    first_row = jax.lax.axis_index(axes).astype(jnp.uint32) * jnp.uint32(math.prod(x.shape[:-1]))
    return {"seed": seed, "first_row": first_row}
