"""Chooses how a row-wise kernel shares out its rows."""

import functools
import itertools
import math
from collections.abc import Iterator

from .gpu import MAX_CLUSTER, WIDE_CLUSTER, Gpu
from .row_costs import microseconds
from .row_layout import LINE, ColumnBlocks, RowPlan, RowProblem
from .tiles import WARP, ceil_div, round_up

# The most that a multiprocessor runs at once.
_BLOCKS = 32
# With this much of a row each, six blocks share one of Hopper's multiprocessors.
_BLOCK_BYTES = 36 << 10
# Larger per-column operands are quicker to hold in registers than to load for each row. The second
# limit is for a lone scale beside large inputs.
_COLUMN_BYTES, _SCALE_BYTES = 64 << 10, 160 << 10
# Up to these sizes of the inputs, blocks that stay gain more at their start than they lose at their
# end: with aligned rows, and with columns that are slow to load. Unaligned rows lie between.
_TINY_BYTES, _MIDDLE_BYTES = 30 << 20, 80 << 20
# Beyond this size, the memory hides the instructions of most short rows.
_LARGE_BYTES = 160 << 20
# To hold more numbers of its columns, a cluster must be so large that few fit, and they leave
# multiprocessors idle.
_CLUSTER_NUMBERS = 200_000
# Column blocks gain up to so many rows, and bytes of x and dy in 16 bits. Float32 gets half.
_MOST_COLUMN_ROWS, _TWICE_READ_BYTES = 640, 18 << 20
# And up to so many bytes of all inputs. A GPU without clusters may have a small cache.
_CACHED_BYTES, _SURELY_CACHED_BYTES = 25 << 20, 4 << 20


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

    A cluster's blocks have several teams only if they hold their columns.
    Unless it `may_sort` the rows, the number of teams is a multiple of their period.
    """
    members = ceil_div(p.vectors, slots * cluster)
    team = (
        round_up(members, WARP)
        if members > WARP or cluster > 1
        else 2 ** (members - 1).bit_length()
    )
    if cluster > 1 and holds_columns and threads >= 2 * team:
        team = round_up(ceil_div(p.vectors_in(cluster), slots), WARP)  # for the widest strip
    teams = 1 if cluster > 1 and not holds_columns else max(1, threads // team)
    plan = RowPlan(p, team, cluster, teams, stages, holds_columns, 1, ceil_div(p.rows, teams))
    at_once = min(most_at_once, plan.room_on(gpu))
    if at_once == 0 or not gpu.clusters_of(cluster):
        return None
    if waves:
        resident = waves * at_once * gpu.clusters_of(cluster) // p.groups
        step = 1 if may_sort and teams == 1 else p.blocks_for_a_period(teams)
        plan = plan._replace(clusters=min(plan.clusters, max(step, resident // step * step)))
    return plan._replace(blocks_at_once=at_once)


def in_strips(gpu: Gpu, p: RowProblem, slots: int, team: int, teams: int) -> RowPlan | None:
    """With at most `slots`, and a block on each multiprocessor. It has all the stages that fit."""
    least_strips = ceil_div(p.vectors, (slots * team - (p.period > 1)) // LINE * LINE)
    for_group = gpu.multiprocessors // p.groups
    sets = for_group // max(2, least_strips)  # of blocks, which take different rows
    step = 1 if teams == 1 else p.blocks_for_a_period(teams)
    sets = min(sets // step * step, ceil_div(p.rows, teams))
    if not sets or p.vectors < WARP * (strips := for_group // sets):
        return None
    plans = (
        RowPlan(p, team, 1, teams, stages, True, 1, sets, strips=strips) for stages in (4, 3, 2)
    )
    return next((plan for plan in plans if plan.room_on(gpu)), None)


def _blocks_for_a_row(p: RowProblem) -> int:
    return ceil_div(p.vectors * p.width * p.input_bytes, _BLOCK_BYTES)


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
    # A softmax over 16 bits has much to do for each byte, and is quicker in two blocks.
    is_slow_alone = p.input_bytes == 2 and p.vectors > 1152 and not (p.column_operands or p.is_loss)
    cluster = _least_cluster(gpu, max(_blocks_for_a_row(p), 1 + is_slow_alone))
    threads = 256 if _blocks_for_a_row(p) <= cluster * (1 if p.is_loss else 2) else 512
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
    most_threads = 512
    if cluster > 1 and 0.9 < p.groups * p.rows / gpu.clusters_of(cluster // 2) <= 1:
        cluster, most_threads = cluster // 2, 640  # which gives each multiprocessor one block
    if p.vectors > slots * most_threads * cluster:
        slots = ceil_div(p.vectors, 512 * cluster)
    return arranged(gpu, p, slots, 128, cluster, 0, False, 0)


def _deepened(gpu: Gpu, sheets: RowPlan) -> RowPlan:
    """A third stage fills the memory's queues sooner. Once they are full, it only does harm."""
    p, deeper = sheets.problem, sheets._replace(stages=3)
    pays = sheets.turns > 3.5 and p.is_small and not p.activates
    if p.width == 2 and p.column_sums:  # such turns are large
        pays &= sheets.turns > 7 and p.input_bytes == 4
    return deeper if pays and deeper.room_on(gpu) >= sheets.blocks_at_once else sheets


def _holds_in_sheets(p: RowProblem) -> bool:
    return bool(p.column_sums or (p.column_operands and p.all_bytes <= _MIDDLE_BYTES))


def _takes_pairs(p: RowProblem) -> bool:
    """They save instructions, but make a block's turn larger, which crowds a busy memory."""
    if p.width != 8 or (p.columns % 2 and p.columns < 16):
        return False
    if p.is_loss:
        return p.input_bytes == 2 and p.columns > 32
    if _holds_in_sheets(p):
        return p.all_bytes <= _LARGE_BYTES or p.input_bytes <= 2 * p.column_sums
    return p.input_bytes > 2 and not p.column_operands


def _longest_in_sheets(p: RowProblem) -> int:
    """In periods. Sheets cost more than vectors, and repay that on rows of mostly ends."""
    if p.width == 4:
        return 10 if p.is_loss else 48 if p.column_operands else 128
    if p.column_sums:
        return 32 if _takes_pairs(p) else 20
    return 20 if p.is_loss else 40 if p.column_operands else 64


def _holding_knobs(p: RowProblem) -> tuple[int, int]:
    """The most elements of a row for a thread, and a block's threads."""
    if not _takes_pairs(p):
        return max(min(20, 80 // p.input_bytes), ceil_div(p.columns, WARP)), 256
    if p.column_sums:
        return 18, 128 if p.all_bytes <= _TINY_BYTES and p.columns <= 144 else 256
    return 32 if p.input_bytes == 2 else 24, 128 if p.is_small else 256


def _in_sheets(gpu: Gpu, p: RowProblem) -> RowPlan | None:
    if p.period == 1 or p.columns > _longest_in_sheets(p) * p.period or not p.has_one_type:
        return None
    narrow = p._replace(width=1 + _takes_pairs(p))
    if _holds_in_sheets(p):
        elements, threads = _holding_knobs(p)
        plan = arranged(gpu, narrow, elements // narrow.width, threads, 1, 2, True, 1)
        plan = plan and _deepened(gpu, plan)
    elif p.is_loss and _takes_pairs(p):
        plan = arranged(gpu, narrow, 20 if p.is_small else 36, 64, 1, 1, False, 0)
    else:
        elements = min(32, 80 // p.input_bytes)
        threads = 128 if p.columns <= 4 * elements else 256  # fewer than 32 rows waste bandwidth
        plan = arranged(gpu, narrow, elements // narrow.width, threads, 1, 1, False, 0)
    return plan if plan and plan.teams % p.period == 0 else None  # a sheet must start aligned


def _has_slow_columns(gpu: Gpu, p: RowProblem) -> bool:
    """Whether loading the per-column operands for each row costs more than holding them."""
    if not p.column_operands:
        return False
    if p.is_small if p.period > 1 else p.all_bytes <= _TINY_BYTES:
        return True
    if p.width == 8 and (p.is_short if p.period > 1 else p.activates and p.vectors <= 16):
        return True  # few bytes for each row cannot hide many instructions
    column_bytes, blocks = 4 * p.columns * p.column_operands, _blocks_for_a_row(p)
    is_large = p.all_bytes > _MIDDLE_BYTES and not p.activates and blocks <= MAX_CLUSTER
    if p.period > 1 and is_large and p.column_operands < p.input_bytes:
        return column_bytes > (_SCALE_BYTES if p.column_operands == 1 else _COLUMN_BYTES)
    if p.period > 1:
        return column_bytes > _COLUMN_BYTES or p.input_bytes == 2
    if p.input_bytes == 2 and p.all_bytes <= _MIDDLE_BYTES:
        return True
    outweighs_row = 2 * p.column_operands > p.input_bytes and not is_large
    return column_bytes > _COLUMN_BYTES and (blocks > _least_cluster(gpu, blocks) or outweighs_row)


def _holding_plans(gpu: Gpu, p: RowProblem, stages: int) -> Iterator[RowPlan | None]:
    sizes = [size for size in (*range(1, MAX_CLUSTER + 1), WIDE_CLUSTER) if gpu.clusters_of(size)]
    sorts = (False, True) if p.column_sums else (False,)  # without sums, more waves do as well
    # Blocks that ask for more than the memory can give are served unevenly, and some end late.
    # So it pays to run fewer than fit, or several waves.
    fillings = [(waves, _BLOCKS) for waves in (1, 2, 4)]
    fillings += [] if p.activates else [(1, most) for most in (1, 2, 3, 4)]
    blocks = (0,) if stages == 1 else (128,) if p.activates else (128, 256, 384)
    shapes: dict[RowPlan | None, tuple[int, int, int]] = {}  # many arguments give the same block
    for cluster, slots, threads in itertools.product(sizes, range(1, 17), blocks):
        if cluster == 1 or p.vectors >= WARP * slots * cluster:
            knobs = slots, threads, cluster
            shapes.setdefault(arranged(gpu, p, *knobs, stages, True, 0), knobs)
    return (
        arranged(gpu, p, *knobs, stages, True, waves, may_sort, most_at_once)
        for block, knobs in shapes.items()
        if block and block.threads >= 3 * WARP and not (block.teams > 1 and block.spills)
        if block.slots <= (16 if block.cluster == sizes[-1] else 12 if block.teams > 1 else 8)
        for waves, most_at_once in fillings
        for may_sort in (sorts if block.teams == 1 else (False,))
    )


def _holding(gpu: Gpu, p: RowProblem, *stages: int) -> RowPlan | None:
    plans = dict.fromkeys(plan for each in stages for plan in _holding_plans(gpu, p, each) if plan)
    useful = (plan for plan in plans if plan.stages < 3 or plan.turns > 3)
    return min(useful, key=lambda plan: microseconds(gpu, plan), default=None)


def _best_in_strips(gpu: Gpu, p: RowProblem) -> RowPlan | None:
    if p.activates and p.is_backward:  # its second sum would wait for the mail in each row
        return None
    blocks = [(threads // teams, teams) for threads in (256, 384) for teams in (1, 2, 4, 8)]
    plans = (
        in_strips(gpu, p, slots, team, teams)
        for team, teams in blocks
        if team % WARP == 0
        for slots in range(3, 17)
    )
    return min(filter(None, plans), key=lambda plan: microseconds(gpu, plan), default=None)


def _staying(gpu: Gpu, p: RowProblem) -> RowPlan | None:
    is_wide = p.columns * (p.column_operands + p.column_sums) > _CLUSTER_NUMBERS
    if is_wide and (strips := _best_in_strips(gpu, p)):
        return strips
    if holding := _holding(gpu, p, 2) if p.activates else _holding(gpu, p, 2, 3):
        return holding
    return (None if is_wide else _best_in_strips(gpu, p)) or _holding(gpu, p, 1)


def suits_column_blocks(rows: int, columns: int, itemsize: int) -> bool:
    """Parts cost most for few wide rows. To be read twice, x and dy must stay in the cache."""
    is_cached = 2 * rows * columns * itemsize <= _TWICE_READ_BYTES // (itemsize // 2)
    return 1 < rows <= min(columns, _MOST_COLUMN_ROWS) and is_cached


def _with_column_blocks(gpu: Gpu, plan: RowPlan) -> RowPlan:
    """Each multiprocessor gets one, beside the blocks that it has."""
    plan = plan._replace(blocks_at_once=plan.blocks_at_once + 1)
    return plan._replace(beside=ColumnBlocks.beside(plan, gpu.multiprocessors))


def _best_with_column_blocks(gpu: Gpu, p: RowProblem) -> RowPlan | None:
    cached_bytes = _CACHED_BYTES if gpu.clusters_of(2) else _SURELY_CACHED_BYTES
    if p.groups > 1 or p.all_bytes > cached_bytes:
        return None
    if p.period > 1 and p.columns > 32768:  # whole periods of rows make the blocks too narrow
        return None
    sumless = p._replace(column_sums=0)
    knobs = itertools.product(range(1, 9), (128, 192, 256), (1, 2, 4, 8), (1, 2))
    of_rows = (
        arranged(gpu, sumless, slots, threads, cluster, 2, True, 1, most_at_once=at_once)
        for slots, threads, cluster, at_once in knobs
        if cluster == 1 or p.vectors >= WARP * slots * cluster
    )
    plans = (_with_column_blocks(gpu, plan) for plan in of_rows if plan and plan.threads >= 128)
    useful = (plan for plan in plans if plan.suits_both_kinds(gpu))
    return min(useful, key=lambda plan: microseconds(gpu, plan), default=None)


def in_two_launches(gpu: Gpu, p: RowProblem) -> RowPlan:
    """For a norm's row that nothing holds. One launch measures it, and one reads it again."""
    to_fill = ceil_div(4 * gpu.multiprocessors, p.groups * p.rows)
    cluster = _least_cluster(gpu, min(to_fill, ceil_div(p.vectors, 2048)))
    threads = 256 if to_fill <= cluster else 512
    team = min(threads, round_up(ceil_div(p.vectors, cluster), WARP))
    measuring = RowPlan(p, team, cluster, 1, 0, False, 1024 // threads, p.rows)
    plan = RowPlan(p, 128, ceil_div(p.vectors, 256), 1, 2, True, 1, p.rows, measuring)
    at_once = plan.room_on(gpu)
    resident = at_once * gpu.multiprocessors // (p.groups * plan.cluster)
    teams = min(p.rows, max(1, resident // p.period) * p.period)
    return plan._replace(blocks_at_once=at_once, clusters=teams)


@functools.cache
def plan_rows(gpu: Gpu, p: RowProblem) -> RowPlan:
    """Teams stay for many rows if they sum over them, or if their columns are slow to load."""
    if special := _streamed(gpu, p) if p.only_reads else _in_sheets(gpu, p):
        return special
    if apart := p.has_scalings and _best_with_column_blocks(gpu, p):
        return apart
    stays = p.column_sums or _has_slow_columns(gpu, p)
    if staying := stays and _staying(gpu, p):
        return staying
    if staged := not p.column_sums and _one_row_each(gpu, p):
        return staged
    if stays:
        return in_two_launches(gpu, p)
    cluster = _least_cluster(gpu, _blocks_for_a_row(p))  # each pass then reads the row again
    return RowPlan(p, 1024, cluster, 1, 0, False, 1, p.rows)
