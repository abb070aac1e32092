"""Generates a kernel of ``ffi/fused`` for one `Spec`, and calls it."""

import dataclasses
import hashlib
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from ..._primitive import Arrays, Op, Path, Site, Spec, like, modules
from . import compiler
from .gpu import Target, target_at

# In the order of `DType` in ffi/common/buffer.h, which starts with "absent".
_DTYPES = {
    "bool": "Bool",
    "int32": "S32",
    "uint32": "U32",
    "float16": "F16",
    "bfloat16": "BF16",
    "float32": "F32",
    "float64": "F64",
}


def enumerator(enum: str, name: str) -> str:
    return f"{enum}::k{name.title().replace('_', '')}"


def type_code(dtype: Any) -> str:
    return f"DType::k{_DTYPES[np.dtype(dtype).name]}"


class Launch(NamedTuple):
    blocks: int  # of one group
    threads: int
    shared_bytes: int
    blocks_at_once: int  # on a multiprocessor, which limits their registers
    cluster: int = 1
    # Blocks that wait for each other outside a cluster. All must then fit on the GPU at once.
    together: int = 1


class Box(NamedTuple):
    """How the copy engine reads a matrix: 128 bytes of so many rows at a time."""

    rows: int
    rounds: bool  # float32 to TF32


@dataclasses.dataclass(frozen=True, eq=False)
class Operand:
    """In a spec, an array that is not simply read. Several slots may share one."""

    array: Array
    box: Box | None = None
    is_overwritten: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class Result:
    """In a spec, an array that the kernel makes."""

    shape: tuple[int, ...]
    dtype: Any = np.float32

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def _spec_of(buffer: Operand | Result) -> Spec:
    return like(buffer.array if isinstance(buffer, Operand) else buffer)


def _assignments(path: str, value: Any, slots: Mapping[Any, str]) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, field in value.items():
            yield from _assignments(f"{path}.{name}", field, slots)
    elif isinstance(value, list):
        for i, member in enumerate(value):
            yield from _assignments(f"{path}[{i}]", member, slots)
    elif value:
        number = int(value) if isinstance(value, bool) else value
        yield f"  {path} = {slots[value] if isinstance(value, Operand | Result) else number};"


def _entry(kernel: str) -> str:
    return f"jaxdense_{kernel.replace('/', '_')}"


def _source(
    kernel: str,
    spec: Mapping[str, Any],
    buffers: Sequence[Operand | Result],
    maps: Sequence[Operand | Result],
    launch: Launch,
) -> str:
    map_of = {each: i for i, each in enumerate(maps)}
    slots = {
        each: f"{{{i}, {type_code(_spec_of(each).dtype)}, {map_of.get(each, 0)}}}"
        for i, each in enumerate(buffers)
    }
    sizes = {
        "buffers": len(buffers),
        "maps": len(maps),
        "blocks": launch.blocks,
        "threads": launch.threads,
        "shared_bytes": launch.shared_bytes,
    }
    lines = [
        '#include "fused/spec.h"',
        "namespace jaxdense {",
        "constexpr Spec MakeSpec() {",
        "  Spec spec{};",
        *_assignments("spec", {**spec, **sizes}, slots),
        "  return spec;",
        "}",
        "constexpr Spec kSpec = MakeSpec();",
        "}",
        f'#include "fused/{kernel}.h"',
        f"JAXDENSE_ENTRY({_entry(kernel)}, {launch.blocks_at_once}) "
        "{ jaxdense::cuda::Run(buffers); }",
    ]
    return "\n".join(lines) + "\n"


@dataclasses.dataclass(frozen=True)
class _Generated(Op):
    """It has no reference and no derivative: the op that expands to it has those."""

    device: Target
    kernel: str
    source: str = dataclasses.field(repr=False)
    has_groups: bool
    launch: Launch
    buffers: tuple[Spec, ...]  # the operands, and then the fresh results
    boxes: tuple[int, ...]  # as ffi/ops/generated/op.cc reads them
    overwritten: tuple[int, ...]

    target = "generated"
    shares_in_part = False

    def attributes(self) -> dict[str, Any]:
        code = compiler.start(self.device.compiler, self.source).result()
        digest, entry = hashlib.sha256(code).hexdigest()[:32], _entry(self.kernel)
        for ordinal in self.device.ordinals:
            assert modules.cuda is not None
            modules.cuda.preload(digest, entry, code, self.launch.shared_bytes, ordinal)
        return self.launch._asdict() | {
            "code": code,
            "digest": digest,
            "entry": entry,
            "has_groups": self.has_groups,
            "boxes": self.boxes,
            "sizes": tuple(math.prod(buffer.shape) for buffer in self.buffers),
            "types": tuple(1 + list(_DTYPES).index(np.dtype(b.dtype).name) for b in self.buffers),
        }

    def in_place(self, operands: Arrays) -> dict[Path, Path]:
        return {("new_operand", i): ("operand", i) for i in self.overwritten}

    def results(self, operand: list[Spec]) -> Arrays:
        kept = {i: operand[i] for i in self.overwritten}
        return {"fresh": list(self.buffers[len(operand) :]), "new_operand": kept}


class Caller(NamedTuple):
    """Makes the calls of one expansion, which has `groups` under ``vmap``."""

    device: Target
    groups: int

    @classmethod
    def for_pieces(cls, site: Site) -> "Caller | None":
        """For `Op.generated`. There the pieces of several devices have become groups."""
        target = target_at(site._replace(devices=1))
        return target and cls(target, site.groups * site.devices)

    def __call__(
        self, kernel: str, spec: Mapping[str, Any], launch: Launch, is_precise: bool = False
    ) -> dict[Any, Array]:
        """Returns the array for each `Result`, and for each `Operand` that is overwritten.

        `spec` has the fields of the struct in ``ffi/fused/spec.h``. A `Slot` is an array, an
        `Operand`, a `Result` or None, and a string is C++. Unless the kernel `is_precise`, it has
        the hardware's quick forms of ``exp`` and ``tanh``.
        """
        changed = [leaf for leaf in jax.tree.leaves(spec) if getattr(leaf, "is_overwritten", False)]

        def as_operand(array: Array) -> Operand:
            # If a buffer were both overwritten and read as another operand, XLA would copy it.
            return next((each for each in changed if each.array is array), Operand(array))

        spec = jax.tree.map(
            lambda leaf: as_operand(leaf) if isinstance(leaf, Array) else leaf, spec
        )
        leaves = jax.tree.leaves(spec)
        operands = list(dict.fromkeys(leaf for leaf in leaves if isinstance(leaf, Operand)))
        results = list(dict.fromkeys(leaf for leaf in leaves if isinstance(leaf, Result)))
        buffers: list[Any] = [*operands, *results]
        maps = {each: each.box for each in operands if each.box}
        source = "#define JAXDENSE_FULL_PRECISION\n" * is_precise + _source(
            kernel, {**spec, "has_groups": self.groups > 1}, buffers, list(maps), launch
        )
        # All kernels of a step are described before the first is lowered, so they compile together.
        compiler.start(self.device.compiler, source)
        boxes = ((operands.index(each), each.array.shape[-1], *box) for each, box in maps.items())
        op = _Generated(
            self.device,
            kernel,
            source,
            self.groups > 1,
            launch,
            tuple(map(_spec_of, buffers)),
            tuple(map(int, itertools.chain(*boxes))),
            tuple(i for i, each in enumerate(operands) if each.is_overwritten),
        )
        made = op(operand=[each.array for each in operands])
        overwritten = {operands[i]: array for i, array in made["new_operand"].items()}
        return dict(zip(results, made["fresh"], strict=True)) | overwritten
