"""Estimates the time of a norm's plan whose blocks stay and hold their columns."""

import math

from .gpu import Gpu
from .row_layout import LINE, RowPlan
from .tiles import WARP, ceil_div

# Fitted so that the quickest of several thousand plans on an H100 come first.
_MICROSECONDS = {
    "latency": 0.68,  # of a turn's rows
    "own byte": 1.3e-5,  # of a multiprocessor, where others are idle
    "turn": 0.015,
    "held number": 0.0023,
    "unaligned end": 0.063,
    "activated element": 0.011,
    "sum of warps": 0.042,
    "doubling of warps": 0.026,
    "sum of a cluster": 0.31,
    "block of a cluster": 0.012,
    "thread of a team": 0.0024,  # in each wave, like the next seven
    "shared number": 0.0068,
    "aligned number": 0.002,
    "unaligned number": 0.017,
    "unaligned load": 4.9e-6,  # on the busiest multiprocessor, like the next
    "number of a team's sums": 9e-6,
    "sums of teams": 0.81,
    "lone block": 0.38,  # without sums
    "start of a cluster": 0.08,
    "team in a cluster": 0.077,
    "further run": 2.3,
    "number of a part": 1.6e-6,
    "load of a column block": 0.5,
    "held number beside it": 0.031,
}
_SHARES = {
    "short of a line": 0.26,  # of the bytes' cost, like the next ten
    "idle": 0.025,  # for the share of multiprocessors beyond 15% that have no work
    "lone warp": 0.02,  # where a scheduler has no second one
    "split sectors": 0.0098,
    "few registers": 0.013,
    "sorted rows": 0.005,
    "lone team": 0.017,  # in each block of a large cluster
    "crowding": 0.16,  # for each doubling of a turn's bytes beyond what the memory keeps busy
    "needless stage": 0.078,  # the third, with a residual and no sums
    "missing stage": 0.012,  # with mail, times the cube of the stages short of four
    "cached": 0.52,  # is gained on the smallest inputs
    "spills": 0.25,  # of a turn
    "absent row": 0.4,  # of the last turn, which it saves
    "third stage": 0.54,  # more rows arrive within one latency
}
# Crowding starts at turns of so many microseconds, with two stages and with three.
_UNCROWDED = {2: 0.96, 3: 0.32}
# Crowding and the cache have half their weight at so many bytes in all.
_HALF_CROWDED_BYTES, _HALF_CACHED_BYTES = 150e6, 40e6


def _turn(plan: RowPlan, blocks: int) -> float:
    """A scheduler's warps work one after the other, and wait for their sums together."""
    p, cost = plan.problem, _MICROSECONDS
    work = cost["turn"] + cost["held number"] * plan.held
    work += cost["unaligned end"] * plan.ends * (p.period > 1)
    # Backward, both passes need the activation's slopes.
    passes = 1 + p.is_backward
    activations = p.activates * (1 if plan.keeps_slopes else passes)
    work += cost["activated element"] * activations * plan.slots * p.width
    wait = cost["block of a cluster"] * plan.cluster + cost["sum of a cluster"] * (plan.cluster > 1)
    if plan.team > WARP:
        wait += cost["sum of warps"] + cost["doubling of warps"] * math.log2(plan.team / WARP)
    wait *= passes if p.activates else 1  # the correction then needs a sum of its own
    turn = math.hypot(work * ceil_div(blocks * plan.threads, 4 * WARP), work + wait)
    return turn * (1 + _SHARES["spills"] * plan.spills)


def _waste(gpu: Gpu, plan: RowPlan, blocks: int, busy: float, all_bytes: float) -> float:
    """The time that the memory takes, as a multiple of a copy's. A share of it is `busy`."""
    p = plan.problem
    counts = {
        "short of a line": max(0, min(LINE, p.vectors) / plan.team - 1),
        "idle": max(0, 0.85 - busy),
        "lone warp": blocks * plan.threads <= 4 * WARP,
        "split sectors": plan.splits_sectors,
        "few registers": plan.has_few_registers,
        "sorted rows": plan.sorts_rows,
        "lone team": plan.cluster > 2 and plan.teams == 1,
    }
    if plan.strips > 1:
        counts["missing stage"] = (4 - plan.stages) ** 3
    elif p.column_sums:
        rows = busy * blocks * plan.teams / plan.cluster  # in a multiprocessor's turn
        turn = rows * all_bytes / (p.groups * p.rows * gpu.bandwidth)
        doublings = min(2, max(0, math.log2(turn / _UNCROWDED[max(2, plan.stages)])))
        counts["crowding"] = doublings * all_bytes / (all_bytes + _HALF_CROWDED_BYTES)
    else:
        counts["needless stage"] = plan.stages > 2 and p.input_bytes > 2
    waste = 1 + sum(_SHARES[name] * count for name, count in counts.items())
    return waste / (1 + _SHARES["cached"] / (1 + (all_bytes / _HALF_CACHED_BYTES) ** 2))


def _once(plan: RowPlan, blocks: int, waves: int) -> float:
    """Each block loads its columns and stores its sums once, and those are read again."""
    p, cost = plan.problem, _MICROSECONDS
    wave = cost["thread of a team"] * plan.team
    if plan.shares_columns:
        wave += cost["shared number"] * plan.held
    elif p.period > 1:
        loads = blocks * p.columns * p.column_operands / (plan.cluster * plan.strips)
        wave += cost["unaligned number"] * plan.held + cost["unaligned load"] * loads
    else:
        wave += cost["aligned number"] * plan.held
    if plan.teams > 1 and p.column_sums:
        numbers = blocks * plan.threads * plan.slots * p.width * p.column_sums
        wave += cost["sums of teams"] + cost["number of a team's sums"] * numbers
    vectors = p.column_sums + p.column_operands * (plan.strips > 1)
    start_of_cluster = cost["start of a cluster"] + cost["team in a cluster"] * plan.teams
    return (
        waves * wave
        + cost["number of a part"] * p.groups * plan.parts * p.columns * vectors
        + cost["lone block"] * (blocks == 1 and not p.column_sums)
        + start_of_cluster * (plan.cluster > 1)
        + cost["further run"] * plan.sorts_rows * max(1, p.period / plan.clusters)
    )


def microseconds(gpu: Gpu, plan: RowPlan) -> float:
    """A turn is one row for each team. It waits for arithmetic, its own rows, or the memory."""
    if plan.beside:
        alone = plan._replace(beside=None, blocks_at_once=plan.blocks_at_once - 1)
        loads = _MICROSECONDS["load of a column block"] * plan.beside.loads
        return microseconds(gpu, alone) + loads + _MICROSECONDS["held number beside it"] * plan.held
    p, at_once = plan.problem, gpu.clusters_of(plan.cluster)
    clusters = p.groups * plan.clusters * plan.strips
    waves = ceil_div(clusters, plan.blocks_at_once * at_once)
    blocks = ceil_div(clusters, waves * at_once)  # on the busiest multiprocessor
    busy = clusters * plan.cluster / (waves * blocks * gpu.multiprocessors)
    turns = waves * (math.ceil(plan.turns) - _SHARES["absent row"] * (-plan.turns % 1))
    row_bytes = p.columns * (p.input_bytes + 16 / p.width)
    all_bytes = p.groups * p.rows * row_bytes
    own_bytes = blocks * plan.teams * row_bytes / (plan.cluster * plan.strips)
    latency = _MICROSECONDS["latency"] / (1 + _SHARES["third stage"] * (plan.stages > 2))
    copy = all_bytes / (gpu.bandwidth * gpu.multiprocessors)
    limits = (
        turns * _turn(plan, blocks),
        turns * (latency + _MICROSECONDS["own byte"] * own_bytes),
        copy * _waste(gpu, plan, blocks, busy, all_bytes),
    )
    overlapped = sum(limit**3 for limit in limits) ** (1 / 3)  # somewhat above the largest
    return overlapped + _once(plan, blocks, waves)
