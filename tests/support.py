"""What the suites share: running on every kernel, comparing, and reading compiled programs."""

import contextlib
import importlib
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdense as jd
from jaxdense._primitive import lowering, modules
from jaxdense._selfcheck.samples import SAMPLES, TOLERANCES, largest_error

ROOT = Path(__file__).parent.parent
KEY = jax.random.key(0)
DTYPES = [jnp.dtype(name) for name in TOLERANCES]
every_sample = pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: sample.name)


def require(condition, what):
    """Skip without `what`, except in CI, which must have everything."""
    if not condition:
        (pytest.fail if os.environ.get("JAXDENSE_TEST_EVERYTHING") else pytest.skip)(
            f"needs {what}"
        )


def optional(module):
    require(importlib.util.find_spec(module), module)
    return importlib.import_module(module)


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def assert_close(actual, exact, tolerance="float32", label=""):
    """`tolerance` is a number, or a type whose tolerance applies."""
    limit = tolerance if isinstance(tolerance, float) else TOLERANCES[str(tolerance)]
    error = largest_error(actual, exact)
    assert error <= limit, f"{label} is off by {error:.3g}, more than {limit}"


def assert_same(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for got, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        got, wanted = np.asarray(got), np.asarray(wanted)
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        assert got.tobytes() == wanted.tobytes(), f"{got} differs from {wanted}"


def reference(function, *args):
    with jd.use_backend("reference"), jax.default_device(jax.devices("cpu")[0]):
        return jax.device_get(jax.jit(function)(*jax.device_get(args)))


@contextlib.contextmanager
def as_on_a_gpu():
    """Ops take the plain JAX that they would under "auto" on a GPU."""
    with mock.patch.object(lowering, "_may_take_plain", return_value=True):
        yield


def plainly(function, *args):
    with as_on_a_gpu():
        compiled = jax.jit(lambda *args: function(*args)).lower(*args).compile()
    assert not kernels_in(compiled.as_text())
    return jax.device_get(compiled(*args))


@contextlib.contextmanager
def instruction_set(name):
    before = modules.cpu.selected_instruction_set()
    modules.cpu.select_instruction_set(name)
    try:
        yield
    finally:
        modules.cpu.select_instruction_set(before)


def on_every_kernel(function, *args):
    """The function's results at each instruction set, under emulation, and on a GPU if present."""
    results, jitted, args = {}, jax.jit(function), jax.device_get(args)

    def run(backend, platform):
        with jd.use_backend(backend), jax.default_device(jax.devices(platform)[0]):
            return jax.device_get(jitted(*args))

    for name in modules.cpu.available_instruction_sets():
        with instruction_set(name):
            results[name] = run("native", "cpu")
    if modules.load("_cuda_emulated"):
        results["cuda-emulated"] = run("cuda-emulated", "cpu")
    if jax.default_backend() == "gpu":
        results["cuda"] = run("native", "gpu")
    return results


def assert_kernels_give(expected, function, *args, tolerance="float32"):
    """Every kernel, and the reference too."""
    results = on_every_kernel(function, *args) | {"reference": reference(function, *args)}
    for name, result in results.items():
        assert_close(result, expected, tolerance, name)


def assert_kernels_agree(function, *args, tolerance="float32"):
    expected = reference(function, *args)
    for name, result in on_every_kernel(function, *args).items():
        assert_close(result, expected, tolerance, name)


def compiled_text(function, *args, **jit_options):
    return jax.jit(function, **jit_options).lower(*args).compile().as_text()


def kernels_in(hlo):
    """The handlers that a program calls. A generated kernel goes by "fused_" and its own name."""
    calls = re.findall(r'custom_call_target="jaxdense_(?:emulated_)?(\w+)"(.*)', hlo)
    return [
        "fused_" + re.search(r'entry = "jaxdense_(\w+)"', rest)[1] if name == "generated" else name
        for name, rest in calls
        if name != "idle"
    ]


def has_xla_product(hlo):
    return bool(re.search(r" (dot|convolution)\(|cublas|cudnn|triton_gemm|ynn_fusion", hlo))


def moved_shapes(hlo):
    """The shapes of what the program copies or transposes."""
    found = re.findall(r"= \w+\[([\d,]+)\]\S* (?:copy|transpose)\(", hlo)
    return {tuple(map(int, shape.split(","))) for shape in found}


def python(*arguments, check=True, **environment):
    """Run Python in the project's folder, with XLA's usual flags."""
    inherited = {name: value for name, value in os.environ.items() if name != "XLA_FLAGS"}
    path = os.pathsep.join(filter(None, [str(ROOT), environment.pop("PYTHONPATH", "")]))
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=inherited | {"PYTHONPATH": path} | environment,
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=1500,
    )
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result
