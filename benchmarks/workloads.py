"""The networks whose training step is timed."""

import dataclasses
import functools
import itertools
import math

import numpy as np

LEARNING_RATE, WEIGHT_DECAY, EPS = 1e-3, 1e-4, 1e-6
EXPANSION = 4
GRID = {
    "dimensions": 3,
    "levels": 16,
    "features": 2,
    "log2_size": 19,
    "base_resolution": 16,
    "per_level_scale": 1.38,
}
_ACTIVATIONS = ["relu", "leaky_relu", "tanh", "silu", "mish", "gelu"]


@dataclasses.dataclass(frozen=True)
class Workload:
    name: str
    rows: int
    sizes: tuple[int, ...]
    norm: str | None
    activation: str
    dropout: float
    loss: str
    members: int | None = None  # of an ensemble under vmap, each with its own batch
    dtype: str = "float32"  # of the activations and the products; parameters are float32
    clip_norm: float | None = None
    epochs: int = 1
    residuals: int = 0  # the depth of a `residual_mlp`, whose `sizes` are inputs, width and outputs
    gated: bool = False
    has_grid: bool = False  # a hash grid turns points into the inputs

    @property
    def weights(self) -> int:
        inner = self.residuals * (2 + self.gated) * EXPANSION * self.sizes[1] ** 2
        return (inner + sum(a * b for a, b in itertools.pairwise(self.sizes))) * (self.members or 1)

    @property
    def flops(self) -> int:
        """Of the products: three for each layer, but the input needs no gradient."""
        first = self.sizes[0] * self.sizes[1] * (self.members or 1)
        return 2 * self.rows * (3 * self.weights - first)

    def batch(self) -> tuple[np.ndarray, np.ndarray]:
        rng = np.random.default_rng(0)
        rows = (self.members, self.rows) if self.members else (self.rows,)
        x = rng.standard_normal((*rows, self.sizes[0]), np.float32)
        x = rng.random((*rows, GRID["dimensions"]), np.float32) if self.has_grid else x
        if self.loss == "cross_entropy":
            return x, rng.integers(self.sizes[-1], size=rows, dtype=np.int32)
        return x, rng.random((*rows, self.sizes[-1]), np.float32)


_AUTOENCODER = (784, 512, 256, 256, 256, 512, 784)
WORKLOADS = (
    Workload("wide", 200, (784, 2048, 2048, 10), "layer", "leaky_relu", 0.2, "cross_entropy"),
    Workload("funnel", 200, (3072, 1024, 512, 256, 128, 10), "batch", "mish", 0.3, "cross_entropy"),
    Workload("autoencoder", 200, _AUTOENCODER, "layer", "mish", 0.1, "binary_cross_entropy"),
    Workload("policy", 64, (64, 256, 256, 8), "layer", "tanh", 0.0, "mse"),
    Workload("field", 16384, (32, 64, 64, 64, 64, 4), None, "relu", 0.0, "mse"),
)
ENSEMBLE = dataclasses.replace(WORKLOADS[3], name="policy x 16", members=16)

GPU_WORKLOADS = (
    *WORKLOADS[:2],
    dataclasses.replace(WORKLOADS[2], dtype="float16"),
    WORKLOADS[3],
    Workload(
        "tabular",
        4096,
        (128, 512, 512, 512, 10),
        "layer",
        "silu",
        0.1,
        "cross_entropy",
        dtype="bfloat16",
    ),
    Workload("large", 8192, (1024, 4096, 4096, 1024), "rms", "gelu", 0.0, "mse", dtype="bfloat16"),
    WORKLOADS[4],
    dataclasses.replace(WORKLOADS[4], name="field-large", rows=262144, dtype="float16"),
    Workload("agents", 128, (17, 64, 64, 6), None, "tanh", 0.0, "mse", 512, clip_norm=0.5),
)
_RESIDUAL = Workload("residual", 256, (64, 512, 10), "layer", "relu", 0.0, "mse", residuals=2)
_GATED = Workload(
    "gated", 4096, (64, 256, 10), "layer", "silu", 0.0, "mse", residuals=4, gated=True
)
_GRID = Workload("hash grid", 262144, (32, 64, 64, 4), None, "relu", 0.0, "mse", has_grid=True)
_NARROW = dataclasses.replace(
    _GATED, name="narrow gated", rows=16384, sizes=(32, 32, 4), residuals=2
)
CHAINS = (
    _RESIDUAL,
    dataclasses.replace(_GATED, rows=512),
    _NARROW,
    dataclasses.replace(_GRID, rows=65536),
)
GPU_CHAINS = (
    _RESIDUAL,
    dataclasses.replace(_GATED, dtype="bfloat16"),
    dataclasses.replace(_NARROW, dtype="bfloat16"),
    dataclasses.replace(_GRID, dtype="float16"),
)
EPOCH = Workload(
    "60,000 x 784-256-128-10", 120, (784, 256, 128, 10), None, "relu", 0.0, "cross_entropy"
)
EPOCH_ROWS = 60000


def log_uniform(rng: np.random.Generator, low: int, high: int) -> int:
    return round(math.exp(rng.uniform(math.log(low), math.log(high))))


def random_gpu_workloads(count: int, seed: int = 0) -> list[Workload]:
    """Widths of 16 to 4,096 and 16 to 16,384 rows, log-uniform, in every norm and type."""
    rng = np.random.default_rng(seed)
    up_to = functools.partial(log_uniform, rng, 16)

    def drawn(index: int) -> Workload:
        # Most people choose widths that are multiples of 8.
        granule = 1 if index % 5 < 2 else 8
        rows = up_to(16384)
        sizes = tuple(up_to(4096) // granule * granule for _ in range(rng.integers(3, 7)))
        norm, dtype = (
            ("layer", None, "rms", "batch")[index % 4],
            ("float32", "bfloat16", "float16")[index % 3],
        )
        clip_norm = 1.0 if index % 7 < 2 else None
        return Workload(
            f"{rows} x {'-'.join(map(str, sizes))}, {norm}, {dtype}{', clipped' * bool(clip_norm)}",
            rows,
            sizes,
            norm,
            str(rng.choice(_ACTIVATIONS)),
            float(rng.choice([0, 0.1])),
            str(rng.choice(["mse", "binary_cross_entropy", "cross_entropy"])),
            dtype=dtype,
            clip_norm=clip_norm,
        )

    return [drawn(index) for index in range(count)]


def random_narrow_workloads(count: int, seed: int = 0) -> list[Workload]:
    """Widths of 3 to 256, 2 to 8 layers and 256 to a million rows, log-uniform."""
    rng = np.random.default_rng(seed)

    def drawn(index: int) -> Workload:
        rows = log_uniform(rng, 256, 1 << 20)
        sizes = tuple(log_uniform(rng, 3, 256) for _ in range(rng.integers(3, 10)))
        norm = (None, "layer", None, "rms")[index % 4]
        dtype = ("float32", "bfloat16", "float16")[index % 3]
        return Workload(
            f"{rows} x {'-'.join(map(str, sizes))}, {norm}, {dtype}",
            rows,
            sizes,
            norm,
            str(rng.choice(_ACTIVATIONS)),
            float(rng.choice([0, 0, 0.1])),
            str(rng.choice(["mse", "binary_cross_entropy", "cross_entropy"])),
            dtype=dtype,
        )

    return [drawn(index) for index in range(count)]


def random_workloads(count: int, seed: int = 0) -> list[Workload]:
    """Widths of 1 to 4,096 and 1 to 50,000 rows, log-uniform, with a step of at most 30 GFLOP."""
    rng = np.random.default_rng(seed)
    up_to = functools.partial(log_uniform, rng, 1)

    corners = [(1, (4096, 4096, 1)), (50000, (1, 23, 1)), (1, (1, 1, 1)), (3, (300, 1000, 700, 9))]
    workloads: list[Workload] = []
    while len(workloads) < count:
        index = len(workloads)
        drawn = up_to(50000), tuple(up_to(4096) for _ in range(rng.integers(3, 7)))
        rows, sizes = corners[index] if index < len(corners) else drawn
        norm = ("layer", None, "rms", "batch")[index % 4]
        losses = ["mse", "binary_cross_entropy"] + ["cross_entropy"] * (sizes[-1] > 1)
        workload = Workload(
            f"{rows} x {'-'.join(map(str, sizes))}",
            rows,
            sizes,
            norm,
            str(rng.choice(_ACTIVATIONS)),
            float(rng.choice([0, 0.1])),
            str(rng.choice(losses)),
        )
        if workload.flops < 30e9 and not (norm == "batch" and rows == 1):
            workloads.append(workload)
    return workloads
