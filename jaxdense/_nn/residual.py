"""`Residual`, and the pre-norm network that is made of them."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from .._base.arguments import as_key, one_of, static_flag, static_integer
from .._kernels import stages
from .block import ActivationLike
from .chain import ChainLayer, members_of
from .dense import DenseBlock
from .gated import GatedBlock
from .layer import Layer, Role, check_option_names
from .norm import KINDS, Norm


def _widest(types: Sequence[Any]) -> np.dtype:
    known = [dtype for dtype in types if dtype is not None] or [np.dtype(np.float32)]
    return (
        known[0]
        if len(set(known)) == 1
        else max(np.dtype(np.float32), *known, key=lambda t: t.itemsize)
    )


@dataclasses.dataclass(frozen=True, eq=False, repr=False, init=False)
class Residual(ChainLayer):
    """``x + forward(layers, x)``, as a frozen pytree. Each dropout inside has a mask of its own.

    It casts ``x`` to its ``dtype``, which is the widest of its layers'. So a float32 `Norm` before
    16-bit blocks keeps the sum in float32, but only layers of one type share their kernels.

    Args:
        layers: a layer, or a list or tuple of them, with as many outputs as inputs. It may hold
            further residuals.
    """

    layers: tuple[Any, ...]

    def __init__(self, layers: Any) -> None:
        members = members_of(layers, "layers")
        for position, (before, layer) in enumerate(itertools.pairwise(members), 1):
            if before.out_features != layer.in_features:
                raise ValueError(
                    f"layers[{position - 1}] gives {before.out_features} features, but "
                    f"layers[{position}] takes {layer.in_features}."
                )
        if members[0].in_features != members[-1].out_features:
            raise ValueError(
                f"layers turn {members[0].in_features} features into {members[-1].out_features}, "
                "but a residual adds their result to their input."
            )
        object.__setattr__(self, "layers", members)

    @property
    def dtype(self) -> np.dtype:  # type: ignore[override]
        return _widest([layer.dtype for layer in self.layers])

    @property
    def param_dtype(self) -> np.dtype:  # type: ignore[override]
        return _widest([layer.param_dtype for layer in self.layers])

    @property
    def in_features(self) -> int:
        return self.layers[0].in_features

    @property
    def out_features(self) -> int:
        return self.layers[-1].out_features

    def replace(self, **changes: Any) -> "Residual":
        """A checked copy with other ``layers``."""
        check_option_names("Residual.replace", changes, ("layers",))
        return Residual(changes.get("layers", self.layers))

    def astype(self, dtype: DTypeLike, param_dtype: DTypeLike | None = None) -> "Residual":
        """A copy with ``astype`` applied to each of its layers."""
        return Residual([layer.astype(dtype, param_dtype) for layer in self.layers])

    def _parts(self) -> list[Layer]:
        return [part for layer in self.layers for part in layer._parts()]

    def _roles(self) -> list[Role]:
        return [role for layer in self.layers for role in layer._roles()]

    def _stages(self, training: bool) -> Sequence[stages.Stage]:
        inner = (stage for layer in self.layers for stage in layer._typed_stages(training))
        return [stages.Keep(), *inner, stages.Cast(self.dtype), stages.Add()]

    def __repr__(self) -> str:
        return f"Residual({list(self.layers)!r})"


def _unchecked(_: None, children: Any) -> Residual:
    """JAX rebuilds trees around leaves that are no arrays."""
    residual = object.__new__(Residual)
    object.__setattr__(residual, "layers", children[0])
    return residual


jax.tree_util.register_pytree_with_keys(
    Residual,
    lambda residual: ([(jax.tree_util.GetAttrKey("layers"), residual.layers)], None),
    _unchecked,
    lambda residual: ((residual.layers,), None),
)


def residual_mlp(
    key: Array,
    in_features: int,
    width: int,
    out_features: int,
    *,
    depth: int,
    expansion: int = 4,
    norm: str = "layer",
    activation: ActivationLike = "relu",
    gated: bool = False,
    dropout: float = 0.0,
    dtype: DTypeLike = jnp.float32,
    param_dtype: DTypeLike | None = None,
) -> tuple[Any, ...]:
    """A pre-norm residual network: a linear block, ``depth`` residuals, a norm and a linear block.

    Each residual holds a `Norm`, a hidden block of ``expansion * width`` and a linear block.

    Args:
        norm: a kind of `Norm`.
        gated: the hidden blocks are `GatedBlock`, and not `DenseBlock`.
        activation: for the hidden blocks, like ``dropout``.
    """
    types: dict[str, Any] = {"dtype": dtype, "param_dtype": param_dtype}
    hidden = static_integer("expansion", expansion) * static_integer("width", width)
    keys = iter(jax.random.split(as_key("key", key), 2 * static_integer("depth", depth) + 2))
    expand = (GatedBlock if static_flag("gated", gated) else DenseBlock).create
    normalize = functools.partial(Norm.create, width, one_of("norm", norm, KINDS), **types)

    def linear(*sizes: int) -> DenseBlock:
        return DenseBlock.create(next(keys), *sizes, **types)

    def residual() -> Residual:
        block = expand(next(keys), width, hidden, activation=activation, dropout=dropout, **types)
        return Residual((normalize(), block, linear(hidden, width)))

    first = linear(in_features, width)
    return first, *(residual() for _ in range(depth)), normalize(), linear(width, out_features)
