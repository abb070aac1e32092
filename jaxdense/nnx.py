"""Layers as a module of Flax NNX."""

from typing import TYPE_CHECKING, Any

import jax
from jax import Array
from jax.typing import ArrayLike

from ._base.neighbours import optional
from ._nn.basic import BasicLayer
from ._nn.chain import members_of
from ._nn.forward import forward, forward_train
from ._nn.layer import Role, is_layer, layers_in
from ._nn.residual import Residual

if TYPE_CHECKING:
    from flax import nnx
else:
    nnx = optional("flax.nnx", "jaxdense.nnx")

__all__ = ["Chain"]


class _Block(nnx.Module):
    """A variable for each of a layer's leaves, under the leaf's name."""

    def __init__(self, block: BasicLayer) -> None:
        self._names, self._form = tuple(block._names), jax.tree.structure(block)
        for name in self._names:
            kind = nnx.BatchStat if block._role(name) is Role.STATISTIC else nnx.Param
            setattr(self, name, kind(getattr(block, name).copy()))  # the module may be donated

    def read(self) -> BasicLayer:
        return jax.tree.unflatten(self._form, [getattr(self, name)[...] for name in self._names])

    def write_statistics(self, block: Any) -> None:
        for name in self._names:
            if block._role(name) is Role.STATISTIC and not block.use_running_stats:
                getattr(self, name)[...] = getattr(block, name)


class _Residual(nnx.Module):
    def __init__(self, residual: Residual) -> None:
        self.blocks = nnx.List(map(_module_of, residual.layers))

    def read(self) -> Residual:
        return Residual([block.read() for block in self.blocks])

    def write_statistics(self, residual: Any) -> None:
        for own, layer in zip(self.blocks, residual.layers, strict=True):
            own.write_statistics(layer)


def _module_of(layer: Any) -> _Block | _Residual:
    return _Residual(layer) if isinstance(layer, Residual) else _Block(layer)


def _with_option(layers: Any, name: str, value: Any) -> Any:
    """In every layer that has it."""
    return jax.tree.map(
        lambda layer: layer.replace(**{name: value}) if hasattr(layer, name) else layer,
        layers,
        is_leaf=lambda node: isinstance(node, BasicLayer),
    )


class Chain(nnx.Module):
    """Layers whose leaves are ``nnx.Param``, and whose running statistics are ``nnx.BatchStat``.

    It starts in training mode. ``train()`` and ``eval()`` set ``deterministic`` and
    ``use_running_average``, as they do on Flax's own layers.

    Args:
        layers: a layer, or a list or tuple of them.
        rngs: its stream "dropout" is needed to train with dropout, here or in each call.

    Attributes:
        layers: the blocks with the variables' present values.
    """

    def __init__(self, layers: Any, *, rngs: nnx.Rngs | None = None) -> None:
        members = members_of(layers, "layers")
        self.blocks = nnx.List(map(_module_of, members))
        self._form = jax.tree.structure(layers, is_layer)
        self._drops = any(getattr(layer, "dropout", 0) for layer in layers_in(members))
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
            blocks = _with_option(blocks, "use_running_stats", True)
        if self.deterministic:
            blocks = _with_option(blocks, "dropout", 0.0)
        elif self._drops:
            if (stream := self.rngs if rngs is None else rngs["dropout"]) is None:
                raise ValueError("the chain has dropout, but no rngs. Give some, or call eval().")
            key = stream()
        y, blocks = forward_train(blocks, x, key)
        for own, block in zip(self.blocks, blocks, strict=True):
            own.write_statistics(block)
        return y
