"""Prints how long a GPU works for each call, beside the time that the caller waits.

A step on a GPU is so short that the host's launches may set its pace, and hosts differ.
"""

import pathlib
import statistics
import tempfile

import jax

from . import single_ops, with_jax
from .__main__ import header, line, times
from .harness import Runner, burst
from .workloads import WORKLOADS

_CALLS = 40


def device_seconds(runner: Runner) -> float:
    """From the start of a call's first kernel to the end of its last, without the idle gaps."""
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            burst(runner, _CALLS)
        (trace,) = pathlib.Path(folder).rglob("*.xplane.pb")
        planes = jax.profiler.ProfileData.from_file(str(trace)).planes
        kernels = sorted(
            (event.start_ns, event.end_ns)
            for plane in planes
            for stream in plane.lines
            if "GPU" in plane.name and "Stream" in stream.name
            for event in stream.events
        )
    busy = reached = 0.0
    for start, end in kernels:  # they may overlap
        busy += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return busy / 1e9 / _CALLS


def compare(name: str, *runners: Runner) -> None:
    _warm_up, *rounds = ([burst(runner, _CALLS) for runner in runners] for _ in range(10))
    waited = [statistics.median(seconds) for seconds in zip(*rounds, strict=True)]
    worked = [device_seconds(runner) for runner in runners]
    cells = [
        (f"{ours * 1e6:.0f} / {theirs * 1e6:.0f}", times(theirs / ours))
        for ours, theirs in (waited, worked)
    ]
    line(name, *cells[0], *cells[1])


def main() -> None:
    print(f"{jax.devices('gpu')[0].device_kind}; jax {jax.__version__}")
    header("jaxdense / JAX (microseconds)", "", "wall time", "speed-up", "GPU time", "speed-up")
    for workload in WORKLOADS:
        compare(workload.name, with_jax.jaxdense_step(workload), with_jax.optax_step(workload))
    for row in single_ops.ROWS:
        compare(row.name, single_ops.in_jaxdense(row), single_ops.in_jax(row))


if __name__ == "__main__":
    main()
