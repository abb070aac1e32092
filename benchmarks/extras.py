"""Conveniences beside what they wrap: the choice of convolution, fit, and checkpoints."""

import dataclasses
import functools
import multiprocessing
import os
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.flax

import jaxdense as jd

from .harness import Runner
from .with_jax import blocks_of, jaxdense_state, optax_training, runner_of
from .workloads import EPOCH_ROWS, Workload

_EPOCH_STEPS = 200


def epoch_of(workload: Workload) -> tuple[jd.TrainState, list[np.ndarray]]:
    state = jaxdense_state(workload, jax.random.key(0))
    return state, [np.tile(array, (_EPOCH_STEPS, 1)) for array in workload.batch()]


def by_fit(workload: Workload) -> Runner:
    state, data = epoch_of(workload)
    options: dict[str, Any] = {
        "loss": workload.loss,
        "batch_size": workload.rows,
        "progress": False,
    }
    return Runner(lambda: jd.fit(state, *data, epochs=1, **options)[0], jax.block_until_ready)


def by_hand(workload: Workload) -> Runner:
    state, (x, targets) = epoch_of(workload)
    step = jax.jit(functools.partial(jd.train_step, loss=workload.loss), donate_argnums=0)

    def epoch() -> jd.TrainState:
        nonlocal state
        for rows in np.random.default_rng(0).permutation(len(x)).reshape(_EPOCH_STEPS, -1):
            state, _ = step(state, x[rows], targets[rows])
        return state

    return Runner(epoch, jax.block_until_ready)


def _whole_data(workload: Workload) -> tuple[np.ndarray, np.ndarray]:
    return dataclasses.replace(workload, rows=EPOCH_ROWS).batch()


def epochs_by_fit(workload: Workload, on_device: bool = False) -> Runner:
    state, data = jaxdense_state(workload, jax.random.key(0)), _whole_data(workload)
    data = jax.device_put(data) if on_device else data
    options: dict[str, Any] = {
        "loss": workload.loss,
        "batch_size": workload.rows,
        "epochs": workload.epochs,
    }
    return Runner(
        lambda: jd.fit(state, *data, progress=False, **options)[0],
        jax.block_until_ready,
        repeats=workload.epochs,
    )


def epochs_by_fit_on_device(workload: Workload) -> Runner:
    return epochs_by_fit(workload, on_device=True)


def epochs_by_optax(workload: Workload) -> Runner:
    """One scan for an epoch, shuffled on the device, where the data already is."""
    init, step = optax_training(workload)

    def epoch(state: Any, x: jax.Array, targets: jax.Array) -> Any:
        order = jax.random.permutation(jax.random.fold_in(*state[-2:]), len(x))
        batches = order.reshape(-1, workload.rows)
        unroll = 4 if jax.default_backend() == "gpu" else 1  # as in fit; Optax gains from it too
        return jax.lax.scan(
            lambda state, rows: step(state, x[rows], targets[rows]), state, batches, unroll=unroll
        )

    return runner_of(epoch, init(jax.random.key(0)), *_whole_data(workload), carries=True)


def round_trip(ours: bool, workload: Workload) -> Runner:
    """A save that reaches the disk, and a load into JAX arrays."""
    blocks, folder = blocks_of(workload, jax.random.key(0)), tempfile.TemporaryDirectory()

    def run() -> Any:
        path = Path(folder.name, "model.safetensors")
        if ours:
            jd.save(path, blocks)
            return jd.load(path)
        safetensors.flax.save_file({str(i): a for i, a in enumerate(jax.tree.leaves(blocks))}, path)
        with path.open("rb") as file:
            os.fsync(file.fileno())
        return safetensors.flax.load_file(path)

    return Runner(run, jax.block_until_ready)


def memory_of_process(name: str) -> int:
    """In bytes: "VmRSS" now, or "VmHWM" at its peak."""
    return 1024 * int(Path("/proc/self/status").read_text().partition(f"{name}:")[2].split()[0])


def _growth_by_loading(path: Path) -> int:
    jax.block_until_ready(jd.load_state(path.with_name("small"), jd.Adam(1e-3)))  # JAX's own start
    before = memory_of_process("VmRSS")
    jax.block_until_ready(jd.load_state(path, jd.Adam(1e-3)))
    return memory_of_process("VmHWM") - before


def _save_states(path: Path, workload: Workload) -> None:
    small = dataclasses.replace(workload, sizes=(2,) * len(workload.sizes))
    for where, each in ((path.with_name("small"), small), (path, workload)):
        jd.save(where, jaxdense_state(each, jax.random.key(0)))


def memory_to_load(workload: Workload) -> tuple[int, int]:
    """The bytes of a state's file, and by how many `load_state` raises a new process's peak."""
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, context.Pool(1, maxtasksperchild=1) as pool:
        pool.apply(_save_states, (path := Path(folder, "state"), workload))
        return path.stat().st_size, pool.apply(_growth_by_loading, (path,))
