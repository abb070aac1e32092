"""Any pytree as tensors named by key path."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._hosts import to_host
from .._layer import converted
from .files import TYPES, TensorFile


def _is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def names_of(prefix: str, tree: Any) -> list[str]:
    return [prefix + jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(tree)]


def to_tensors(tree: Any) -> dict[str, np.ndarray]:
    tensors = {}
    for name, leaf in zip(names_of("params", tree), jax.tree.leaves(tree), strict=True):
        array = to_host(jax.random.key_data(leaf) if _is_key(leaf) else leaf)
        if (
            array.dtype.newbyteorder("=") not in TYPES.values()
            and array.dtype not in TYPES.values()
        ):
            raise TypeError(
                f"{name} is a {type(leaf).__name__} of {array.dtype}, which cannot be saved."
            )
        if name in tensors:
            raise ValueError(f"two leaves have the key path {name}.")
        tensors[name] = array
    return tensors


def _read_like(file: TensorFile, name: str, like: Any) -> Any:
    if _is_key(like):
        words = _read_like(file, name, jax.eval_shape(jax.random.key_data, like))
        impl = jax.random.key_impl(like) if isinstance(like, jax.Array) else None
        return jax.random.wrap_key_data(words, impl=impl)
    dtype = like.dtype if hasattr(like, "dtype") else np.asarray(like).dtype
    stored, array = file.dtype(name), file.read(name, np.shape(like))
    if stored != dtype and not (
        jnp.issubdtype(stored, jnp.floating) and jnp.issubdtype(dtype, jnp.floating)
    ):
        file.fail(f"{name} is {stored}, but like has {dtype}")
    if isinstance(like, int | float):
        return array.item()
    if isinstance(like, np.ndarray | np.generic) and jax.dtypes.canonicalize_dtype(dtype) != dtype:
        return array.astype(dtype, copy=False)  # JAX would narrow it
    try:
        return jnp.asarray(array) if stored == dtype else converted(name, jnp.asarray(array), dtype)
    except ValueError as error:
        file.fail(str(error).partition(". ")[0])


def from_tensors(file: TensorFile, like: Any) -> Any:
    names = names_of("params", like)
    if extra := {name for name in file.names if name.startswith("params")}.difference(names):
        file.fail(f"it has the tensor {min(extra)}, which like lacks")
    leaves = [_read_like(file, *pair) for pair in zip(names, jax.tree.leaves(like), strict=True)]
    return jax.tree.unflatten(jax.tree.structure(like), leaves)
