"""The tables of docs/performance.md."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from . import op_rows
from .harness import Arena, Measurement, builder
from .markdown import header, line, mean, ms, times
from .workloads import (
    CHAINS,
    ENSEMBLE,
    EPOCH,
    GPU_WORKLOADS,
    WORKLOADS,
    Workload,
    random_narrow_workloads,
    random_workloads,
)

OP_SYSTEMS = {
    "jaxdense": "ops_with_jax.in_jaxdense",
    "JAX": "ops_with_jax.in_jax",
    "PyTorch": "ops_with_torch.in_torch",
}


def share_of(limit: Measurement, rate: float, unit: str) -> str:
    most = (limit.work or 0) / limit.seconds
    return f"{rate / most:.0%} of {most / 1e9:.0f} {unit}"


@dataclasses.dataclass(frozen=True)
class Tables:
    rounds: int
    only: str

    workloads = WORKLOADS

    @property
    def _single(self) -> list[Workload]:
        return [workload for workload in self.workloads if not workload.members]

    def _chosen(self, rows: Iterable[Any]) -> list[Any]:
        return [row for row in rows if self.only in row.name]

    def _limit(self, name: str) -> dict[str, Any]:
        """The machine's limit takes turns with the systems, since on a shared one it drifts."""
        return {"limit": builder("machine.limit", name)}

    def training(self) -> None:
        peers = ("JAX+Optax", "PyTorch", "torch.compile")
        header(
            "A training step (ms)",
            "workload",
            "jaxdense",
            *peers,
            "over JAX+Optax",
            "over the fastest",
            "share of the peak",
        )
        results, speedups = {}, []
        for workload in self._chosen(WORKLOADS):
            with Arena(self.rounds) as arena:  # new processes, to measure the handlers' memory
                measured = results[workload.name] = arena.compare(
                    {
                        "jaxdense": builder("with_jax.jaxdense_step", workload),
                        "JAX+Optax": builder("with_jax.optax_step", workload),
                        "PyTorch": builder("with_torch.torch_step", workload),
                        "torch.compile": builder("with_torch.torch_step", workload, True),
                    }
                    | self._limit("multiply_add")
                )
            peak = measured.pop("limit")
            ours, *theirs = (measurement.seconds for measurement in measured.values())
            speedups.append((theirs[0] / ours, min(theirs) / ours))
            share = share_of(peak, workload.flops / ours, "GFLOP/s")
            line(workload.name, *map(ms, [ours, *theirs]), *map(times, speedups[-1]), share)
        line("geometric mean", "", "", "", "", *map(mean, zip(*speedups, strict=True)), "")
        self._costs(results)

    def _costs(self, results: Mapping[str, Mapping[str, Measurement]]) -> None:
        header(
            "Its cost, beside JAX+Optax",
            "workload",
            "temporary MB",
            "ratio",
            "trace and compile (ms)",
            "ratio",
        )
        ratios = []
        for name, measured in results.items():
            pair = measured["jaxdense"], measured["JAX+Optax"]
            memory, start = [m.temporary_bytes for m in pair], [m.compile_seconds for m in pair]
            ratios.append((memory[0] / memory[1], start[0] / start[1]))
            megabytes = " / ".join(f"{size / 1e6:.3g}" for size in memory)
            milliseconds = " / ".join(f"{seconds * 1e3:.0f}" for seconds in start)
            line(name, megabytes, times(ratios[-1][0]), milliseconds, times(ratios[-1][1]))
        memory_mean, start_mean = map(mean, zip(*ratios, strict=True))
        line("geometric mean", "", memory_mean, "", start_mean)

    def _pairs(self, title: str, rows: Iterable[Any], **systems: Any) -> None:
        """The first system beside the fastest of the others."""
        header(title, "", *systems, "speed-up")
        speedups = []
        with Arena(self.rounds) as arena:
            for row in self._chosen(rows):
                passes = getattr(row, "passes", None)
                builders = {name: builder(where, row) for name, where in systems.items()}
                measured = arena.compare(builders | (self._limit("copy") if passes else {}))
                copy = measured.pop("limit", None)
                ours, *theirs = (measurement.seconds for measurement in measured.values())
                speedups.append(min(theirs) / ours)
                cell = times(speedups[-1])
                if copy and passes:
                    cell += f" ({share_of(copy, row.moved_bytes / ours, 'GB/s')})"
                line(row.name, *map(ms, [ours, *theirs]), cell)
        if len(speedups) > 1:
            line("geometric mean", *[""] * len(systems), mean(speedups))

    def _steps(self, title: str, workloads: Iterable[Any]) -> None:
        self._pairs(
            title, workloads, jaxdense="with_jax.jaxdense_step", Optax="with_jax.optax_step"
        )

    def chains(self) -> None:
        self._steps("A step of residual, gated and encoded networks (ms)", CHAINS)

    def composed(self) -> None:
        systems = {
            "train_step": "with_jax.jaxdense_step",
            "composed": "with_jax.jaxdense_composed_step",
        }
        self._pairs("train_step beside grad and update (ms)", WORKLOADS, **systems)

    def objective(self) -> None:
        systems = {
            "a loss function": "with_jax.jaxdense_own_loss_step",
            "JAX+Optax": "with_jax.optax_step",
        }
        header("A step with a loss of one's own", "", "ms", "speed-up", "temporary MB")
        for row in self._chosen(self._single):
            with Arena(self.rounds) as arena:
                pair = arena.compare({n: builder(at, row) for n, at in systems.items()}).values()
            ours, theirs = (measurement.seconds for measurement in pair)
            megabytes = " / ".join(f"{m.temporary_bytes / 1e6:.3g}" for m in pair)
            line(row.name, f"{ms(ours)} / {ms(theirs)}", times(theirs / ours), megabytes)

    def flax(self) -> None:
        for name in ("nnx", "linen"):
            where = f"with_flax.{name}_step"
            systems = {"our module": (where, True), "Flax's layers": (where, False)}
            self._pairs(f"A step in Flax's {name} (ms)", self._single, **systems)

    def streams(self) -> None:
        systems = {"fit": ("streams.over_loader", True), "loop": ("streams.over_loader", False)}
        self._pairs("An epoch over a DataLoader (ms)", [WORKLOADS[3], WORKLOADS[2]], **systems)
        from .streams import peak_over_file  # it imports JAX

        header("fit over an h5py file", "file (MB)", "peak memory (MB)")
        for megabytes in (100, 4000):
            line(str(megabytes), f"{peak_over_file(megabytes) / 1e6:.0f}")

    def forward(self) -> None:
        rows = [
            dataclasses.replace(workload, name=f"{workload.name}, {count} rows", rows=count)
            for workload in self._single
            for count in (1, workload.rows)
        ]
        self._pairs(
            "forward (ms)", rows, jaxdense="with_jax.jaxdense_forward", JAX="with_jax.jax_forward"
        )

    def latency(self) -> None:
        self._pairs(
            "forward on one row, waiting for each result (ms)",
            [dataclasses.replace(workload, rows=1) for workload in self._single],
            jaxdense=("with_jax.awaited_forward", "jaxdense"),
            JAX=("with_jax.awaited_forward", "JAX"),
        )

    def ensemble(self) -> None:
        self._steps("A step of an ensemble under vmap (ms)", [ENSEMBLE])

    def ops(self) -> None:
        self._pairs("Single ops, forward and backward (ms)", op_rows.ON_CPU, **OP_SYSTEMS)

    def conv(self) -> None:
        for rows, own in ((op_rows.CONVS_3X3, ["winograd"]), (op_rows.OTHER_CONVS, [])):
            names = ["auto", "implicit_gemm", "gemm", *own, "xla"]
            self._pairs(
                "conv's algorithms (ms)", rows, **{n: ("ops_with_jax.conv_by", n) for n in names}
            )

    def conveniences(self) -> None:
        self._pairs(
            "An epoch of 200 steps (ms)", [WORKLOADS[3]], fit="extras.by_fit", loop="extras.by_hand"
        )
        systems = {
            "jaxdense": ("extras.round_trip", True),
            "safetensors": ("extras.round_trip", False),
        }
        self._pairs("Saving and loading (ms)", [WORKLOADS[0]], **systems)

    def loading(self) -> None:
        from .extras import memory_to_load  # it imports JAX

        header("The memory that load_state takes", "workload", "file (MB)", "peak over that")
        for workload in self._chosen(w for w in GPU_WORKLOADS if w.name in ("wide", "large")):
            size, peak = memory_to_load(workload)
            line(workload.name, f"{size / 1e6:.0f}", times(peak / size))

    def epoch(self) -> None:
        rows = [dataclasses.replace(EPOCH, name=f"each of {n}", epochs=n) for n in (1, 10, 50)]
        title = f"An epoch of {EPOCH.name} (ms). fit checks the data and sends it first"
        self._pairs(title, rows, fit="extras.epochs_by_fit", Optax="extras.epochs_by_optax")
        title = "The same from arrays on the device"
        self._pairs(
            title, rows, fit="extras.epochs_by_fit_on_device", Optax="extras.epochs_by_optax"
        )

    def sweep(self) -> None:
        self._steps("A training step on other shapes (ms)", random_workloads(48))

    def narrow(self) -> None:
        self._steps("A training step on narrow networks (ms)", random_narrow_workloads(30))

    def growth(self) -> None:
        header("A step on ten times the rows", "workload", "time", "temporary memory")
        for workload in self._chosen(WORKLOADS):
            sizes = [dataclasses.replace(workload, rows=workload.rows * n) for n in (1, 10)]
            with Arena(self.rounds) as arena:
                builders = {str(w.rows): builder("with_jax.jaxdense_step", w) for w in sizes}
                few, many = arena.compare(builders).values()
            memory = many.temporary_bytes / few.temporary_bytes
            line(workload.name, times(many.seconds / few.seconds), times(memory))
