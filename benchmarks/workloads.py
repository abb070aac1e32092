"""The networks whose training step is timed."""

import dataclasses
import itertools
import math

import numpy as np

LEARNING_RATE, WEIGHT_DECAY, EPS = 1e-3, 1e-4, 1e-6


@dataclasses.dataclass(frozen=True)
class Workload:
    name: str
    rows: int
    sizes: tuple[int, ...]
    norm: str | None
    activation: str
    dropout: float
    loss: str
    members: int | None = None  # of an ensemble under vmap

    @property
    def flops(self) -> int:
        """Of the products: three for each layer, but the input needs no gradient."""
        weights = [a * b for a, b in itertools.pairwise(self.sizes)]
        return 2 * self.rows * (3 * sum(weights) - weights[0]) * (self.members or 1)

    def batch(self) -> tuple[np.ndarray, np.ndarray]:
        rng = np.random.default_rng(0)
        x = rng.standard_normal((self.rows, self.sizes[0]), np.float32)
        if self.loss == "cross_entropy":
            return x, rng.integers(self.sizes[-1], size=self.rows, dtype=np.int32)
        return x, rng.random((self.rows, self.sizes[-1]), np.float32)


_AUTOENCODER = (784, 512, 256, 256, 256, 512, 784)
WORKLOADS = (
    Workload("wide", 200, (784, 2048, 2048, 10), "layer", "leaky_relu", 0.2, "cross_entropy"),
    Workload("funnel", 200, (3072, 1024, 512, 256, 128, 10), "batch", "mish", 0.3, "cross_entropy"),
    Workload("autoencoder", 200, _AUTOENCODER, "layer", "mish", 0.1, "binary_cross_entropy"),
    Workload("policy", 64, (64, 256, 256, 8), "layer", "tanh", 0.0, "mse"),
    Workload("field", 16384, (32, 64, 64, 64, 64, 4), None, "relu", 0.0, "mse"),
)
ENSEMBLE = dataclasses.replace(WORKLOADS[3], name="policy x 16", members=16)


def random_workloads(count: int, seed: int = 0) -> list[Workload]:
    """Widths of 1 to 4,096 and 1 to 50,000 rows, log-uniform, with a step of at most 30 GFLOP."""
    rng = np.random.default_rng(seed)

    def up_to(limit: int) -> int:
        return round(math.exp(rng.uniform(0, math.log(limit))))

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
            str(rng.choice(["relu", "leaky_relu", "tanh", "silu", "mish", "gelu"])),
            float(rng.choice([0, 0.1])),
            str(rng.choice(losses)),
        )
        if workload.flops < 30e9 and not (norm == "batch" and rows == 1):
            workloads.append(workload)
    return workloads
