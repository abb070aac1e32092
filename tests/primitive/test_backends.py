import jax
import numpy as np
import pytest

import jaxdense as jd
from jaxdense._primitive import lowering, modules
from jaxdense._selfcheck import commands as command_line
from jaxdense._selfcheck.samples import SAMPLES

from ..support import (
    assert_close,
    compiled_text,
    kernels_in,
    normal,
    plainly,
    python,
    reference,
    require,
)


def test_a_jitted_function_follows_the_choice():
    softmax = jax.jit(jd.ops.softmax)
    for name, kernels in (("native", ["softmax"]), ("reference", []), ("auto", ["softmax"])):
        with jd.use_backend(name):
            assert kernels_in(compiled_text(softmax, normal(3))) == kernels


_PLAIN = {"product", "combine", "pool", "pool_backward", "lrn", "lrn_backward"}
_ELEMENTWISE = ("dense", "activation", "dropout", "batch_norm")


@pytest.mark.parametrize(
    "sample",
    [each for each in SAMPLES if set(each.kernels) <= _PLAIN or each.name in _ELEMENTWISE],
    ids=lambda sample: sample.name,
)
def test_the_plain_jax_that_a_gpu_takes(sample):
    arrays = sample.arrays(jax.numpy.bfloat16 if len(sample.name) % 2 else np.float32)
    expected = reference(sample.both_passes, *arrays)
    assert_close(plainly(sample.both_passes, *arrays), expected, arrays[0].dtype)


def test_an_unknown_back_end_lists_the_valid_ones():
    with pytest.raises(ValueError, match=r"'gpu'.*'auto', 'native', 'reference', 'cuda-emulated'"):
        jd.use_backend("gpu")


def test_a_platform_without_kernels_warns_once_or_raises():
    def export(width):
        return jax.export.export(jax.jit(jd.ops.softmax), platforms=["tpu"])(normal(width))

    lowering._warn_once.cache_clear()
    with jd.use_backend("auto"), pytest.warns(UserWarning, match="no kernels for.*tpu") as caught:
        programs = [export(width).mlir_module() for width in (3, 4)]
    assert len(caught) == 1
    assert not any("custom_call" in program for program in programs)
    with jd.use_backend("native"), pytest.raises(RuntimeError, match=r"'native'.*tpu"):
        export(5)


@pytest.mark.parametrize(
    ("runtime", "built", "driver", "capability", "reason"),
    [
        (12090, "80-real 90", 12000, (8, 6), None),
        (12090, "80-real 90", 13000, (12, 0), None),
        (12090, "90 100-real", 12080, (10, 3), None),
        (13000, "90-real", 13000, (9, 0), None),
        (13000, "80-real 90", 12080, (9, 0), "nvcc 12.8 or older"),
        (12090, "80-real 90", 12080, (10, 0), "Upgrade the driver"),
        (12090, "80-real 90", 12090, (7, 5), "capability 7.5"),
        (13000, "90-real", 13000, (12, 0), "built for 90-real"),
        (13000, "86 90", 13000, (8, 0), "built for 86 90"),
    ],
)
def test_which_gpus_the_binary_serves(runtime, built, driver, capability, reason):
    found = modules.why_unusable(runtime, built, driver, capability)
    assert found is None if reason is None else reason in found


@pytest.mark.parametrize(
    ("installed", "remedy"), [((0, 0), "Upgrade jax\\."), ((1, 0), "Upgrade jaxdense")]
)
def test_a_jaxlib_that_cannot_work_is_refused(installed, remedy):
    assert modules.jaxlib_ffi_version() is not None
    with pytest.raises(ImportError, match=remedy):
        modules.check_ffi_version((0, 1), installed)


def test_a_jaxlib_that_has_dropped_our_version_is_named(monkeypatch):
    def refuse(*_, **__):
        raise jax.errors.JaxRuntimeError("INVALID_ARGUMENT: the API version is incompatible")

    monkeypatch.setattr(jax.ffi, "register_ffi_target", refuse)
    with pytest.raises(ImportError, match=r"built for version 0\.\d+ .*Upgrade jaxdense"):
        modules.load.__wrapped__("_cpu")


@pytest.mark.extended
def test_this_build_serves_the_gpus_that_it_names(monkeypatch):
    require(modules.cuda, "nvcc")
    first = modules.code_in(modules.cuda.architectures)[0][0]
    monkeypatch.setattr(modules, "local_gpus", lambda: (0,))
    monkeypatch.setattr(modules.cuda, "describe_device", lambda _: (99000, divmod(first, 10)))
    assert modules.why_not_native.__wrapped__("cuda") is None
    monkeypatch.setattr(modules, "cuda", None)
    assert "no CUDA kernels" in modules.why_not_native.__wrapped__("cuda")


def test_the_choice_of_an_instruction_set():
    assert modules.widest_set(["baseline", "avx2"], "avx512") == "avx2"
    assert modules.widest_set(["baseline", "avx2"], "neon") == "baseline"
    with pytest.raises(ImportError, match="JAXDENSE_CPU_ISA=avx2 forbids"):
        modules.widest_set(["avx512"], "avx2")
    with pytest.raises(ImportError, match="this processor lacks"):
        modules.widest_set([], "avx512")


@pytest.mark.extended
def test_info_follows_the_environment():
    def info(**environment):
        return python("-m", "jaxdense", "info", check=False, **environment)

    assert (
        "runs native baseline kernels"
        in info(JAXDENSE_CPU_ISA="baseline", JAXDENSE_BACKEND="auto").stdout
    )
    assert "reference, as chosen" in info(JAXDENSE_BACKEND="reference").stdout
    assert "JAXDENSE_CPU_ISA is 'sse'" in info(JAXDENSE_CPU_ISA="sse").stderr


@pytest.mark.parametrize(("offset", "status"), [(0, 0), (1e-3, 1)])
def test_check_reports_a_mismatch(monkeypatch, capsys, offset, status):
    def trial(x):
        return jd.ops.softmax(x) + offset * (command_line.current_backend() != "reference")

    monkeypatch.setattr(
        command_line, "_trials", lambda: [("softmax float32", trial, [np.ones(3, np.float32)])]
    )
    assert command_line.main(["check"]) == status
    assert ("MISMATCH: softmax" in capsys.readouterr().out) == bool(status)
