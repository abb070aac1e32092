"""What blocks and recurrent networks have in common."""

import enum
import math
from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._base.arguments import arithmetic_type, floating_type


class Role(enum.Enum):
    """How training treats a leaf."""

    WEIGHT = enum.auto()  # the only role that L1, L2 and weight decay touch
    BIAS = enum.auto()
    NORM = enum.auto()
    TABLE = enum.auto()
    STATISTIC = enum.auto()


class Layer:
    """A frozen pytree of parameters, with its options as static attributes."""

    dtype: np.dtype
    param_dtype: np.dtype

    def _role(self, leaf_name: str) -> Role:
        raise NotImplementedError

    def _parts(self) -> list["Layer"]:
        """The layers that hold its leaves."""
        return [self]

    def _roles(self) -> list[Role]:
        paths = (path for path, _ in jax.tree_util.tree_leaves_with_path(self))
        return [self._role(path[-1].name) for path in paths]

    @property
    def num_params(self) -> int:
        """The number of trainable values. Running statistics do not count."""
        leaves = zip(jax.tree.leaves(self), self._roles(), strict=True)
        return sum(size_of(leaf) for leaf, role in leaves if role is not Role.STATISTIC)

    def _describe(self, sizes: str, options: Mapping[str, Any], defaults: Mapping[str, Any]) -> str:
        parts = [f"{k}={v!r}" for k, v in options.items() if k not in defaults or v != defaults[k]]
        parts += [f"dtype={self.dtype}"] * (self.dtype is not None)
        if self.param_dtype is not None and self.param_dtype != arithmetic_type(self.dtype):
            parts.append(f"param_dtype={self.param_dtype}")
        return (
            f"{type(self).__name__}({', '.join([sizes, *parts])}, {self.num_params:,} parameters)"
        )


def is_layer(node: Any) -> bool:
    return isinstance(node, Layer)


def size_of(leaf: Any) -> int:
    return math.prod(getattr(leaf, "shape", (0,)))


def layers_in(tree: Any) -> list[Layer]:
    """With the layers inside each residual in its place."""
    layers = filter(is_layer, jax.tree.leaves(tree, is_leaf=is_layer))
    return [part for layer in layers for part in layer._parts()]


def layer_types(dtype: Any, param_dtype: Any, current: Any = np.float32) -> dict[str, np.dtype]:
    """Both types, checked. By default the leaves get at least float32, and are never narrowed."""
    dtype = floating_type("dtype", dtype)
    if param_dtype is None:
        param_dtype = arithmetic_type(dtype, current)
    return {"dtype": dtype, "param_dtype": floating_type("param_dtype", param_dtype)}


def converted(name: str, leaf: Array, dtype: np.dtype) -> Array:
    """The leaf in another type, unless a value would overflow. Traced values cannot be checked."""
    result = leaf.astype(dtype)
    if float(jnp.finfo(dtype).max) < float(jnp.finfo(leaf.dtype).max):
        lost = jnp.where(jnp.isinf(result) & jnp.isfinite(leaf), jnp.abs(leaf), 0).max(initial=0)
        if not isinstance(lost, jax.core.Tracer) and lost:
            raise ValueError(
                f"{name} holds {float(lost):g}, which would overflow {dtype}. "
                "Choose a param_dtype with more range."
            )
    return result


def check_option_names(owner: str, given: Collection[str], valid: Collection[str]) -> None:
    for name in given:
        if name not in valid:
            raise ValueError(f"{owner} has no option {name!r}. It takes {', '.join(valid)}.")
