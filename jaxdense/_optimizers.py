"""The optimisers' settings. The formulas are in ``ops/_update.py`` and ``ffi/math/optimizer.h``."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ._arguments import as_scalar, static_flag, static_number
from ._layer import check_option_names
from ._record import Record
from .ops._update import SETTINGS

Schedule = Callable[[Array], Any]

_BELOW_ONE = {"high": 1, "ends": "[)"}
_LIMITS: dict[str, dict[str, Any]] = {
    "momentum": _BELOW_ONE,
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
        def shown(value: Any) -> str:
            is_number = isinstance(value, np.generic | np.ndarray | Array) and value.ndim == 0
            if is_number and not isinstance(value, jax.core.Tracer):
                return f"{float(value):g}"
            return getattr(value, "__name__", None) or repr(value)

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


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, init=False)
class Rule(Record):
    """An optimiser as a state holds it: one leaf, since each costs a step a microsecond."""

    settings: Array  # [..., len(SETTINGS)]
    form: Any = dataclasses.field(metadata={"static": True})  # the optimiser's tree structure

    @classmethod
    def of(cls, optimizer: Optimizer) -> "Rule":
        given = {_slot(path): leaf for path, leaf in jax.tree_util.tree_leaves_with_path(optimizer)}
        values = [
            given.get(i, np.inf if name == "clip_value" else 0.0) for i, name in enumerate(SETTINGS)
        ]
        numpy: Any = jnp if any(isinstance(value, Array) for value in values) else np
        settings = jnp.array(numpy.stack(numpy.broadcast_arrays(*values), -1))
        return cls(settings=settings, form=jax.tree.structure(optimizer))

    def _with_leaves(self, leaf_at: Callable[[int], Any]) -> Any:
        blank = self.form.unflatten([0] * self.form.num_leaves)
        return jax.tree_util.tree_map_with_path(lambda path, _: leaf_at(_slot(path)), blank)

    @property
    def optimizer(self) -> Optimizer:
        is_array = isinstance(self.settings, np.ndarray | Array)
        return self._with_leaves(
            lambda slot: self.settings[..., slot] if is_array else self.settings
        )

    @functools.cached_property
    def _options(self) -> Any:
        return self._with_leaves(lambda slot: 0)

    @property
    def moment_count(self) -> int:
        """How many arrays the optimiser keeps for each parameter."""
        return 2 if isinstance(self._options, Adam) else int(self._options.momentum is not None)

    @property
    def nesterov(self) -> bool:
        return getattr(self._options, "nesterov", False)

    def scheduled_rate(self, step: Array, skipped: Array) -> Array | None:
        rate = self._options.learning_rate
        return as_scalar("the schedule's rate", rate(step - skipped)) if callable(rate) else None


def _slot(path: Any) -> int:
    return SETTINGS.index("b1" if path[0].name == "momentum" else path[0].name)


def as_rules(name: str, optimizers: Any) -> Any:
    """A prefix tree of optimisers, with a rule for each."""

    def as_rule(node: Any) -> Rule:
        if not isinstance(node, Optimizer):
            raise TypeError(
                f"{name} holds a {type(node).__name__}, expected jd.SGD, jd.Adam or None. "
                "An Optax optimiser runs through Optax itself, with jd.trainable_mask."
            )
        return Rule.of(node)

    return jax.tree.map(
        as_rule,
        optimizers,
        is_leaf=lambda node: isinstance(node, Optimizer) or hasattr(node, "init"),
    )


def as_optimizers(rules: Any) -> Any:
    return jax.tree.map(lambda r: r.optimizer, rules, is_leaf=lambda node: isinstance(node, Rule))
