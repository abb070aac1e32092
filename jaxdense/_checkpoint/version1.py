"""Makes an open file of format 1 look like one of format 2. Format 1 is fixed, and so is this."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from .._optim.optimizers import Optimizer
from .._train.state import NO_BEST, TrainState, moments_of
from . import trees
from .files import TensorFile

_SETTINGS = ("learning_rate", "l1", "l2", "weight_decay", "clip_value", "b1", "b2", "eps")
_PROGRESS = ("good_steps", "plateau_best", "plateau_count")
_MOMENTS = {1: ("velocity",), 2: ("first_moment", "second_moment")}


def upgraded(about: dict[str, Any]) -> dict[str, Any]:
    """The metadata, but for the state's. Damage is passed on, for the reader to name."""
    model: Any = {"type": "RNN", "options": about["rnn"]} if "rnn" in about else {"type": "tree"}
    if "blocks" in about:
        listed = about["blocks"] if isinstance(about["blocks"], list) else []
        layers = [{"type": "DenseBlock", "options": options} for options in listed]
        model = {"type": about.get("container"), "layers": layers}
        model = layers[0] if model["type"] == "block" and len(layers) == 1 else model
    return {"version": 1, "model": model, "state": about.get("state")}


def upgrade_state(file: TensorFile, saved: Any, names: Sequence[str]) -> Any:
    """Format 1 gave the optimisers and the progress by position, and numbered the moments."""
    for name in names:
        path = name.removeprefix("params")
        old = [number for number in (f"moment1{path}", f"moment2{path}") if number in file.names]
        for number, moment in zip(old, _MOMENTS.get(len(old), ()), strict=True):
            file.rename(number, moment + path)
    try:
        if len(saved["optimizers"]) != len(names):
            raise ValueError(f"it is for {len(saved['optimizers'])} leaves, not {len(names)}")
        optimizers = dict(zip(names, saved["optimizers"], strict=True))
        numbers = {
            name: saved[name] and saved[name][0] for name in ("loss_scale", "lr_scale", "clip_norm")
        }
        return (
            saved
            | numbers
            | dict(zip(_PROGRESS, saved["progress"], strict=True))
            | {"optimizers": optimizers, "plateau_subject": "0"}
        )
    except (KeyError, TypeError, ValueError) as error:
        file.fail(f"the training state in its metadata does not fit ({error})")


def _upgrade_settings(file: TensorFile, at: str, old: str, new: str, optimizers: Any) -> None:
    found = jax.tree.leaves_with_path(optimizers, is_leaf=lambda node: isinstance(node, Optimizer))
    for path, optimizer in found:
        settings = file.take(f"{at}.{old}{jax.tree_util.keystr(path)}.settings")
        for (key,), _ in jax.tree.leaves_with_path(optimizer):
            column = _SETTINGS.index("b1" if key.name == "momentum" else key.name)
            file.put(f"{at}.{new}{jax.tree_util.keystr((*path, key))}", settings[..., column])


def _upgrade_moments(file: TensorFile, at: str, like: TrainState) -> None:
    """Leaf i had `_moments[i]`, or else the next columns of a pack that came last."""
    leaves, first = jax.tree.leaves_with_path(like.params), 0
    pack = f"{at}._moments[{len(leaves)}]"
    packed = file.take(pack) if pack in file.names else np.zeros(0)
    wanted = jax.eval_shape(lambda state: moments_of(state).by_leaf(), like)
    for i, (path, leaf) in enumerate(leaves):
        if f"{at}._moments[{i}]" in file.names:
            moments = file.take(f"{at}._moments[{i}]")
        elif wanted[i] is not None:
            moments, first = packed[..., first : first + leaf.shape[-1]], first + leaf.shape[-1]
        else:
            continue
        each = np.moveaxis(moments, like.step.ndim, 0)
        for name, moment in zip(_MOMENTS[len(each)], each, strict=True):
            file.put(f"{at}.{name}{jax.tree_util.keystr(path)}", moment)


def upgrade_states_in(file: TensorFile, like: Any) -> None:
    """Format 1 named the tensors of a state inside a tree by the state's private fields."""
    for at, state in trees.nodes_of(like).items():
        if not isinstance(state, TrainState):
            continue
        try:
            _upgrade_settings(file, at, "_rules", "optimizer", state.optimizer)
            _upgrade_settings(file, at, "_norm_rules", "norm_optimizer", state.norm_optimizer)
            _upgrade_moments(file, at, state)
            progress = np.minimum(file.take(f"{at}._progress"), NO_BEST)
            for column, name in enumerate(_PROGRESS):
                file.put(f"{at}.{name}", progress[..., column])
            file.put(f"{at}.plateau_subject", np.zeros_like(progress[..., 0]))
        except (IndexError, KeyError, np.exceptions.AxisError) as error:
            file.fail(f"the state at {at} does not have the shapes of like's ({error})")
        if f"{at}._key_data" in file.names:
            file.rename(f"{at}._key_data", f"{at}.key")
