"""`fit` on data that it must read as it goes."""

import functools
import multiprocessing
import tempfile
from pathlib import Path

import h5py
import jax
import numpy as np

import jaxdense as jd

from .extras import epoch_of, memory_of_process
from .harness import Runner
from .workloads import Workload

_COLUMNS = 1000


def over_loader(by_fit: bool, workload: Workload) -> Runner:
    import torch

    torch.set_num_threads(1)  # its idle threads would spin beside XLA's
    state, data = epoch_of(workload)
    dataset = torch.utils.data.TensorDataset(*map(torch.from_numpy, data))
    loader = torch.utils.data.DataLoader(dataset, workload.rows, shuffle=True)
    step = jax.jit(functools.partial(jd.train_step, loss=workload.loss), donate_argnums=0)

    def epoch() -> jd.TrainState:
        nonlocal state
        if by_fit:
            return jd.fit(state, loader, loss=workload.loss, epochs=1, progress=False)[0]
        for x, targets in loader:
            state, _ = step(state, x.numpy(), targets.numpy())
        return state

    return Runner(epoch, jax.block_until_ready)


def _peak_of_fit(path: Path) -> int:
    state = jd.init_state(jd.mlp(jax.random.key(0), [_COLUMNS, 64, 1]), jd.Adam(1e-3))
    with h5py.File(path) as file:
        jd.fit(state, file["x"], file["y"], loss="mse", epochs=1, batch_size=100, progress=False)
    return memory_of_process("VmHWM")


def peak_over_file(megabytes: int) -> int:
    """The most memory that a new process holds while it trains for an epoch, in bytes."""
    piece = np.random.default_rng(0).random((250, _COLUMNS), np.float32)  # a megabyte
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, context.Pool(1) as pool:
        with h5py.File(path := Path(folder, "data.h5"), "w") as file:
            x = file.create_dataset("x", (megabytes * len(piece), _COLUMNS), np.float32)
            for first in range(0, len(x), len(piece)):
                x[first : first + len(piece)] = piece
            file["y"] = np.tile(piece[:, 0], megabytes)
        return pool.apply(_peak_of_fit, (path,))
