"""A state's arrays under the names of their roles, which do not depend on how it holds them."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from .._optim.moments import MOMENT_NAMES, Moments
from .._optim.parameters import map_rules
from .._optim.protocol import Parameter, Rule
from .._train.state import RULE_FIELDS, TrainState, moments_and_averages, parameters

# The names of `GOOD_STEPS` and the others.
PROGRESS = ("good_steps", "plateau_best", "plateau_count", "plateau_subject")
_AS_THEY_ARE = ("params", "clip_norm", "step", "skipped", "loss_scale", "lr_scale")


def names_of(prefix: str, tree: Any) -> list[str]:
    return [prefix + jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(tree)]


def kinds_of_moments(state: TrainState) -> list[str | None]:
    """The kind of each leaf's optimiser. A frozen leaf has that of any moments that it kept."""
    by_count = {len(names): kind for kind, names in MOMENT_NAMES.items()}

    def kind(leaf: Parameter, moments: Any, average: Any) -> str | None:
        if leaf.rule and leaf.is_trained:
            return leaf.rule.kind
        if moments is None:
            return None if average is None else by_count[0]
        return by_count[moments.shape[state.step.ndim]]

    return list(map(kind, parameters(state), *jax.eval_shape(moments_and_averages, state)))


def _moment_names(state: TrainState) -> list[list[str]]:
    pairs = zip(names_of("", state.params), kinds_of_moments(state), strict=True)
    return [[name + path for name in MOMENT_NAMES.get(kind or "", ())] for path, kind in pairs]


def moments_by_name(state: TrainState) -> dict[str, Any]:
    """Such as ``first_moment[0].w``. The axes of an ensemble stay in front."""
    return {
        name: moments[(slice(None),) * state.step.ndim + (i,)]
        for names, moments in zip(_moment_names(state), moments_and_averages(state)[0], strict=True)
        for i, name in enumerate(names)
    }


def _by_path(state: TrainState, role: str, by_leaf: Sequence[Any]) -> dict[str, Any]:
    pairs = zip(names_of(role, state.params), by_leaf, strict=False)
    return {name: array for name, array in pairs if array is not None}


def _by_name(parts: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: array
        for role, part in parts.items()
        for name, array in zip(names_of(role, part), jax.tree.leaves(part), strict=True)
    }


def _of_rules(state: TrainState, stored: Callable[[Rule], Any]) -> dict[str, Any]:
    return {name: map_rules(stored, getattr(state, field)) for name, field in RULE_FIELDS.items()}


def extras_by_name(state: TrainState) -> dict[str, Any]:
    """The running averages, the accumulated gradients and Optax's states."""
    means = state._accumulator.means if state._accumulator else ()
    return (
        _by_path(state, "ema_params", moments_and_averages(state)[1])
        | _by_path(state, "accumulated", means)
        | _by_name(_of_rules(state, lambda rule: rule.stored if rule.kind == "optax" else None))
    )


def _parts(state: TrainState) -> dict[str, Any]:
    public = {name: getattr(state, name) for name in _AS_THEY_ARE}
    rules = _of_rules(state, lambda rule: rule.stored)
    return public | rules | {"key": state._key_data, "ema": state._ema}


def arrays_by_name(state: TrainState) -> dict[str, Any]:
    arrays = {name: state._progress[..., column] for column, name in enumerate(PROGRESS)}
    return arrays | _by_name(_parts(state)) | moments_by_name(state) | extras_by_name(state)


def state_like(like: TrainState, arrays: Mapping[str, Any]) -> TrainState:
    """The inverse of `arrays_by_name`."""
    parts = {
        name: jax.tree.unflatten(jax.tree.structure(part), map(arrays.get, names_of(name, part)))
        for name, part in _parts(like).items()
    }
    averages = names_of("ema_params", like.params)
    rows = [
        [arrays[name] for name in (*names, average) if name in arrays]
        for names, average in zip(_moment_names(like), averages, strict=True)
    ]
    moments = [jnp.stack(own, like.step.ndim) if own else None for own in rows]
    means = tuple(map(arrays.get, names_of("accumulated", like.params)))
    return dataclasses.replace(
        like,
        **{name: parts[name] for name in _AS_THEY_ARE},
        **{
            field: map_rules(
                lambda rule, stored: rule.restored(stored), getattr(like, field), parts[name]
            )
            for name, field in RULE_FIELDS.items()
        },
        _moments=Moments.of(moments, like._layout).arrays,
        _ema=parts["ema"],
        _accumulator=like._accumulator and dataclasses.replace(like._accumulator, means=means),
        _progress=jnp.stack([arrays[name] for name in PROGRESS], -1),
        _key_data=parts["key"],
    )
