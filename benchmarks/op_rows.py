"""The single ops that are timed, and their shapes."""

import dataclasses
import math
from typing import Any

import numpy as np

from .workloads import log_uniform

Shape = tuple[int, ...]
CELLS = ("lstm", "gru")
_TYPES = ("bfloat16", "float32", "float16")


@dataclasses.dataclass(frozen=True)
class Row:
    name: str
    op: str
    shapes: tuple[Shape, ...]
    options: tuple[tuple[str, Any], ...] = ()
    # How often the first operand's bytes must cross the memory bus, where that is the limit.
    passes: int | None = None
    backward: bool = True
    is_objective: bool = False  # so the backward pass starts from the constant 1
    dtype: str = "float32"  # vectors are always float32
    hidden: int = 256

    @property
    def moved_bytes(self) -> int:
        size = math.prod(self.shapes[0]) * (4 if self.dtype == "float32" else 2)
        return size * (self.passes or 0)

    @property
    def typed_shapes(self) -> list[tuple[Shape, str]]:
        return [(shape, self.dtype if len(shape) > 1 else "float32") for shape in self.shapes]

    def labels(self) -> np.ndarray:
        rows, classes = self.shapes[0]
        return np.random.default_rng(0).integers(classes, size=rows, dtype=np.int32)


# Each op's matrices, vectors and passes. The backward pass reads again what it needs.
_ROW_WISE = {
    "add_layer_norm": (2, 2, 8),
    "add_rms_norm": (2, 1, 8),
    "layer_norm": (1, 2, 5),
    "rms_norm": (1, 1, 5),
    "softmax": (1, 0, 5),
    "log_softmax": (1, 0, 5),
    "cross_entropy": (1, 0, 3),
}


def _row_wise(op: str, rows: int, columns: int, dtype: str = "float32") -> Row:
    matrices, vectors, passes = _ROW_WISE[op]
    shapes = ((rows, columns),) * matrices + ((columns,),) * vectors
    return Row(f"{op} {rows} x {columns}, {dtype}", op, shapes, passes=passes, dtype=dtype)


def _recurrent(cell: str, rows: int, hidden: int, dtype: str = "float32") -> Row:
    """100 steps of 128 inputs. One row means inference."""
    name = f"{cell.upper()}, {rows if rows > 1 else 'inference on 1'} x {hidden}, {dtype}"
    return Row(name, cell, ((rows, 100, 128),), backward=rows > 1, dtype=dtype, hidden=hidden)


def _conv(side: int, inputs: int, outputs: int, window: int, strides: int = 1) -> Row:
    name = f"{side} x {side} x {inputs} -> {outputs}, window {window}, stride {strides}"
    shapes = (8, side, side, inputs), (window, window, inputs, outputs)
    return Row(name, "conv", shapes, (("padding", window // 2), ("strides", strides)))


_IMAGES = (32, 32, 32, 64)
_PRODUCTS_AND_POOL = (
    Row("matmul 1024^3", "matmul", ((1024, 1024), (1024, 1024))),
    Row("conv 3 x 3", "conv", (_IMAGES, (3, 3, 64, 64)), (("padding", 1),)),
    Row(
        "conv 7 x 7, stride 2",
        "conv",
        ((8, 224, 224, 3), (7, 7, 3, 64)),
        (("padding", 3), ("strides", 2)),
    ),
    Row(
        "conv 3 x 3, depthwise",
        "conv",
        ((32, 32, 32, 128), (3, 3, 1, 128)),
        (("padding", 1), ("groups", 128)),
    ),
    Row("max_pool 2 x 2", "max_pool", (_IMAGES,), (("window", 2),)),
)
ON_CPU = (
    _row_wise("add_layer_norm", 4096, 1024),
    _row_wise("add_rms_norm", 4096, 1024),
    _row_wise("softmax", 4096, 1000),
    *_PRODUCTS_AND_POOL,
    _recurrent("lstm", 32, 256),
    _recurrent("gru", 32, 256),
    _recurrent("lstm", 1, 256),
)
CONVS_3X3 = [
    _conv(*sizes, 3)
    for sizes in ((56, 1, 32), (56, 16, 16), (28, 32, 64), (14, 128, 128), (7, 256, 256))
]
OTHER_CONVS = [
    _conv(28, 128, 64, 1),
    _conv(28, 64, 128, 3, 2),
    _conv(28, 24, 48, 5),
    _conv(64, 3, 32, 7, 2),
]

ROW_WISE = (
    _row_wise("add_rms_norm", 16384, 4096, "bfloat16"),
    _row_wise("add_rms_norm", 8192, 8192, "bfloat16"),
    _row_wise("add_layer_norm", 32768, 768, "bfloat16"),
    _row_wise("add_layer_norm", 6000, 2560, "float16"),
    _row_wise("add_layer_norm", 4096, 1024),
    _row_wise("softmax", 65536, 1024, "bfloat16"),
    _row_wise("softmax", 4096, 32768),
    _row_wise("cross_entropy", 8192, 50257, "bfloat16"),
    _row_wise("cross_entropy", 4096, 131072, "bfloat16"),
)
OBJECTIVES = [
    dataclasses.replace(_row_wise("cross_entropy", *shape, "bfloat16"), passes=2, is_objective=True)
    for shape in ((8192, 50257), (4096, 131072))
]
COPY = Row("copy", "copy", ((16384, 16384),), passes=2, backward=False)
BY_WIDTH = [
    _row_wise(op, (1 << 27) // columns, columns, "bfloat16")
    for op in ("add_rms_norm", "layer_norm", "softmax", "cross_entropy")
    for columns in (32, 256, 2048, 16384, 65536, 262144)
]
RECURRENT = (
    _recurrent("lstm", 32, 256),
    _recurrent("lstm", 64, 512, "float16"),
    _recurrent("gru", 256, 128),
    _recurrent("lstm", 1, 256),
)
_LARGE_IMAGES, _TOKENS = (64, 112, 112, 64), (8192, 4096)
OTHERS_ON_GPU = (
    *_PRODUCTS_AND_POOL,
    Row("matmul 64 x 256 x 256", "matmul", ((64, 256), (256, 256))),
    Row("matmul 8192 x 128 x 512", "matmul", ((8192, 128), (128, 512)), dtype="bfloat16"),
    Row(
        "max_pool 3 x 3, stride 2",
        "max_pool",
        (_LARGE_IMAGES,),
        (("window", 3), ("strides", 2), ("padding", 1)),
        dtype="bfloat16",
    ),
    Row("avg_pool 2 x 2", "avg_pool", (_LARGE_IMAGES,), (("window", 2),), dtype="bfloat16"),
    Row("avg_pool 7 x 7", "avg_pool", ((256, 7, 7, 2048),), (("window", 7),)),
    Row("lrn", "lrn", (_IMAGES,), (("size", 5), ("alpha", 1e-4), ("beta", 0.75), ("k", 2.0))),
    Row("batch_norm", "batch_norm", ((200704, 256), (256,), (256,)), dtype="bfloat16"),
    Row("gelu", "activation", (_TOKENS,), (("kind", "gelu"),), dtype="bfloat16"),
    Row("dropout", "dropout", (_TOKENS,), (("rate", 0.1),), dtype="bfloat16"),
    Row("add", "add", (_TOKENS, _TOKENS), dtype="bfloat16"),
    Row("cast", "cast", (_TOKENS,), (("dtype", "bfloat16"),)),
)


def random_row_wise(count: int, seed: int = 0) -> list[Row]:
    """Odd widths of 33 to 262,143, and 4 to 134 million elements, log-uniform."""
    rng, ops, rows = np.random.default_rng(seed), list(_ROW_WISE), []
    for i in range(count):
        columns = log_uniform(rng, 32, 262143) | 1
        elements = log_uniform(rng, 1 << 22, 1 << 27)
        rows.append(_row_wise(ops[i % len(ops)], elements // columns, columns, _TYPES[i % 3]))
    return rows


def random_recurrent(count: int, seed: int = 0) -> list[Row]:
    """Odd hidden sizes of 33 to 511, and 4 to 512 rows, log-uniform."""
    rng = np.random.default_rng(seed)
    return [
        _recurrent(
            CELLS[i % 2], log_uniform(rng, 4, 512), log_uniform(rng, 32, 511) | 1, _TYPES[i % 3]
        )
        for i in range(count)
    ]
