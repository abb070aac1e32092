"""`DenseBlock`: a product, a norm, an activation and dropout, as one pytree."""

import collections
import dataclasses
import inspect
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from .._base.arguments import (
    arithmetic_type,
    as_floating,
    as_key,
    one_of,
    static_flag,
    static_integer,
    static_number,
)
from .._base.record import Record
from .._kernels import stages
from .._kernels.activations import ACTIVATIONS, as_activation
from .._kernels.stages import Stage
from ..ops._normalize import as_dropout_rate, as_eps
from .chain import ChainLayer
from .layer import Role, check_option_names, converted, layer_types

_INITIALIZERS: dict[str, Callable[..., Array]] = {
    "xavier_uniform": jax.nn.initializers.xavier_uniform(),
    "xavier_normal": jax.nn.initializers.xavier_normal(),
    "he_uniform": jax.nn.initializers.he_uniform(),
    "he_normal": jax.nn.initializers.he_normal(),
    "zeros": jax.nn.initializers.zeros,
}

# Each leaf's role, and the value that a new one starts from.
LEAVES = {
    "w": (Role.WEIGHT, 0),
    "b": (Role.BIAS, 0),
    "norm_w": (Role.NORM, 1),
    "norm_b": (Role.NORM, 0),
    "running_mean": (Role.STATISTIC, 0),
    "running_var": (Role.STATISTIC, 1),
}

_OPTION_CHECKS: dict[str, Callable[[Any], Any]] = {
    "norm": lambda value: one_of("norm", value, (None, "rms", "layer", "batch")),
    "activation": lambda value: as_activation("activation", value),
    "negative_slope": lambda value: static_number("negative_slope", value),
    "dropout": lambda value: as_dropout_rate("dropout", value),
    "use_bias": lambda value: static_flag("use_bias", value),
    "eps": as_eps,
    "norm_momentum": lambda value: static_number("norm_momentum", value, 0, 1),
    "use_running_stats": lambda value: static_flag("use_running_stats", value),
}
OPTIONS = (*_OPTION_CHECKS, "dtype", "param_dtype")
# All options are one static field, since every jitted call handles each field of each block.
Options = collections.namedtuple("Options", OPTIONS)  # type: ignore[misc]


def _option(name: str) -> Any:
    return property(operator.attrgetter(f"_options.{name}"))


@dataclasses.dataclass(frozen=True, eq=False, repr=False, init=False)
class DenseBlock(Record, ChainLayer):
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
    _options: Options

    _remedy = "Call DenseBlock.create or DenseBlock.from_arrays, or replace on a block."

    norm = _option("norm")
    activation = _option("activation")
    negative_slope = _option("negative_slope")
    dropout = _option("dropout")
    use_bias = _option("use_bias")
    eps = _option("eps")
    norm_momentum = _option("norm_momentum")
    use_running_stats = _option("use_running_stats")
    dtype = _option("dtype")
    param_dtype = _option("param_dtype")

    @classmethod
    def create(
        cls,
        key: Array,
        in_features: int,
        out_features: int,
        *,
        norm: str | None = None,
        activation: str = "identity",
        negative_slope: float = 0.01,
        dropout: float = 0.0,
        use_bias: bool | None = None,
        init: str | Callable[..., Array] | None = None,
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
            activation: a kind of `ops.activation`.
            dropout: the share of values dropped in training, in ``[0, 1)``.
            use_bias: by default true, except before BatchNorm, which cancels a bias.
            init: ``"xavier_uniform"``, ``"xavier_normal"``, ``"he_uniform"``, ``"he_normal"``,
                ``"zeros"`` or a ``jax.nn.initializers`` function. By default He before the
                ReLU-like activations, and else Xavier, both uniform.
            init_scale: a factor on the initial weights.
            norm_momentum: running statistics become ``m * old + (1 - m) * batch``.
            use_running_stats: normalise by them in training too, and leave them alone.
            dtype: the type of activations and products.
            param_dtype: the type of the leaves; by default float32, or float64 with that ``dtype``.
        """
        shape = (
            static_integer("in_features", in_features),
            static_integer("out_features", out_features),
        )
        types = layer_types(dtype, param_dtype)
        if init is None:
            rectifies = ACTIVATIONS[as_activation("activation", activation)].rectifies
            init = "he_uniform" if rectifies else "xavier_uniform"
        if not callable(init):
            init = _INITIALIZERS[one_of("init", init, _INITIALIZERS)]
        w = init(as_key("key", key), shape, arithmetic_type(types["param_dtype"]))
        if w.shape != shape:
            raise ValueError(f"init returned shape {w.shape}, expected {shape}.")
        if not isinstance(init_scale, jax.core.Tracer):
            init_scale = static_number("init_scale", init_scale)
        options = {
            "norm": norm,
            "activation": activation,
            "negative_slope": negative_slope,
            "dropout": dropout,
            "use_bias": norm != "batch" if use_bias is None else use_bias,
            "eps": eps,
            "norm_momentum": norm_momentum,
            "use_running_stats": use_running_stats,
        }
        return assemble({"w": w * init_scale}, options | types)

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
        options |= layer_types(options["dtype"], options["param_dtype"], w.dtype)
        leaves = {name: others.get(name) for name in LEAVES} | {"w": w, "b": b}
        given = {name: leaf for name, leaf in leaves.items() if leaf is not None}
        _check_leaves_are_used(given, options)
        return assemble(given, options)

    @property
    def in_features(self) -> int:
        return self.w.shape[-2]

    @property
    def out_features(self) -> int:
        return self.w.shape[-1]

    def replace(self, **changes: Any) -> "DenseBlock":
        """A checked copy with other leaves or options. A new ``norm`` adds or drops its leaves."""
        check_option_names("DenseBlock.replace", changes, (*LEAVES, *OPTIONS))
        options = {name: changes.get(name, getattr(self, name)) for name in OPTIONS}
        if "b" in changes and "use_bias" not in changes:
            options["use_bias"] = changes["b"] is not None
        if "dtype" in changes or "param_dtype" in changes:
            options |= layer_types(options["dtype"], changes.get("param_dtype"), self.param_dtype)
        _check_leaves_are_used(changes, options)
        return assemble({name: changes.get(name, getattr(self, name)) for name in LEAVES}, options)

    def astype(self, dtype: DTypeLike, param_dtype: DTypeLike | None = None) -> "DenseBlock":
        """A copy that computes in ``dtype``.

        By default the leaves are never narrowed, so changing ``dtype`` and back loses nothing.
        A narrower ``param_dtype`` is refused if a value would overflow.
        """
        return self.replace(dtype=dtype, param_dtype=param_dtype)

    def _stages(self, training: bool) -> Sequence[Stage]:
        measures = training and self.norm == "batch" and not self.use_running_stats
        statistics = self.running_mean, self.running_var, self.norm_momentum if measures else None
        norm = stages.Norm(self.norm, self.eps, self.norm_w, self.norm_b, *statistics)
        return [
            stages.Product(self.w, self.b),
            *[norm] * (self.norm is not None),
            stages.Activation(self.activation, self.negative_slope),
            stages.Dropout(self.dropout if training else 0.0),
        ]

    def _role(self, leaf_name: str) -> Role:
        return LEAVES[leaf_name][0]

    def __repr__(self) -> str:
        shape: tuple[int, ...] = getattr(self.w, "shape", ())
        if len(shape) < 2:  # a mask, or some other tree in the form of a block
            leaves = (f"{name}={getattr(self, name)!r}" for name in leaves_of(self))
            return f"DenseBlock({', '.join(leaves)})"
        sizes = " x ".join(map(str, shape[:-1])) + f" -> {shape[-1]}"
        options = {name: getattr(self, name) for name in _OPTION_CHECKS}
        return self._describe(sizes, options, DEFAULTS | {"use_bias": self.norm != "batch"})


jax.tree_util.register_dataclass(DenseBlock, data_fields=list(LEAVES), meta_fields=["_options"])

DEFAULTS = {
    name: parameter.default
    for name, parameter in inspect.signature(DenseBlock.create).parameters.items()
    if parameter.kind is parameter.KEYWORD_ONLY
}


def checked_options(options: Mapping[str, Any]) -> dict[str, Any]:
    checked = {name: check(options[name]) for name, check in _OPTION_CHECKS.items()}
    return checked | layer_types(options["dtype"], options["param_dtype"])


def leaves_used(options: Mapping[str, Any]) -> list[str]:
    used = {
        Role.WEIGHT: True,
        Role.BIAS: options["use_bias"],
        Role.NORM: options["norm"] is not None,
        Role.STATISTIC: options["norm"] == "batch",
    }
    return [name for name, (role, _) in LEAVES.items() if used[role]]


def _check_leaves_are_used(given: Mapping[str, Any], options: Mapping[str, Any]) -> None:
    used = leaves_used(checked_options(options))
    for name in LEAVES:
        if name in given and (given[name] is not None) != (name in used):
            raise ValueError(
                f"{name} {'is needed' if name in used else 'is not used'} by a block with "
                f"norm={options['norm']!r} and use_bias={options['use_bias']}."
            )


def leaves_of(block: DenseBlock) -> list[str]:
    return leaves_used(block._options._asdict())


def assemble(leaves: Mapping[str, Any], options: Mapping[str, Any]) -> DenseBlock:
    """A checked block. The vectors that `leaves` lacks start afresh."""
    options = checked_options(options)
    w = as_floating("w", leaves["w"])
    if w.ndim < 2 or 0 in w.shape[-2:]:
        raise ValueError(f"w has shape {w.shape}, expected [in, out].")
    arrays: dict[str, Any] = dict.fromkeys(LEAVES)
    for name in leaves_used(options):
        role, start = LEAVES[name]
        shape = w.shape if name == "w" else (*w.shape[:-2], w.shape[-1])
        dtype = options["param_dtype"]
        if role is Role.STATISTIC:
            dtype = arithmetic_type(dtype)
        given = leaves.get(name)
        leaf = jnp.full(shape, start, dtype) if given is None else as_floating(name, given)
        if leaf.shape != shape:
            raise ValueError(f"{name} has shape {leaf.shape}, expected {shape} beside w {w.shape}.")
        arrays[name] = converted(name, leaf, dtype)
    return DenseBlock(**arrays, _options=Options(**options))


def mlp(
    key: Array,
    sizes: Sequence[int],
    *,
    activation: str = "relu",
    output: Mapping[str, Any] | None = None,
    **block_options: Any,
) -> tuple[DenseBlock, ...]:
    """A chain of blocks, from ``sizes[0]`` inputs to ``sizes[-1]`` outputs.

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
    checked_options(DEFAULTS | hidden | {"use_bias": True})  # also if there is no hidden block
    last: dict[str, Any] = {
        name: hidden[name] for name in ("dtype", "param_dtype") if name in hidden
    }
    options = [hidden] * (len(sizes) - 2) + [{**last, **(output or {})}]
    shapes = itertools.pairwise(static_integer("each of sizes", size) for size in sizes)
    keys = jax.random.split(as_key("key", key), len(options))
    return tuple(DenseBlock.create(keys[i], *shape, **options[i]) for i, shape in enumerate(shapes))
