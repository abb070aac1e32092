"""Operands and results are pytrees. The rules speak of a leaf by its path."""

import functools
from collections.abc import Mapping
from typing import Any

import jax

# The keys and indices that lead to a leaf, such as ("layers", 0, "w").
Path = tuple[Any, ...]


def _plain(key: Any) -> Any:
    return next(getattr(key, name) for name in ("key", "idx", "name") if hasattr(key, name))


@functools.lru_cache(maxsize=4096)
def paths_of(structure: Any) -> list[Path]:
    leaves = jax.tree.leaves_with_path(structure.unflatten([0] * structure.num_leaves))
    return [tuple(map(_plain, path)) for path, _ in leaves]


def by_path(tree: Any) -> dict[Path, Any]:
    leaves, structure = jax.tree.flatten(tree)
    return dict(zip(paths_of(structure), leaves, strict=True))


def in_form_of(tree: Any, leaves: Mapping[Path, Any]) -> Any:
    """The tree with other leaves, and None where `leaves` has none."""
    structure = jax.tree.structure(tree)
    return jax.tree.unflatten(structure, [leaves.get(path) for path in paths_of(structure)])
