"""Any pytree as tensors named by key path."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._base.arguments import is_typed_key
from .._base.hosts import to_host
from .._nn.layer import converted
from .._train.state import TrainState
from .files import TYPES, TensorFile
from .roles import arrays_by_name, state_like


def nodes_of(tree: Any) -> dict[str, Any]:
    """Its leaves, and whole states, by their names."""
    nodes: dict[str, Any] = {}
    for path, node in jax.tree.leaves_with_path(tree, lambda node: isinstance(node, TrainState)):
        if (name := "params" + jax.tree_util.keystr(path)) in nodes:
            raise ValueError(f"two leaves have the key path {name}.")
        nodes[name] = node
    return nodes


def _leaves_of(tree: Any, of_state: Callable[[TrainState], dict[str, Any]]) -> dict[str, Any]:
    leaves: dict[str, Any] = {}
    for name, node in nodes_of(tree).items():
        is_state = isinstance(node, TrainState)
        leaves |= (
            {f"{name}.{role}": a for role, a in of_state(node).items()}
            if is_state
            else {name: node}
        )
    return leaves


def to_tensors(tree: Any) -> dict[str, np.ndarray]:
    return as_tensors(_leaves_of(tree, arrays_by_name))


def as_tensors(leaves: dict[str, Any]) -> dict[str, np.ndarray]:
    tensors = {}
    for name, leaf in leaves.items():
        array = to_host(jax.random.key_data(leaf) if is_typed_key(leaf) else leaf)
        if (
            array.dtype.newbyteorder("=") not in TYPES.values()
            and array.dtype not in TYPES.values()
        ):
            raise TypeError(
                f"{name} is a {type(leaf).__name__} of {array.dtype}, which cannot be saved."
            )
        tensors[name] = array
    return tensors


def read_like(file: TensorFile, name: str, like: Any) -> Any:
    if is_typed_key(like):
        words = read_like(file, name, jax.eval_shape(jax.random.key_data, like))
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
    shapes_of = functools.partial(jax.eval_shape, arrays_by_name)  # `like` may hold only shapes
    wanted = _leaves_of(like, shapes_of)
    if extra := {name for name in file.names if name.startswith("params")}.difference(wanted):
        file.fail(f"it has the tensor {min(extra)}, which like lacks")
    leaves = {name: read_like(file, name, leaf) for name, leaf in wanted.items()}
    nodes = [
        state_like(node, {role: leaves[f"{name}.{role}"] for role in shapes_of(node)})
        if isinstance(node, TrainState)
        else leaves[name]
        for name, node in nodes_of(like).items()
    ]
    return jax.tree.unflatten(
        jax.tree.structure(like, lambda node: isinstance(node, TrainState)), nodes
    )
