"""The tables that differ on a GPU.

A step is timed among many in a scan, and a single op by how long it keeps the GPU busy.
"""

import dataclasses
import os
from collections.abc import Iterable

from . import op_rows
from .harness import Arena, Runner, builder
from .markdown import header, line, mean, times, us
from .tables import OP_SYSTEMS, Tables
from .workloads import GPU_CHAINS, GPU_WORKLOADS, Workload, random_gpu_workloads

# An H100's data sheet, less what no kernel reaches: operations in 16 bits, and bytes, in a second.
_PEAK_FLOPS, _PEAK_BYTES = 790e12, 3.0e12


def floor(workload: Workload) -> float:
    """The products at the peak rate, or Adam's 24 bytes for each weight, whichever takes longer."""
    rate = _PEAK_FLOPS / (2 if workload.dtype == "float32" else 1)
    return max(workload.flops / rate, 24 * workload.weights / _PEAK_BYTES)


def step_as_on_ampere(workload: Workload) -> Runner:
    os.environ["JAXDENSE_CUDA_PATH"] = "ampere"  # before this system's process imports jaxdense
    return builder("with_jax.jaxdense_step", workload)()


@dataclasses.dataclass(frozen=True)
class GpuTables(Tables):
    workloads = GPU_WORKLOADS

    def _limit(self, name: str) -> dict[str, object]:
        return {}

    def training(self) -> None:
        self._training(self.workloads)

    def chains(self) -> None:
        self._training(GPU_CHAINS)

    def _training(self, workloads: Iterable[Workload]) -> None:
        systems = ("jaxdense (launches)", "JAX+Optax (launches)", "PyTorch", "an H100's floor")
        header("A training step (microseconds)", "workload", *systems, "over the faster peer")
        results, speedups = {}, []
        for workload in self._chosen(workloads):
            with Arena(self.rounds) as arena:
                builders = {
                    "jaxdense": builder("with_jax.jaxdense_step", workload),
                    "JAX+Optax": builder("with_jax.optax_step", workload),
                }
                # PyTorch has no hash grid, and its fused AdamW and clip do not go under vmap.
                if not (workload.members or workload.has_grid):
                    builders["PyTorch"] = builder("with_torch.torch_step", workload, True)
                measured = results[workload.name] = arena.compare(builders)
                launches = [arena.launches(name) for name in ("jaxdense", "JAX+Optax")]
            ours, optax, *torch = (measurement.seconds for measurement in measured.values())
            speedups.append(min([optax, *torch]) / ours)
            in_jax = (f"{us(t)} ({n:.0f})" for t, n in zip((ours, optax), launches, strict=True))
            line(
                workload.name,
                *in_jax,
                "".join(map(us, torch)),
                us(floor(workload)),
                times(speedups[-1]),
            )
        line("geometric mean", *[""] * len(systems), mean(speedups))
        self._costs(results)

    def sweep(self) -> None:
        systems = {
            "jaxdense": "with_jax.jaxdense_step",
            "as on Ampere": "on_gpu.step_as_on_ampere",
            "JAX+Optax": "with_jax.optax_step",
        }
        header(
            "A training step on other shapes (microseconds)",
            "",
            *systems,
            "speed-up",
            "as on Ampere",
        )
        speedups = []
        with Arena(self.rounds) as arena:
            for workload in self._chosen(random_gpu_workloads(30)):
                measured = arena.compare(
                    {name: builder(where, workload) for name, where in systems.items()}
                )
                *ours, theirs = (measurement.seconds for measurement in measured.values())
                speedups.append([theirs / seconds for seconds in ours])
                line(workload.name, *map(us, [*ours, theirs]), *map(times, speedups[-1]))
        line("geometric mean", *[""] * len(systems), *map(mean, zip(*speedups, strict=True)))

    def _ops(self, title: str, rows: Iterable[op_rows.Row], systems: int = 3) -> None:
        """The first so many of `OP_SYSTEMS`. A row that memory limits has each one's bandwidth."""
        chosen, speedups = dict(list(OP_SYSTEMS.items())[:systems]), []
        with Arena(self.rounds) as arena:
            (copy,) = arena.compare({"JAX": builder(chosen["JAX"], op_rows.COPY)}).values()
            most = op_rows.COPY.moved_bytes / copy.seconds
            units = f"microseconds, and shares of a copy's {most / 1e12:.2f} TB/s"
            header(f"{title}, forward and backward ({units})", "", *chosen, "speed-up")
            for row in self._chosen(rows):
                measured = arena.compare({name: builder(at, row) for name, at in chosen.items()})
                seconds = [measurement.seconds for measurement in measured.values()]
                speedups.append(min(seconds[1:]) / seconds[0])
                shares = [
                    f" ({row.moved_bytes / t / most:.0%})" * bool(row.passes) for t in seconds
                ]
                line(row.name, *map(str.__add__, map(us, seconds), shares), times(speedups[-1]))
        if len(speedups) > 1:
            line("geometric mean", *[""] * systems, mean(speedups))

    def ops(self) -> None:
        self._ops("Row-wise ops", op_rows.ROW_WISE)
        self._ops("A loss under value_and_grad", op_rows.OBJECTIVES)
        self._ops("Recurrent layers", op_rows.RECURRENT)
        self._ops("Other ops", op_rows.OTHERS_ON_GPU, systems=2)

    def widths(self) -> None:
        self._ops("Row-wise ops by width", op_rows.BY_WIDTH)

    def odd(self) -> None:
        tuned, further = (
            [row for seed in seeds for row in op_rows.random_row_wise(14, seed)]
            for seeds in ((0, 11, 12, 13, 14, 15, 16, 23, 24, 28, 29), (41, 42))
        )
        self._ops("Row-wise ops on odd widths", tuned)
        self._ops("The same on further shapes", further)
        recurrent = [row for seed in (0, 1) for row in op_rows.random_recurrent(8, seed)]
        self._ops("Recurrent layers of odd sizes", recurrent)
