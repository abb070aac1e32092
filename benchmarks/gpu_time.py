"""Prints how long a GPU works for each single op, beside the time that the caller waits.

An op on a GPU is so short that the host's launches may set its pace, and hosts differ.
"""

import statistics

import jax

from . import single_ops, with_jax
from .harness import Runner, burst
from .markdown import header, line, times

_CALLS = 40


def device_seconds(runner: Runner) -> float:
    """From the start of a call's first kernel to the end of its last, without the idle gaps."""
    kernels = sorted(
        (event.start_ns, event.end_ns) for event in with_jax.gpu_events(runner, _CALLS)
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
    for row in single_ops.ROWS:
        compare(row.name, single_ops.in_jaxdense(row), single_ops.in_jax(row))


if __name__ == "__main__":
    main()
