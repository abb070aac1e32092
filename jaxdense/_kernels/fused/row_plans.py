"""How the row-wise kernels share out their rows. ``ffi/fused/rows/team.h`` has the terms."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from .call import Launch
from .gpu import MAX_CLUSTER, WIDE_CLUSTER, Gpu
from .row_costs import microseconds
from .tiles import WARP, ceil_div, round_up

# A multiprocessor's.
_REGISTERS, _THREADS, _BLOCKS = 65536, 2048, 32
# A thread has 255 registers, and spills if it holds more numbers of its columns than this.
_MOST_HELD = 192
# The driver keeps this much shared memory for each block.
_RESERVED_BYTES = 1024
# With this much of a row each, six blocks share one of Hopper's multiprocessors.
_BLOCK_BYTES = 36 << 10
# Larger per-column operands are quicker to hold in registers than to load for each row. The second
# limit is for a lone scale beside large inputs.
_COLUMN_BYTES, _SCALE_BYTES = 64 << 10, 160 << 10
# Up to these sizes of the inputs, blocks that stay gain more at their start than they lose at their
# end: with aligned rows, with unaligned ones, and with columns that are slow to load.
_TINY_BYTES, _SMALL_BYTES, _MIDDLE_BYTES = 30 << 20, 48 << 20, 80 << 20


class RowProblem(NamedTuple):
    rows: int
    columns: int
    groups: int
    width: int  # the elements of a vector; 1 in sheets
    input_bytes: int  # for each element, in all inputs together
    column_operands: int = 0
    column_sums: int = 0
    is_loss: bool = False
    has_one_type: bool = True
    only_reads: bool = False  # one input, of which it gives a number for each row
    activates: bool = False  # a norm's result, or drops some of it

    @property
    def period(self) -> int:
        """Rows that are this far apart start equally far into a vector."""
        return self.width // math.gcd(self.width, self.columns)

    @property
    def vectors(self) -> int:
        """The most that a row touches."""
        return ceil_div(self.columns + self.width - self.width // self.period, self.width)

    @property
    def all_vectors(self) -> int:
        return self.groups * self.rows * self.vectors

    @property
    def blocks_for_a_row(self) -> int:
        return ceil_div(self.vectors * self.width * self.input_bytes, _BLOCK_BYTES)

    @property
    def all_bytes(self) -> int:
        return self.all_vectors * self.width * self.input_bytes

    @property
    def is_short(self) -> bool:
        """Whether a row lies in a sheet, or leaves a warp at most two vectors for each lane."""
        return self.vectors <= 2 * WARP or self.width == 1


class RowPlan(NamedTuple):
    problem: RowProblem
    team: int
    cluster: int
    teams: int  # in a block
    stages: int
    holds_columns: bool
    blocks_at_once: int  # on a multiprocessor
    clusters: int
    # An earlier launch that finds a norm's statistics. Then a row's blocks form no real cluster.
    measuring: "RowPlan | None" = None

    @property
    def slots(self) -> int:
        return ceil_div(self.problem.vectors, self.team * self.cluster)

    @property
    def threads(self) -> int:
        return self.team * self.teams

    @property
    def held(self) -> int:
        """The numbers that a thread keeps of its columns."""
        p = self.problem
        return self.slots * p.width * (p.column_operands + p.column_sums) * self.holds_columns

    @property
    def sorts_rows(self) -> bool:
        teams = self.clusters * self.teams
        return teams % self.problem.period != 0 and teams < self.problem.rows

    @property
    def spills(self) -> bool:
        return self.sorts_rows and self.held == _MOST_HELD  # its runs take the last registers

    @property
    def parts(self) -> int:
        """Of each sum over rows: one for each run of a cluster."""
        return self.clusters + (self.problem.period - 1) * self.sorts_rows

    @property
    def _mail_at(self) -> int:
        p = self.problem
        return round_up(self.stages * self.slots * self.threads * p.width * p.input_bytes, 16)

    @property
    def _launched_cluster(self) -> int:
        return 1 if self.measuring else self.cluster

    @property
    def _of_warps_at(self) -> int:
        return self._mail_at + 16 + self.threads * self._launched_cluster

    @property
    def shares_columns(self) -> bool:
        """Whether a block's teams take their operands from one copy; see ``columns.h``."""
        return self.holds_columns and self.teams > 1 and self.problem.period > 1

    @property
    def launch(self) -> Launch:
        p = self.problem
        shared = self._of_warps_at + 3 * 4 * self.threads // WARP * p.is_loss
        if self.shares_columns:
            padded = round_up(self.slots * self.team, WARP) * p.width + WARP
            shared += 4 * p.column_operands * padded
        blocks = self.clusters * self.cluster
        return Launch(blocks, self.threads, shared, self.blocks_at_once, self._launched_cluster)

    def spec(self, layer: dict[str, Any], rows: dict[str, Any]) -> dict[str, Any]:
        p, own = self.problem, ("team", "cluster", "slots", "stages", "holds_columns")
        derived = {"width": p.width, "columns_at": self._of_warps_at * self.shares_columns}
        return {
            "mail_at": self._mail_at,
            "of_warps_at": self._of_warps_at,
            "layer": layer | {"rows": p.rows, "columns": p.columns},
            "rows": rows | {name: getattr(self, name) for name in own} | derived,
        }


def _registers(plan: RowPlan) -> int:
    p = plan.problem
    if plan.holds_columns:
        return min(255, plan.held + (56 if p.column_sums else 40) + 16 * (p.period > 1))
    if p.is_loss and p.is_short:  # it is quicker with room for all its slots at once
        return min(255, 40 + plan.slots * p.width)
    starts_on_lines = p.columns % (8 * p.width) == 0 or p.width == 1
    return 40 + p.width * p.column_operands * (not starts_on_lines)


def _blocks_at_once(gpu: Gpu, plan: RowPlan) -> int:
    return min(
        (gpu.shared_bytes + _RESERVED_BYTES) // (plan.launch.shared_bytes + _RESERVED_BYTES),
        _REGISTERS // (round_up(plan.threads, 4 * WARP) * round_up(_registers(plan), 8)),
        _THREADS // plan.threads,
    )


def arranged(
    gpu: Gpu,
    p: RowProblem,
    slots: int,
    threads: int,
    cluster: int,
    stages: int,
    holds_columns: bool,
    waves: int,
    may_sort: bool = False,
    most_at_once: int = _BLOCKS,
) -> RowPlan | None:
    """With at most `slots`, and about `threads` in a block. No `waves` gives each team one row.

    Unless it `may_sort` the rows, the number of teams is a multiple of their period.
    """
    members = ceil_div(p.vectors, slots * cluster)
    team = (
        round_up(members, WARP)
        if members > WARP or cluster > 1
        else 2 ** (members - 1).bit_length()
    )
    teams = 1 if cluster > 1 else max(1, threads // team)
    plan = RowPlan(p, team, cluster, teams, stages, holds_columns, 1, ceil_div(p.rows, teams))
    at_once = min(most_at_once, _blocks_at_once(gpu, plan))
    is_too_large = plan.threads > 1024 or plan.held > _MOST_HELD
    if at_once == 0 or is_too_large or not gpu.clusters_of(cluster):
        return None
    if waves:
        resident = waves * at_once * gpu.clusters_of(cluster) // p.groups
        step = 1 if may_sort and teams == 1 else p.period // math.gcd(p.period, teams)
        plan = plan._replace(clusters=min(plan.clusters, max(step, resident // step * step)))
    return plan._replace(blocks_at_once=at_once)


def _least_cluster(gpu: Gpu, blocks: int, most: int = WIDE_CLUSTER) -> int:
    """The least power of two from `blocks` on, or the largest that the GPU has."""
    sizes = [size for size in (1, 2, 4, 8, WIDE_CLUSTER) if size <= most and gpu.clusters_of(size)]
    return next((size for size in sizes if size >= blocks), sizes[-1])


def _least_slots(gpu: Gpu, p: RowProblem) -> int:
    """Masks and a loss cost each thread as much as a few vectors, so they ask for more slots."""
    # Short rows leave little time for a sum's shuffles, but a team must fill a line of the cache.
    least = 1 if p.vectors <= 8 else 2 if p.is_short else 3 if p.column_operands else 4
    least += 64 < p.vectors <= 128 and p.vectors > WARP * least  # a warp needs no barrier
    if p.column_operands:
        return least
    vector_bytes = p.input_bytes * p.width
    is_light, plenty = vector_bytes <= 16, 128 // vector_bytes
    on_a_line = min(plenty, ceil_div(p.vectors, 8))
    if p.period > 1 and p.vectors <= WARP * plenty:
        least = max(plenty // 2, on_a_line)
    elif is_light and (p.is_loss or p.is_short):
        least = max(min(4, math.isqrt(p.vectors - 1) + 1) if p.is_loss else least, on_a_line)
    if is_light and p.is_loss and p.width == 8:  # fewer threads have the registers that it needs
        for_each_thread = p.all_vectors // (512 * gpu.multiprocessors)
        least = max(least, min(16, ceil_div(p.vectors, 16), for_each_thread))
    return least


def _one_row_each(gpu: Gpu, p: RowProblem) -> RowPlan | None:
    """Many small blocks hide each other's waits, and the GPU deals them out evenly."""
    cluster = _least_cluster(gpu, p.blocks_for_a_row)
    threads = 256 if p.blocks_for_a_row <= cluster * (1 if p.is_loss else 2) else 512
    slots = max(_least_slots(gpu, p), ceil_div(p.vectors, cluster * threads))
    return arranged(gpu, p, slots, 128, cluster, 1, False, 0)


def _streamed(gpu: Gpu, p: RowProblem) -> RowPlan | None:
    """A loss without its gradient needs one pass, so it reads all but short rows directly."""
    if p.period > 1 and p.columns <= 112:  # a thread then needs no masks and no shuffles
        return arranged(gpu, p._replace(width=1), p.columns, 64, 1, 1, False, 0)
    # All blocks run at once, or in so many waves that the last one is a small part.
    slots = ceil_div(p.all_vectors, 1024 * gpu.multiprocessors)
    slots = slots if slots <= 32 else max(16, slots // 4)
    least = 4 if p.period == 1 and p.vectors <= 32 else 8
    slots = max(least, min(32, slots, ceil_div(p.vectors, 128)))
    cluster = _least_cluster(gpu, ceil_div(p.vectors, 320 * slots), MAX_CLUSTER)
    slots = max(slots, ceil_div(p.vectors, 512 * cluster))
    return arranged(gpu, p, slots, 128, cluster, 0, False, 0)


def _longest_in_sheets(p: RowProblem) -> int:
    """In periods. Single elements cost more than vectors, and repay that on rows of mostly ends."""
    if p.width == 4:
        return 10 if p.is_loss else 128
    if p.is_loss or p.column_sums:
        return 20
    return 40 if p.column_operands and p.all_bytes <= _SMALL_BYTES else 64


def _in_sheets(gpu: Gpu, p: RowProblem) -> RowPlan | None:
    if p.period == 1 or p.columns > _longest_in_sheets(p) * p.period or not p.has_one_type:
        return None
    single, slots = p._replace(width=1), min(32, 80 // p.input_bytes)
    if p.column_sums or (p.column_operands and p.width == 4 and p.all_bytes <= _TINY_BYTES):
        slots = max(slots if p.column_sums else slots // 2, ceil_div(p.columns, WARP))
        plan = arranged(gpu, single, slots, 256, 1, 2, True, 1)
    else:
        threads = 128 if p.columns <= 4 * slots else 256  # fewer than 32 rows waste bandwidth
        plan = arranged(gpu, single, slots, threads, 1, 1, False, 0)
    return plan if plan and plan.teams % p.period == 0 else None  # a sheet must start aligned


def _has_slow_columns(gpu: Gpu, p: RowProblem) -> bool:
    """Whether loading the per-column operands for each row costs more than holding them."""
    if not p.column_operands:
        return False
    if p.all_bytes <= (_SMALL_BYTES if p.period > 1 else _TINY_BYTES):
        return True
    if p.width == 8 and (p.is_short if p.period > 1 else p.activates and p.vectors <= 16):
        return True  # few bytes for each row cannot hide many instructions
    column_bytes = 4 * p.columns * p.column_operands
    is_large = p.all_bytes > _MIDDLE_BYTES and not p.activates and p.blocks_for_a_row <= MAX_CLUSTER
    if p.period > 1 and is_large:
        return column_bytes > (_SCALE_BYTES if p.column_operands == 1 else _COLUMN_BYTES)
    if p.period > 1:
        return column_bytes > _COLUMN_BYTES or p.input_bytes == 2
    has_large_blocks = p.blocks_for_a_row > _least_cluster(gpu, p.blocks_for_a_row)
    outweighs_row = 2 * p.column_operands > p.input_bytes and not is_large
    return column_bytes > _COLUMN_BYTES and (has_large_blocks or outweighs_row)


def _holding_plans(gpu: Gpu, p: RowProblem, stages: int) -> Iterator[RowPlan | None]:
    sizes = [size for size in (*range(1, MAX_CLUSTER + 1), WIDE_CLUSTER) if gpu.clusters_of(size)]
    sorts = (False, True) if p.column_sums else (False,)  # without sums, more waves do as well
    # Blocks that ask for more than the memory can give are served unevenly, and some end late.
    # So it pays to run fewer than fit, or several waves.
    fillings = [(waves, _BLOCKS) for waves in (1, 2, 4)]
    fillings += [] if p.activates else [(1, most) for most in (1, 2, 3, 4)]
    # A block's teams go in step, which is slow where there is much to compute.
    blocks = (0,) if stages == 1 else (128,) if p.activates else (128, 256)
    return (
        arranged(gpu, p, slots, threads, cluster, stages, True, waves, may_sort, most_at_once)
        for cluster in sizes
        for slots in range(1, 17 if cluster == sizes[-1] else 9)
        if cluster == 1 or p.vectors >= 96 * slots * cluster
        for threads in blocks
        for waves, most_at_once in fillings
        for may_sort in sorts
    )


def _holding(gpu: Gpu, p: RowProblem, stages: int) -> RowPlan | None:
    plans = dict.fromkeys(filter(None, _holding_plans(gpu, p, stages)))
    return min(plans, key=lambda plan: microseconds(gpu, plan), default=None)


def in_two_launches(gpu: Gpu, p: RowProblem) -> RowPlan:
    """For a norm's row that no cluster holds. One launch measures it, and one reads it again."""
    to_fill = ceil_div(4 * gpu.multiprocessors, p.groups * p.rows)
    cluster = _least_cluster(gpu, min(to_fill, ceil_div(p.vectors, 2048)))
    threads = 256 if to_fill <= cluster else 512
    team = min(threads, round_up(ceil_div(p.vectors, cluster), WARP))
    measuring = RowPlan(p, team, cluster, 1, 0, False, 1024 // threads, p.rows)
    plan = RowPlan(p, 128, ceil_div(p.vectors, 256), 1, 2, True, 1, p.rows, measuring)
    at_once = _blocks_at_once(gpu, plan)
    resident = at_once * gpu.multiprocessors // (p.groups * plan.cluster)
    teams = min(p.rows, max(1, resident // p.period) * p.period)
    return plan._replace(blocks_at_once=at_once, clusters=teams)


@functools.cache
def plan_rows(gpu: Gpu, p: RowProblem) -> RowPlan:
    """Teams stay for many rows if they sum over them, or if their columns are slow to load."""
    if special := _streamed(gpu, p) if p.only_reads else _in_sheets(gpu, p):
        return special
    stays = p.column_sums or _has_slow_columns(gpu, p)
    if holding := stays and (_holding(gpu, p, 2) or _holding(gpu, p, 1)):
        return holding
    if staged := not p.column_sums and _one_row_each(gpu, p):
        return staged
    if stays:
        return in_two_launches(gpu, p)
    cluster = _least_cluster(gpu, p.blocks_for_a_row)  # each pass then reads the row again
    return RowPlan(p, 1024, cluster, 1, 0, False, 1, p.rows)
