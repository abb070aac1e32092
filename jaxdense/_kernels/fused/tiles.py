"""The geometry of the kernels in ``ffi/fused``: their blocks, and their shared memory."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from jax import Array

from .call import Box, Launch, Operand, enumerator

WARP, PANEL_ROW_BYTES, MAX_STAGES = 32, 128, 8
# As in spec.h. So many members' addresses fit the arguments of a kernel.
MAX_MEMBERS = 40

# Which sums meet in a norm or a loss.
Coupling = Literal["none", "rows", "columns"]


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b


def pitch_of(columns: int) -> int:
    return round_up(columns, 8)


class Problem(NamedTuple):
    """Sums ``[rows, columns]`` over `depth`, for each of `groups`. Depth 0 means they are given."""

    rows: int
    columns: int
    depth: int
    itemsize: int
    coupling: Coupling
    groups: int
    is_backward: bool = False
    # A gate and its side: their sums lie beside each other, and on the way back they are added.
    has_twin: bool = False
    is_on_stream: bool = False  # of a residual
    w_itemsize: int = 4  # 2 for a copy of the weights

    @property
    def deep(self) -> int:
        """How many products follow each other in the depth."""
        return 2 if self.has_twin and self.is_backward else 1

    @property
    def wide(self) -> int:
        """How many share a tile's columns."""
        return 2 if self.has_twin and not self.is_backward else 1

    @property
    def is_aligned(self) -> bool:
        """Whether each row of the weights starts on 16 bytes."""
        return (self.depth if self.is_backward else self.columns) % 4 == 0


class Tiling(NamedTuple):
    """The struct of this name in ``spec.h``."""

    rows: int
    columns: int
    parts: int
    stages: int
    splits: int
    warpgroups: bool
    engine: bool

    def stage_depth(self, itemsize: int) -> int:
        return self.parts * PANEL_ROW_BYTES // itemsize

    def rounds(self, depth: int, itemsize: int) -> int:
        return ceil_div(depth, self.stage_depth(itemsize) * self.splits)

    def stage_bytes(self, itemsize: int, column_itemsize: int) -> int:
        return self.stage_depth(itemsize) * (self.rows * itemsize + self.columns * column_itemsize)

    def pipeline_bytes(self, depth: int, itemsize: int, column_itemsize: int, deep: int = 1) -> int:
        stages = min(self.stages, deep * self.rounds(depth, itemsize))
        return stages * self.stage_bytes(itemsize, column_itemsize)

    @property
    def sums_bytes(self) -> int:
        return 4 * self.parts * self.rows * (self.columns + 4)

    def factor(self, matrix: Array, rows: int, itemsize: int) -> Operand:
        """For a product in a type of `itemsize`, with so many of the matrix's rows in a stage."""
        return Operand(matrix, Box(rows, itemsize == 4) if self.engine else None)

    def tiles(self, rows: int, columns: int) -> int:
        return ceil_div(rows, self.rows) * ceil_div(columns, self.columns)


class Cover(NamedTuple):
    """The struct of this name in ``spec.h``, less the coupling, which is the problem's."""

    rows: int
    columns: int
    quads: int
    repeats: int = 1

    @property
    def threads_across(self) -> int:
        return self.columns // (4 * self.quads)


def shared_layout(
    column_sums_at: int, mail_at: int, mail_bytes: int, threads: int
) -> tuple[dict[str, int], int]:
    """A spec's offsets, and the total.

    Ten barriers precede the mail. Three reductions follow, and two barriers for each stage.
    """
    of_warps_at = mail_at + 80 + round_up(mail_bytes, 16)
    offsets = {"column_sums_at": column_sums_at, "mail_at": mail_at, "of_warps_at": of_warps_at}
    barriers_at = round_up(of_warps_at + 3 * 4 * threads // WARP, 8)
    return offsets | {"stage_barriers_at": barriers_at}, barriers_at + 16 * MAX_STAGES


@dataclasses.dataclass(frozen=True)
class LayerKernel:
    """One launch for a layer: its product, what finishes it, or both."""

    problem: Problem
    tiling: Tiling | None
    cover: Cover
    threads: int
    blocks_at_once: int
    finishes: bool = True

    @property
    def coupling(self) -> Coupling:
        return self.problem.coupling if self.finishes else "none"

    @property
    def down(self) -> int:
        return ceil_div(self.problem.rows, self.cover.rows * self.cover.repeats)

    @property
    def across(self) -> int:
        return ceil_div(pitch_of(self.problem.columns), self.cover.columns)

    @property
    def blocks(self) -> int:
        return self.down * self.across * (self.tiling.splits if self.tiling else 1)

    @property
    def cluster(self) -> int:
        return {"none": 1, "rows": self.across, "columns": self.down}[self.coupling]

    @functools.cached_property
    def _layout(self) -> tuple[dict[str, int], int]:
        p, tiling, cover = self.problem, self.tiling, self.cover
        sums = tiling.sums_bytes if tiling else 0
        contributors = self.threads // max(cover.threads_across, WARP)
        column_sums = 3 * 4 * contributors * cover.columns * self.finishes
        pipeline = tiling.pipeline_bytes(p.depth, p.itemsize, p.w_itemsize, p.deep) if tiling else 0
        # A peer offers at most four numbers about a row, and a block two about a column.
        peers = self.across * ceil_div(cover.threads_across, WARP)
        of_rows = (cover.repeats if tiling else min(cover.repeats, 2)) * cover.rows * peers * 4
        mail = {"none": 0, "rows": of_rows, "columns": 2 * self.cluster * cover.columns}
        return shared_layout(
            sums, max(pipeline, sums + column_sums), 4 * mail[self.coupling], self.threads
        )

    @property
    def launch(self) -> Launch:
        return Launch(self.blocks, self.threads, self._layout[1], self.blocks_at_once, self.cluster)

    def factors(self, given: Mapping[str, Array]) -> dict[str, Operand]:
        """From "a" and "w", and any "twin_a" and "twin_w"."""
        p, tiling = self.problem, self.tiling or UNUSED_TILING
        of_w = tiling.columns if p.is_backward else tiling.stage_depth(p.itemsize)
        return {
            name: tiling.factor(matrix, of_w if name.endswith("w") else tiling.rows, p.itemsize)
            for name, matrix in given.items()
        }

    def spec(self, layer: dict[str, Any]) -> dict[str, Any]:
        p = self.problem
        cover = self.cover._asdict() | {"coupling": enumerator("Coupling", self.coupling)}
        sizes = {"rows": p.rows, "columns": p.columns, "depth": p.depth if self.tiling else 0}
        tiling = self.tiling or UNUSED_TILING
        return {
            "tiling": tiling._asdict(),
            **self._layout[0],
            "layer": layer | sizes | {"cover": cover},
        }


# For a kernel without a product, whose headers still divide by these.
UNUSED_TILING = Tiling(16, 32, 1, 1, 1, False, False)
