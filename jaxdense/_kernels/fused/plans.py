"""Chooses tiles, splits and clusters, and between our products and XLA's, from shapes and device.

Each way to run a layer gets an estimate of its time, and the quickest wins. Nothing is timed at run
time, so a plan, and with it the order of every sum, is the same in every run.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from . import estimates
from .gpu import Gpu
from .tiles import (
    MAX_STAGES,
    PANEL_ROW_BYTES,
    WARP,
    Cover,
    LayerKernel,
    Problem,
    Tiling,
    ceil_div,
    pitch_of,
    round_up,
)

# Larger sizes would overflow the kernels' 32-bit counts of rows and of a row's bytes.
MAX_EXTENT = 1 << 28
THREADS = 256
WHOLE_ROW_THREADS, _MAX_WHOLE_ROW = 512, 8192
_MAX_BANDS = 10  # each needs a barrier of its own; see mail.h
# What the driver takes of a multiprocessor's shared memory for each block.
_RESERVED_BYTES = 1024
# A copy of the weights also takes memory, so it must repay its time by this factor.
_COPY_MARGIN = 1.5


class LayerPlan(NamedTuple):
    product: LayerKernel | None  # None leaves the product to XLA
    finish: LayerKernel | None  # None if the product's kernel finishes the layer itself

    @property
    def last(self) -> LayerKernel:
        last = self.finish or self.product
        assert last is not None
        return last


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def _row_pass(gpu: Gpu, p: Problem) -> LayerKernel | None:
    """Whole rows, where a norm or a loss needs them, and as many threads as the work can feed."""
    is_large = p.groups * p.rows * p.columns > 4096 * gpu.multiprocessors
    pitch = pitch_of(p.columns)
    width = pitch if p.coupling == "rows" else min(pitch, 256 if is_large else 128)
    quads = 2 if is_large and width >= 64 else 1
    quads = max(quads, min(4, ceil_div(width, 4 * 256)), ceil_div(width, 4 * 512))
    across = ceil_div(width, 4 * quads)
    across = _power_of_two(across) if across < WARP else round_up(across, WARP)
    if quads > 4:
        return None
    down = max(1, (256 if is_large else 128) // across)
    threads = down * across
    # All blocks run at once. Each takes a few rows a thread between barriers, then the next few.
    is_heavy = p.is_backward and quads > 2  # it then needs all the registers that a thread can have
    at_once = max(1, (256 if is_heavy else 512) // threads)
    beside = p.groups * ceil_div(p.columns, 4 * quads * across)
    steps = ceil_div(ceil_div(p.rows, down), max(1, gpu.multiprocessors * at_once // beside))
    each = min(steps, max(1, (4 if p.is_backward and threads * at_once > 256 else 8) // quads))
    cover = Cover(each * down, 4 * quads * across, quads, ceil_div(steps, each))
    return LayerKernel(p, None, cover, threads, at_once)


def _column_pass(gpu: Gpu, p: Problem) -> LayerKernel | None:
    """A strip of columns, all of whose rows stay in one cluster's registers."""
    for columns in (32, 16, 8, 4):
        across = columns // 4
        cluster = min(len(gpu.clusters), ceil_div(p.rows * across, 2048))
        rows = round_up(ceil_div(p.rows, cluster), WARP // across)
        blocks = p.groups * cluster * ceil_div(p.columns, columns)
        if rows * across <= 512 * 8 and (columns <= 8 or 2 * blocks > gpu.multiprocessors):
            return LayerKernel(p, None, Cover(rows, columns, 1), min(rows * across, 512), 1)
    return None


def plan_pass(gpu: Gpu, problem: Problem) -> LayerKernel | None:
    kernel = (_column_pass if problem.coupling == "columns" else _row_pass)(gpu, problem)
    return kernel if kernel and kernel.launch.shared_bytes <= gpu.shared_bytes else None


def room(gpu: Gpu, blocks_at_once: int) -> int:
    return (gpu.shared_bytes + _RESERVED_BYTES) // blocks_at_once - _RESERVED_BYTES


def _cover(rows: int, columns: int, is_whole: bool, wide: int) -> Cover:
    """A large tile is finished in bands: unrolled for all its rows, the code is slow to fetch."""
    even = (bands for bands in range(1, _MAX_BANDS + 1) if rows // 16 % bands == 0)
    bands = 1 if is_whole else next((n for n in even if rows * columns <= n * 80 * 128), 1)
    quads = 2 if rows * columns >= 8 * THREADS and columns >= 64 and wide == 1 else 1
    return Cover(rows // bands, columns // wide, quads, bands)


def _with_engine(gpu: Gpu, tiling: Tiling, depth: int, itemsize: int) -> Tiling:
    """The copy engine must first fetch its tensor maps, which a round or two do not repay."""
    return tiling._replace(engine=gpu.engine and tiling.rounds(depth, itemsize) > 2)


def product_kernel(
    gpu: Gpu, p: Problem, rows: int, columns: int, splits: int
) -> LayerKernel | None:
    """With the deepest pipeline that fits. `splits` is 0 if the kernel is to finish the layer."""
    if not p.is_backward and columns * p.w_itemsize < p.wide * PANEL_ROW_BYTES:
        return None
    parts = min(128 // columns, ceil_div(p.depth * p.itemsize, 128 * max(1, splits)))
    warpgroups = gpu.warpgroups and min(rows, columns) >= 64
    tiling = Tiling(rows, columns, parts, 1, max(1, splits), warpgroups, False)
    tiling = _with_engine(gpu, tiling, p.deep * p.depth, p.itemsize) if p.is_aligned else tiling
    cover = _cover(rows, columns, splits > 0 or p.coupling == "columns", p.wide)
    kernel = LayerKernel(p, tiling, cover, THREADS, 1, finishes=not splits)
    held = 0 if splits else cover.rows * columns // THREADS  # sums, in a thread's registers
    if held > 56 or kernel.cluster > len(gpu.clusters):
        return None
    # Blocks that share a multiprocessor hide each other's waits, but have half the registers.
    is_crowded = p.groups * kernel.blocks > kernel.cluster * gpu.clusters[kernel.cluster - 1]
    rounds = p.deep * tiling.rounds(p.depth, p.itemsize)
    for at_once in (2, 1) if is_crowded and rows <= 128 and held <= 32 else (1,):
        for stages in range(min(rounds, MAX_STAGES), min(rounds, 1 + at_once) - 1, -1):
            kernel = dataclasses.replace(
                kernel, tiling=tiling._replace(stages=stages), blocks_at_once=at_once
            )
            if kernel.launch.shared_bytes <= room(gpu, at_once):
                return kernel
    return None


def _tile_heights(rows: int, most: int) -> list[int]:
    """For each number of tiles that some height gives, the least such height."""
    return sorted(
        {round_up(ceil_div(rows, ceil_div(rows, h)), 16) for h in range(16, most + 1, 16)}
    )


def layer_candidates(gpu: Gpu, p: Problem) -> Iterator[LayerPlan]:
    finish = plan_pass(gpu, p) if p.wide == 1 else None
    if finish:
        yield LayerPlan(None, finish)
    for columns in (32, 64, 128)[p.wide - 1 :] if p.depth else ():
        if columns >= 2 * p.wide * max(p.columns, 32):
            break
        for rows in _tile_heights(p.rows, 208 if columns > 32 else 64):
            if kernel := product_kernel(gpu, p, rows, columns, 0):
                yield LayerPlan(kernel, None)
            # As many splits as fill the GPU, or half as many, while each has some depth.
            tiles = p.groups * ceil_div(p.rows, rows) * ceil_div(p.columns, columns)
            most = max(1, min(16, gpu.multiprocessors // tiles, p.depth * p.itemsize // 256))
            for splits in sorted({most, max(1, most // 2)}) if finish else ():
                if kernel := product_kernel(gpu, p, rows, columns, splits):
                    yield LayerPlan(kernel, finish)


@functools.cache
def plan_layer(gpu: Gpu, problem: Problem) -> LayerPlan | None:
    """None if the norm's rows or columns are too long for any kernel here."""
    if max(problem[:3]) > MAX_EXTENT:
        return None
    return min(
        layer_candidates(gpu, problem),
        key=lambda plan: estimates.microseconds(gpu, *plan),
        default=None,
    )


def _time_of(gpu: Gpu, problem: Problem) -> float:
    plan = plan_layer(gpu, problem)
    return estimates.microseconds(gpu, *plan) if plan else math.inf


def joins_twins(gpu: Gpu, problem: Problem) -> bool:
    """Whether a gate and its side take less time in one launch, or else each as a layer."""
    return _time_of(gpu, problem._replace(has_twin=True)) < 2 * _time_of(gpu, problem)


def gain_by_copy(gpu: Gpu, problems: Sequence[Problem]) -> float:
    """The time that a 16-bit copy of the weights saves in their products, the forward one first."""
    saved = sum(_time_of(gpu, p) - _time_of(gpu, p._replace(w_itemsize=2)) for p in problems)
    return saved - _COPY_MARGIN * estimates.of_copy(gpu, problems[0])


def _slice_columns(gpu: Gpu, p: Problem) -> int:
    """Narrow enough to occupy the GPU, but a slice's row fills a sector of memory, 32 bytes."""
    wanted = ceil_div(p.groups * p.rows * p.columns, gpu.multiprocessors)
    return min(WHOLE_ROW_THREADS, max(8, _power_of_two(wanted)))


def slices_of_rows(gpu: Gpu, problems: Sequence[Problem]) -> list[int]:
    """For each layer, the columns that a block takes. A launch ends where that is not all."""

    def quickest(p: Problem) -> int:
        widths = {min(p.columns, most) for most in (WHOLE_ROW_THREADS, _slice_columns(gpu, p))}
        return min(widths, key=lambda width: estimates.of_slices(gpu, p, width, p is problems[-1]))

    return [quickest(p) for p in problems]


def _time_by_rows(gpu: Gpu, problems: Sequence[Problem]) -> float:
    if any(max(p.columns, p.depth) > _MAX_WHOLE_ROW for p in problems):
        return math.inf
    return sum(
        estimates.of_slices(gpu, p, width, p is problems[-1])
        for p, width in zip(problems, slices_of_rows(gpu, problems), strict=True)
    )


def _time_by_layers(gpu: Gpu, problems: Sequence[Problem], least: float) -> float:
    layered = [plan for p in problems if (plan := plan_layer(gpu, p))]
    return sum(max(estimates.microseconds(gpu, *plan), least) for plan in layered)


def takes_whole_rows(gpu: Gpu, problems: Sequence[Problem]) -> bool:
    """Whether inference is quicker with blocks for each row than on tensor cores."""
    return _time_by_rows(gpu, problems) < _time_by_layers(gpu, problems, estimates.LEAST_CALL)


def time_of_inference(gpu: Gpu, problems: Sequence[Problem], may_take_rows: bool) -> float:
    by_rows = _time_by_rows(gpu, problems) if may_take_rows else math.inf
    return min(by_rows, _time_by_layers(gpu, problems, estimates.LEAST_CALL))


def time_of_step(gpu: Gpu, problems: Sequence[Problem], clips: bool) -> float:
    """Layer by layer, from the forward pass's problems."""
    backward = [
        p._replace(depth=following.columns, is_backward=True)
        for p, following in itertools.pairwise(problems)
    ]
    first, shapes = problems[0], [(p.depth, p.columns) for p in problems]
    sizes = first.rows, shapes, first.itemsize, first.groups, clips
    gradients = _time_of_gradients(gpu, plan_gradients(gpu, *sizes), *sizes)
    return _time_by_layers(gpu, [*problems, *backward], 0) + gradients


class GradientPlan(NamedTuple):
    """How the weights' gradients are formed."""

    by_xla: tuple[bool, ...]  # for each matrix. The others are ours:
    is_stored: bool  # by a launch before the update's, in `tiling.splits` parts
    tiling: Tiling
    blocks_at_once: int


def gradient_plan(
    gpu: Gpu,
    by_xla: tuple[bool, ...],
    batch: int,
    itemsize: int,
    tile: tuple[int, int],
    splits: int,
    at_once: int,
) -> GradientPlan:
    """`splits` is 0 if the update's launch is to form the gradients."""
    parts = min(128 // tile[1], ceil_div(batch * itemsize, 128 * max(1, splits)))
    # wgmma cannot read TF32 factors whose depth runs down their rows.
    tiling = Tiling(*tile, parts, 1, max(1, splits), gpu.warpgroups and itemsize == 2, False)
    tiling = _with_engine(gpu, tiling, batch, itemsize)
    stages = (room(gpu, at_once) - 512) // tiling.stage_bytes(itemsize, itemsize)
    return GradientPlan(
        by_xla,
        splits > 0,
        tiling._replace(stages=max(2, min(stages, MAX_STAGES))),
        at_once,
    )


def _time_of_gradients(
    gpu: Gpu,
    plan: GradientPlan,
    batch: int,
    shapes: Sequence[tuple[int, ...]],
    itemsize: int,
    groups: int,
    clips: bool,
) -> float:
    by_xla, is_stored, tiling, _ = plan
    own = [shape for shape, theirs in zip(shapes, by_xla, strict=True) if not theirs]
    theirs = list(itertools.compress(shapes, by_xla))
    return estimates.of_gradients(
        gpu, batch, own, itemsize, groups, tiling, is_stored, clips
    ) + estimates.of_xla_gradients(gpu, batch, theirs, itemsize, groups, clips)


def plan_gradients(
    gpu: Gpu,
    batch: int,
    shapes: Sequence[tuple[int, ...]],
    itemsize: int,
    groups: int,
    clips: bool,
    stores: bool = False,
) -> GradientPlan:
    """If it `stores`, no update of ours follows that could form a gradient."""
    by_xla = tuple(estimates.xla_forms_gradient_sooner(batch, shape, itemsize) for shape in shapes)
    ours = [shape for shape, theirs in zip(shapes, by_xla, strict=True) if not theirs]
    plan = functools.partial(gradient_plan, gpu, by_xla, batch, itemsize)

    def tiles(side: int) -> int:
        return groups * sum(ceil_div(m, side) * ceil_div(n, side) for m, n in ours)

    is_tiny = itemsize == 4 and tiles(64) <= gpu.multiprocessors
    candidates = [plan((32 if is_tiny else 64, 64), 0, 2)]
    for side, at_once in ((64, 2), (128, 1)) if ours else ():
        splits = min(batch // (2 * side), at_once * gpu.multiprocessors // tiles(side))
        candidates.append(plan((side, side), max(1, splits), at_once))
    if gpu.warpgroups and itemsize == 2:
        # With this tile our product is nearly as quick as cuBLAS, and no gradient is stored.
        candidates.append(gradient_plan(gpu, (False,) * len(shapes), batch, 2, (256, 128), 0, 1))
    if stores:  # the first leaves to XLA what is XLA's, which may be everything
        candidates = [each for each in candidates if each.is_stored] or candidates[:1]
    sizes = batch, shapes, itemsize, groups, clips
    return min(candidates, key=lambda candidate: _time_of_gradients(gpu, candidate, *sizes))
