"""What CUDA's compilers say about the kernels. None of it needs a GPU."""

import collections
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from jaxdense._primitive import modules

from ..support import ROOT, python, require

pytestmark = pytest.mark.extended


def tool_folder(name):
    """`make test-extended` installs these apart from the environment, where JAX would load them."""
    folder = Path(os.environ.get("JAXDENSE_TOOLS", ""), name)
    require(folder.is_dir() and modules.cuda, f"nvcc, and {name} from `make test-extended`")
    return folder


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_the_machine_code(architecture):
    require(modules.cuda and shutil.which("cuobjdump"), "nvcc and cuobjdump")
    listing = subprocess.check_output(
        ["cuobjdump", "-sass", "-arch", architecture, modules.cuda.__file__], text=True
    )
    found = collections.defaultdict(str)
    for name, code in re.findall(r"Function : (\S+)(.*?)(?=Function : |\Z)", listing, re.DOTALL):
        for part in ("TensorSums", "ExactSumsIf", "MultiplyTiles", "9NormalizeI", "AllSteps"):
            found[part] += code * (part in name)
        found["atomics"] += "".join(re.findall(r" (?:ATOMG?|ATOMS|REDG?)\.\S*", code))
        assert "7ScatterI" in name or not re.search(r" (ATOMG?|ATOMS|REDG?)\.", code)
    for instruction in (
        "HMMA.1688.F32.TF32",
        "HMMA.16816.F32 ",
        "HMMA.16816.F32.BF16",
        "LDSM.16.M88.4",
        "LDSM.16.MT88.4",
    ):
        assert instruction in found["TensorSums"]
    assert "HMMA" in found["AllSteps"]
    assert "FFMA" in found["ExactSumsIf"]
    assert "HMMA" not in found["ExactSumsIf"]
    assert "LDGSTS.E.BYPASS.128" in found["MultiplyTiles"]
    assert re.search(r"LDG?\.E\.128", found["9NormalizeI"])
    assert "SHFL.BFLY" in found["9NormalizeI"]
    # The hash grid's are on 64-bit integers, so their order does not matter.
    assert {bool(re.search(r"\.(ADD|OR)\.64", each)) for each in found["atomics"].split()} == {True}


def test_there_is_ptx_for_newer_gpus():
    require(modules.cuda and shutil.which("cuobjdump"), "nvcc and cuobjdump")
    assert "sm_90.ptx" in subprocess.check_output(
        ["cuobjdump", "-lptx", modules.cuda.__file__], text=True
    )


def test_the_emulators_fragments_are_cutes(tmp_path):
    include = next(tool_folder("cutlass").rglob("cute/layout.hpp")).parent.parent
    source, program = ROOT / "tests/emulator/check_fragments.cu", tmp_path / "check"
    subprocess.run(
        [
            "nvcc",
            "-std=c++17",
            "-arch=sm_80",
            "--expt-relaxed-constexpr",
            "-I",
            include,
            source,
            "-o",
            program,
        ],
        check=True,
    )
    subprocess.run([program], check=True)


def test_xlas_gpu_compiler_takes_the_training_steps():
    python(
        "-m",
        "tests.native.compile_for_gpu",
        PYTHONPATH=str(tool_folder("gpu-compiler")),
        JAX_PLATFORMS="cpu",
        JAXDENSE_BACKEND="native",
    )
