"""Any Optax transformation as a rule. Its `init` and `update` are all that is used of Optax."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .._base.arguments import is_typed_key, own_copy
from .._base.record import Record
from .moments import Moments
from .protocol import Gradients, Parameter, Rule, Step


def _unscaled(gradient: Array, loss_scale: Array | None) -> Array:
    return gradient if loss_scale is None else gradient / loss_scale.astype(gradient.dtype)


def _stays_finite(new: Array, old: Array) -> Array | bool:
    """Some transformations start a record at infinity."""
    if not jnp.issubdtype(old.dtype, jnp.inexact):
        return True
    return (jnp.isfinite(new) | ~jnp.isfinite(old)).all()


def _like(new: Any, old: Array) -> Array:
    return new if is_typed_key(old) else jnp.asarray(new, old.dtype)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, init=False)
class OptaxRule(Record, Rule):
    """The transformation sees its part of the model, with None for each leaf it does not train."""

    own: Any  # the transformation's state
    transformation: Any = dataclasses.field(metadata={"static": True})
    # Of that part, as it was at first: the state has it too, with the layers' options of then.
    form: Any = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, transformation: Any) -> "OptaxRule":
        return cls(own=None, transformation=transformation, form=None)

    @property
    def kind(self) -> str:
        return "optax"

    @property
    def optimizer(self) -> Any:
        return self.transformation

    @property
    def stored(self) -> Any:
        return self.own

    def restored(self, stored: Any) -> Rule:
        return dataclasses.replace(self, own=stored)

    @property
    def stored_rate(self) -> Array | None:
        """``optax.inject_hyperparams`` puts it in the state."""
        wanted = jax.tree_util.DictKey("learning_rate")
        leaves = jax.tree.leaves_with_path(self.own)
        rates = [a for path, a in leaves if path[-1:] == (wanted,) and a.ndim == 0]
        return jnp.stack(rates).max() if rates else None

    def _tree(self, leaves: Iterable[Array]) -> Any:
        return self.form.unflatten(list(leaves))

    def init(self, parameters: dict[int, Parameter]) -> "OptaxRule":
        if not parameters:
            return self
        whole: Any = jax.tree.structure(next(iter(parameters.values())).part)
        values = {leaf.place: leaf.value for leaf in parameters.values()}
        params = whole.unflatten(map(values.get, range(whole.num_leaves)))
        own = own_copy(self.transformation.init(params))
        return dataclasses.replace(self, own=own, form=jax.tree.structure(params))

    def taking_over(self, before: Rule | None, parameters: dict[int, Parameter]) -> Rule:
        def shapes(rule: Any) -> list[Any]:
            return [(path, a.shape) for path, a in jax.tree.leaves_with_path(rule.own)]

        if before is self:
            return self
        fresh = self.init(parameters)
        if not shapes(fresh):
            return fresh
        if not isinstance(before, OptaxRule) or shapes(before) != shapes(fresh):
            raise ValueError(
                f"{next(iter(parameters.values())).name} has no state for this Optax optimiser. "
                "Call jd.init_state to start a new one."
            )
        kept = jax.tree.unflatten(jax.tree.structure(fresh.own), jax.tree.leaves(before.own))
        return fresh.restored(jax.tree.map(_like, kept, fresh.own))

    def squares(
        self, parameters: dict[int, Parameter], gradients: Gradients, loss_scale: Array | None
    ) -> Array:
        each = (jnp.square(_unscaled(gradients[p], loss_scale)).sum() for p in parameters)
        return jnp.asarray(sum(each))

    def prepared(
        self, parameters: dict[int, Parameter], gradients: Gradients, step: Step
    ) -> tuple[Any, Array | bool]:
        """The new values and the new state, and whether they are finite."""
        given = [_unscaled(gradients[p], step.loss_scale) for p in parameters]
        if step.clip_scale is not None:
            given = [gradient * step.clip_scale.astype(gradient.dtype) for gradient in given]
        values = [leaf.value for leaf in parameters.values()]
        updates, own = self.transformation.update(self._tree(given), self.own, self._tree(values))
        pairs = zip(values, self.form.flatten_up_to(updates), strict=True)
        old = values, self.own
        new = jax.tree.map(
            _like,
            (
                [w + step.lr_scale.astype(w.dtype) * update.astype(w.dtype) for w, update in pairs],
                own,
            ),
            old,
        )
        return new, jnp.array(jax.tree.leaves(jax.tree.map(_stays_finite, new, old))).all()

    def apply(
        self, parameters: dict[int, Parameter], prepared: Any, moments: Moments, step: Step
    ) -> tuple[dict[int, Array], Moments, Rule]:
        old = [leaf.value for leaf in parameters.values()], self.own
        values, own = jax.tree.map(lambda *pair: jnp.where(step.finite, *pair), prepared, old)
        stepped = dict(zip(parameters, values, strict=True))
        return stepped, moments.averaged(stepped, step.ema, step.finite), self.restored(own)
