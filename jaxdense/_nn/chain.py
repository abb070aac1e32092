"""A chain: one layer, or a list or tuple of them. It is lowered to stages, and those are fused."""

import copy
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array
from jax.typing import ArrayLike

from .._base.arguments import arithmetic_type, as_array, as_rows, refuse_pixels
from .._kernels import masks, stages
from .._kernels.batch_norm import running
from .._kernels.chain import fixed_encodings, infer
from .._kernels.layers import FusedLayer, fuse, with_arrays
from .._kernels.stages import Stage
from .._primitive import Arrays, Spec
from .layer import Layer

_AXES = {"w": ("in", "out"), "norm_w": ("features",), "table": ("entries", "features")}


class ChainLayer(Layer):
    """A layer that maps ``[..., in_features]`` to ``[..., out_features]`` by its `_stages`."""

    @property
    def in_features(self) -> int:
        raise NotImplementedError

    @property
    def out_features(self) -> int:
        raise NotImplementedError

    def _stages(self, training: bool) -> Sequence[Stage]:
        """It may only pass its leaves on: it is called on a copy whose leaves are numbers."""
        raise NotImplementedError

    def _typed_stages(self, training: bool) -> Sequence[Stage]:
        return [stages.Cast(self.dtype), *self._stages(training)]

    def __call__(self, x: ArrayLike) -> Array:
        return Chain(self, training=False).infer(x)


def is_chain(tree: Any, kind: type = ChainLayer) -> bool:
    members = tree if isinstance(tree, list | tuple) and tree else [tree]
    return all(isinstance(member, kind) for member in members)


def members_of(chain: Any, name: str = "blocks", remedy: str = "") -> tuple[Any, ...]:
    if isinstance(chain, list | tuple) and not chain:
        raise ValueError(f"{name} is empty, expected at least one DenseBlock or other layer.")
    if not is_chain(chain):
        if hasattr(chain, "params"):
            remedy = " Pass state.params."
        raise TypeError(
            f"{name} is a {type(chain).__name__} that is not made of blocks, "
            f"expected a DenseBlock or another layer, or a list or tuple of them.{remedy}"
        )
    return (chain,) if isinstance(chain, ChainLayer) else tuple(chain)


class Chain:
    """A user's layers as the kernels see them, for training or for inference."""

    def __init__(self, model: Any, training: bool) -> None:
        self._members = members_of(model)
        self._leaves, self._structure = jax.tree.flatten(model)
        numbered = members_of(jax.tree.unflatten(self._structure, range(len(self._leaves))))
        self._stages = [layer._typed_stages(training) for layer in numbered]
        # In place of each array, these hold its position among the model's leaves.
        self.numbered = fuse(itertools.chain(*self._stages))

    @functools.cached_property
    def layers(self) -> list[FusedLayer]:
        return with_arrays(self.numbered, self._leaves, self._members[0].in_features)

    @property
    def encodings(self) -> list[FusedLayer]:
        """The first layers, as far as they are functions with nothing to train."""
        return self.layers[: fixed_encodings(self.numbered)]

    def past_encodings(self) -> "Chain":
        first, rest = len(self.encodings), copy.copy(self)
        rest.numbered, rest.layers = self.numbered[first:], self.layers[first:]
        return rest

    @property
    def drops(self) -> bool:
        return any(layer.after.dropout for layer in self.numbered)

    def checked_input(self, x: Any) -> Array:
        refuse_pixels("x", getattr(x, "dtype", None))
        x = as_rows("x", as_array("x", x, real=True))
        features = x.shape[-1]
        for position, (member, own) in enumerate(zip(self._members, self._stages, strict=True)):
            for stage, (name, axes) in itertools.product(own, _AXES.items()):
                leaf = getattr(stage, name, None)
                if leaf is not None and len(shape := self._leaves[leaf].shape) != len(axes):
                    raise ValueError(
                        f"block {position} has {name} of shape {shape}, expected "
                        f"[{', '.join(axes)}]. Use jax.vmap or jax.lax.scan for stacked blocks."
                    )
            if member.in_features != features:
                source = f"block {position - 1} gives" if position else "x has"
                images = position == 0 and x.ndim > 2 and x[:1].size == member.in_features
                remedy = " Flatten the images: x.reshape(len(x), -1)." if images else ""
                raise ValueError(
                    f"{source} {features} features, but block {position} takes "
                    f"{member.in_features}.{remedy}"
                )
            features = member.out_features
        return x

    def outputs_for(self, x: Array) -> Spec:
        dtype = x.dtype
        for layer in self.numbered:
            dtype = arithmetic_type(dtype) if layer.dtype is None else layer.dtype
        return Spec((*x.shape[:-1], self._members[-1].out_features), dtype)

    def mask(self, x: Array, key: Any) -> Arrays:
        """What dropout needs."""
        if self.drops and key is None:
            first = next(
                i for i, own in enumerate(self._stages) if any(getattr(s, "rate", 0) for s in own)
            )
            raise ValueError(
                f"key is None, but block {first} has dropout. "
                "Give a PRNG key to forward_train, or to init_state for train_step and fit."
            )
        return masks.operands(x, key, *self._leaves[:1]) if self.drops else {}

    def after_batch(self, measured: Sequence[Arrays], x: Array) -> Any:
        """The model with its running statistics moved toward those that x gave."""
        leaves = list(self._leaves)
        for layer, statistics in zip(self.numbered, measured, strict=True):
            for name, position in layer.running.items():
                moved = running(leaves[position], statistics[name], layer.momentum, x)
                leaves[position] = jax.lax.stop_gradient(moved)
        return jax.tree.unflatten(self._structure, leaves)

    def infer(self, x: Any) -> Array:
        x = self.checked_input(x)
        return infer(self.layers, x)
