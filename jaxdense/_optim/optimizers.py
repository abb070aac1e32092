"""The optimisers' settings. Their formulas are in ``_kernels/update.py``."""

import dataclasses
import math
from typing import Any, Self

import jax
import numpy as np
from jax import Array

from .._base.arguments import as_scalar, is_traced, static_flag, static_number
from .._nn.layer import check_option_names

_BELOW_ONE = {"high": 1, "ends": "[)"}
_LIMITS: dict[str, dict[str, Any]] = {
    "momentum": _BELOW_ONE,
    "ema": _BELOW_ONE,
    "b1": _BELOW_ONE,
    "b2": _BELOW_ONE,
    "eps": {"ends": "()"},
    "clip_value": {"ends": "()"},
    "clip_norm": {"ends": "()"},
    "loss_scale": {"ends": "()"},
}


def as_setting(name: str, value: Any) -> Any:
    """A checked number as a leaf. Every number gets one type, so that a change compiles nothing."""
    if isinstance(value, jax.core.Tracer):
        return as_scalar(name, value)
    if getattr(value, "ndim", 0):  # the stacked settings of a sweep
        for member in np.asarray(value).flat:
            as_setting(name, member)
        return np.asarray(value, np.float64)
    return np.float64(static_number(name, value, 0, **_LIMITS.get(name, {"high": math.inf})))


def shown(value: Any, digits: int = 6) -> str:
    """A setting or a counter, for a ``repr``."""
    is_number = isinstance(value, np.generic | np.ndarray | Array) and value.ndim == 0
    if is_number and not is_traced(value):
        return f"{value.item():.{digits}g}"
    return getattr(value, "__name__", None) or repr(value)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Optimizer:
    learning_rate: Any
    _: dataclasses.KW_ONLY
    l1: Any = 0.0
    l2: Any = 0.0
    weight_decay: Any = 0.0
    clip_value: Any = None

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_with_keys(cls, cls._flatten, cls._unflatten)

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            is_off = value is None and name in ("momentum", "clip_value")
            if name == "nesterov":
                object.__setattr__(self, name, static_flag(name, value))
            elif not (is_off or (name == "learning_rate" and callable(value))):
                object.__setattr__(self, name, as_setting(name, value))
        object.__setattr__(self, "_static", self._static_names())

    def _static_names(self) -> tuple[str, ...]:
        schedule = ("learning_rate",) if callable(self.learning_rate) else ()
        return (*schedule, "nesterov") if hasattr(self, "nesterov") else schedule

    def _flatten(self) -> tuple[list[Any], Any]:
        static = {name: getattr(self, name) for name in self._static}  # type: ignore[attr-defined]
        names = tuple(name for name in self.__dataclass_fields__ if name not in static)
        leaves = [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in names]
        return leaves, (names, tuple(static.items()))

    @classmethod
    def _unflatten(cls, form: Any, leaves: Any) -> Self:
        names, static = form
        optimizer = object.__new__(cls)
        vars(optimizer).update(zip(names, leaves, strict=True), **dict(static))
        vars(optimizer)["_static"] = tuple(dict(static))
        return optimizer

    def replace(self, **changes: Any) -> Self:
        """A checked copy with other settings."""
        check_option_names(type(self).__name__, changes, self.__dataclass_fields__)
        return dataclasses.replace(self, **changes)

    def __repr__(self) -> str:
        fields = dataclasses.fields(self)
        pairs = ((f.name, shown(getattr(self, f.name)), f.default) for f in fields)
        changed = (
            f"{name}={text}"
            for name, text, default in pairs
            if text != shown(np.float64(default) if isinstance(default, float) else default)
        )
        return f"{type(self).__name__}({', '.join(changed)})"


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class SGD(Optimizer):
    """``v = g + momentum * v`` and ``w -= learning_rate * v``, as ``optax.sgd``.

    Args:
        learning_rate: a number, a traced scalar, or a function of the count of applied steps.
        momentum: None keeps no velocity.
        nesterov: step along ``g + momentum * v``.
        l1: adds ``l1 * sign(w)`` to the gradient of weight matrices.
        l2: adds ``2 * l2 * w`` to it.
        weight_decay: subtracts ``learning_rate * weight_decay * w`` from weight matrices.
        clip_value: clamps each element of the gradient, after L1 and L2.
    """

    momentum: Any = None
    nesterov: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.nesterov and self.momentum is None:
            raise ValueError("nesterov is True, but momentum is None. Give one, such as 0.9.")


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Adam(Optimizer):
    """``w -= learning_rate * m / (sqrt(v) + eps)``, as ``optax.adam`` and ``optax.adamw``.

    ``m`` and ``v`` are the debiased running means of ``g`` and ``g**2``, with decay rates ``b1``
    and ``b2``. The other settings are those of `SGD`.
    """

    b1: Any = 0.9
    b2: Any = 0.999
    eps: Any = 1e-8
