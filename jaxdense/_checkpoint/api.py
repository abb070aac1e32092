"""`save` and the loaders: which layout a tree gets, and the metadata that says so."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from .._base.arguments import is_traced, static_integer
from .._base.hosts import from_first_process, spans_processes
from .._nn.chain import members_of
from .._nn.layer import check_option_names, layers_in
from .._train.state import TrainState
from . import blocks, models, states, trees, version1
from .files import TensorFile, open_tensors, parse_object, write_tensors

FORMAT_VERSION = 2
_KEY = "jaxdense"

PathLike = str | os.PathLike[str]


def _as_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path is a {type(path).__name__}, expected a string or a Path.")
    return Path(path).expanduser()


def _checked_metadata(metadata: Any) -> dict[str, str]:
    if not isinstance(metadata, Mapping | None):
        raise TypeError(f"metadata is a {type(metadata).__name__}, expected a dict of strings.")
    for key, value in (metadata or {}).items():
        if not isinstance(key, str) or not isinstance(value, str):
            raise TypeError(f"metadata has {key!r}: {value!r}, expected strings. Use str().")
        if key == _KEY:
            raise ValueError(f"the metadata key {_KEY!r} is reserved.")
    return dict(metadata or {})


def _is_single_state(tree: Any) -> bool:
    """The stacked states of an ensemble go by key path, like any other pytree."""
    return isinstance(tree, TrainState) and tree.step.ndim == 0


def save(path: PathLike, tree: Any, *, metadata: Mapping[str, str] | None = None) -> None:
    """Write layers, an RNN, a `TrainState` or any pytree of arrays to one safetensors file.

    A kill or a full disk leaves an older file whole. If the arrays span several processes, all of
    them must call this: the first one writes, and the others wait for it.

    Args:
        metadata: strings to keep in the file, for `read_metadata`.
    """
    path, metadata, leaves = _as_path(path), _checked_metadata(metadata), jax.tree.leaves(tree)
    if not leaves and not layers_in(tree):
        raise ValueError(f"there is nothing to save: {tree!r} holds no array.")
    if is_traced(leaves):
        raise TypeError("the arrays to save are traced. Call save outside jit and vmap.")
    params = tree.params if _is_single_state(tree) else tree
    model = models.describe(params)
    about, is_chain = {"version": FORMAT_VERSION, "model": model}, models.holds_blocks(model)
    tensors = blocks.to_tensors(members_of(params)) if is_chain else trees.to_tensors(params)
    if _is_single_state(tree):
        about["state"] = states.describe(tree, is_chain)
        tensors |= states.to_tensors(tree, is_chain)

    together, written = any(map(spans_processes, leaves)), False
    try:
        if not together or jax.process_index() == 0:
            write_tensors(path, tensors, metadata | {_KEY: json.dumps(about)})
            written = True
    finally:
        if together and not from_first_process(written) and jax.process_index() != 0:
            raise OSError(f"process 0 could not save {path}.")


def _about(file: TensorFile) -> dict[str, Any]:
    """Our metadata, in the current format. It is empty in another program's file."""
    if _KEY not in file.metadata:
        return {}
    about = parse_object(file.metadata[_KEY]) or {}
    version = about.get("version")
    if type(version) is not int or version < 1:
        file.fail(f"its metadata under {_KEY!r} is damaged: it has no format version")
    if version > FORMAT_VERSION:
        file.fail(
            f"it has the format version {version}, newer than this release's {FORMAT_VERSION}. "
            "Upgrade jaxdense"
        )
    about = version1.upgraded(about) if version == 1 else about
    if not isinstance(about.get("model"), dict):
        file.fail(f"its metadata under {_KEY!r} is damaged: it does not describe a model")
    return about


def _read_params(file: TensorFile, about: dict[str, Any], like: Any) -> Any:
    like = like.params if _is_single_state(like) else like
    if about.get("version") == 1 and not models.holds_blocks(about["model"]):
        version1.upgrade_states_in(file, like)
    return models.read(file, about.get("model"), like)


def load(path: PathLike, *, like: Any = None) -> Any:
    """The parameters in a checkpoint, ready for inference.

    Args:
        like: a model of the same shapes, whose options and types the result takes. It is needed
            for a callable activation and for a pytree other than a chain or an RNN, and supplies
            what a soklyn file lacks.

    Raises:
        CheckpointError: for any fault in the file.
    """
    with open_tensors(_as_path(path)) as file:
        return _read_params(file, _about(file), like)


def load_state(
    path: PathLike,
    optimizer: Any,
    *,
    like: Any = None,
    step: int | None = None,
    **init_state_options: Any,
) -> TrainState:
    """A `TrainState` from which training continues bit for bit.

    Args:
        optimizer: of the kind that wrote the file; its numbers may differ.
        like: as for `load`.
        step: the count of steps, for a file that holds none.
        init_state_options: a ``norm_optimizer`` must be given again. The others take the place of
            the saved ones. Another ``accumulate`` drops the gradients that were waiting, and moves
            ``step`` so that the count of updates stays.
    """
    check_option_names(
        "load_state",
        init_state_options,
        ("key", "norm_optimizer", "clip_norm", "loss_scale", "accumulate", "ema"),
    )
    step = None if step is None else static_integer("step", step, 0)
    with open_tensors(_as_path(path)) as file:
        about = _about(file)
        params, saved = _read_params(file, about, like), about.get("state")
        is_chain = models.holds_blocks(about.get("model"))
        if saved is not None and about["version"] == 1:
            saved = version1.upgrade_state(file, saved, states.parameter_names(params, is_chain))
        return states.restore(file, saved, is_chain, params, optimizer, step, init_state_options)


def read_metadata(path: PathLike) -> dict[str, str]:
    """The metadata given to `save`, without the reserved key. No tensor is read."""
    with open_tensors(_as_path(path)) as file:
        return {key: value for key, value in file.metadata.items() if key != _KEY}
