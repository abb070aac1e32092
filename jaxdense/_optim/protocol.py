"""What a training state asks of an optimiser."""

import abc
import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._kernels.update import Limit
from .._nn.layer import Role
from .moments import MOMENT_NAMES, Moments

# By the position of the leaf among the model's.
Gradients = dict[int, Any]


class Step(NamedTuple):
    """What is known of a step before any parameter moves. None stands for a factor of 1."""

    finite: Array  # if false, everything must stay as it is
    step: Array
    skipped: Array
    loss_scale: Array | None  # gradients are divided by it first,
    clip_scale: Array | None  # and multiplied by this last
    lr_scale: Array
    learning_rate: Array | None  # from `Rule.scheduled_rate`
    ema: Array | None  # the decay of the running averages, if there are any


class Rule(abc.ABC):
    """An optimiser as a state holds it: a frozen pytree, which may hold arrays of its own.

    The state keeps the moments for it, since they outlive a change of optimiser. Whatever else it
    needs, such as Optax's state, it keeps in itself.
    """

    # Whether a gradient may come to `apply` as `Factors`.
    takes_factors: ClassVar[bool] = False

    @property
    @abc.abstractmethod
    def kind(self) -> str:
        """Its name in checkpoints, and in `MOMENT_NAMES` if it has moments."""

    @property
    @abc.abstractmethod
    def optimizer(self) -> Any:
        """As the user gave it."""

    @property
    def moment_count(self) -> int:
        return len(MOMENT_NAMES.get(self.kind, ()))

    @property
    @abc.abstractmethod
    def stored(self) -> Any:
        """Its arrays, in the tree by which a checkpoint names them."""

    @abc.abstractmethod
    def restored(self, stored: Any) -> "Rule":
        """With other such arrays."""

    @property
    @abc.abstractmethod
    def stored_rate(self) -> Array | None:
        """Its learning rate, if that is known and `scheduled_rate` gives none."""

    def scheduled_rate(self, updates: Array) -> Array | None:
        """For the update that follows so many. It reads none of the rule's arrays."""
        return None

    def gradient_limit(
        self, dtype: Any, rate: Array | None, lr_scale: Array, loss_scale: Array | None
    ) -> Limit:
        """A step of parameters of that type is skipped unless all gradients are below this."""
        return Limit({"limit": jnp.asarray(np.finfo(dtype).max)})

    def init(self, parameters: dict[int, "Parameter"]) -> "Rule":
        """The rule as it is before the first step of these parameters."""
        return self

    def taking_over(self, before: "Rule | None", parameters: dict[int, "Parameter"]) -> "Rule":
        """The rule as it goes on from the one that trained just these parameters `before`."""
        return self

    def prepared(
        self, parameters: dict[int, "Parameter"], gradients: Gradients, step: Step
    ) -> tuple[Any, Array | bool]:
        """What `apply` is to get, and whether the step may be taken. No rule has stepped yet."""
        return gradients, True

    @abc.abstractmethod
    def squares(
        self, parameters: dict[int, "Parameter"], gradients: Gradients, loss_scale: Array | None
    ) -> Array:
        """The sum of the squares of their gradients, for the global clip."""

    @abc.abstractmethod
    def apply(
        self, parameters: dict[int, "Parameter"], prepared: Any, moments: Moments, step: Step
    ) -> tuple[dict[int, Array], Moments, "Rule"]:
        """The parameters' new values, all moments, and the rule for the next step."""


@dataclasses.dataclass(frozen=True)
class Parameter:
    path: Any
    value: Any
    role: Role
    is_bare: bool  # not part of a layer
    rule: Rule | None  # None if the leaf is frozen
    part: Any  # of the model: the subtree that the rule was given for
    place: int  # among the leaves of that

    @property
    def name(self) -> str:
        return "params" + jax.tree_util.keystr(self.path)

    @property
    def is_trained(self) -> bool:
        return self.rule is not None and self.role is not Role.STATISTIC
