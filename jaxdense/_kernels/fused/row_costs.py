"""Estimates the time of a norm's plan whose blocks stay and hold their columns."""

import math
from typing import TYPE_CHECKING

from .gpu import Gpu
from .tiles import WARP, ceil_div

if TYPE_CHECKING:
    from .row_plans import RowPlan

# In microseconds, fitted to several thousand plans that were timed on an H100.
_COSTS = {
    "latency": 0.51,  # of a turn's rows
    "own byte": 1.8e-5,  # of a multiprocessor, where others are idle
    "short of a line": 0.34,  # as a share of the bytes' cost
    "idle": 0.15,  # likewise, for the share of multiprocessors beyond 15% that have no work
    "turn": 0.08,
    "held number": 0.0035,
    "activated element": 0.013,
    "spills": 0.21,  # as a share of a turn
    "sum of warps": 0.36,
    "doubling of warps": 0.062,
    "sum of a cluster": 0.3,
    "block of a cluster": 0.015,
    "thread of a block": 0.0022,  # in each wave, like the next two
    "aligned number": 0.006,
    "unaligned number": 0.009,
    "further run": 0.7,
    "number of a part": 2.8e-6,
}


def microseconds(gpu: Gpu, plan: "RowPlan") -> float:
    """A turn is one row for each team. It waits for arithmetic, its own rows, or the memory."""
    p, at_once = plan.problem, gpu.clusters_of(plan.cluster)
    clusters = p.groups * plan.clusters
    waves = ceil_div(clusters, plan.blocks_at_once * at_once)
    together = ceil_div(clusters, waves * at_once)  # blocks on the busiest multiprocessor
    turns = waves * ceil_div(p.rows, plan.clusters * plan.teams)
    # In a turn, a scheduler's warps work one after the other, and wait for their sums together.
    work = _COSTS["turn"] + _COSTS["held number"] * plan.held
    activations = p.activates * (2 if p.column_sums else 1)  # backward, both passes need them
    work += _COSTS["activated element"] * activations * plan.slots * p.width
    wait = _COSTS["block of a cluster"] * plan.cluster
    wait += _COSTS["sum of a cluster"] * (plan.cluster > 1)
    if plan.team > WARP:
        wait += _COSTS["sum of warps"] + _COSTS["doubling of warps"] * math.log2(plan.team / WARP)
    wait *= max(1, activations)  # the correction then needs a sum of its own
    turn = math.hypot(work * ceil_div(together * plan.threads, 4 * WARP), work + wait)
    turn *= 1 + _COSTS["spills"] * plan.spills
    row_bytes = p.columns * (p.input_bytes + 16 / p.width)
    own_bytes = together * plan.teams * row_bytes / plan.cluster
    waste = 1 + _COSTS["short of a line"] * max(0, min(8, p.vectors) / plan.team - 1)
    busy = clusters * plan.cluster / (waves * together * gpu.multiprocessors)
    waste += _COSTS["idle"] * max(0, 0.85 - busy)
    limits = (
        turns * turn,
        turns * (_COSTS["latency"] + _COSTS["own byte"] * own_bytes),
        waste * p.groups * p.rows * row_bytes / (gpu.bandwidth * gpu.multiprocessors),
    )
    # Each block loads its columns and stores its sums once, and those are read again.
    number = _COSTS["unaligned number" if p.period > 1 else "aligned number"]
    once = waves * (number * plan.held + _COSTS["thread of a block"] * plan.threads)
    once += _COSTS["number of a part"] * p.groups * plan.parts * p.columns * p.column_sums
    once += _COSTS["further run"] * plan.sorts_rows
    return sum(limit**10 for limit in limits) ** (1 / 10) + once  # a little above the largest
