"""A convolution's sizes, which algorithms fit them, and what each needs."""

import dataclasses
import math

from ..._primitive import Site
from ..parts import parts_of
from ..windows import Windows

PASSES = ("forward", "data", "filter")
NATIVE = ("implicit_gemm", "gemm", "direct", "winograd")
ALGORITHMS = (*NATIVE, "fft", "xla")

# A chunk of unfolded windows or of Winograd's planes: it fits a CPU's last cache, or fills a GPU.
_CHUNK_ELEMENTS = {"cpu": 1 << 20, "cuda": 1 << 24}


@dataclasses.dataclass(frozen=True)
class Problem:
    windows: Windows
    inputs: int  # channels, of all groups together
    outputs: int
    groups: int

    @property
    def is_depthwise(self) -> bool:
        return 1 < self.groups == self.inputs == self.outputs

    @property
    def one_group(self) -> "Problem":
        return Problem(self.windows, self.inputs // self.groups, self.outputs // self.groups, 1)

    @property
    def filter_shape(self) -> tuple[int, ...]:
        return (*self.windows.window, self.inputs // self.groups, self.outputs)

    def why_not(self, algorithm: str) -> str | None:
        w = self.windows
        if algorithm == "winograd" and (w.window, w.stride, w.dilation) != ((3, 3), (1, 1), (1, 1)):
            return (
                f"it needs a 3 x 3 filter with strides and dilation 1, but this is {w.window} "
                f"with strides {w.stride} and dilation {w.dilation}"
            )
        return None

    def runs_whole(self, algorithm: str) -> bool:
        """Whether one call of the kernel takes all groups of channels."""
        return self.groups == 1 or (algorithm == "direct" and self.is_depthwise)

    def resolve(self, algorithm: str, which: str, site: Site, images: int) -> str:
        """What runs a pass. `make bench ARGS=conv` tests the rules of "auto"."""
        if algorithm != "auto":
            return algorithm
        if site.kernels == "cuda":
            return "xla"
        if self.is_depthwise:
            return "direct"
        group, strided = self.one_group, max(self.windows.stride) > 1
        # Winograd's transforms cost a pass over the channels, and its filters a pass over them all.
        is_wide = min(group.inputs, group.outputs) >= 16
        has_tiles = images * math.prod(self.windows.output) >= 128
        if is_wide and has_tiles and not self.why_not("winograd"):
            return "winograd"
        # Gathering dy would multiply mostly zeros if strided, or fill few lanes if x is thin.
        is_thin = group.inputs < 32 and 2 * group.inputs <= group.outputs
        return "gemm" if which == "data" and (strided or is_thin) else "implicit_gemm"

    def _winograd_plan(self, which: str, site: Site, images: int) -> tuple[int, int, int]:
        sides = self.windows.input if which == "data" else self.windows.output
        tiles = images * math.prod((side + 1) // 2 for side in sides)
        channels, filters = self.inputs + self.outputs, self.inputs * self.outputs
        chunk, splits = max(192, _CHUNK_ELEMENTS[site.kernels] // (16 * channels)), 1
        if site.kernels == "cpu":  # with tiles enough, each core keeps chunks of its own in cache
            own = max(96, channels // 2)
            tasks = min(math.ceil(16 / site.groups), tiles // own)
            if tasks * site.groups >= 4:
                chunk, splits = own, max(1, tasks // 2 * 2)
        share = math.ceil(tiles / splits)
        chunk = math.ceil(share / math.ceil(share / chunk))
        # An odd count keeps the 16 planes in different cache sets.
        chunk |= 1
        if which == "filter":
            return chunk, splits, splits * (25 * filters + 16 * chunk * channels)
        return chunk, splits, 16 * (filters + splits * chunk * channels)

    def plan(self, algorithm: str, which: str, site: Site, images: int) -> tuple[int, int, int]:
        """For one call of the kernel: its chunk, its splits, and its scratch buffer's elements."""
        points, size = images * math.prod(self.windows.output), math.prod(self.filter_shape)
        depth, budget, chunk = size // self.outputs, _CHUNK_ELEMENTS[site.kernels], 1
        if algorithm == "winograd":
            return self._winograd_plan(which, site, images)
        if algorithm == "gemm":
            points = chunk = min(points, max(96, min(budget // depth, 1 << 20)))
        unfolded = -(-chunk * depth // 4) * 4 if algorithm == "gemm" else 0
        if which != "filter":
            return chunk, 1, unfolded
        if algorithm == "direct":  # each part's inputs are read once for every tap, from the cache
            splits = max(
                1, min(points // 128, points // self.windows.output[-1], (1 << 21) // size, 1024)
            )
            return chunk, splits, splits * size
        tiles = math.ceil(depth / (64 if site.kernels == "cuda" else 512)) * math.ceil(
            self.outputs / 64
        )
        splits = parts_of(site, points * 4096, at_most=points // 512, beside=2 * tiles)
        partials = splits + 1 if algorithm == "gemm" else splits * (splits > 1)
        return chunk, splits, unfolded + partials * size
