"""`mlp` as a module of Flax Linen."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from ._base.arguments import as_array, as_rows
from ._base.neighbours import optional
from ._nn.dense import DEFAULTS, LEAVES, DenseBlock, mlp
from ._nn.forward import forward, forward_train
from ._nn.layer import Role

if TYPE_CHECKING:
    from flax import linen
else:
    linen = optional("flax.linen", "jaxdense.linen")

__all__ = ["MLP"]


def _leaves(block: DenseBlock, are_statistics: bool) -> dict[str, Array]:
    """Zeros stand in for the leaves of a block that has only shapes."""
    own = (n for n in block._names if (LEAVES[n][0] is Role.STATISTIC) == are_statistics)
    leaves = {name: getattr(block, name) for name in own}
    return {name: a if isinstance(a, Array) else jnp.zeros_like(a) for name, a in leaves.items()}


def _taking_init(module: Any) -> Any:
    """Every Linen module has a method `init`, so the option of that name is kept as another."""
    construct = module.__init__

    @functools.wraps(construct)
    def renaming(self: Any, *args: Any, **options: Any) -> None:
        if "init" in options:
            options["initializer"] = options.pop("init")
        construct(self, *args, **options)

    module.__init__ = renaming
    return module


@_taking_init
class MLP(linen.Module):
    """The blocks of `mlp`, with the variables ``"params"`` and ``"batch_stats"``.

    ``model(x, training=False)`` maps ``[..., in]`` to ``[..., features[-1]]``. Training with
    dropout needs the rng ``"dropout"``. Block ``i`` has its leaves under ``f"block_{i}"``.

    Args:
        features: each block's outputs. The other options are those of `mlp`, whose ``init``
            becomes the attribute ``initializer``.
    """

    features: Sequence[int]
    _: dataclasses.KW_ONLY
    activation: str | Callable[[Array], Array] = "relu"
    output: Mapping[str, Any] | None = None
    norm: str | None = DEFAULTS["norm"]
    negative_slope: float = DEFAULTS["negative_slope"]
    frequency: float = DEFAULTS["frequency"]
    dropout: float = DEFAULTS["dropout"]
    use_bias: bool | None = DEFAULTS["use_bias"]
    initializer: str | Callable[..., Array] | None = DEFAULTS["init"]
    init_scale: float = DEFAULTS["init_scale"]
    eps: float = DEFAULTS["eps"]
    norm_momentum: float = DEFAULTS["norm_momentum"]
    use_running_stats: bool = DEFAULTS["use_running_stats"]
    dtype: DTypeLike = DEFAULTS["dtype"]
    param_dtype: DTypeLike | None = DEFAULTS["param_dtype"]

    @linen.compact
    def __call__(self, x: ArrayLike, training: bool = False) -> Array:
        if isinstance(self.features, str) or not hasattr(self.features, "__len__"):
            raise TypeError(f"features is {self.features!r}, expected a list such as [256, 10].")
        sizes = as_rows("x", as_array("x", x, real=True)).shape[-1], *self.features
        options = {
            name: getattr(self, "initializer" if name == "init" else name) for name in DEFAULTS
        }
        make: Any = functools.partial(mlp, sizes=sizes, output=self.output, **options)
        if self.has_variable("params", "block_0"):
            firsts = jax.eval_shape(make, jax.random.key(0))
        else:
            firsts = make(self.make_rng("params"))

        blocks, statistics = [], {}
        for i, first in enumerate(firsts):
            leaves = self.param(f"block_{i}", lambda _, first=first: _leaves(first, False))
            if first.norm == "batch":
                statistics[i] = self.variable("batch_stats", f"block_{i}", _leaves, first, True)
                leaves = {**leaves, **statistics[i].value}
            blocks.append(
                jax.tree.unflatten(jax.tree.structure(first), map(leaves.get, first._names))
            )
        if not training or self.is_initializing():
            return forward(blocks, x)
        drops = any(block.dropout for block in blocks)
        y, blocks = forward_train(blocks, x, self.make_rng("dropout") if drops else None)
        for i, variable in statistics.items():
            if not blocks[i].use_running_stats:
                variable.value = _leaves(blocks[i], True)
        return y
