"""Generates a kernel of ``ffi/fused`` for one `Spec`, and calls it."""

import dataclasses
import hashlib
import itertools
import math
from collections.abc import Collection, Iterator, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from .._ffi import Arrays, Op, Spec, like, modules
from . import compiler
from .gpu import Target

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


class Code(str):
    """A value in a spec that is C++ already."""


def enumerator(enum: str, name: str) -> Code:
    return Code(f"{enum}::k{name.title().replace('_', '')}")


def type_code(dtype: Any) -> Code:
    return Code(f"DType::k{_DTYPES[np.dtype(dtype).name]}")


class Launch(NamedTuple):
    blocks: int  # of one group
    threads: int
    shared_bytes: int
    blocks_at_once: int  # on a multiprocessor, which limits their registers
    cluster: int = 1


class Box(NamedTuple):
    """How the copy engine reads a matrix: 128 bytes of so many rows at a time."""

    rows: int
    rounds: bool  # float32 to TF32


def _assignments(path: str, value: Any, slots: Mapping[str, Code]) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, field in value.items():
            yield from _assignments(f"{path}.{name}", field, slots)
    elif isinstance(value, list):
        for i, member in enumerate(value):
            yield from _assignments(f"{path}[{i}]", member, slots)
    elif isinstance(value, str):
        yield f"  {path} = {value if isinstance(value, Code) else slots[value]};"
    elif value:
        yield f"  {path} = {value if isinstance(value, float) else int(value)};"


def _source(
    kernel: str,
    spec: Mapping[str, Any],
    buffers: Mapping[str, Any],
    boxes: Mapping[str, Box],
    launch: Launch,
) -> str:
    maps = {name: i for i, name in enumerate(boxes)}
    slots = {
        name: Code(f"{{{i}, {type_code(a.dtype)}, {maps.get(name, 0)}}}")
        for i, (name, a) in enumerate(buffers.items())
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
        f"JAXDENSE_ENTRY(jaxdense_{kernel}, {launch.blocks_at_once}) "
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
    buffers: tuple[Spec, ...]
    boxes: tuple[int, ...]  # as ffi/ops/generated/op.cc reads them
    fresh: tuple[tuple[str, Spec], ...]
    overwritten: tuple[str, ...]

    target = "generated"
    shares_in_part = False

    def attributes(self) -> dict[str, Any]:
        code = compiler.start(self.device.compiler, self.source).result()
        digest, entry = hashlib.sha256(code).hexdigest()[:32], f"jaxdense_{self.kernel}"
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

    def in_place(self, operands: Collection[str]) -> dict[str, str]:
        return {f"new_{name}": name for name in self.overwritten}

    def results(self, **operands: Spec) -> dict[str, Spec]:
        kept = {new: like(operands[old]) for new, old in self.in_place(operands).items()}
        return dict(self.fresh) | kept


class Caller(NamedTuple):
    """Makes the calls of one expansion, which has `groups` under ``vmap``."""

    device: Target
    groups: int

    def __call__(
        self,
        kernel: str,
        spec: Mapping[str, Any],
        launch: Launch,
        operands: Arrays,
        results: Mapping[str, Spec],
        overwritten: Collection[str] = (),
        boxes: Mapping[str, Box] = MappingProxyType({}),
    ) -> Arrays:
        """The `results`, and "new_" + the name of each `overwritten` operand.

        `spec` has the fields of the struct in ``ffi/fused/spec.h``. A `Slot` is a buffer's name.
        """
        buffers: dict[str, Any] = {**operands, **results}
        source = _source(kernel, {**spec, "has_groups": self.groups > 1}, buffers, boxes, launch)
        # All kernels of a step are described before the first is lowered, so they compile together.
        compiler.start(self.device.compiler, source)
        specs = tuple(map(like, buffers.values()))
        tensors = (
            (list(buffers).index(name), buffers[name].shape[-1], *box)
            for name, box in boxes.items()
        )
        op = _Generated(
            self.device,
            kernel,
            source,
            self.groups > 1,
            launch,
            specs,
            tuple(map(int, itertools.chain(*tensors))),
            tuple(results.items()),
            tuple(overwritten),
        )
        return op(**operands)
