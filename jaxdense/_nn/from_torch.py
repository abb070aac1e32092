"""PyTorch's modules as layers."""

from collections.abc import Iterator
from typing import Any, NoReturn

import jax
import numpy as np

from .._base.foreign import host_numbers
from .._base.neighbours import optional
from .dense import DenseBlock
from .norm import Norm

_ACTIVATIONS = {
    "ReLU": "relu",
    "LeakyReLU": "leaky_relu",
    "Sigmoid": "sigmoid",
    "Tanh": "tanh",
    "SiLU": "silu",
    "Mish": "mish",
    "GELU": "gelu_exact",
    "Softplus": "softplus",
    "ELU": "elu",
}
_NORMS = {"LayerNorm": "layer", "RMSNorm": "rms", "BatchNorm1d": "batch"}
_KNOWN = ("Linear", *_NORMS, *_ACTIVATIONS, "Dropout", "Identity", "Sequential")
# In the order in which a block applies them.
_STAGES = ("w", "norm", "activation", "dropout")


class _Module:
    """One of PyTorch's, with the name by which to refuse it."""

    def __init__(self, name: str, module: Any) -> None:
        self.name, self.module, self.kind = name, module, type(module).__name__
        # A subclass may compute anything.
        if self.kind not in _KNOWN or type(module) is not getattr(_nn(), self.kind):
            self.refuse(f"expected one of nn.{', '.join(_KNOWN)}")
        if module._forward_hooks or module._forward_pre_hooks:
            self.refuse("it has hooks, which may change its result")

    def refuse(self, reason: str) -> NoReturn:
        raise ValueError(f"{self.name} is a {self.kind} that no block can stand for: {reason}.")

    def members(self) -> Iterator["_Module"]:
        if self.kind == "Sequential":
            for i, child in enumerate(self.module):
                yield from _Module(f"{self.name}[{i}]", child).members()
        elif self.kind != "Identity":
            yield self

    def _arrays(self, **names: str) -> dict[str, np.ndarray]:
        """Copies, since PyTorch trains its own in place."""
        tensors = {ours: getattr(self.module, theirs, None) for ours, theirs in names.items()}
        arrays = {n: host_numbers(self.name, t).copy() for n, t in tensors.items() if t is not None}
        if any(jax.dtypes.canonicalize_dtype(a.dtype) != a.dtype for a in arrays.values()):
            self.refuse("it is float64. Call float() on it, or use JAX's x64 mode")
        return arrays

    def _norm(self, features: int | None, dtype: np.dtype) -> dict[str, Any]:
        """Of an input that has so many `features`, if they are known."""
        module, options = self.module, {}
        if self._normalized != (features or self._normalized[-1],):
            self.refuse(
                f"it normalises {self._normalized}, and not only the last axis of its input"
            )
        if self.kind == "BatchNorm1d":
            if module.momentum is None or not module.track_running_stats:
                self.refuse("it needs a momentum and running statistics")
            options = {"norm_momentum": 1 - module.momentum}
            options |= self._arrays(running_mean="running_mean", running_var="running_var")
        if module.eps is None and dtype.itemsize == 2:
            self.refuse("in 16 bits it needs an eps")
        eps = float(np.finfo(dtype).eps) if module.eps is None else module.eps
        arrays = self._arrays(norm_w="weight", norm_b="bias")
        return {"norm": _NORMS[self.kind], "eps": eps, **options, **arrays}

    @property
    def _normalized(self) -> tuple[int, ...]:
        return tuple(getattr(self.module, "normalized_shape", None) or (self.module.num_features,))

    def as_layer(self, features: int | None, dtype: np.dtype) -> Norm:
        """For a norm that is no part of a block."""
        arguments = self._norm(features, dtype)
        layer = Norm.create(self._normalized[0], arguments.pop("norm"), dtype=dtype)
        return layer.replace(**arguments)

    def arguments(self, block: dict[str, Any]) -> dict[str, Any]:
        """For `DenseBlock.from_arrays`. The first is among `_STAGES`. `block` has those so far."""
        module = self.module
        if self.kind == "Linear":
            arrays = self._arrays(w="weight", b="bias")
            return arrays | {"w": arrays["w"].T}
        if not block:
            self.refuse("it must follow a Linear")
        if self.kind in _NORMS:
            return self._norm(block["w"].shape[1], block["w"].dtype)
        if self.kind == "Dropout":
            return {"dropout": module.p} if module.p < 1 else self.refuse("it drops everything")
        if self.kind == "GELU" and module.approximate == "tanh":
            return {"activation": "gelu"}
        if self.kind == "ELU" and module.alpha != 1:
            self.refuse("ours has alpha=1")
        if self.kind == "Softplus" and (module.beta != 1 or module.threshold < 20):
            self.refuse("ours has beta=1, and no threshold")
        slope = {"negative_slope": module.negative_slope} if self.kind == "LeakyReLU" else {}
        return {"activation": _ACTIVATIONS[self.kind], **slope}


def _nn() -> Any:
    return optional("torch.nn", "jd.from_torch")


def _add_to(block: dict[str, Any], member: _Module) -> None:
    arguments = member.arguments(block)
    later = set(_STAGES[_STAGES.index(next(iter(arguments))) :])
    if member.kind in ("ReLU", "LeakyReLU"):  # dropout may come before them or after
        later.discard("dropout")
    if taken := later & block.keys():
        member.refuse(f"it follows the block's {min(taken)}. The order is activation, dropout")
    block |= arguments


def from_torch(module: Any) -> tuple[Any, ...]:
    """Layers that compute what a PyTorch module does, with copies of its weights.

    In training, a norm also learns a weight or a bias that PyTorch's lacks, and BatchNorm's running
    variance is the biased one.

    Args:
        module: an ``nn.Linear``, or an ``nn.Sequential`` of them. Each may be followed by a norm,
            an activation and dropout, in that order. A norm in any other place becomes a `Norm`.

    Raises:
        ValueError: with the name of the first module that no layer can stand for exactly.
    """
    if not isinstance(module, _nn().Module):
        raise TypeError(f"module is a {type(module).__name__}, expected an nn.Sequential.")
    parts: list[Any] = []  # a block's arguments, or a norm's module
    weights: list[Any] = []
    for member in _Module("module", module).members():
        for weight in member.module.parameters():
            if any(weight is other for other in weights):
                member.refuse("it shares its weights with another")
            weights.append(weight)
        parts += [{}] * (member.kind == "Linear")
        block = parts[-1] if parts and isinstance(parts[-1], dict) else {}
        if member.kind in _NORMS and block.keys() & _STAGES != {"w"}:
            parts.append(member)
        else:
            _add_to(block, member)
    dtype = next((part["w"].dtype for part in parts if isinstance(part, dict)), None)
    if dtype is None:
        raise ValueError("module has no Linear, but a chain needs at least one.")
    layers: list[Any] = []
    for part in parts:
        if isinstance(part, dict):
            layers.append(DenseBlock.from_arrays(**part))
        else:
            layers.append(part.as_layer(layers[-1].out_features if layers else None, dtype))
    return tuple(layers)
