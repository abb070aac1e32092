"""Gives each system its own process, and times them in turn in short bursts."""

import contextlib
import dataclasses
import functools
import importlib
import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from multiprocessing.connection import Connection
from typing import Any

BURST_SECONDS = 0.12
# Thread pools spin for a while after their last task; the next system must not pay for that.
PAUSE_SECONDS = 0.04


@dataclasses.dataclass
class Runner:
    """One system, ready to repeat one piece of work."""

    run: Callable[[], Any]
    wait: Callable[[Any], Any]  # for the last result of `run`
    compile_seconds: float | None = None
    temporary_bytes: Callable[[], int] | None = None
    work: float | None = None  # operations or bytes in one run
    repeats: int = 1  # of the work that is reported, in one run
    launches: Callable[[], float] | None = None  # of GPU kernels, in one run
    clock: Callable[[int], float] | None = None  # measures so many runs in place of `burst`


@dataclasses.dataclass(frozen=True)
class Measurement:
    seconds: float
    compile_seconds: float | None
    temporary_bytes: int | None
    work: float | None


def _build(where: str, *args: Any) -> Runner:
    """Imports in the worker, so that no process holds both JAX and PyTorch."""
    module, function = where.split(".")
    return getattr(importlib.import_module(f"benchmarks.{module}"), function)(*args)


def builder(where: Any, *args: Any) -> Callable[[], Runner]:
    """`where` is "module.function", or a tuple of that and its first arguments."""
    return functools.partial(_build, *(where if isinstance(where, tuple) else (where,)), *args)


def burst(runner: Runner, calls: int) -> float:
    """The seconds for each of so many calls in a row."""
    start = time.perf_counter()
    for _ in range(calls):
        result = runner.run()
    runner.wait(result)
    return (time.perf_counter() - start) / calls


def busy_seconds(spans: Iterable[tuple[float, float]]) -> float:
    """How long at least one of the kernels with these starts and ends was running."""
    busy = reached = 0.0
    for start, end in sorted(spans):
        busy += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return busy


def _serve(connection: Connection) -> None:
    while (request := connection.recv()) is not None:
        if callable(request):
            runner = request()
            burst(runner, 3)
            calls = 1
            while (seconds := burst(runner, calls)) * calls < BURST_SECONDS / 2:
                calls *= 2
            calls = max(2, round(BURST_SECONDS / seconds))
            memory = runner.temporary_bytes and runner.temporary_bytes()
            connection.send((runner.compile_seconds, memory, runner.work))
        elif request == "launches":
            connection.send(runner.launches() / runner.repeats)
        elif runner.clock:
            connection.send(runner.clock(min(calls, 20)))
        else:
            burst(runner, max(1, calls // 4))  # the other systems have emptied the caches
            connection.send(burst(runner, calls) / runner.repeats)


class Arena:
    """The systems' processes, which end with the ``with`` block."""

    def __init__(self, rounds: int) -> None:
        self._rounds = rounds
        self._workers: dict[str, tuple[Any, Connection]] = {}

    def __enter__(self) -> "Arena":
        return self

    def __exit__(self, *_: object) -> None:
        for process, connection in self._workers.values():
            with contextlib.suppress(BrokenPipeError):  # it has failed
                connection.send(None)
            process.join()

    def _ask(self, system: str, request: Any) -> Any:
        if system not in self._workers:
            context = multiprocessing.get_context("spawn")
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs,))
            process.start()
            theirs.close()
            self._workers[system] = process, ours
        connection = self._workers[system][1]
        connection.send(request)
        reply = connection.recv()
        time.sleep(PAUSE_SECONDS)
        return reply

    def launches(self, system: str) -> float:
        """Of the system's last runner. Ask after `compare`: a profiler may slow a process."""
        return self._ask(system, "launches")

    def compare(self, builders: Mapping[str, Callable[[], Runner]]) -> dict[str, Measurement]:
        """Each system's median time for one call."""
        facts = {system: self._ask(system, build) for system, build in builders.items()}
        rounds = [
            {system: self._ask(system, "time") for system in builders} for _ in range(self._rounds)
        ]
        return {
            system: Measurement(
                statistics.median(times[system] for times in rounds), *facts[system]
            )
            for system in builders
        }
