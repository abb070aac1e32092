"""`save` and the loaders: which layout a tree gets, and the metadata that says so."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from .._arguments import static_integer
from .._block import DenseBlock
from .._forward import are_blocks, as_stack, same_kind
from .._hosts import from_first_process, spans_processes
from .._layer import check_option_names
from .._rnn import RNN, blank_rnn, options_of_rnn
from .._state import TrainState
from . import blocks, states, trees
from .files import TensorFile, open_tensors, parse_object, write_tensors

FORMAT_VERSION = 1
_KEY = "jaxdense"
_CONTAINERS: dict[str, Any] = {"block": lambda stack: stack[0], "list": list, "tuple": tuple}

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
    """Write blocks, an RNN, a `TrainState` or any pytree of arrays to one safetensors file.

    A kill or a full disk leaves an older file whole. If the arrays span several processes, all of
    them must call this: the first one writes, and the others wait for it.

    Args:
        metadata: strings to keep in the file, for `read_metadata`.
    """
    path, metadata, leaves = _as_path(path), _checked_metadata(metadata), jax.tree.leaves(tree)
    if not leaves:
        raise ValueError(f"there is nothing to save: {tree!r} holds no array.")
    if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
        raise TypeError("the arrays to save are traced. Call save outside jit and vmap.")
    params = tree.params if _is_single_state(tree) else tree
    about: dict[str, Any] = {"version": FORMAT_VERSION}
    if is_chain := blocks.is_chain(params):
        about["blocks"] = [blocks.options_of(block) for block in as_stack(params)]
        about["container"] = "block" if isinstance(params, DenseBlock) else type(params).__name__
    elif isinstance(params, RNN):
        about["rnn"] = options_of_rnn(params)
    tensors = blocks.to_tensors(as_stack(params)) if is_chain else trees.to_tensors(params)
    if _is_single_state(tree):
        about["state"] = states.describe(tree)
        tensors |= states.moments_to_tensors(tree, is_chain)

    together, written = any(map(spans_processes, leaves)), False
    try:
        if not together or jax.process_index() == 0:
            write_tensors(path, tensors, metadata | {_KEY: json.dumps(about)})
            written = True
    finally:
        if together and not from_first_process(written) and jax.process_index() != 0:
            raise OSError(f"process 0 could not save {path}.")


def _about(file: TensorFile) -> dict[str, Any] | None:
    """Our metadata; None in another program's file."""
    if _KEY not in file.metadata:
        return None
    about = parse_object(file.metadata[_KEY]) or {}
    version = about.get("version")
    if type(version) is not int or version < 1:
        file.fail(f"its metadata under {_KEY!r} is damaged: it has no format version")
    if version > FORMAT_VERSION:
        file.fail(
            f"it has the format version {version}, newer than this release's {FORMAT_VERSION}. "
            "Upgrade jaxdense"
        )
    return about


def _is_chain(about: dict[str, Any] | None) -> bool:
    return about is None or "blocks" in about


def _read_params(file: TensorFile, about: dict[str, Any] | None, like: Any) -> Any:
    if _is_single_state(like):
        like = like.params
    if about is not None and not _is_chain(about):
        if like is None and "rnn" not in about:
            file.fail("it holds a pytree by key path. Pass like, a tree of the same form")
        return trees.from_tensors(file, _blank_rnn(file, about["rnn"]) if like is None else like)
    if like is not None and not are_blocks(like):
        file.fail(f"like is a {type(like).__name__}, but the file can only hold blocks")
    container = "tuple" if about is None else about.get("container")
    if about is not None and not (
        isinstance(about["blocks"], list) and str(container) in _CONTAINERS
    ):
        file.fail(f"its metadata under {_KEY!r} is damaged: it does not describe blocks")
    stack = blocks.from_tensors(file, about["blocks"] if about else None, like and as_stack(like))
    if container == "block" and len(stack) > 1:
        file.fail(f"its metadata describes one block, but it has {len(stack)} layers")
    return _CONTAINERS[str(container)](stack) if like is None else same_kind(like, stack)


def _blank_rnn(file: TensorFile, options: Any) -> RNN:
    try:
        if options["layers"] > len(file.names):
            raise ValueError("it has more layers than tensors")
        return blank_rnn(options)
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        file.fail(f"the RNN in its metadata cannot be built: {str(error).rstrip('.')}")


def load(path: PathLike, *, like: Any = None) -> Any:
    """The parameters in a checkpoint, ready for inference.

    Args:
        like: a model of the same shapes, whose options and types the result takes. It is needed
            for a pytree other than blocks or an RNN, and supplies what a soklyn file lacks.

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
        init_state_options: a ``norm_optimizer`` must be given again. ``key``, ``clip_norm`` and
            ``loss_scale`` take the place of the saved ones.
    """
    check_option_names(
        "load_state", init_state_options, ("key", "norm_optimizer", "clip_norm", "loss_scale")
    )
    step = None if step is None else static_integer("step", step, 0)
    with open_tensors(_as_path(path)) as file:
        about = _about(file)
        params, saved = _read_params(file, about, like), about.get("state") if about else None
        return states.restore(
            file, saved, _is_chain(about), params, optimizer, step, init_state_options
        )


def read_metadata(path: PathLike) -> dict[str, str]:
    """The metadata given to `save`, without the reserved key. No tensor is read."""
    with open_tensors(_as_path(path)) as file:
        return {key: value for key, value in file.metadata.items() if key != _KEY}
