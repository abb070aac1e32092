"""`Norm`: a block's norm as a layer of its own."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from .._base.arguments import one_of, static_flag, static_integer, static_number
from .._kernels import stages
from ..ops._normalize import as_eps
from .basic import TYPES, BasicLayer, Shape, layer_class, option, options_type
from .layer import Role

# These are a block's too.
NORM_LEAVES = {
    "norm_w": (Role.NORM, 1),
    "norm_b": (Role.NORM, 0),
    "running_mean": (Role.STATISTIC, 0),
    "running_var": (Role.STATISTIC, 1),
}
NORM_CHECKS: dict[str, Any] = {
    "use_bias": lambda value: static_flag("use_bias", value),
    "eps": as_eps,
    "norm_momentum": lambda value: static_number("norm_momentum", value, 0, 1),
    "use_running_stats": lambda value: static_flag("use_running_stats", value),
}
KINDS = ("rms", "layer", "batch")

Options = options_type(__name__, "Options", ("kind", *NORM_CHECKS, *TYPES))


def norm_stage(layer: Any, kind: str, training: bool) -> stages.Norm:
    measures = training and kind == "batch" and not layer.use_running_stats
    statistics = layer.running_mean, layer.running_var, layer.norm_momentum if measures else None
    return stages.Norm(kind, layer.eps, layer.norm_w, layer.norm_b, *statistics)


@layer_class
class Norm(BasicLayer):
    """``norm(x) * norm_w + norm_b``, as a frozen pytree. Make one with `create`.

    The leaves are ``norm_w``, ``norm_b``, ``running_mean`` and ``running_var``, each ``[features]``
    or None where unused. After a linear block or a `Residual`, it runs in that block's kernel.
    """

    norm_w: Array
    norm_b: Array | None
    running_mean: Array | None
    running_var: Array | None

    _LEAVES, _BIASES, _Options = NORM_LEAVES, ("norm_b",), Options
    _CHECKS: ClassVar = {"kind": lambda value: one_of("kind", value, KINDS), **NORM_CHECKS}

    kind = option("kind")
    use_bias = option("use_bias")
    eps = option("eps")
    norm_momentum = option("norm_momentum")
    use_running_stats = option("use_running_stats")

    @classmethod
    def create(
        cls,
        features: int,
        kind: str = "layer",
        *,
        use_bias: bool = True,
        eps: float = 1e-6,
        norm_momentum: float = 0.9,
        use_running_stats: bool = False,
        dtype: DTypeLike = jnp.float32,
        param_dtype: DTypeLike | None = None,
    ) -> "Norm":
        """A norm whose ``norm_w`` is 1 and whose ``norm_b`` is 0.

        Args:
            kind: ``"rms"``, ``"layer"`` or ``"batch"``.
            use_bias: whether it has ``norm_b``. The other options are `DenseBlock.create`'s.
        """
        values = kind, use_bias, eps, norm_momentum, use_running_stats, dtype, param_dtype
        ones = jnp.ones(static_integer("features", features))
        return cls._assemble({"norm_w": ones}, Options(*values)._asdict())

    @classmethod
    def _used(cls, options: Mapping[str, Any]) -> list[str]:
        used = super()._used(options)
        return [name for name in used if options["kind"] == "batch" or name.startswith("norm")]

    @classmethod
    def _shapes(cls, first: Shape, options: Mapping[str, Any]) -> dict[str, Shape]:
        if first[-1:] in ((), (0,)):
            raise ValueError(f"norm_w has shape {first}, expected [features].")
        return dict.fromkeys(NORM_LEAVES, first)

    @property
    def in_features(self) -> int:
        return self.norm_w.shape[-1]

    @property
    def out_features(self) -> int:
        return self.in_features

    def _stages(self, training: bool) -> Sequence[stages.Stage]:
        return [norm_stage(self, self.kind, training)]
