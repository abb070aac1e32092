"""How long each way to run a layer takes, in microseconds.

An estimate is a sum of counts, each times a cost. The costs are a least-squares fit to the relative
errors over about 900 kernels for over 100 shapes, each timed in a CUDA graph on an H100.
"""

import math
from collections.abc import Sequence

from .gpu import Gpu
from .tiles import LayerKernel, Problem, Tiling, ceil_div, pitch_of

LAUNCH = 1.3
_PRODUCT = {
    "launch": LAUNCH,
    "waves": 0.26,
    "rounds": 0.15,
    "rounds with two stages": 0.67,
    "bytes of a multiprocessor": 8.6e-06,
    "bytes of all": 4.6e-07,
    "unaligned bytes": 2.1e-05,
    "mma.sync": 1.8e-07,
    "wgmma": 1e-07,
    "sums": 4.2e-05,
    "stored": 0.0001,
    "finished": 0.00034,
    "normalised": 2.3e-05,
    "exchanges": 0.7,
}
_PASS = {
    "launch": LAUNCH,
    "exchanges": 0.22,
    "elements": 0.00024,
    "elements backward": 7.3e-05,
    "elements in strips": 0.0002,
    "bytes": 1.5e-05,
}
# For one multiprocessor: cuBLAS's multiply-adds in 16 bits, and a copy's bytes, in a microsecond.
_MULTIPLY_ADDS, _BYTES = 2.6e6, 2.1e4
# The fit had no residuals. In a pass, their loads and stores cannot hide behind a product.
_PASS_ON_STREAM = 1.1
# The host takes this long to start a layer, however little it does.
LEAST_CALL = 3.5


def product_terms(gpu: Gpu, kernel: LayerKernel) -> dict[str, float]:
    p, tiling = kernel.problem, kernel.tiling
    assert tiling is not None
    blocks = p.groups * kernel.blocks
    # The blocks that the busiest multiprocessor takes, and each one's work.
    waves = ceil_div(blocks, kernel.cluster * gpu.clusters[kernel.cluster - 1])
    rounds, elements = p.deep * tiling.rounds(p.depth, p.itemsize), tiling.rows * tiling.columns
    depth = p.deep * ceil_div(p.depth, tiling.splits)
    weights = p.w_itemsize * depth * min(tiling.columns, p.wide * p.columns)
    loaded = weights + p.itemsize * depth * min(tiling.rows, p.rows)
    work = elements * rounds * tiling.stage_depth(p.itemsize) * p.itemsize
    serial = ceil_div(waves, kernel.blocks_at_once)
    return {
        "launch": 1,
        "waves": serial,
        "rounds": serial * rounds,
        "rounds with two stages": serial * rounds * (tiling.stages == 2 < rounds),
        "bytes of a multiprocessor": waves * loaded,
        "bytes of all": blocks * loaded / gpu.multiprocessors,
        "unaligned bytes": waves * weights * (not p.is_aligned),
        "mma.sync": waves * work * (not tiling.warpgroups),
        "wgmma": waves * work * tiling.warpgroups,
        "sums": waves * elements * tiling.parts,
        "stored": blocks * elements * (not kernel.finishes) / gpu.multiprocessors,
        "finished": waves * elements * kernel.finishes,
        "normalised": waves * elements * (kernel.coupling != "none"),
        "exchanges": serial * {"none": 0, "rows": 1, "columns": 2}[kernel.coupling],
    }


def pass_terms(gpu: Gpu, kernel: LayerKernel, product: LayerKernel | None) -> dict[str, float]:
    p, cover = kernel.problem, kernel.cover
    waves = ceil_div(p.groups * kernel.blocks, gpu.multiprocessors)
    elements = waves * cover.rows * cover.repeats * cover.columns
    read = 4 * product.tiling.splits if product and product.tiling else p.itemsize
    return {
        "launch": 1,
        "exchanges": {"none": 0, "rows": 1, "columns": 2}[p.coupling],
        "elements": elements,
        "elements backward": elements * p.is_backward,
        "elements in strips": elements * (p.coupling == "columns"),
        "bytes": elements * (read + p.itemsize),
    }


def _xla_product(gpu: Gpu, kernel: LayerKernel) -> float:
    """From a few of cuBLAS's timings. A cast or padding of the weights is a launch of its own."""
    p = kernel.problem
    weights = p.groups * p.depth * p.columns / gpu.multiprocessors
    is_padded = (p.depth, p.columns) != (pitch_of(p.depth), pitch_of(p.columns))
    is_copied = is_padded or p.itemsize != p.w_itemsize
    copy = 1.8 + weights * (4 + p.itemsize) / _BYTES if is_copied else 0
    return p.deep * (5 + copy + weights * p.itemsize * (p.rows / 2 / _MULTIPLY_ADDS + 2 / _BYTES))


def _total(costs: dict[str, float], terms: dict[str, float]) -> float:
    return sum(costs[name] * count for name, count in terms.items())


def microseconds(gpu: Gpu, product: LayerKernel | None, finish: LayerKernel | None) -> float:
    time = _total(_PRODUCT, product_terms(gpu, product)) if product else 0
    if finish:
        time += _total(_PASS, pass_terms(gpu, finish, product))
        time += 0 if product else _xla_product(gpu, finish)
        time *= _PASS_ON_STREAM if finish.problem.is_on_stream else 1
    return time


def of_copy(gpu: Gpu, p: Problem) -> float:
    """Of the weights in 16 bits, in a launch that others share."""
    return 6 * p.groups * p.wide * p.depth * p.columns / gpu.multiprocessors / _BYTES


def of_slices(gpu: Gpu, p: Problem, width: int, is_last: bool) -> float:
    """A layer of ``whole_rows.h``. Each block reads its weights from the second-level cache."""
    blocks, size = p.groups * p.rows * ceil_div(p.columns, width), 4 * p.depth * width
    adds_launch = width < p.columns and (not is_last or p.coupling == "rows")
    return LEAST_CALL * adds_launch + max(
        ceil_div(blocks, gpu.multiprocessors) * (0.6 + size / 8e4),
        blocks * size / gpu.multiprocessors / (2 * _BYTES),
    )


def xla_forms_gradient_sooner(batch: int, shape: tuple[int, ...], itemsize: int) -> bool:
    """Whether cuBLAS's higher rate repays a launch of its own. Ours is lowest in TF32.

    A small batch's product costs nothing: it hides behind the optimiser's pass over memory.
    """
    least_work = 6e8 if itemsize == 4 else 3.6e9
    return batch * itemsize >= 3072 and min(shape) >= 128 and batch * math.prod(shape) >= least_work


def of_xla_gradients(
    gpu: Gpu, batch: int, shapes: Sequence[tuple[int, ...]], itemsize: int, groups: int, clips: bool
) -> float:
    """The weights' gradients from cuBLAS, and what they add to the update."""
    weights = groups * sum(map(math.prod, shapes)) / gpu.multiprocessors
    each = batch * itemsize / 2 / _MULTIPLY_ADDS + (28 + 8 * clips) / _BYTES
    return 3 * len(shapes) + weights * each


def of_gradients(
    gpu: Gpu,
    batch: int,
    shapes: Sequence[tuple[int, ...]],
    itemsize: int,
    groups: int,
    tiling: Tiling,
    is_stored: bool,
    clips: bool,
) -> float:
    """The weights' gradients and their update. These costs were read off a few dozen timings."""
    tiles = groups * sum(tiling.tiles(*shape) for shape in shapes)
    weights = groups * sum(map(math.prod, shapes)) / gpu.multiprocessors
    # For each byte of depth that a block goes through: alone, and for each block that shares its
    # multiprocessor.
    latency, busy = (2.8e-3, 1.9e-3) if tiling.rows <= 64 else (0, 2.1e-3 * itemsize)
    waves = ceil_div(tiles * tiling.splits, gpu.multiprocessors)
    if tiling.rows > 128:  # alone on its multiprocessor, so nothing hides the optimiser's pass
        return 3 + waves * (25 + (1 + clips) * (4 + 1.17e-2 * batch))
    product = batch / tiling.splits * itemsize * max(latency, waves * busy)
    if not is_stored:
        return 3 + clips * product + max(product + waves, 24 * weights / (0.8 * _BYTES))
    return 5.5 + product + 0.7 * waves + (24 + 8 * tiling.splits) * weights / _BYTES
