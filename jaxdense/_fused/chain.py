"""Inference through a chain of blocks, as one op."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .._ffi import Arrays, Site, Spec, current_backend, nominal, varying_axes
from ..ops._network import MAX_LAYERS, Network, fits_network
from ..ops._product import wants_exact_products
from . import inference, layers
from .call import Caller
from .gpu import target_at


def can_fuse(blocks: Sequence[Any], *arrays: Array) -> bool:
    """Whether the blocks suit this package's kernels, and the arrays may be whole on one device."""
    dtype = blocks[0].dtype
    on_tensor_cores = dtype.itemsize == 2 or (dtype == jnp.float32 and not wants_exact_products())
    types = [jax.typeof(array) for array in arrays]
    return (
        on_tensor_cores
        and current_backend() != "reference"
        and len(blocks) <= MAX_LAYERS
        and all(block.dtype == dtype for block in blocks)
        and all(leaf.dtype == jnp.float32 for leaf in jax.tree.leaves(blocks))
        and all(nominal(size) is size and size > 0 for t in types for size in t.shape)
        and not any(any(t.sharding.spec) for t in types)
        and not varying_axes(*arrays)
    )


@dataclasses.dataclass(frozen=True)
class Chain(Network):
    """A `Network` of any width, whose layers may compute in 16 bits from float32 weights."""

    def _fused(self, call: Caller, x: Array, **operands: Array) -> Arrays:
        with contextlib.suppress(layers.NoPlanError):
            vectors = [self.operands_of(i, operands) for i in range(len(self.layers))]
            chain = [
                layers.Layer(own.pop("w"), after, own)
                for after, own in zip(self.layers, vectors, strict=True)
            ]
            return {"y": inference.infer(call, chain, x)}
        return self.by_layers(x, **operands)

    def expansion(self, site: Site, x: Spec, **operands: Spec) -> Callable[..., Arrays] | None:  # type: ignore[override]
        if target := target_at(site):
            return functools.partial(self._fused, Caller(target, site.groups))
        weights = [operands[f"w{i}"] for i in range(len(self.layers))]
        is_narrow = x.dtype == weights[0].dtype and fits_network(x, weights, training=False)
        return super().expansion(site, **operands) if is_narrow else self.by_layers
