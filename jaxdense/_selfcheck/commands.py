"""``info`` says what was built and what each device will run; ``check`` tests every op on them."""

import argparse
import functools
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

import jaxdense as jd

from .._primitive import current_backend, modules
from .samples import SAMPLES, TOLERANCES, largest_error


def _devices() -> list[Any]:
    return list(dict.fromkeys([*jax.local_devices(), *jax.local_devices(backend="cpu")]))


def info() -> int:
    cuda = f"none, since {modules.cpu.why_no_cuda}"
    if modules.cuda is not None:
        machine_code, ptx = modules.code_in(modules.cuda.architectures)
        code = [*(f"sm_{n}" for n in machine_code), *(f"PTX from {n / 10} on" for n in ptx)]
        cuda = f"{', '.join(code)}; CUDA {modules.cuda_release(modules.cuda.runtime_version)}"
    print(f"jaxdense {jd.__version__} on jax {jax.__version__}")
    print(f"CPU kernels:   {', '.join(modules.cpu.available_instruction_sets())}")
    print(f"CUDA kernels:  {cuda}")
    print(f"CUDA emulator: {'built' if modules.load('_cuda_emulated') else 'not built'}")
    print(f"back end:      {current_backend()}")
    for device in _devices():
        print(f"{device} ({device.device_kind}) runs {jd.describe_backend(device)}")
    return 0


def _train(width: int, x: Any, w: Any, clip_norm: float | None = None) -> Any:
    """One step, which reaches the kernels that no single op does."""
    first, *rest = jd.mlp(
        jax.random.key(0),
        [*w.shape, width, 3],
        norm="layer",
        dtype=x.dtype,
        init=jax.nn.initializers.normal(0.1),
        activation="silu",
    )
    state = jd.init_state(
        [first.replace(w=w), *rest],
        jd.SGD(1.0, momentum=0.9),
        clip_norm=clip_norm,
        loss_scale=None if clip_norm is None else 4,
    )
    state, value = jd.train_step(state, x, np.ones((len(x), 3)), loss="mse")
    return value, [block.w for block in state.params]


def _trials() -> Iterator[tuple[str, Callable[..., Any], list[np.ndarray]]]:
    for dtype in ("float32", "float16", "bfloat16"):
        for sample in SAMPLES:
            yield (
                f"{sample.name} {dtype}",
                sample.both_passes,
                sample.arrays(jax.numpy.dtype(dtype), 37, 72),
            )
    arrays = SAMPLES[0].arrays(np.float32, 37, 72)
    for name, width, clip_norm in (
        ("narrow", 16, None),
        ("wide", 4100, None),
        ("clipped", 16, 1.0),
    ):
        yield (
            f"train_step-{name} float32",
            functools.partial(_train, width, clip_norm=clip_norm),
            arrays,
        )


def _errors(backend: str, function: Callable[..., Any], arrays: list[np.ndarray]) -> list[float]:
    """For each device."""
    with jd.use_backend("reference"), jax.default_device(jax.local_devices(backend="cpu")[0]):
        # In float32, so that one compilation serves all three types.
        exact = jax.jit(function)(*(array.astype(np.float32) for array in arrays))
    errors = []
    with jd.use_backend(backend), jax.default_matmul_precision("highest"):
        for device in _devices():
            with jax.default_device(device):
                errors.append(largest_error(jax.jit(function)(*arrays), exact))
    return errors


def check() -> int:
    names, functions, arguments = zip(*_trials(), strict=True)
    failures, count = 0, len(names) * len(_devices())
    with ThreadPoolExecutor(os.cpu_count()) as pool:  # nearly all of the time goes to compiling
        results = pool.map(functools.partial(_errors, current_backend()), functions, arguments)
        for name, errors in zip(names, results, strict=True):
            for device, error in zip(_devices(), errors, strict=True):
                if error > TOLERANCES[name.split()[-1]]:
                    failures += 1
                    print(f"MISMATCH: {name} on {device} is off by {error:.2g}")
    for device in _devices():
        print(f"{device} ran {jd.describe_backend(device)}")
    print(f"{count - failures} of {count} checks agree with the reference")
    return 1 if failures else 0


def main(arguments: list[str] | None = None) -> int:
    commands = {"info": info, "check": check}
    parser = argparse.ArgumentParser(prog="python -m jaxdense", description=__doc__)
    parser.add_argument("command", choices=commands)
    return commands[parser.parse_args(arguments).command]()
