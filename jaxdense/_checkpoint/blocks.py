"""A chain of blocks as tensors, under the names that the Rust library soklyn uses."""

import itertools
import re
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._base.arguments import FLOATING_TYPES, arithmetic_type
from .._base.hosts import to_host
from .._nn.chain import is_chain, members_of
from .._nn.dense import DEFAULTS, LEAVES, DenseBlock
from .._nn.layer import Role
from .chains import is_describable, options_of
from .files import TensorFile

TRAINED = tuple(name for name, (role, _) in LEAVES.items() if role is not Role.STATISTIC)
# An optimiser with `n` moments uses the last `n` of these.
_MOMENTS = ("dm_", "dv_")
_SUFFIXES = [prefix + leaf for prefix in ("", "master_", *_MOMENTS) for leaf in TRAINED]
# What older files lack.
_LATER_OPTIONS = {"frequency": DEFAULTS["frequency"]}


def holds(tree: Any) -> bool:
    """Whether this layout can hold the tree. Stacked or unrelated blocks go by key path."""
    if type(tree) not in (DenseBlock, list, tuple) or not is_chain(tree, DenseBlock):
        return False
    blocks = members_of(tree)
    plain = all(is_describable(block) and block.w.ndim == 2 for block in blocks)
    return plain and all(a.out_features == b.in_features for a, b in itertools.pairwise(blocks))


def leaf_names(blocks: Sequence[DenseBlock]) -> list[tuple[int, str]]:
    """The layer's number and the leaf's name, for each leaf in order."""
    return [(n, name) for n, block in enumerate(blocks, 1) for name in block._names]


def _master_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (1, *shape)[-2:]


def to_tensors(blocks: Sequence[DenseBlock]) -> dict[str, np.ndarray]:
    tensors = {}
    for n, block in enumerate(blocks, 1):
        for name in TRAINED:
            leaf = getattr(block, name)
            unused = np.full(block.out_features, LEAVES[name][1], block.param_dtype)
            value = unused if leaf is None else to_host(leaf)
            with np.errstate(over="ignore"):  # the copy below keeps such a value
                tensors[f"layer{n}.{name}"] = value.astype(block.dtype, copy=False)
            if block.dtype.itemsize == 2 and value.dtype == np.float32:
                tensors[f"layer{n}.master_{name}"] = value.reshape(_master_shape(value.shape))
            elif value.dtype != block.dtype:
                tensors[f"block{n}.{name}"] = value
        for name in block._names:
            if name not in TRAINED:
                tensors[f"block{n}.{name}"] = to_host(getattr(block, name))
    return tensors


def moments_to_tensors(
    blocks: Sequence[DenseBlock], moments: Sequence[Any]
) -> dict[str, np.ndarray]:
    """All eight for each block, as soklyn needs them."""
    kept = dict(zip(leaf_names(blocks), moments, strict=True))
    tensors: dict[str, np.ndarray] = {}
    for (n, block), name in itertools.product(enumerate(blocks, 1), TRAINED):
        shape = block.w.shape if name == "w" else (block.out_features,)
        own = [] if kept.get((n, name)) is None else list(to_host(kept[n, name]))
        unused = [np.zeros(shape, arithmetic_type(block.param_dtype))] * (len(_MOMENTS) - len(own))
        tensors |= {f"layer{n}.{p}{name}": m for p, m in zip(_MOMENTS, unused + own, strict=True)}
    return tensors


def has_moments(file: TensorFile) -> bool:
    return any(
        name.startswith("layer") and name.partition(".")[2].startswith(_MOMENTS)
        for name in file.names
    )


def moment_names(blocks: Sequence[DenseBlock], position: int, count: int) -> list[str]:
    n, name = leaf_names(blocks)[position]
    return [f"layer{n}.{prefix}{name}" for prefix in _MOMENTS[len(_MOMENTS) - count :]]


def _count_layers(file: TensorFile) -> int:
    if not any(re.fullmatch(r"layer[0-9]+\.\w+", name) for name in file.names):
        found = ", ".join(sorted(file.names)[:12]) + (", ..." if len(file.names) > 12 else "")
        file.fail(
            "it is another program's model: it has no layers such as layer1.w. Read it with "
            f"safetensors, and call DenseBlock.from_arrays. Its tensors are: {found or 'none'}"
        )
    numbers = set()
    for name in file.names:
        if not name.startswith("layer"):
            continue
        parts = re.fullmatch(r"layer([1-9][0-9]{0,8})\.(.*)", name)
        if parts is None:
            file.fail(f"the name {name[:80]!r} is malformed, expected layer1.w, layer1.b and so on")
        if parts[2] not in _SUFFIXES:
            file.fail(f"{name} has an unknown suffix, expected one of {', '.join(_SUFFIXES)}")
        if file.dtype(name) not in FLOATING_TYPES:
            file.fail(f"{name} is {file.dtype(name)}, expected a floating type")
        if parts[2] not in TRAINED and file.dtype(name).itemsize == 2:
            file.fail(f"{name} is {file.dtype(name)}, but a master or a moment must be float32")
        numbers.add(int(parts[1]))
    if gap := next((n for n in range(1, len(numbers) + 1) if n not in numbers), None):
        file.fail(
            f"there is a gap in the layer numbers: layer{gap} is missing before layer{max(numbers)}"
        )
    return len(numbers)


def _check_shapes(file: TensorFile, count: int, like: Sequence[DenseBlock] | None) -> None:
    if like is not None and len(like) != count:
        file.fail(f"it has {count} layers, but like has {len(like)}")
    for n in range(1, count + 1):
        shape, _ = file.shape(f"layer{n}.w"), file.shape(f"layer{n}.b")
        if len(shape) != 2 or 0 in shape:
            file.fail(f"layer{n}.w has shape {shape}, expected [in, out]")
        if n > 1 and (before := file.shape(f"layer{n - 1}.w"))[1] != shape[0]:
            file.fail(
                f"the shapes do not chain: layer{n - 1}.w is {before}, but layer{n}.w is {shape}"
            )
        if like is not None and like[n - 1].w.shape != shape:
            file.fail(f"layer{n}.w has shape {shape}, but like has {like[n - 1].w.shape}")


def _read_leaves(file: TensorFile, n: int) -> dict[str, np.ndarray]:
    """Each leaf that the file has, from its most precise tensor."""
    leaves, w_shape = {}, file.shape(f"layer{n}.w")
    for name in LEAVES:
        shape = w_shape if name == "w" else w_shape[1:]
        sources = {
            f"block{n}.{name}": shape,
            f"layer{n}.master_{name}": _master_shape(shape),
            f"layer{n}.{name}": shape,
        }
        for source, stored_shape in sources.items():
            if source in file.names and (name not in leaves or file.shape(source) != stored_shape):
                leaves[name] = file.read(source, stored_shape).reshape(shape)
    return leaves


def _check_nothing_is_lost(
    file: TensorFile, n: int, leaves: dict[str, np.ndarray], options: dict[str, Any]
) -> None:
    dropped = set(leaves).intersection(TRAINED).difference(DenseBlock._used(options))
    if options["norm"] == "batch" and "running_mean" not in leaves:
        dropped.discard("b")  # the new statistics will cancel it
    for name in sorted(dropped):
        if np.any(leaves[name] != LEAVES[name][1]):
            part = "a bias" if name == "b" else "a norm"
            file.fail(f"layer{n}.{name} holds trained values. Pass like, with {part} in that block")


def _warn(file: TensorFile, message: str) -> None:
    warnings.warn(f"jaxdense: {file.path} {message}", stacklevel=5)


def from_tensors(
    file: TensorFile, saved: list[Any] | None, like: Sequence[DenseBlock] | None
) -> list[DenseBlock]:
    """The options come from `like`, or else from the `saved` metadata, if there is any."""
    count = _count_layers(file)
    _check_shapes(file, count, like)
    if saved is not None and len(saved) != count:
        file.fail(f"its metadata describes {len(saved)} layers, but it has {count}")
    blocks, lacks_statistics = [], False
    for n in range(1, count + 1):
        leaves = _read_leaves(file, n)
        try:
            plain = DEFAULTS | {"use_bias": True, "dtype": file.dtype(f"layer{n}.w")}
            options = DenseBlock._checked(
                options_of(like[n - 1])
                if like
                else _LATER_OPTIONS | saved[n - 1]
                if saved
                else plain
            )
            block = DenseBlock._assemble(leaves, options)
        except (KeyError, TypeError, ValueError) as error:
            file.fail(f"layer{n} cannot be built: {str(error).rstrip('.')}")
        missing = set(DenseBlock._used(options)) - set(leaves)
        if missing and saved and not like:
            file.fail(f"the tensor for {min(missing)} of layer{n} is missing")
        _check_nothing_is_lost(file, n, leaves, options)
        lacks_statistics |= "running_mean" in missing
        blocks.append(block)
    if saved is None and like is None:
        _warn(file, "holds no options, so its blocks are plain linear. Pass like to supply them.")
    if lacks_statistics:
        _warn(
            file,
            "holds no running statistics. forward is off until forward_train has refreshed them.",
        )
    return blocks
