"""`GatedBlock`: one product's activation times another product."""

from collections.abc import Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from .._base.arguments import as_key
from .._kernels import stages
from .basic import TYPES, layer_class, options_type
from .block import BLOCK_CHECKS, ActivationLike, Block
from .initial import Initializer, initial_weights
from .layer import Role
from .norm import NORM_CHECKS

Options = options_type(__name__, "Options", (*BLOCK_CHECKS, "use_bias", *TYPES))


@layer_class
class GatedBlock(Block):
    """``dropout(activation(x @ w_gate + b_gate) * (x @ w_up + b_up))``, as a frozen pytree.

    Make one with `create`. The weights are ``[in, out]``, and the biases ``[out]`` or None.
    """

    w_gate: Array
    w_up: Array
    b_gate: Array | None
    b_up: Array | None

    _LEAVES: ClassVar = {
        "w_gate": (Role.WEIGHT, 0),
        "w_up": (Role.WEIGHT, 0),
        "b_gate": (Role.BIAS, 0),
        "b_up": (Role.BIAS, 0),
    }
    _BIASES, _Options = ("b_gate", "b_up"), Options
    _CHECKS = BLOCK_CHECKS | {"use_bias": NORM_CHECKS["use_bias"]}

    @classmethod
    def create(
        cls,
        key: Array,
        in_features: int,
        out_features: int,
        *,
        activation: ActivationLike = "silu",
        negative_slope: float = 0.01,
        frequency: float = 1.0,
        use_bias: bool = False,
        dropout: float = 0.0,
        init: str | Initializer | None = None,
        dtype: DTypeLike = jnp.float32,
        param_dtype: DTypeLike | None = None,
    ) -> "GatedBlock":
        """A block with random weights: SwiGLU by default, and GeGLU with ``"gelu"``.

        The options are those of `DenseBlock.create`, and ``init`` draws both matrices.
        """
        values = activation, negative_slope, dropout, frequency, use_bias, dtype, param_dtype
        options = cls._checked(Options(*values)._asdict())
        w_gate, w_up = (
            initial_weights(own, in_features, out_features, init, options)
            for own in jax.random.split(as_key("key", key))
        )
        return cls._assemble({"w_gate": w_gate, "w_up": w_up}, options)

    def _stages(self, training: bool) -> Sequence[stages.Stage]:
        return [
            stages.Product(self.w_up, self.b_up, is_side=True),
            stages.Product(self.w_gate, self.b_gate),
            *self._last_stages(training),
            stages.Gate(),
        ]
