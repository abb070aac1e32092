"""A row-wise kernel's problem, and one way to share out its rows.

``ffi/fused/rows/team.h`` has the terms.
"""

import math
from typing import Any, NamedTuple

from .call import Launch
from .gpu import Gpu
from .tiles import WARP, ceil_div, round_up

# The vectors in a line of the cache.
LINE = 8
# The numbers of a row's `Scaling`.
SCALING = 3
# A multiprocessor's.
_REGISTERS, _THREADS = 65536, 2048
# A thread has 255 registers, and spills if it holds more numbers of its columns than this.
_MOST_HELD = 192
# The driver keeps this much shared memory for each block.
_RESERVED_BYTES = 1024
_SMALL_BYTES = 48 << 20


class RowProblem(NamedTuple):
    rows: int
    columns: int
    groups: int
    width: int  # the elements of a vector; 1 or 2 in sheets
    input_bytes: int  # for each element, in all inputs together
    column_operands: int = 0
    column_sums: int = 0
    is_loss: bool = False
    has_one_type: bool = True
    only_reads: bool = False  # one input, of which it gives a number for each row
    activates: bool = False  # a norm's result, or drops some of it
    is_backward: bool = False  # of a norm
    has_scalings: bool = False  # from its forward pass, so that `ColumnBlocks` can give the sums

    @property
    def has_sheets(self) -> bool:
        return self.width <= 2

    @property
    def period(self) -> int:
        """Rows that are this far apart start equally far into a vector."""
        return self.width // math.gcd(self.width, self.columns)

    def blocks_for_a_period(self, teams: int) -> int:
        """The fewest blocks of so many `teams` that together take whole periods of rows."""
        return self.period // math.gcd(self.period, teams)

    @property
    def vectors(self) -> int:
        """The most that a row touches."""
        return self.vectors_in(1)

    def vectors_in(self, strips: int) -> int:
        """The most that a strip touches. It has whole lines of the cache."""
        line = LINE * self.width
        columns = min(self.columns, ceil_div(self.columns, line * strips) * line)
        return ceil_div(columns + self.width - self.width // self.period, self.width)

    @property
    def all_vectors(self) -> int:
        return self.groups * self.rows * self.vectors

    @property
    def all_bytes(self) -> int:
        return self.all_vectors * self.width * self.input_bytes

    @property
    def is_small(self) -> bool:
        """Whether the inputs about fit in the cache, so that instructions count more than bytes."""
        return self.all_bytes <= _SMALL_BYTES

    @property
    def is_short(self) -> bool:
        """Whether a row lies in a sheet, or leaves a warp at most two vectors for each lane."""
        return self.vectors <= 2 * WARP or self.has_sheets


class ColumnBlocks(NamedTuple):
    """A launch's further blocks, as in ``ffi/fused/rows/column_blocks.h``."""

    blocks: int
    vectors: int  # of each row
    turns: int  # that are loaded at once
    loads: int  # of so many turns each

    @classmethod
    def beside(cls, plan: "RowPlan", blocks: int) -> "ColumnBlocks":
        """About so many `blocks`, with the threads and the registers of the plan's own."""
        p = plan.problem
        own = max(2, ceil_div(p.columns, blocks * p.width))
        # Aligned rows are read in whole sectors. The others need a spare vector.
        spare = p.period > 1
        vectors = min(own + (spare or own % 2), plan.threads // p.period)
        turns = ceil_div(p.rows, plan.threads // vectors // p.period * p.period)
        loads = ceil_div(turns, min(11, plan.register_limit // 15))
        blocks = round_up(ceil_div(p.columns, (vectors - spare) * p.width), plan.cluster)
        return cls(blocks, vectors, ceil_div(turns, loads), loads)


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
    strips: int = 1  # that trade their sums by mail
    beside: ColumnBlocks | None = None  # which give the sums that the `problem` then lacks

    @property
    def all_strips(self) -> int:
        """A cluster's blocks take strips too if they have several teams, which share columns."""
        return self.strips * (self.cluster if self.teams > 1 else 1)

    @property
    def _blocks_in_strip(self) -> int:
        return self.cluster * self.strips // self.all_strips

    @property
    def slots(self) -> int:
        vectors = self.problem.vectors_in(self.all_strips)
        return ceil_div(vectors, self.team * self._blocks_in_strip)

    @property
    def ends(self) -> int:
        """The slots that can reach beyond a row or a strip, as in ``dealing.h``."""
        p, line = self.problem, LINE * self.problem.width
        narrowest = min(p.columns, ceil_div(p.columns, line) // self.all_strips * line)
        inside = narrowest // p.width - LINE * (p.columns % line != 0)
        return self.slots - max(0, inside) // (self.team * self._blocks_in_strip)

    @property
    def threads(self) -> int:
        return self.team * self.teams

    @property
    def turns(self) -> float:
        """The rows of a team, in the mean."""
        return self.problem.rows / (self.clusters * self.teams)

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
        """Further runs, shared columns or a second end's masks take the last registers."""
        if self.held == _MOST_HELD and (self.sorts_rows or self.shares_columns):
            return True
        return self.held > _MOST_HELD - 32 and self.ends > 1

    @property
    def splits_sectors(self) -> bool:
        """Whether a warp's stores end inside a sector of 32 bytes in every other row."""
        p, teams = self.problem, self.clusters * self.teams
        step = max(teams - teams % p.period, p.period)  # between most teams' rows
        return teams < p.rows and step * p.columns % (2 * p.width) != 0

    @property
    def parts(self) -> int:
        """Of each sum over rows: one for each run of a cluster."""
        return 1 if self.beside else self.clusters + (self.problem.period - 1) * self.sorts_rows

    @property
    def _mail_at(self) -> int:
        p = self.problem
        return round_up(self.stages * self.slots * self.threads * p.width * p.input_bytes, 16)

    @property
    def _launched_cluster(self) -> int:
        return 1 if self.measuring else self.cluster

    @property
    def _of_warps_at(self) -> int:
        mailboxes = min(self.teams, self.threads // WARP)
        return self._mail_at + 16 * mailboxes + self.threads * self._launched_cluster

    @property
    def shares_columns(self) -> bool:
        """Whether a block's teams take their operands from one copy; see ``columns.h``."""
        p = self.problem
        return self.holds_columns and self.teams > 1 and p.period > 1 and not p.has_sheets

    @property
    def launch(self) -> Launch:
        p = self.problem
        shared = self._of_warps_at + 3 * 4 * self.threads // WARP * p.is_loss
        if self.shares_columns:
            padded = round_up(self.slots * self.team, WARP) * p.width + WARP
            shared += 4 * p.column_operands * padded
        blocks, cluster = self.clusters * self.cluster * self.strips, self._launched_cluster
        if self.beside:
            blocks += self.beside.blocks
            shared = max(shared, 4 * SCALING * (p.rows + 1), 2 * 4 * self.threads * p.width)
        return Launch(blocks, self.threads, shared, self.blocks_at_once, cluster, self.strips)

    def spec(self, layer: dict[str, Any], rows: dict[str, Any]) -> dict[str, Any]:
        p = self.problem
        own = "team", "slots", "stages", "holds_columns", "keeps_row", "keeps_slopes", "spreads"
        derived = {"width": p.width, "columns_at": self._of_warps_at * self.shares_columns}
        derived |= {"cluster": self._blocks_in_strip, "strips": self.all_strips}
        if self.beside:
            derived |= {
                f"column_{name}": getattr(self.beside, name)
                for name in ("blocks", "vectors", "turns")
            }
        return {
            "mail_at": self._mail_at,
            "of_warps_at": self._of_warps_at,
            "layer": layer | {"rows": p.rows, "columns": p.columns},
            "rows": rows | {name: getattr(self, name) for name in own} | derived,
        }

    @property
    def _registers(self) -> int:
        p = self.problem
        if self.holds_columns:
            return min(255, self.held + (56 if p.column_sums else 40) + 16 * (p.period > 1))
        if p.is_loss and p.is_short:  # it is quicker with room for all its slots at once
            return min(255, 40 + self.slots * p.width)
        starts_on_lines = p.columns % (LINE * p.width) == 0 or p.has_sheets
        return 40 + p.width * p.column_operands * (not starts_on_lines)

    @property
    def register_limit(self) -> int:
        threads = round_up(self.threads, 4 * WARP) * self.blocks_at_once
        return min(255, _REGISTERS // threads // 8 * 8)

    @property
    def has_few_registers(self) -> bool:
        """Whether the blocks that run at once leave a thread none to spare."""
        return self.register_limit < min(255, self._registers + 8)

    @property
    def keeps_row(self) -> bool:
        """Whether a row of 16 bits stays in registers between its passes, and is widened once."""
        p = self.problem
        if p.width not in (2, 8) or not self.holds_columns or self.stages < 2:
            return False
        if self.strips > 1 or self.measuring or not (p.is_small or p.has_sheets or p.activates):
            return False
        row = min(2, p.input_bytes // 2) * self.slots * p.width
        # An activation keeps the arithmetic so busy that this is worth the last registers.
        others = 28 + p.is_backward * (8 if p.activates else 16) + 2 * p.width * (p.input_bytes > 4)
        return self.held + row + others <= self.register_limit

    @property
    def keeps_slopes(self) -> bool:
        """Whether a backward pass works out the activation and dropout only once."""
        p = self.problem
        if not (p.is_backward and p.activates and self.holds_columns) or self.measuring:
            return False
        return self.held + self.slots * p.width + 36 <= self.register_limit

    @property
    def spreads(self) -> bool:
        """Whether all blocks share the last turn's rows. The memory prefers neighbouring ones."""
        p = self.problem
        has_teams = self.teams > 1 and self.team >= WARP and not p.has_sheets
        return has_teams and p.is_backward and p.is_small and self.turns > 1

    def room_on(self, gpu: Gpu) -> int:
        """How many such blocks a multiprocessor holds."""
        if self.threads > 1024 or self.held > _MOST_HELD:
            return 0
        return min(
            (gpu.shared_bytes + _RESERVED_BYTES) // (self.launch.shared_bytes + _RESERVED_BYTES),
            _REGISTERS // (round_up(self.threads, 4 * WARP) * round_up(self._registers, 8)),
            _THREADS // self.threads,
        )

    def suits_both_kinds(self, gpu: Gpu) -> bool:
        """Whether blocks for rows and for columns share a multiprocessor at full speed."""
        assert self.beside
        registers = (self.held + 96) * round_up(self.threads * self.blocks_at_once, 4 * WARP)
        has_room = registers <= _REGISTERS and self.room_on(gpu) >= self.blocks_at_once
        # The turns are unrolled, and many more would overflow the cache of instructions.
        return has_room and self.beside.turns * self.beside.loads <= 36
