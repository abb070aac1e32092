"""`RNN`: the weights and options of a recurrent network, as one pytree."""

import dataclasses
import itertools
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from .._base.arguments import (
    arithmetic_type,
    as_floating,
    as_key,
    one_of,
    static_flag,
    static_integer,
)
from .._kernels.recurrence import GATES
from ..ops._normalize import as_dropout_rate
from .layer import Layer, Role, check_option_names, converted, layer_types

_TORCH_NAMES = {"w_ih": "weight_ih", "w_hh": "weight_hh", "b_ih": "bias_ih", "b_hh": "bias_hh"}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Weights:
    """One direction of one layer."""

    w_ih: Array | None  # [in, gates * hidden]; None in the first layer with skip_input
    w_hh: Array  # [hidden, gates * hidden]
    b_ih: Array
    b_hh: Array


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RNN(Layer):
    """A recurrent network as a frozen pytree. Make one with `create`, and run it with `rnn`.

    ``weights[layer][direction]`` has ``w_ih`` ``[in, gates * hidden]``, ``w_hh``
    ``[hidden, gates * hidden]``, ``b_ih`` and ``b_hh``. The options are static attributes.
    """

    weights: tuple[tuple[Weights, ...], ...]

    cell: str
    in_features: int
    hidden_size: int
    layers: int
    bidirectional: bool
    dropout: float
    skip_input: bool
    dtype: np.dtype
    param_dtype: np.dtype

    @classmethod
    def create(
        cls,
        key: Array,
        cell: str,
        in_features: int,
        hidden_size: int,
        *,
        layers: int = 1,
        bidirectional: bool = False,
        dropout: float = 0.0,
        skip_input: bool = False,
        dtype: DTypeLike = jnp.float32,
        param_dtype: DTypeLike | None = None,
    ) -> "RNN":
        """A network whose leaves are uniform within ``1 / sqrt(hidden_size)``.

        Args:
            cell: ``"relu"``, ``"tanh"``, ``"lstm"`` or ``"gru"``, with PyTorch's equations.
            dropout: acts between layers in training.
            skip_input: feeds ``x`` to every gate of the first layer, with no ``w_ih``.
            dtype: and ``param_dtype`` as for `DenseBlock.create`.
        """
        values = (
            cell,
            in_features,
            hidden_size,
            layers,
            bidirectional,
            dropout,
            skip_input,
            dtype,
            param_dtype,
        )
        key, counter = as_key("key", key), itertools.count()

        def draw(name: str, shape: tuple[int, ...], dtype: np.dtype) -> Array:
            own, bound = jax.random.fold_in(key, next(counter)), hidden_size**-0.5
            values = jax.random.uniform(own, shape, arithmetic_type(dtype), -bound, bound)
            return values.astype(dtype)

        return _build(dict(zip(_OPTIONS, values, strict=True)), draw)

    @classmethod
    def from_state_dict(cls, cell: str, arrays: Mapping[str, Any]) -> "RNN":
        """From PyTorch's names and shapes: ``weight_ih_l0``, ..., ``bias_hh_l1_reverse``.

        Its sizes and type come from the arrays. A dict without any bias gives zero biases.
        """
        for name in ("weight_hh_l0", "weight_ih_l0"):
            if name not in arrays:
                raise ValueError(
                    f"arrays is missing {name}. It has {', '.join(arrays) or 'nothing'}."
                )
        if "weight_hr_l0" in arrays:
            raise ValueError(
                "arrays has the extra name weight_hr_l0 of an LSTM with proj_size, which RNN lacks."
            )
        unread = {name: as_floating(name, array) for name, array in arrays.items()}
        w_hh, has_bias = unread["weight_hh_l0"], any(name.startswith("bias") for name in unread)
        hidden, first = w_hh.shape[-1] if w_hh.ndim else 1, unread["weight_ih_l0"]
        numbers = {m[1] for name in unread if (m := re.fullmatch(r"weight_hh_l(\d+)", name))}
        options = {
            "cell": cell,
            "in_features": first.shape[-1] if first.ndim else 1,
            "hidden_size": hidden,
            "layers": len(numbers),
            "bidirectional": any(name.endswith("_reverse") for name in unread),
            "dropout": 0.0,
            "skip_input": False,
            "dtype": w_hh.dtype,
            "param_dtype": None,
        }

        def take(name: str, shape: tuple[int, ...], dtype: np.dtype) -> Array:
            if name.startswith("bias") and not has_bias:
                return jnp.zeros(shape, dtype)
            if name not in unread:
                raise ValueError(f"arrays is missing {name}.")
            if unread[name].shape != shape[::-1]:
                raise ValueError(
                    f"{name} has shape {unread[name].shape}, expected {shape[::-1]} for a {cell}."
                )
            return unread.pop(name).T.astype(dtype)

        net = _build(options, take)
        if unread:
            raise ValueError(
                f"arrays has the extra name {min(unread)}, which a {cell} does not use."
            )
        return net

    def to_state_dict(self) -> dict[str, np.ndarray]:
        """NumPy arrays under PyTorch's names and shapes. ``skip_input`` gives identities."""
        identities = np.tile(
            np.eye(self.hidden_size if self.skip_input else 0, dtype=self.param_dtype),
            GATES[self.cell],
        )
        return {
            _torch_name(leaf, layer, direction): np.array(
                (identities if array is None else array).T, order="C"
            )
            for layer, directions in enumerate(self.weights)
            for direction, weights in enumerate(directions)
            for leaf, array in vars(weights).items()
        }

    def replace(self, **changes: Any) -> "RNN":
        """A checked copy with other ``weights``, ``dropout``, ``dtype`` or ``param_dtype``."""
        check_option_names("RNN.replace", changes, ("weights", "dropout", "dtype", "param_dtype"))
        leaves = jax.tree.leaves(changes.pop("weights", self.weights))
        if len(leaves) != len(jax.tree.leaves(self)):
            raise ValueError(
                f"weights has {len(leaves)} leaves, expected {len(jax.tree.leaves(self))}."
            )
        if changes.keys() & {"dtype", "param_dtype"}:
            changes |= layer_types(
                changes.get("dtype", self.dtype), changes.get("param_dtype"), self.param_dtype
            )

        def take(name: str, shape: tuple[int, ...], dtype: np.dtype) -> Array:
            leaf = as_floating(name, leaves.pop(0))
            if leaf.shape[-len(shape) :] != shape:
                raise ValueError(f"the leaf for {name} has shape {leaf.shape}, expected {shape}.")
            return converted(name, leaf, dtype)

        return _build(options_of_rnn(self) | changes, take)

    def astype(self, dtype: DTypeLike, param_dtype: DTypeLike | None = None) -> "RNN":
        """As `DenseBlock.astype`."""
        return self.replace(dtype=dtype, param_dtype=param_dtype)

    def _role(self, leaf_name: str) -> Role:
        return Role.WEIGHT if leaf_name.startswith("w_") else Role.BIAS

    def __repr__(self) -> str:
        defaults = {"layers": 1, "bidirectional": False, "dropout": 0.0, "skip_input": False}
        sizes = f"{self.cell!r}, {self.in_features} -> {self.hidden_size}"
        return self._describe(sizes, {name: getattr(self, name) for name in defaults}, defaults)


_OPTIONS = [field.name for field in dataclasses.fields(RNN)[1:]]
jax.tree_util.register_dataclass(RNN, data_fields=["weights"], meta_fields=_OPTIONS)


def _torch_name(leaf: str, layer: int, direction: int) -> str:
    return f"{_TORCH_NAMES[leaf]}_l{layer}{'_reverse' * direction}"


def _build(
    options: Mapping[str, Any], leaf_of: Callable[[str, tuple[int, ...], np.dtype], Any]
) -> RNN:
    """A checked network. ``leaf_of(PyTorch's name, our shape, dtype)`` gives each leaf in order."""
    checked: dict[str, Any] = {
        "cell": one_of("cell", options["cell"], GATES),
        "dropout": as_dropout_rate("dropout", options["dropout"]),
        **{
            name: static_integer(name, options[name])
            for name in ("in_features", "hidden_size", "layers")
        },
        **{name: static_flag(name, options[name]) for name in ("bidirectional", "skip_input")},
        **layer_types(options["dtype"], options["param_dtype"]),
    }
    features = checked["in_features"]
    hidden = checked["hidden_size"]
    directions = 1 + checked["bidirectional"]
    if checked["skip_input"] and features != hidden:
        raise ValueError(
            f"skip_input needs in_features == hidden_size, but they are {features} and {hidden}."
        )
    width = GATES[checked["cell"]] * hidden

    def weights_of(layer: int, direction: int) -> Weights:
        shapes = {
            "w_ih": (directions * hidden if layer else features, width),
            "w_hh": (hidden, width),
            "b_ih": (width,),
            "b_hh": (width,),
        }
        if layer == 0 and checked["skip_input"]:
            del shapes["w_ih"]
        leaves = {
            leaf: leaf_of(_torch_name(leaf, layer, direction), shape, checked["param_dtype"])
            for leaf, shape in shapes.items()
        }
        return Weights(leaves.pop("w_ih", None), **leaves)

    weights = tuple(
        tuple(weights_of(layer, d) for d in range(directions)) for layer in range(checked["layers"])
    )
    return RNN(weights=weights, **checked)


def options_of_rnn(net: RNN) -> dict[str, Any]:
    types = {"dtype": net.dtype.name, "param_dtype": net.param_dtype.name}
    return {name: getattr(net, name) for name in _OPTIONS} | types


def blank_rnn(options: Mapping[str, Any]) -> RNN:
    """With shapes for leaves."""
    return _build(options, lambda name, shape, dtype: jax.ShapeDtypeStruct(shape, dtype))
