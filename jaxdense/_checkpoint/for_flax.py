"""Layers and states in ``flax.serialization``, under the names that our own files use."""

from collections.abc import Mapping
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._nn.residual import Residual
from .._nn.rnn import RNN
from .._train.state import TrainState
from .chains import BASIC_LAYERS
from .roles import arrays_by_name, names_of, state_like


def _arrays_of(node: Any) -> dict[str, Any]:
    if isinstance(node, TrainState):
        return arrays_by_name(node)
    names = (name.removeprefix(".") for name in names_of("", node))
    return dict(zip(names, jax.tree.leaves(node), strict=True))


def _restored(like: Any, stored: Mapping[str, Any]) -> Any:
    wanted, kind = jax.eval_shape(_arrays_of, like), type(like).__name__
    if stray := set(wanted).symmetric_difference(stored):
        raise ValueError(f"the stored {kind} and the target differ in {min(stray)}.")
    for name, spec in wanted.items():
        if np.shape(stored[name]) != spec.shape:
            raise ValueError(
                f"the stored {kind} has {name} of shape {np.shape(stored[name])}, "
                f"expected the target's {spec.shape}."
            )
    arrays = {name: jnp.asarray(stored[name], spec.dtype) for name, spec in wanted.items()}
    if isinstance(like, TrainState):
        return state_like(like, arrays)
    return jax.tree.unflatten(jax.tree.structure(like), map(arrays.get, _arrays_of(like)))


def register(serialization: ModuleType) -> None:
    for kind in (*BASIC_LAYERS.values(), Residual, RNN, TrainState):
        serialization.register_serialization_state(kind, _arrays_of, _restored, override=True)
