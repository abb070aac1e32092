"""Estimates the time of a norm's plan whose blocks stay and hold their columns."""

import math

from .gpu import Gpu
from .row_layout import LINE, RowPlan
from .tiles import WARP, ceil_div

# In microseconds, fitted so that the quickest of several thousand plans on an H100 come first.
_COSTS = {
    "latency": 0.96,  # of a turn's rows
    "own byte": 1.8e-5,  # of a multiprocessor, where others are idle
    "short of a line": 0.3,  # as a share of the bytes' cost, like the next five
    "idle": 0.08,  # for the share of multiprocessors beyond 15% that have no work
    "lone warp": 0.03,  # where a scheduler has no second one
    "split sectors": 0.009,
    "crowding": 0.075,  # for each doubling of a turn's bytes beyond what the memory keeps busy
    "missing stage": 0.012,  # in strips, times the cube of the stages short of four
    "turn": 0.059,
    "held number": 0.0051,
    "activated element": 0.0097,
    "spills": 0.22,  # as a share of a turn
    "sum of warps": 0.21,
    "doubling of warps": 0.055,
    "doubling of teams": 0.25,  # that wait at the same barrier
    "sum of a cluster": 0.27,
    "block of a cluster": 0.013,
    "thread of a block": 0.0033,  # in each wave, like the next three
    "aligned number": 0.0056,
    "unaligned number": 0.0079,
    "block": 0.03,  # on the busiest multiprocessor
    "start of a cluster": 0.15,
    "further run": 3.0,
    "number of a part": 2.2e-6,
}
# Crowding starts at turns of so many microseconds, and has half its weight at so many bytes in all.
_UNCROWDED, _HALF_CROWDED_BYTES = 0.7, 82e6


def _turn(plan: RowPlan, blocks: int) -> float:
    """A scheduler's warps work one after the other, and wait for their sums together."""
    p = plan.problem
    work = _COSTS["turn"] + _COSTS["held number"] * plan.held
    activations = p.activates * (1 + p.is_backward)  # backward, both passes need them
    work += _COSTS["activated element"] * activations * plan.slots * p.width
    wait = _COSTS["block of a cluster"] * plan.cluster
    wait += _COSTS["sum of a cluster"] * (plan.cluster > 1)
    if plan.team > WARP:
        wait += _COSTS["sum of warps"] + _COSTS["doubling of warps"] * math.log2(plan.team / WARP)
        wait += _COSTS["doubling of teams"] * math.log2(plan.teams)
    wait *= max(1, activations)  # the correction then needs a sum of its own
    turn = math.hypot(work * ceil_div(blocks * plan.threads, 4 * WARP), work + wait)
    return turn * (1 + _COSTS["spills"] * plan.spills)


def microseconds(gpu: Gpu, plan: RowPlan) -> float:
    """A turn is one row for each team. It waits for arithmetic, its own rows, or the memory."""
    p, at_once = plan.problem, gpu.clusters_of(plan.cluster)
    clusters = p.groups * plan.clusters * plan.strips
    waves = ceil_div(clusters, plan.blocks_at_once * at_once)
    together = ceil_div(clusters, waves * at_once)  # blocks on the busiest multiprocessor
    turns = waves * ceil_div(p.rows, plan.clusters * plan.teams)
    row_bytes = p.columns * (p.input_bytes + 16 / p.width)
    all_bytes = p.groups * p.rows * row_bytes
    own_bytes = together * plan.teams * row_bytes / (plan.cluster * plan.strips)
    waste = 1 + _COSTS["short of a line"] * max(0, min(LINE, p.vectors) / plan.team - 1)
    busy = clusters * plan.cluster / (waves * together * gpu.multiprocessors)
    waste += _COSTS["idle"] * max(0, 0.85 - busy) + _COSTS["split sectors"] * plan.splits_sectors
    waste += _COSTS["lone warp"] * (together * plan.threads <= 4 * WARP)
    if plan.strips > 1:
        waste += _COSTS["missing stage"] * (4 - plan.stages) ** 3
    elif p.column_sums:
        doublings = min(2, max(0, math.log2(busy * own_bytes / (_UNCROWDED * gpu.bandwidth))))
        waste += _COSTS["crowding"] * doublings * all_bytes / (all_bytes + _HALF_CROWDED_BYTES)
    limits = (
        turns * _turn(plan, together),
        turns * (_COSTS["latency"] + _COSTS["own byte"] * own_bytes),
        waste * all_bytes / (gpu.bandwidth * gpu.multiprocessors),
    )
    # Each block loads its columns and stores its sums once, and those are read again.
    number = _COSTS["unaligned number" if p.period > 1 else "aligned number"]
    once = waves * (number * plan.held + _COSTS["thread of a block"] * plan.threads)
    vectors = p.column_sums + p.column_operands * (plan.strips > 1)
    once += _COSTS["number of a part"] * p.groups * plan.parts * p.columns * vectors
    once += waves * _COSTS["block"] * together + _COSTS["start of a cluster"] * (plan.cluster > 1)
    once += _COSTS["further run"] * plan.sorts_rows
    return sum(limit**10 for limit in limits) ** (1 / 10) + once  # a little above the largest
