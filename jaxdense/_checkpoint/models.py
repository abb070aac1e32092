"""The metadata's entry "model", which says what the parameters' tensors make up."""

from typing import Any

import jax

from .._nn.chain import is_chain, members_of
from .._nn.dense import DenseBlock
from .._nn.layer import is_layer
from .._nn.rnn import RNN, blank_rnn, options_of_rnn
from . import blocks, chains, trees
from .files import CheckpointError, TensorFile

# A file of soklyn's has no such entry.
Model = dict[str, Any] | None


def describe(params: Any) -> dict[str, Any]:
    if isinstance(params, RNN):
        return {"type": "RNN", "options": options_of_rnn(params)}
    if blocks.holds(params):
        return chains.describe(params)
    if chains.holds(params):
        return {"type": "chain", "of": chains.describe(params)}
    return {"type": "tree"}


def holds_blocks(model: Model) -> bool:
    return model is None or model.get("type") not in ("RNN", "chain", "tree")


def _blank(file: TensorFile, model: dict[str, Any]) -> Any:
    try:
        if model["type"] == "chain":
            return chains.blank(file, model["of"])
        if model["options"]["layers"] > len(file.names):
            raise ValueError("it has more layers than tensors")
        return blank_rnn(model["options"])
    except CheckpointError:
        raise
    except (KeyError, TypeError, ValueError, OverflowError, RecursionError) as error:
        file.fail(f"the {model['type']} in its metadata cannot be built: {str(error).rstrip('.')}")


def _options_of_blocks(file: TensorFile, model: Any) -> list[Any]:
    match model:
        case {"type": "DenseBlock", "options": options}:
            return [options]
        case {"type": "list" | "tuple", "layers": [_, *_] as layers}:
            return [options for layer in layers for options in _options_of_blocks(file, layer)]
    return file.fail("its metadata is damaged: it does not describe blocks")


def read(file: TensorFile, model: Model, like: Any) -> Any:
    if model is not None and not holds_blocks(model):
        if like is None and model["type"] == "tree":
            file.fail(
                "it holds a pytree by key path, or a callable activation. "
                "Pass like, a tree of the same form"
            )
        return trees.from_tensors(file, _blank(file, model) if like is None else like)
    if like is not None and not is_chain(like, DenseBlock):
        file.fail(f"like is a {type(like).__name__}, but the file can only hold blocks")
    saved = None if model is None else _options_of_blocks(file, model)
    found = blocks.from_tensors(file, saved, like and members_of(like))
    if like is not None:
        return jax.tree.unflatten(jax.tree.structure(like, is_layer), found)
    kind = "tuple" if model is None else model["type"]
    return found[0] if kind == "DenseBlock" else found if kind == "list" else tuple(found)
