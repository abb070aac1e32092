"""How long each way to run a layer takes, in microseconds."""

from .gpu import Gpu
from .tiles import LayerKernel, ceil_div


def _ours(gpu: Gpu, kernel: LayerKernel) -> float:
    p, tiling = kernel.problem, kernel.tiling
    assert tiling is not None
    blocks, depth = p.groups * kernel.blocks, tiling.stage_depth(p.itemsize)
    waves = ceil_div(blocks, kernel.cluster * gpu.clusters[kernel.cluster - 1])
    rounds = tiling.rounds(p.depth, p.itemsize)
    stage = depth * (4 * min(tiling.columns, p.columns) + p.itemsize * min(tiling.rows, p.rows))
    work = tiling.rows * tiling.columns * depth * p.itemsize / (5e6 if tiling.warpgroups else 2.5e6)
    loop = max(waves * rounds * max(stage / 70e3, work, 0.12), blocks * rounds * stage / 5e6)
    finish = waves * tiling.rows * tiling.columns / (3.5e3 if kernel.finishes else 1e4)
    return 2.2 + loop + finish + 0.5 * (kernel.cluster > 1)


def microseconds(gpu: Gpu, product: LayerKernel | None, finish: LayerKernel | None) -> float:
    if finish is None:
        assert product is not None
        return _ours(gpu, product)
    p = finish.problem
    if product and product.tiling:
        time, read = _ours(gpu, product), 4 * product.tiling.splits
    else:
        weights = p.groups * p.depth * p.columns
        cast = 2 + weights / 4e5 if p.itemsize == 2 else 0
        time, read = 7 + cast + weights * max(p.rows, 256) * p.itemsize / 6e8, p.itemsize
    return time + 2.5 + p.groups * p.rows * p.columns * (read + 2 * p.itemsize) / 3e6
