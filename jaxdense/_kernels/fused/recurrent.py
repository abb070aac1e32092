"""A recurrent layer in one launch: the plan for ``ffi/fused/recurrent``, and its call."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from jax import Array

from ..._primitive import Arrays, Spec, Substitute
from .call import Caller, Launch, Result, enumerator, type_code
from .gpu import Gpu
from .tiles import WARP, ceil_div, round_up

_FRAGMENT_REGISTERS = 4


class Sequences(NamedTuple):
    rows: int
    steps: int
    hidden: int
    gates: int
    itemsize: int
    groups: int
    is_backward: bool


class RecurrentPlan(NamedTuple):
    """``RecurrentSpec`` in ``ffi/fused/spec.h`` has the terms, and `resident.h` the layouts."""

    problem: Sequences
    units: int
    row_tiles: int
    warps: int
    warps_deep: int

    @property
    def cluster(self) -> int:
        return ceil_div(self.problem.hidden, self.units)

    @property
    def clusters(self) -> int:
        return ceil_div(self.problem.rows, 8 * self.row_tiles)

    @property
    def _product(self) -> tuple[int, int]:
        """A block's outputs and depth."""
        own, whole = self.problem.gates * self.units, self.cluster * self.units
        return (whole, own) if self.problem.is_backward else (own, whole)

    @property
    def tiles(self) -> int:
        return ceil_div(self._product[0] // 16, self.warps // self.warps_deep)

    @property
    def chunks(self) -> int:
        return ceil_div(self._product[1] * self.problem.itemsize, 64 * self.warps_deep)

    @property
    def fragments(self) -> int:
        return 2 * self.tiles * self.chunks

    @property
    def cells(self) -> int:
        """Of a thread."""
        per_word = 4 // self.problem.itemsize
        return per_word * ceil_div(8 * self.row_tiles * self.units // per_word, WARP * self.warps)

    @property
    def _spare_registers(self) -> int:
        sums = 4 * self.row_tiles * (max(self.tiles, 2) + 1)
        of_cells = self.cells * (self.problem.gates + 5) + 2 * self.problem.gates
        return min(255, 65536 // (WARP * self.warps)) - 48 - sums - of_cells

    @property
    def held(self) -> int:
        return min(self.fragments, self._spare_registers // _FRAGMENT_REGISTERS)

    @property
    def _places(self) -> tuple[int, int, int]:
        """Of the staging area, the mail and the end of shared memory."""
        rows = 8 * self.row_tiles
        factor = rows * 64 * (self.chunks * self.warps_deep | 1)

        def sums(parts: int, outputs: int) -> int:
            return parts * 2 * rows * (2 * outputs + 8)

        if self.problem.is_backward:
            staging, box = 2 * factor, sums(self.cluster * self.warps_deep, self.units)
        else:
            staging, box = sums(self.warps_deep, self._product[0]), factor
        staging_at = (self.fragments - self.held) * 16 * WARP * self.warps
        return staging_at, staging_at + staging, staging_at + staging + 16 + 2 * box

    @property
    def launch(self) -> Launch:
        blocks = self.clusters * self.cluster
        return Launch(blocks, WARP * self.warps, self._places[2], 1, self.cluster)

    def fits(self, gpu: Gpu) -> bool:
        has_room = self.held >= 0 and self.launch.shared_bytes <= gpu.shared_bytes
        return has_room and gpu.clusters_of(self.cluster) > 0

    def spec(self, fields: dict[str, Any]) -> dict[str, Any]:
        staging_at, mail_at, _ = self._places
        own = ("cluster", "units", "row_tiles", "warps_deep", "held")
        fields = fields | {name: getattr(self, name) for name in own} | {"staging_at": staging_at}
        fields |= {name: getattr(self.problem, name) for name in ("rows", "steps", "hidden")}
        return {"mail_at": mail_at, "recurrent": fields}


def candidates(gpu: Gpu, p: Sequences) -> Iterator[RecurrentPlan]:
    for units in sorted({round_up(ceil_div(p.hidden, cluster), 16) for cluster in range(1, 17)}):
        for row_tiles in range(1, min(4, ceil_div(p.rows, 8)) + 1):
            for warps in (4, 8, 16):
                for warps_deep in (1, 2, 4):
                    plan = RecurrentPlan(p, units, row_tiles, warps, warps_deep)
                    if plan.fits(gpu):
                        yield plan


def estimate(gpu: Gpu, plan: RecurrentPlan) -> float:
    """The cycles of one step. The factors are a fit to 340 plans on an H100, within about 13%."""
    p, rows = plan.problem, 8 * plan.row_tiles
    products = (0.9 * plan.warps + 2.5) * plan.fragments * plan.row_tiles
    loads = plan.warps * (3.8 * (plan.fragments - plan.held) + 1.7 * plan.chunks * plan.row_tiles)
    parts = plan.warps_deep * (plan.cluster if p.is_backward else p.gates)
    cells = (p.gates + 1) * (0.27 * rows * plan.units + 19 * plan.cells) + 4.3 * plan.cells * parts
    sent = rows * plan.cluster * plan.units * (4 * plan.warps_deep if p.is_backward else p.itemsize)
    waits = 540 + 6.4 * plan.warps + (plan.cluster > 1) * (240 + sent / 12)
    waves = ceil_div(p.groups * plan.clusters, gpu.clusters_of(plan.cluster))
    return waves * (products + loads + cells + waits)


def plan_recurrence(gpu: Gpu, p: Sequences) -> RecurrentPlan | None:
    """None if the weights do not fit on chip."""
    return min(candidates(gpu, p), key=lambda plan: estimate(gpu, plan), default=None)


def largest_hidden(gpu: Gpu, gates: int, itemsize: int) -> int:
    """Up to this size, both passes have a plan."""

    def fits(hidden: int) -> bool:
        passes = (Sequences(1, 1, hidden, gates, itemsize, 1, back) for back in (False, True))
        return all(plan_recurrence(gpu, problem) for problem in passes)

    return next(hidden for hidden in itertools.count(0, 16) if not fits(hidden + 16))


def one_launch(
    call: Caller, cell: str, reverse: bool, gates: int, lead: Spec, results: Arrays
) -> Substitute:
    """The function from the op's operands to its `results`. `lead` is `inputs`, or else `dy`."""
    *rows, steps, _ = lead.shape
    is_backward = "dh" in results
    hidden = results["dh" if is_backward else "final_h"].shape[-1]
    problem = Sequences(
        math.prod(rows), steps, hidden, gates, lead.dtype.itemsize, call.groups, is_backward
    )
    if not (plan := plan_recurrence(call.device.gpu, problem)):
        return None

    def run(**operands: Array) -> Arrays:
        if is_backward and cell != "gru":
            del operands["previous"]  # only the GRU's gradient needs it
        made = {name: Result(*spec) for name, spec in results.items()}
        spec = plan.spec(operands | made | {"cell": enumerator("Cell", cell), "reverse": reverse})
        kernel = "recurrent/backward" if is_backward else "recurrent/forward"
        arrays = call(kernel, spec | {"type": type_code(lead.dtype)}, plan.launch)
        return {name: arrays[result] for name, result in made.items()}

    return run
