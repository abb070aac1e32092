"""Turns a chain of blocks into ops."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
from jax import Array

from ._arguments import arithmetic_type, as_rows
from ._ffi import Arrays, numbered
from ._fused.chain import Chain, can_fuse
from ._fused.layers import Layer
from .ops import _mask
from .ops._batch_norm import running
from .ops._network import Network, apply_layer, apply_measuring_layer, fits_network, fits_one_tile
from .ops._normalize import Normalize
from .ops._product import as_factor

if TYPE_CHECKING:
    from ._block import DenseBlock

Stack = Sequence["DenseBlock"]


def checked_input(blocks: Stack, x: Any) -> Array:
    x = as_rows("x", x)
    features = x.shape[-1]
    for position, block in enumerate(blocks):
        if block.w.ndim != 2:
            raise ValueError(
                f"block {position} has w of shape {block.w.shape}, expected [in, out]. "
                "Use jax.vmap or jax.lax.scan for stacked blocks."
            )
        if block.in_features != features:
            source = f"block {position - 1} gives" if position else "x has"
            images = position == 0 and x.ndim > 2 and x[:1].size == block.in_features
            remedy = " Flatten the images: x.reshape(len(x), -1)." if images else ""
            raise ValueError(
                f"{source} {features} features, but block {position} takes "
                f"{block.in_features}.{remedy}"
            )
        features = block.out_features
    return x


def mask_operands(blocks: Stack, x: Array, key: Any) -> Arrays:
    """What dropout needs in training."""
    dropping = [position for position, block in enumerate(blocks) if block.dropout]
    if not dropping:
        return {}
    if key is None:
        raise ValueError(
            f"key is None, but block {dropping[0]} has dropout. "
            "Give a PRNG key to forward_train, or to init_state for train_step and fit."
        )
    return _mask.operands(x, key, blocks[0].w)


def _pass_of(block: "DenseBlock", position: int, training: bool) -> Normalize:
    """What follows the block's product."""
    dropout = block.dropout if training else 0.0
    return Normalize(
        norm={None: "none", "batch": "columns"}.get(block.norm, block.norm or ""),
        eps=block.eps,
        activation=block.activation,
        negative_slope=block.negative_slope,
        dropout=dropout,
        stream=position if dropout else 0,
    )


def _operands_of(block: "DenseBlock", training: bool) -> Arrays:
    vectors = {"shift": block.b, "scale": block.norm_w, "bias": block.norm_b}
    if block.norm == "batch" and not (training and _learns_statistics(block)):
        statistics = jax.lax.stop_gradient((block.running_mean, block.running_var))
        vectors["mean"], vectors["var"] = statistics
    real = arithmetic_type(block.dtype)
    present = {name: vector.astype(real) for name, vector in vectors.items() if vector is not None}
    return {"w": as_factor(block.w, block.dtype)} | present


def _learns_statistics(block: "DenseBlock") -> bool:
    return block.norm == "batch" and not block.use_running_stats


def _as_op(kind: type[Network], blocks: Stack, training: bool) -> tuple[Network, Arrays]:
    layers = tuple(_pass_of(block, position, training) for position, block in enumerate(blocks))
    return kind(layers), numbered([_operands_of(block, training) for block in blocks])


def as_network(blocks: Stack, x: Array, training: bool) -> tuple[Network, Arrays] | None:
    """The blocks as one op and its parameters, if they are narrow enough for that."""
    dtype = blocks[0].dtype
    uniform = all(block.dtype == block.w.dtype == dtype for block in blocks)
    weights = [block.w for block in blocks]
    if not uniform or not fits_network(x, weights, training):
        return None
    if training and any(map(_learns_statistics, blocks)) and not fits_one_tile(x, weights):
        return None
    return _as_op(Network, blocks, training)


def as_layers(blocks: Stack, training: bool) -> list[Layer]:
    operands = [_operands_of(block, training) for block in blocks]
    return [
        Layer(own.pop("w"), _pass_of(block, position, training), own)
        for position, (block, own) in enumerate(zip(blocks, operands, strict=True))
    ]


def infer(blocks: Stack, x: Any) -> Array:
    x = checked_input(blocks, x)
    fuses = can_fuse(blocks, x, *jax.tree.leaves(blocks))
    network = _as_op(Chain, blocks, False) if fuses else as_network(blocks, x, training=False)
    if network:
        op, operands = network
        return op(x=x.astype(blocks[0].dtype), **operands)["y"]
    for position, block in enumerate(blocks):
        x = apply_layer(
            _pass_of(block, position, False), x.astype(block.dtype), _operands_of(block, False)
        )
    return x


def with_statistics(block: "DenseBlock", mean: Array, var: Array, x: Array) -> "DenseBlock":
    """The block after it has seen the batch x, in which its norm found those moments."""

    def moved(old: Any, new: Array) -> Array:
        return jax.lax.stop_gradient(running(old, new, block.norm_momentum, x))

    return dataclasses.replace(
        block,
        running_mean=moved(block.running_mean, mean),
        running_var=moved(block.running_var, var),
    )


def train(blocks: Stack, x: Any, key: Any) -> tuple[Array, list["DenseBlock"]]:
    x = checked_input(blocks, x)
    mask, updated = mask_operands(blocks, x, key), list(blocks)
    for position, block in enumerate(blocks):
        after, x = _pass_of(block, position, True), x.astype(block.dtype)
        operands = _operands_of(block, True)
        if _learns_statistics(block):
            x, mean, var = apply_measuring_layer(after, x, operands, mask)
            updated[position] = with_statistics(block, mean, var, x)
        else:
            x = apply_layer(after, x, operands, mask)
    return x, updated
