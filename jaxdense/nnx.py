"""Blocks as a module of Flax NNX."""

from typing import TYPE_CHECKING, Any

import jax
from jax import Array
from jax.typing import ArrayLike

from ._base.neighbours import optional
from ._nn.chain import members_of
from ._nn.dense import LEAVES, DenseBlock, leaves_of
from ._nn.forward import forward, forward_train
from ._nn.layer import Role, is_layer

if TYPE_CHECKING:
    from flax import nnx
else:
    nnx = optional("flax.nnx", "jaxdense.nnx")

__all__ = ["Chain"]


class _Block(nnx.Module):
    """A variable for each of a block's leaves, under the leaf's name."""

    def __init__(self, block: DenseBlock) -> None:
        self._names, self._form = tuple(leaves_of(block)), jax.tree.structure(block)
        for name in self._names:
            kind = nnx.BatchStat if LEAVES[name][0] is Role.STATISTIC else nnx.Param
            setattr(self, name, kind(getattr(block, name).copy()))  # the module may be donated

    def read(self) -> DenseBlock:
        return jax.tree.unflatten(self._form, [getattr(self, name)[...] for name in self._names])

    def write_statistics(self, block: DenseBlock) -> None:
        if block.norm == "batch" and not block.use_running_stats:
            for name in (name for name in self._names if LEAVES[name][0] is Role.STATISTIC):
                getattr(self, name)[...] = getattr(block, name)


class Chain(nnx.Module):
    """Blocks whose leaves are ``nnx.Param``, and whose running statistics are ``nnx.BatchStat``.

    It starts in training mode. ``train()`` and ``eval()`` set ``deterministic`` and
    ``use_running_average``, as they do on Flax's own layers.

    Args:
        layers: a block, or a list or tuple of them.
        rngs: its stream "dropout" is needed to train with dropout, here or in each call.

    Attributes:
        layers: the blocks with the variables' present values.
    """

    def __init__(self, layers: Any, *, rngs: nnx.Rngs | None = None) -> None:
        members = members_of(layers, "layers")
        self.blocks = nnx.List(map(_Block, members))
        self._form = jax.tree.structure(layers, is_layer)
        self._drops = any(block.dropout for block in members)
        self.deterministic = self.use_running_average = False
        self.rngs = nnx.data(rngs["dropout"].fork() if rngs is not None and self._drops else None)

    @property
    def layers(self) -> Any:
        return jax.tree.unflatten(self._form, [block.read() for block in self.blocks])

    def set_view(
        self, deterministic: bool | None = None, use_running_average: bool | None = None
    ) -> None:
        """What ``nnx.view`` calls."""
        if deterministic is not None:
            self.deterministic = deterministic
        if use_running_average is not None:
            self.use_running_average = use_running_average

    def __call__(self, x: ArrayLike, *, rngs: nnx.Rngs | None = None) -> Array:
        """``[..., in]`` to ``[..., out]``."""
        blocks, key = [block.read() for block in self.blocks], None
        if self.deterministic and self.use_running_average:
            return forward(blocks, x)
        if self.use_running_average:
            blocks = [block.replace(use_running_stats=True) for block in blocks]
        if self.deterministic:
            blocks = [block.replace(dropout=0.0) for block in blocks]
        elif self._drops:
            if (stream := self.rngs if rngs is None else rngs["dropout"]) is None:
                raise ValueError("the chain has dropout, but no rngs. Give some, or call eval().")
            key = stream()
        y, blocks = forward_train(blocks, x, key)
        for own, block in zip(self.blocks, blocks, strict=True):
            own.write_statistics(block)
        return y
