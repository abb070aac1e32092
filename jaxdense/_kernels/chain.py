"""Chooses how a chain runs: as one op where a kernel can take it whole, and else layer by layer."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .._base.misses import missing
from .._primitive import Arrays, Site, Spec, current_backend, nominal, varying_axes
from .fused import inference, narrow
from .fused.call import Caller
from .fused.gpu import target_at
from .fused.layers import NoPlanError
from .fused.narrow_plans import MAX_WIDTH
from .layers import FusedLayer, run_in_turn
from .loss import Loss
from .network import (
    MAX_LAYERS,
    Network,
    NetworkBackward,
    NetworkLoss,
    as_gradients,
    by_operand,
    is_narrow,
)
from .product import wants_exact_products

# So many bytes of weights leave room for some rows in the shared memory of an H100.
_MAX_RECOMPUTED_BYTES = 144 << 10


def _suits_tensor_cores(dtype: Any, exact: bool) -> bool:
    return dtype.itemsize == 2 or (dtype == jnp.float32 and not exact)


def obstacle(chain: Sequence[FusedLayer], *arrays: Array) -> str | None:
    """The key in `MISSES` of what keeps the layers from the kernels of `fused` on any GPU."""
    dtype, own = chain[0].dtype, jax.tree.leaves([layer.operands for layer in chain])
    types = [jax.typeof(array) for array in (*arrays, *own)]
    needs = {
        "backend": current_backend() != "reference",
        "precision": _suits_tensor_cores(dtype, wants_exact_products()),
        "layers": len(chain) <= MAX_LAYERS and all("w" in layer.operands for layer in chain),
        "types": all(layer.dtype == dtype for layer in chain)
        and all(array.dtype == jnp.float32 for array in own),
        "sharding": all(nominal(size) is size and size > 0 for t in types for size in t.shape)
        and not any(any(t.sharding.spec) for t in types)
        and not varying_axes(*arrays, *own),
    }
    return next((reason for reason, is_met in needs.items() if not is_met), None)


@dataclasses.dataclass(frozen=True)
class _AlsoFused(Network):
    """On a GPU it expands to the kernels of `fused`, if they have a plan."""

    def fused(self, call: Caller, x: Array, layers: list[FusedLayer], **given: Array) -> Arrays:
        raise NotImplementedError

    def expansion(
        self, site: Site, x: Spec, layers: list[Arrays], **_: Spec
    ) -> Callable[..., Arrays] | None:
        if site.kernels == "cpu":
            in_turn = super().expansion(site, x, layers)
            is_held_back = self.composition is None and self.dtype.itemsize == 2
            return in_turn and missing("cpu_types" if is_held_back else None)(in_turn)
        if not _suits_tensor_cores(self.dtype, self.exact):
            return missing("precision")(self.in_turn)
        if not (target := target_at(site)):
            return missing("sharding")(self.in_turn)

        def on_gpu(x: Array, layers: list[Arrays], **given: Array) -> Arrays:
            with contextlib.suppress(NoPlanError):
                call = Caller(target, site.groups)
                return self.fused(call, x, self.fused_layers(layers), **given)
            return missing("plan")(self.in_turn)(x, layers, **given)

        return on_gpu


@dataclasses.dataclass(frozen=True)
class Inference(_AlsoFused):
    """A `Network` of any width. It is differentiated layer by layer."""

    def fused(self, call: Caller, x: Array, layers: list[FusedLayer], **given: Array) -> Arrays:
        if given:
            return {"y": narrow.forward(call, layers, x, given)}
        return {"y": inference.infer(call, layers, x)}


@dataclasses.dataclass(frozen=True)
class Narrow(Inference):
    """One that keeps only x for its backward pass, which takes any cotangent."""

    composition = None

    def backward(self, saved: Arrays, cotangents: Arrays, wanted: Collection[str]) -> Arrays:
        op = NarrowBackward(self.passes, self.dtype, self.exact, "x" in wanted)
        results = op(**saved, dy=cotangents["y"])
        return {"layers": by_operand(results["gradients"]), "x": results.get("dx")}


@dataclasses.dataclass(frozen=True)
class NarrowBackward(_AlsoFused, NetworkBackward):
    def fused(self, call: Caller, x: Array, layers: list[FusedLayer], **given: Array) -> Arrays:
        dy = given.pop("dy")
        gradients, dx = narrow.backward(call, layers, x, given, dy, self.wants_dx)
        return {"gradients": as_gradients(gradients), "dx": dx}


def _is_small(chain: Sequence[FusedLayer]) -> bool:
    shapes = [layer.w.shape for layer in chain if "w" in layer.operands]
    size = sum(map(math.prod, shapes)) * min(chain[0].dtype.itemsize, 4)
    return len(shapes) > 1 and max(map(max, shapes)) <= MAX_WIDTH and size <= _MAX_RECOMPUTED_BYTES


def _recomputes(chain: Sequence[FusedLayer], x: Array, mask: Arrays) -> bool:
    """Whether the chain is a `Narrow` op. The device is not known yet, so this must suit all."""
    return (
        _is_small(chain)
        and not any(layer.measures for layer in chain)
        and (not obstacle(chain, x) or is_narrow(chain, x, training=True))
        and not varying_axes(x, *jax.tree.leaves((mask, [layer.operands for layer in chain])))
    )


def _in_turn(chain: Sequence[FusedLayer], x: Array, mask: Arrays) -> tuple[Array, list[Arrays]]:
    is_held_back = _is_small(chain) and any(layer.measures for layer in chain)
    with missing("batch_norm" if is_held_back else obstacle(chain, x) or "objective"):
        return run_in_turn(chain, x, mask, wants_exact_products())


def _as_one(
    kind: Any, chain: Sequence[FusedLayer], x: Array, *options: Any, **given: Array
) -> Arrays:
    dtype = chain[0].dtype
    op = kind(tuple(layer.after for layer in chain), dtype, wants_exact_products(), *options)
    # A kernel can round float32 as it reads it, which saves a pass.
    x = x if x.dtype == jnp.float32 and dtype.itemsize == 2 else x.astype(dtype)
    return op(x=x, layers=[layer.operands for layer in chain], **given)


def infer(chain: Sequence[FusedLayer], x: Array) -> Array:
    if _recomputes(chain, x, {}):
        return _as_one(Narrow, chain, x)["y"]
    if not obstacle(chain, x) or is_narrow(chain, x, training=False):
        return _as_one(Inference, chain, x)["y"]
    return _in_turn(chain, x, {})[0]


def train(chain: Sequence[FusedLayer], x: Array, mask: Arrays) -> tuple[Array, list[Arrays]]:
    """The outputs, and what each layer has measured."""
    if _recomputes(chain, x, mask):
        return _as_one(Narrow, chain, x, **mask)["y"], [{} for _ in chain]
    return _in_turn(chain, x, mask)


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
