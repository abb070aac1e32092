"""What plans may count on in the GPU that a program is lowered for."""

import functools
import os
import warnings
from typing import NamedTuple

from ..._base.arguments import one_of
from ..._primitive import Site, modules
from . import compiler, nvrtc

# Every GPU with clusters has those of eight blocks, and some have those of sixteen.
MAX_CLUSTER, WIDE_CLUSTER = 8, 16
# An H100's. GPUs with less also compute more slowly, so its plans suit them.
_LEAST_BANDWIDTH = 23_000
_PATH = one_of(
    "JAXDENSE_CUDA_PATH", os.environ.get("JAXDENSE_CUDA_PATH") or "auto", ("auto", "ampere")
)


class Gpu(NamedTuple):
    multiprocessors: int
    shared_bytes: int  # for one block
    # Entry i: how many clusters of i + 1 blocks can each have multiprocessors to themselves.
    clusters: tuple[int, ...]
    warpgroups: bool  # Hopper's wgmma
    engine: bool  # its copy engine, TMA
    wide_clusters: int = 0  # like `clusters`, of WIDE_CLUSTER blocks
    bandwidth: float = _LEAST_BANDWIDTH  # a multiprocessor's share, in bytes per microsecond

    def clusters_of(self, size: int) -> int:
        if size <= len(self.clusters):
            return self.clusters[size - 1]
        return self.wide_clusters if size <= WIDE_CLUSTER else 0

    def as_ampere(self) -> "Gpu":
        """With only the instructions that every supported GPU has."""
        return self._replace(
            clusters=self.clusters[:1], warpgroups=False, engine=False, wide_clusters=0
        )


class Target(NamedTuple):
    gpu: Gpu
    compiler: compiler.Compiler
    ordinals: tuple[int, ...]  # of the devices that may run the program


# Few multiprocessors, so that small tests reach the plans for large shapes.
_EMULATED = Gpu(8, 99 << 10, tuple(8 // size for size in range(1, MAX_CLUSTER + 1)), False, True, 1)


def _clusters(build: compiler.ForGpu, ordinal: int, shared_bytes: int, size: int) -> int:
    assert modules.cuda is not None
    probe = build.build('extern "C" __global__ void probe() {}')
    return modules.cuda.clusters_at_once("probe", "probe", probe, shared_bytes, ordinal, size)


@functools.cache
def _local() -> Target | None:
    assert modules.cuda is not None
    if not (ordinals := modules.local_gpus()):
        return None
    kinds = {modules.cuda.describe_device(ordinal) for ordinal in ordinals}
    driver, (major, minor) = min(kinds)
    library = nvrtc.find(driver // 1000, 10 * major + minor)
    if library is None or len(kinds) > 1:
        extra = f"jax[cuda{min(driver // 1000, 13)}]"
        # Lowering does not say which device it is for.
        mixed = "the GPUs have different architectures. Choose one kind with CUDA_VISIBLE_DEVICES"
        missing = f"no NVRTC for this GPU was found. Install or upgrade '{extra}'"
        warnings.warn(
            f"jaxdense runs its slower general kernels: {mixed if library else missing}.",
            stacklevel=2,
        )
        return None
    is_hopper = major == 9
    build = compiler.ForGpu(library, f"sm_{major}{minor}{'a' * is_hopper}")
    multiprocessors, shared_bytes, peak = min(map(modules.cuda.device_sizes, ordinals))
    bandwidth = max(_LEAST_BANDWIDTH, 0.9 * peak / multiprocessors)  # as a copy reaches it
    *counts, wide = (
        _clusters(build, ordinals[0], shared_bytes, size) if major >= 9 else 0
        for size in (*range(2, MAX_CLUSTER + 1), WIDE_CLUSTER)
    )
    clusters = (multiprocessors, *filter(None, counts))
    # Older drivers limit a kernel's arguments to 4 KiB, which the update's tensor maps may exceed.
    has_engine = (
        is_hopper and min(driver, 1000 * library.version[0] + 10 * library.version[1]) >= 12010
    )
    gpu = Gpu(multiprocessors, shared_bytes, clusters, is_hopper, has_engine, wide, bandwidth)
    return Target(gpu, build, ordinals)


def target_at(site: Site) -> Target | None:
    """None unless the program is for one device of this process, whose kind is then known."""
    if site.kernels != "cuda" or site.devices > 1 or site.is_exported:
        return None
    emulator = modules.load("_cuda_emulated") if site.is_emulated else None
    target = Target(_EMULATED, compiler.ForEmulator(emulator), ()) if emulator else _local()
    return target._replace(gpu=target.gpu.as_ampere()) if target and _PATH == "ampere" else target
