"""Describes a chain of any of our layers, so that its tensors, by key path, need no `like`."""

from typing import Any

import jax

from .._nn.basic import TYPES, BasicLayer
from .._nn.dense import DenseBlock
from .._nn.encodings import Frequencies, HashGrid
from .._nn.gated import GatedBlock
from .._nn.layer import layers_in
from .._nn.norm import Norm
from .._nn.residual import Residual
from .files import TensorFile

BASIC_LAYERS: dict[str, type[BasicLayer]] = {
    kind.__name__: kind for kind in (DenseBlock, Frequencies, GatedBlock, HashGrid, Norm)
}


def options_of(layer: BasicLayer) -> dict[str, Any]:
    options = layer._options._asdict()
    return options | {name: options[name].name for name in TYPES if options[name] is not None}


def is_describable(layer: Any) -> bool:
    """A function has no description, and a tree that only has a layer's form is not that layer."""
    return (
        type(layer) in BASIC_LAYERS.values()
        and not callable(getattr(layer, "activation", None))
        and all(
            getattr(leaf, "ndim", 0) and leaf.dtype == layer.param_dtype
            for leaf in jax.tree.leaves(layer)[:1]
        )
    )


def holds(tree: Any) -> bool:
    members = tree if type(tree) in (list, tuple) else [tree]
    are_layers = all(type(each) in (Residual, *BASIC_LAYERS.values()) for each in members)
    return are_layers and all(map(is_describable, layers_in(tree)))


def describe(node: Any) -> dict[str, Any]:
    if isinstance(node, BasicLayer):
        return {"type": type(node).__name__, "options": options_of(node)}
    members = node.layers if isinstance(node, Residual) else node
    return {"type": type(node).__name__, "layers": list(map(describe, members))}


def _blank_layer(file: TensorFile, kind: type[BasicLayer], options: Any, name: str) -> BasicLayer:
    tensors = {leaf: f"{name}.{leaf}" for leaf in kind._used(kind._checked(options))}
    shapes = {
        leaf: jax.ShapeDtypeStruct(file.shape(t), options["param_dtype"])
        for leaf, t in tensors.items()
    }
    return jax.eval_shape(lambda leaves: kind._assemble(leaves, options), shapes)


def blank(file: TensorFile, described: Any, name: str = "params") -> Any:
    """The chain, with only shapes for leaves."""
    match described:
        case {"type": str(kind), "options": dict(options)} if kind in BASIC_LAYERS:
            return _blank_layer(file, BASIC_LAYERS[kind], options, name)
        case {"type": "list" | "tuple" | "Residual" as kind, "layers": [_, *_] as layers}:
            name += ".layers" * (kind == "Residual")
            members = [blank(file, layer, f"{name}[{i}]") for i, layer in enumerate(layers)]
            return {"list": list, "tuple": tuple, "Residual": Residual}[kind](members)
    raise ValueError(f"{name} is no layer that this release knows")
