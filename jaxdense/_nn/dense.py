"""`DenseBlock`: a product, a norm, an activation and dropout, as one pytree."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from .._base.arguments import as_floating, as_key, one_of, static_integer, static_number
from .._kernels import stages
from .._kernels.stages import Stage
from .basic import TYPES, layer_class, option, options_type
from .block import BLOCK_CHECKS, ActivationLike, Block
from .initial import Initializer, initial_weights, siren
from .layer import Role, check_option_names
from .norm import KINDS, NORM_CHECKS, NORM_LEAVES, norm_stage

LEAVES = {"w": (Role.WEIGHT, 0), "b": (Role.BIAS, 0), **NORM_LEAVES}
_CHECKS = {"norm": lambda value: one_of("norm", value, (None, *KINDS))} | BLOCK_CHECKS | NORM_CHECKS
# The newest option goes last, and has a default, so that older pickles load.
OPTIONS = (*(name for name in _CHECKS if name != "frequency"), *TYPES, "frequency")
Options = options_type(__name__, "Options", OPTIONS, defaults=[1.0])


@layer_class
class DenseBlock(Block):
    """``dropout(activation(norm(x @ w + b)))``, as a frozen pytree. Make one with `create`.

    The leaves are ``w`` ``[in, out]`` and, each ``[out]`` or None where unused, ``b``, ``norm_w``,
    ``norm_b``, ``running_mean`` and ``running_var``. The options of `create` are static
    attributes, except ``init`` and ``init_scale``. ``block(x)`` is ``forward(block, x)``.
    """

    w: Array
    b: Array | None
    norm_w: Array | None
    norm_b: Array | None
    running_mean: Array | None
    running_var: Array | None

    _LEAVES, _BIASES, _CHECKS, _Options = LEAVES, ("b",), _CHECKS, Options
    _remedy = "Call DenseBlock.create or DenseBlock.from_arrays, or replace on a block."

    norm = option("norm")
    eps = option("eps")
    norm_momentum = option("norm_momentum")
    use_running_stats = option("use_running_stats")

    @classmethod
    def create(
        cls,
        key: Array,
        in_features: int,
        out_features: int,
        *,
        norm: str | None = None,
        activation: ActivationLike = "identity",
        negative_slope: float = 0.01,
        frequency: float = 1.0,
        dropout: float = 0.0,
        use_bias: bool | None = None,
        init: str | Initializer | None = None,
        init_scale: float = 1.0,
        eps: float = 1e-6,
        norm_momentum: float = 0.9,
        use_running_stats: bool = False,
        dtype: DTypeLike = jnp.float32,
        param_dtype: DTypeLike | None = None,
    ) -> "DenseBlock":
        """A block with random weights.

        Args:
            norm: None, ``"rms"``, ``"layer"`` or ``"batch"``. The variance is the biased one, and
                ``eps`` goes inside the root.
            activation: a kind of `ops.activation`, or an elementwise function, which runs in JAX
                between the kernels.
            dropout: the share of values dropped in training, in ``[0, 1)``.
            use_bias: by default true, except before BatchNorm, which cancels a bias.
            init: ``"xavier_uniform"``, ``"xavier_normal"``, ``"he_uniform"``, ``"he_normal"``,
                ``"zeros"`` or a ``jax.nn.initializers`` function. By default He before the
                ReLU-like activations, SIREN's before a sine, and else Xavier, all uniform.
            init_scale: a factor on the initial weights.
            norm_momentum: running statistics become ``m * old + (1 - m) * batch``.
            use_running_stats: normalise by them in training too, and leave them alone.
            dtype: the type of activations and products.
            param_dtype: the type of the leaves; by default float32, or float64 with that ``dtype``.
        """
        options = cls._checked(
            {
                "norm": norm,
                "activation": activation,
                "negative_slope": negative_slope,
                "frequency": frequency,
                "dropout": dropout,
                "use_bias": norm != "batch" if use_bias is None else use_bias,
                "eps": eps,
                "norm_momentum": norm_momentum,
                "use_running_stats": use_running_stats,
                "dtype": dtype,
                "param_dtype": param_dtype,
            }
        )
        w = initial_weights(key, in_features, out_features, init, options)
        if not isinstance(init_scale, jax.core.Tracer):
            init_scale = static_number("init_scale", init_scale)
        return cls._assemble({"w": w * init_scale}, options)

    @classmethod
    def from_arrays(cls, w: Any, b: Any = None, **others: Any) -> "DenseBlock":
        """A block with given weights.

        Args:
            w: ``[in, out]``. Its type is the default for ``dtype``.
            b: ``[out]``, or None for no bias.
            others: further leaves, and options of `create`. A leaf that is needed but not given
                starts as it does there.
        """
        check_option_names("DenseBlock.from_arrays", others, (*LEAVES, *OPTIONS))
        w = as_floating("w", w)
        options = DEFAULTS | {"use_bias": b is not None, "dtype": w.dtype} | others
        options |= cls._types(options, w.dtype)
        leaves = {name: others.get(name) for name in LEAVES} | {"w": w, "b": b}
        given = {name: leaf for name, leaf in leaves.items() if leaf is not None}
        cls._check_are_used(given, options)
        return cls._assemble(given, options)

    @classmethod
    def _used(cls, options: Mapping[str, Any]) -> list[str]:
        used = {Role.NORM: options["norm"] is not None, Role.STATISTIC: options["norm"] == "batch"}
        return [name for name in super()._used(options) if used.get(LEAVES[name][0], True)]

    def _usual(self) -> dict[str, Any]:
        return DEFAULTS | {"use_bias": self.norm != "batch"}

    def _stages(self, training: bool) -> Sequence[Stage]:
        norm = [norm_stage(self, self.norm, training)] if self.norm else []
        return [stages.Product(self.w, self.b), *norm, *self._last_stages(training)]


DEFAULTS = DenseBlock._defaults()


def mlp(
    key: Array,
    sizes: Sequence[int],
    *,
    activation: ActivationLike = "relu",
    output: Mapping[str, Any] | None = None,
    **block_options: Any,
) -> tuple[DenseBlock, ...]:
    """A chain of blocks, from ``sizes[0]`` inputs to ``sizes[-1]`` outputs.

    With ``"sine"``, the initial weights default to SIREN's: uniform within ``1 / in`` in the first
    block, and within ``sqrt(6 / in) / frequency`` in the others. SIREN's frequency is 30.

    Args:
        activation: for the hidden blocks, like every option of `DenseBlock.create` given here.
        output: options for the last block, which is otherwise plain linear in the same types.
    """
    if isinstance(sizes, str) or not hasattr(sizes, "__len__"):
        raise TypeError(f"sizes is {sizes!r}, expected a list such as [784, 256, 10].")
    if len(sizes) < 2:
        raise ValueError(f"sizes is {sizes!r}, expected at least the input and the output size.")
    if not isinstance(output, Mapping | None):
        raise TypeError(f"output is {output!r}, expected a dict such as {{'activation': 'tanh'}}.")
    check_option_names("mlp", block_options, DEFAULTS)
    check_option_names("mlp's output", output or {}, DEFAULTS)
    hidden: dict[str, Any] = {"activation": activation, **block_options}
    checked = DenseBlock._checked(DEFAULTS | hidden | {"use_bias": True})  # also if none is hidden
    last: dict[str, Any] = {name: hidden[name] for name in TYPES if name in hidden}
    options = [hidden] * (len(sizes) - 2) + [{**last, **(output or {})}]
    for i, own in enumerate(options if activation == "sine" and len(options) > 1 else []):
        if own.get("init") is None:
            options[i] = own | {"init": siren(checked["frequency"], is_first=i == 0)}
    shapes = itertools.pairwise(static_integer("each of sizes", size) for size in sizes)
    keys = jax.random.split(as_key("key", key), len(options))
    return tuple(DenseBlock.create(keys[i], *shape, **options[i]) for i, shape in enumerate(shapes))
