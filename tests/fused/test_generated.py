"""How kernels are generated, stored and handed to XLA."""

import functools
import itertools
import os
import re
import shutil
import subprocess
import sys
import types

import jax
import numpy as np
import pytest

import jaxdense as jd
from benchmarks.with_jax import jaxdense_state
from benchmarks.workloads import GPU_WORKLOADS
from jaxdense._kernels.fused import call, compiler, gpu, nvrtc
from jaxdense._primitive import modules
from jaxdense._train.gpu_step import TrainStep

from ..recording import calls_of
from ..support import (
    KEY,
    as_on_a_gpu,
    assert_close,
    assert_same,
    compiled_text,
    kernels_in,
    moved_shapes,
    reference,
    require,
)
from .support import A100, H100, RTX_5090, Case, both_passes, fused

ONE_LAYER = Case(4, (8, 8))


@pytest.mark.usefixtures("layer_by_layer")
def test_the_handler_refuses_buffers_that_its_kernel_was_not_compiled_for():
    good, _idle = calls_of([(jd.forward, (ONE_LAYER.blocks(), ONE_LAYER.batch()[0]))])
    operands = [np.ones(*spec) for spec in good.shapes]
    assert np.array_equal(good.run(operands)[0], np.full((4, 8), 9))
    for position, operand in enumerate(operands):
        for bad, problem in (
            (operand[:-1], "elements"),
            (operand.astype(np.float16), "element type"),
        ):
            with pytest.raises(
                jax.errors.JaxRuntimeError, match=f"'{good.names[position]}' has .*{problem}"
            ):
                good.run([*operands[:position], bad, *operands[position + 1 :]])


@pytest.mark.usefixtures("layer_by_layer")
def test_a_loop_of_one_short_forward_has_enough_calls_for_a_graph():
    def roll_out(blocks, x):
        return jax.lax.scan(lambda x, _: (jd.forward(blocks, x),) * 2, x, length=3)[1]

    args = ONE_LAYER.blocks(), ONE_LAYER.batch()[0]
    calls = re.findall(r'target="jaxdense_(?:emulated_)?(\w+)"', compiled_text(roll_out, *args))
    assert sorted(calls) == ["generated", "idle", "idle", "idle"]
    assert_close(fused(roll_out, *args)[0], reference(roll_out, *args), ONE_LAYER.tolerance)
    assert "idle" not in jd.explain(roll_out, *args)


def test_an_exported_program_has_no_code_for_one_gpu():
    checks = [jax.export.DisabledSafetyCheck.custom_call(name) for name in jd.ffi_targets()]
    export = jax.export.export(jax.jit(jd.forward), disabled_checks=checks)
    text = export(ONE_LAYER.blocks(), ONE_LAYER.batch()[0]).mlir_module()
    assert re.findall(r"custom_call @jaxdense_(?:emulated_)?(\w+)", text) == ["product"]


def test_the_cache_is_reused_mended_and_optional(tmp_path, monkeypatch):
    compiled = []

    def compile_(source, options):
        compiled.append(source)
        return source.encode(), ""

    build = compiler.ForGpu(types.SimpleNamespace(version=(12, 9), compile=compile_), "sm_80").build
    monkeypatch.setenv("JAXDENSE_CACHE_DIR", str(tmp_path / "new"))
    assert [build("a"), build("a")] == [b"a", b"a"]
    assert compiled == ["a"]
    (stored,) = (tmp_path / "new").iterdir()
    stored.write_bytes(b"b" + stored.read_bytes()[1:])
    assert [build("a"), build("a")] == [b"a", b"a"]
    assert compiled == ["a", "a"]
    monkeypatch.setenv("JAXDENSE_CACHE_DIR", str(stored / "below a file"))
    assert build("a") == b"a"


def test_a_missing_compiler_is_named_with_its_remedy(monkeypatch):
    module = types.SimpleNamespace(describe_device=lambda ordinal: (12080, (9, 0)))
    monkeypatch.setattr(modules, "cuda", module)
    monkeypatch.setattr(
        jax, "local_devices", lambda backend: [types.SimpleNamespace(local_hardware_id=0)]
    )
    monkeypatch.setattr(nvrtc, "find", lambda *_: None)
    with pytest.warns(UserWarning, match=r"slower general kernels: no NVRTC.*jax\[cuda12\]"):
        assert gpu._local.__wrapped__() is None


@pytest.mark.hardware
def test_the_general_kernels_load_ahead_and_still_run():
    assert modules.cuda.load_general_kernels(modules.local_gpus()[0]) > 50
    assert np.array_equal(jd.ops.matmul(np.ones((70, 90)), np.ones((90, 3))), np.full((70, 3), 90))


@pytest.fixture
def library(monkeypatch):
    monkeypatch.setattr(
        sys, "path", [*sys.path, os.path.join(os.environ.get("JAXDENSE_TOOLS", ""), "nvrtc")]
    )
    found = nvrtc.find(12, 120)
    require(found, "NVRTC from `make test-extended`")
    return found


def sources_of(workload, device, monkeypatch):
    """The kernels of a step on an absent device, by their names."""
    sources = {}

    def record(_, source):
        sources[source] = re.search(r"ENTRY\(jaxdense_(\w+)", source)[1]

    def traced(x, targets):
        state = jaxdense_state(workload, KEY)
        caller = call.Caller(gpu.Target(device, None, ()), 1)
        given = {"labels" if targets.ndim == 1 else "targets": targets}
        TrainStep(jd.Loss(workload.loss), None).on_gpu(caller, state, (None,), x, given)

    monkeypatch.setattr(compiler, "start", record)
    jax.eval_shape(traced, *workload.batch())
    return sources


@pytest.mark.extended
@pytest.mark.parametrize(
    ("architecture", "device", "name", "instructions"),
    [
        ("sm_90a", H100, "tabular", ["HGMMA.64x64x16.F32.BF16", "STAS", "UTMALDG.3D"]),
        ("sm_90a", H100, "large", ["HGMMA.64x256x16.F32.BF16"]),
        ("sm_90a", H100, "wide", ["HGMMA.64x64x8.F32.TF32", "HMMA.1688.F32.TF32"]),
        ("sm_90a", H100, "field", ["HMMA.1688.F32.TF32", "LDS.128"]),
        ("sm_90a", H100, "field-large", ["HGMMA.64x64x16.F32", "STSM.16.M88.4"]),
        ("sm_80", A100, "policy", ["HMMA.1688.F32.TF32", "LDGSTS.E.BYPASS.128"]),
        ("sm_120", RTX_5090, "policy", ["HMMA.1688.F32.TF32", "STAS"]),
    ],
)
def test_the_machine_code(tmp_path, monkeypatch, library, architecture, device, name, instructions):
    require(shutil.which("nvdisasm"), "nvdisasm")
    (workload,) = (each for each in GPU_WORKLOADS if each.name == name)
    listing, options = "", [*compiler.ForGpu(library, architecture).options(), "-Xptxas=-v"]
    for source, kernel in sources_of(workload, device, monkeypatch).items():
        code, log = library.compile(source, options)
        assert "serialized" not in log
        # The update holds its parameters in registers beside the product's, and spills a few.
        assert kernel == "update" or " 0 bytes spill stores" in log
        (tmp_path / "kernel").write_bytes(code)
        listing += subprocess.check_output(["nvdisasm", "-c", tmp_path / "kernel"], text=True)
    for instruction in instructions:
        assert instruction in listing
    assert not re.search(r" (ATOMG?|ATOMS|REDG?)\.", listing)


@pytest.mark.extended
@pytest.mark.parametrize(("architecture", "device"), [("sm_90a", H100), ("sm_80", A100)])
@pytest.mark.parametrize(
    "shape", [(40_000, 103), (2048, 2049), (510, 8705), (1261, 5521), (64, 150_001)]
)
def test_a_norm_has_no_object_in_local_memory(monkeypatch, library, architecture, device, shape):
    """A team that the compiler cannot take apart into registers makes its kernel twice as slow."""
    logs, options = {}, [*compiler.ForGpu(library, architecture).options(), "-Xptxas=-v"]

    class Recorder:
        def build(self, source):
            code, logs[source] = library.compile(source, options)
            return code

    target = gpu.Target(device, Recorder(), ())
    monkeypatch.setattr(call, "target_at", lambda _: target)
    x, scale = jax.ShapeDtypeStruct(shape, "bfloat16"), jax.ShapeDtypeStruct(shape[1:], "float32")
    with as_on_a_gpu():
        jax.jit(both_passes(jd.ops.layer_norm)).lower([x, scale, scale], x)
    assert len(logs) >= 2
    for log in logs.values():
        frame, spills = re.search(r"(\d+) bytes stack frame, (\d+) bytes spill", log).groups()
        assert int(frame) < int(spills) + 8  # a frame is rounded up


@pytest.mark.hardware
@pytest.mark.parametrize(
    "workload", [*GPU_WORKLOADS[:5], *GPU_WORKLOADS[6:8]], ids=lambda workload: workload.name
)
def test_scanned_steps_copy_no_weight_and_repeat_to_the_bit(workload):
    def steps(state, *batch):
        one = functools.partial(jd.train_step, loss=workload.loss)
        return jax.lax.scan(lambda state, _: one(state, *batch), state, length=30)

    with jax.default_device(jax.devices("cpu")[0]):
        args = (
            jax.device_get(jax.jit(functools.partial(jaxdense_state, workload))(KEY)),
            *workload.batch(),
        )
    compiled = jax.jit(steps, donate_argnums=0).lower(*args).compile()
    hlo = compiled.as_text()
    assert kernels_in(hlo).count("fused_update") == 1
    assert not {shape[-2:] for shape in moved_shapes(hlo)} & set(itertools.pairwise(workload.sizes))
    first = jax.device_get(compiled(*args))
    assert first[1][-1] < first[1][0]
    for _ in range(3):
        assert_same(jax.device_get(compiled(*args)), first)
