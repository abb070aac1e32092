"""Chooses how a chain runs: as one op where a kernel can take it whole, and else layer by layer."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .._primitive import Arrays, Site, Spec, current_backend, nominal, varying_axes
from .fused import inference
from .fused.call import Caller
from .fused.gpu import target_at
from .fused.layers import NoPlanError
from .layers import FusedLayer, run_in_turn
from .loss import Loss
from .network import MAX_LAYERS, Network, NetworkLoss, is_narrow
from .product import wants_exact_products


def can_fuse(chain: Sequence[FusedLayer], *arrays: Array) -> bool:
    """Whether the layers suit the kernels of `fused`, and the arrays may be whole on one device."""
    dtype, own = chain[0].dtype, jax.tree.leaves([layer.operands for layer in chain])
    on_tensor_cores = dtype.itemsize == 2 or (dtype == jnp.float32 and not wants_exact_products())
    types = [jax.typeof(array) for array in (*arrays, *own)]
    return (
        on_tensor_cores
        and current_backend() != "reference"
        and len(chain) <= MAX_LAYERS
        and all(layer.dtype == dtype and "w" in layer.operands for layer in chain)
        and all(array.dtype == jnp.float32 for array in own)
        and all(nominal(size) is size and size > 0 for t in types for size in t.shape)
        and not any(any(t.sharding.spec) for t in types)
        and not varying_axes(*arrays, *own)
    )


@dataclasses.dataclass(frozen=True)
class Inference(Network):
    """A `Network` of any width, whose layers may compute in 16 bits from float32 weights."""

    def _on_gpu(self, call: Caller, x: Array, layers: list[Arrays]) -> Arrays:
        with contextlib.suppress(NoPlanError):
            return {"y": inference.infer(call, self.fused_layers(x, layers), x)}
        return self.in_turn(x, layers)

    def expansion(
        self, site: Site, x: Spec, layers: list[Arrays], **_: Spec
    ) -> Callable[..., Arrays] | None:
        if target := target_at(site):
            return functools.partial(self._on_gpu, Caller(target, site.groups))
        fits = is_narrow(self.fused_layers(x, layers), x, training=False)
        return super().expansion(site, x, layers) if fits else self.in_turn


def _as_one(
    kind: Any, chain: Sequence[FusedLayer], x: Array, *options: Any, **given: Array
) -> Arrays:
    op = kind(tuple(layer.after for layer in chain), wants_exact_products(), *options)
    return op(x=x.astype(chain[0].dtype), layers=[layer.operands for layer in chain], **given)


def infer(chain: Sequence[FusedLayer], x: Array) -> Array:
    if can_fuse(chain, x):
        return _as_one(Inference, chain, x)["y"]
    if is_narrow(chain, x, training=False):
        return _as_one(Network, chain, x)["y"]
    return run_in_turn(chain, x, {}, wants_exact_products())[0]


def train(chain: Sequence[FusedLayer], x: Array, mask: Arrays) -> tuple[Array, list[Arrays]]:
    """The outputs, and what each layer has measured."""
    return run_in_turn(chain, x, mask, wants_exact_products())


def train_to_loss(
    chain: Sequence[FusedLayer], x: Array, mask: Arrays, loss: Loss, given: Arrays
) -> tuple[Array, list[Arrays]]:
    """The sum of the rows' losses, and what each layer has measured."""
    if is_narrow(chain, x, training=True) and not varying_axes(x, *given.values()):
        results = _as_one(NetworkLoss, chain, x, loss, **mask, **given)
        return results["value"], [
            {name: own[f"batch_{name}"] for name in layer.running}
            for layer, own in zip(chain, results["measured"], strict=True)
        ]
    y, measured = train(chain, x, mask)
    return loss(outputs=y, **given)["losses"].sum(), measured
