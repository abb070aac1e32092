"""Chooses how a chain runs: as one op where a kernel can take it whole, and else layer by layer."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .._base.misses import missing
from .._primitive import Arrays, current_backend, expects_gpu, nominal, varying_axes
from .fused.narrow_plans import MAX_WIDTH
from .fused.tiles import MAX_MEMBERS
from .gpu_network import Inference, Layered, Recomputing
from .layers import FusedLayer, lacks_rows, run_in_turn
from .loss import RowLosses
from .network import MAX_LAYERS, NetworkLoss, is_narrow
from .product import suits_tensor_cores, wants_exact_products

# So many bytes of weights leave room for some rows in the shared memory of an H100.
_MAX_RECOMPUTED_BYTES = 144 << 10


def obstacle(chain: Sequence[FusedLayer], *arrays: Array) -> str | None:
    """The key in `MISSES` of what keeps the layers from the kernels of `fused` on any GPU."""
    if any(layer.function for layer in chain):
        return "function"
    dtype, own = chain[0].dtype, jax.tree.leaves([layer.operands for layer in chain])
    types = [jax.typeof(array) for array in (*arrays, *own)]
    needs = {
        "backend": current_backend() != "reference",
        "precision": suits_tensor_cores(dtype, wants_exact_products()),
        "layers": len(chain) <= MAX_MEMBERS and any("w" in layer.operands for layer in chain),
        "types": all(layer.dtype == dtype for layer in chain)
        and all(array.dtype == jnp.float32 for array in own),
        "sharding": all(nominal(size) is size and size > 0 for t in types for size in t.shape)
        and not any(any(t.sharding.spec) for t in types)
        and not varying_axes(*arrays, *own),
    }
    return next((reason for reason, is_met in needs.items() if not is_met), None)


def _is_small(chain: Sequence[FusedLayer]) -> bool:
    if not 1 < len(chain) <= MAX_LAYERS or not all("w" in layer.operands for layer in chain):
        return False
    shapes = [layer.w.shape for layer in chain]
    size = sum(map(math.prod, shapes)) * min(chain[0].dtype.itemsize, 4)
    return max(map(max, shapes)) <= MAX_WIDTH and size <= _MAX_RECOMPUTED_BYTES


def _recomputes(chain: Sequence[FusedLayer], x: Array, mask: Arrays) -> bool:
    """Whether it is a `Recomputing` op. The device is not known yet, so this must suit all."""
    return (
        _is_small(chain)
        and not any(layer.measures for layer in chain)
        and (not obstacle(chain, x) or is_narrow(chain, x, training=True))
    )


def _is_layered(chain: Sequence[FusedLayer], x: Array, mask: Arrays) -> bool:
    """Whether it is a `Layered` op. On a CPU, single ops let the optimiser form the gradients."""
    return expects_gpu() and not (lacks_rows(chain, x) or obstacle(chain, x, *mask.values()))


def _measured(chain: Sequence[FusedLayer], results: Arrays) -> list[Arrays]:
    return [
        {name: own[f"batch_{name}"] for name in layer.running}
        for layer, own in zip(chain, results["measured"], strict=True)
    ]


def _obstacle_of_small(chain: Sequence[FusedLayer]) -> str | None:
    return "batch_norm" if _is_small(chain) and any(layer.measures for layer in chain) else None


def _in_turn(chain: Sequence[FusedLayer], x: Array, mask: Arrays) -> tuple[Array, list[Arrays]]:
    is_single = len(chain) == 1 and "w" not in chain[0].operands  # so nothing could be fused
    reason = _obstacle_of_small(chain) or obstacle(chain, x) or "tracing"
    with missing(None if is_single else reason):
        return run_in_turn(chain, x, mask, wants_exact_products())


def _as_one(
    kind: Any, chain: Sequence[FusedLayer], x: Array, *options: Any, **given: Array
) -> Arrays:
    dtype = chain[0].dtype
    passes, links = zip(*((layer.after, layer.link) for layer in chain), strict=True)
    op = kind(passes, links, dtype, wants_exact_products(), *options)
    # A kernel can round float32 as it reads it, which saves a pass.
    x = x if x.dtype == jnp.float32 and dtype.itemsize == 2 else x.astype(dtype)
    return op(x=x, layers=[layer.operands for layer in chain], **given)


def _infer(chain: Sequence[FusedLayer], x: Array) -> Array:
    if _recomputes(chain, x, {}):
        return _as_one(Recomputing, chain, x)["y"]
    if _is_layered(chain, x, {}):
        return _as_one(Layered, chain, x)["y"]
    if not obstacle(chain, x) or is_narrow(chain, x, training=False):
        return _as_one(Inference, chain, x)["y"]
    return _in_turn(chain, x, {})[0]


def _train(chain: Sequence[FusedLayer], x: Array, mask: Arrays) -> tuple[Array, list[Arrays]]:
    mask = mask if any(layer.after.dropout for layer in chain) else {}
    if _recomputes(chain, x, mask):
        return _as_one(Recomputing, chain, x, **mask)["y"], [{} for _ in chain]
    if _is_layered(chain, x, mask):
        with missing(_obstacle_of_small(chain)):
            results = _as_one(Layered, chain, x, **mask)
        return results["y"], _measured(chain, results)
    return _in_turn(chain, x, mask)


def _runs(chain: Sequence[FusedLayer]) -> Iterator[Sequence[FusedLayer]]:
    """The chain, cut on both sides of each function that is in no residual and no gate."""
    first = waiting = 0
    for end, layer in enumerate(chain, 1):
        link = layer.link
        waiting += link.keeps + link.is_side - link.adds - link.gates
        if end == len(chain) or (not waiting and (layer.function or chain[end].function)):
            yield chain[first:end]
            first = end


def infer(chain: Sequence[FusedLayer], x: Array) -> Array:
    for run in _runs(chain):
        x = _infer(run, x)
    return x


def train(chain: Sequence[FusedLayer], x: Array, mask: Arrays) -> tuple[Array, list[Arrays]]:
    """The outputs, and what each layer has measured."""
    measured: list[Arrays] = []
    for run in _runs(chain):
        x, own = _train(run, x, mask)
        measured += own
    return x, measured


def fixed_encodings(chain: Sequence[FusedLayer]) -> int:
    """How many of the first layers, short of the last, are functions with nothing to train."""
    return next(
        i
        for i, layer in enumerate(chain)
        if layer.operands or not layer.function or i == len(chain) - 1
    )


def train_to_loss(
    chain: Sequence[FusedLayer], x: Array, mask: Arrays, loss: RowLosses, given: Arrays
) -> tuple[Array, list[Arrays]]:
    """The sum of the rows' losses, and what each layer has measured."""
    first = fixed_encodings(chain)
    (x, before), chain = train(chain[:first], x, mask), chain[first:]
    is_whole = is_narrow(chain, x, training=True) and not varying_axes(x, *given.values())
    if is_whole and not _is_layered(chain, x, mask):
        results = _as_one(NetworkLoss, chain, x, loss, **mask, **given)
        return results["value"], before + _measured(chain, results)
    y, measured = train(chain, x, mask)
    return loss.total(y, **given), before + measured
