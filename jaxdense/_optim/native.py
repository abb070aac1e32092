"""`SGD` and `Adam` as a rule. Its kernels update in place, and form a weight's gradient too."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._base.arguments import as_scalar
from .._base.record import Record
from .._kernels.product import Factors
from .._kernels.update import (
    MAX_PARAMETERS,
    SETTINGS,
    GradientNorm,
    Limit,
    ProductUpdate,
    Update,
)
from .._nn.layer import Role
from .._primitive import Arrays
from .moments import Moments
from .optimizers import Adam, Optimizer
from .protocol import Gradients, Parameter, Rule, Step


def _slot(path: Any) -> int:
    return SETTINGS.index("b1" if path[0].name == "momentum" else path[0].name)


def _calls(parameters: dict[int, Parameter]) -> Iterator[tuple[list[int], int]]:
    """The positions that one call can take, and a bit for each that says whether it decays."""
    alike: dict[Any, list[int]] = {}
    for position, parameter in parameters.items():
        if parameter.value.size:
            alike.setdefault(parameter.value.dtype, []).append(position)
    for positions in alike.values():
        for first in range(0, len(positions), MAX_PARAMETERS):
            own = positions[first : first + MAX_PARAMETERS]
            yield own, sum(1 << i for i, p in enumerate(own) if parameters[p].role is Role.WEIGHT)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, init=False)
class NativeRule(Record, Rule):
    """All its settings are one leaf, since each leaf costs a jitted call a microsecond."""

    settings: Array  # [..., len(SETTINGS)]
    form: Any = dataclasses.field(metadata={"static": True})  # the optimiser's tree structure

    takes_factors = True

    @classmethod
    def of(cls, optimizer: Optimizer) -> "NativeRule":
        given = {_slot(path): leaf for path, leaf in jax.tree_util.tree_leaves_with_path(optimizer)}
        values = [
            given.get(i, -1.0 if name == "clip_value" else 0.0) for i, name in enumerate(SETTINGS)
        ]
        numpy: Any = jnp if any(isinstance(value, Array) for value in values) else np
        settings = jnp.array(numpy.stack(numpy.broadcast_arrays(*values), -1))
        return cls(settings=settings, form=jax.tree.structure(optimizer))

    @functools.cached_property
    def _options(self) -> Any:
        return self.form.unflatten([0] * self.form.num_leaves)

    @property
    def optimizer(self) -> Optimizer:
        is_array = isinstance(self.settings, np.ndarray | Array)
        return jax.tree_util.tree_map_with_path(
            lambda path, _: self.settings[..., _slot(path)] if is_array else self.settings,
            self._options,
        )

    @property
    def kind(self) -> str:
        if isinstance(self._options, Adam):
            return "adam"
        return "sgd" if self._options.momentum is None else "sgd with momentum"

    @property
    def nesterov(self) -> bool:
        return getattr(self._options, "nesterov", False)

    @property
    def stored(self) -> Optimizer:
        return self.optimizer

    def restored(self, stored: Optimizer) -> Rule:
        return self.of(stored)

    @property
    def stored_rate(self) -> Array:
        return self.settings[..., SETTINGS.index("learning_rate")]

    def scheduled_rate(self, updates: Array) -> Array | None:
        rate = self._options.learning_rate
        return as_scalar("the schedule's rate", rate(updates)) if callable(rate) else None

    def gradient_limit(
        self, dtype: Any, rate: Array | None, lr_scale: Array, loss_scale: Array | None
    ) -> Limit:
        scalars = {"learning_rate": rate, "lr_scale": lr_scale, "loss_scale": loss_scale}
        given = {name: scalar for name, scalar in scalars.items() if scalar is not None}
        limit = Limit(given | {"settings": self.settings}, self.moment_count)
        return limit if dtype == jnp.float32 else Limit({"limit": limit.value(dtype)})

    def squares(
        self, parameters: dict[int, Parameter], gradients: Gradients, loss_scale: Array | None
    ) -> Array:
        parts = (
            GradientNorm(decayed)(
                members=[{"gradient": gradients[p], "w": parameters[p].value} for p in own],
                settings=self.settings,
                loss_scale=loss_scale,
            )["squares"]
            for own, decayed in _calls(parameters)
        )
        return jnp.asarray(sum(parts))

    def apply(
        self, parameters: dict[int, Parameter], prepared: Gradients, moments: Moments, step: Step
    ) -> tuple[dict[int, Array], Moments, Rule]:
        shared, by_leaf = step._asdict() | {"settings": self.settings}, moments.by_leaf()
        new: dict[int, Arrays] = {}
        for p, parameter in parameters.items():
            if parameter.value.size and isinstance(factors := prepared[p], Factors):
                fused = ProductUpdate(self.moment_count, self.nesterov, factors.exact)
                new[p] = fused(
                    a=factors.a, b=factors.b, w=parameter.value, moments=by_leaf[p], **shared
                )
        # One call takes the pack as it is if it has all of the pack's vectors. That fails only
        # after `TrainState.replace` has given them different optimisers.
        stored = sorted(parameters.keys() - new.keys(), key=lambda p: (p not in moments.packed, p))
        new_pack = None
        for own, decayed in _calls({p: parameters[p] for p in stored}):
            count = len(moments.packed) * (own[: len(moments.packed)] == moments.packed)
            members = [
                {
                    "gradient": prepared[p],
                    "w": parameters[p].value,
                    "moments": None if i < count else by_leaf[p],
                }
                for i, p in enumerate(own)
            ]
            op = Update(self.moment_count, self.nesterov, decayed, count)
            results = op(members=members, moments=moments.pack if count else None, **shared)
            new |= dict(zip(own, results["members"], strict=True))
            new_pack = results.get("new_moments", new_pack)
        moved = {p: results.get("new_moments") for p, results in new.items()}
        return (
            {p: results["new_w"] for p, results in new.items()},
            moments.updated(moved, new_pack),
            self,
        )
