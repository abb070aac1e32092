"""The forward pass of one layer, or of a list or tuple of them."""

from collections.abc import Sequence
from typing import TypeVar

from jax import Array
from jax.typing import ArrayLike

from .._base.arguments import as_key
from .._kernels.chain import train
from .chain import Chain, ChainLayer

Blocks = TypeVar("Blocks", bound=ChainLayer | Sequence[ChainLayer])


def forward(blocks: ChainLayer | Sequence[ChainLayer], x: ArrayLike) -> Array:
    """Run the blocks for inference: no dropout, and BatchNorm by its running statistics.

    Args:
        blocks: a layer, or a list or tuple of them.
        x: ``[..., in]``, of any real type but uint8. Each block casts it to its own ``dtype``.

    Returns:
        ``[..., out]``.
    """
    return Chain(blocks, training=False).infer(x)


def forward_train(blocks: Blocks, x: ArrayLike, key: Array | None = None) -> tuple[Array, Blocks]:
    """Run the blocks for training: with dropout, and BatchNorm by the batch's statistics.

    Args:
        x: as for `forward`. BatchNorm needs at least two rows.
        key: needed if any block has dropout. The same key gives the same masks.

    Returns:
        ``[..., out]``, and the blocks with their new running statistics.
    """
    chain = Chain(blocks, training=True)
    x = chain.checked_input(x)
    y, measured = train(chain.layers, x, chain.mask(x, key if key is None else as_key("key", key)))
    return y, chain.after_batch(measured, x)
