"""A state's arrays under the names of their roles, which do not depend on how it holds them."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from .._optim.moments import MOMENT_NAMES, Moments
from .._optim.parameters import as_rules
from .._train.state import TrainState, moments_of, parameters

# The names of `GOOD_STEPS` and the others.
PROGRESS = ("good_steps", "plateau_best", "plateau_count", "plateau_subject")
_AS_THEY_ARE = ("params", "clip_norm", "step", "skipped", "loss_scale", "lr_scale")


def names_of(prefix: str, tree: Any) -> list[str]:
    return [prefix + jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(tree)]


def kinds_of_moments(state: TrainState) -> list[str | None]:
    """The kind of each leaf's optimiser. A frozen leaf has that of any moments that it kept."""
    by_count = {len(names): kind for kind, names in MOMENT_NAMES.items()}
    shapes = jax.eval_shape(lambda state: moments_of(state).by_leaf(), state)
    return [
        leaf.rule.kind
        if leaf.rule and leaf.is_trained
        else own and by_count[own.shape[state.step.ndim]]
        for leaf, own in zip(parameters(state), shapes, strict=True)
    ]


def _moment_names(state: TrainState) -> list[list[str]]:
    pairs = zip(names_of("", state.params), kinds_of_moments(state), strict=True)
    return [[name + path for name in MOMENT_NAMES.get(kind or "", ())] for path, kind in pairs]


def moments_by_name(state: TrainState) -> dict[str, Any]:
    """Such as ``first_moment[0].w``. The axes of an ensemble stay in front."""
    return {
        name: moments[(slice(None),) * state.step.ndim + (i,)]
        for names, moments in zip(_moment_names(state), moments_of(state).by_leaf(), strict=True)
        for i, name in enumerate(names)
    }


def _parts(state: TrainState) -> dict[str, Any]:
    public = {name: getattr(state, name) for name in (*_AS_THEY_ARE, "optimizer", "norm_optimizer")}
    return public | {"key": state._key_data}


def arrays_by_name(state: TrainState) -> dict[str, Any]:
    arrays = {name: state._progress[..., column] for column, name in enumerate(PROGRESS)}
    for name, part in _parts(state).items():
        arrays |= dict(zip(names_of(name, part), jax.tree.leaves(part), strict=True))
    return arrays | moments_by_name(state)


def state_like(like: TrainState, arrays: Mapping[str, Any]) -> TrainState:
    """The inverse of `arrays_by_name`."""
    parts = {
        name: jax.tree.unflatten(jax.tree.structure(part), map(arrays.get, names_of(name, part)))
        for name, part in _parts(like).items()
    }
    moments = [
        jnp.stack([arrays[name] for name in names], like.step.ndim) if names else None
        for names in _moment_names(like)
    ]
    return dataclasses.replace(
        like,
        **{name: parts[name] for name in _AS_THEY_ARE},
        _rules=as_rules("optimizer", parts["optimizer"]),
        _norm_rules=as_rules("norm_optimizer", parts["norm_optimizer"]),
        _moments=Moments.of(moments, like._layout).arrays,
        _progress=jnp.stack([arrays[name] for name in PROGRESS], -1),
        _key_data=parts["key"],
    )
