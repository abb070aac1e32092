"""The forward pass of one block, or of a list or tuple of them."""

from collections.abc import Sequence
from typing import Any, TypeVar

from jax import Array
from jax.typing import ArrayLike

from . import _stack
from ._arguments import as_key
from ._block import DenseBlock

Blocks = TypeVar("Blocks", bound=DenseBlock | Sequence[DenseBlock])


def are_blocks(tree: Any) -> bool:
    members = tree if isinstance(tree, list | tuple) and tree else [tree]
    return all(isinstance(member, DenseBlock) for member in members)


def as_stack(blocks: Any, name: str = "blocks", remedy: str = "") -> tuple[DenseBlock, ...]:
    if isinstance(blocks, list | tuple) and not blocks:
        raise ValueError(f"{name} is empty, expected at least one DenseBlock.")
    if not are_blocks(blocks):
        if hasattr(blocks, "params"):
            remedy = " Pass state.params."
        raise TypeError(
            f"{name} is a {type(blocks).__name__} that is not made of blocks, "
            f"expected a DenseBlock, or a list or tuple of them.{remedy}"
        )
    return (blocks,) if isinstance(blocks, DenseBlock) else tuple(blocks)


def same_kind(blocks: Any, stack: Sequence[DenseBlock]) -> Any:
    """`stack` as one block, a list or a tuple, whichever `blocks` is."""
    if isinstance(blocks, DenseBlock):
        return stack[0]
    return getattr(type(blocks), "_make", type(blocks))(stack)


def forward(blocks: DenseBlock | Sequence[DenseBlock], x: ArrayLike) -> Array:
    """Run the blocks for inference: no dropout, and BatchNorm by its running statistics.

    Args:
        x: ``[..., in]``, floating. Each block casts its input to its own ``dtype``.

    Returns:
        ``[..., out]``.
    """
    return _stack.infer(as_stack(blocks), x)


def forward_train(blocks: Blocks, x: ArrayLike, key: Array | None = None) -> tuple[Array, Blocks]:
    """Run the blocks for training: with dropout, and BatchNorm by the batch's statistics.

    Args:
        x: ``[..., in]``, floating. BatchNorm needs at least two rows.
        key: needed if any block has dropout. The same key gives the same masks.

    Returns:
        ``[..., out]``, and the blocks with their new running statistics.
    """
    y, updated = _stack.train(as_stack(blocks), x, None if key is None else as_key("key", key))
    return y, same_kind(blocks, updated)
