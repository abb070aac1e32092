"""Chooses the CUDA compiler and the architectures for this machine. It needs no package."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

# PyPI has the compiler only from CUDA 13 on. Its parts must be of one release.
FROM_PYPI = [
    f"nvidia-{part}==13.0.*"
    for part in ("cuda-nvcc", "cuda-crt", "cuda-cccl", "cuda-runtime", "nvvm")
]
# Machine code for Ampere and Ada, Hopper and Blackwell, and PTX for the driver of anything newer.
EVERY_ARCHITECTURE = ("80-real", "90", "100-real", "120-real")
_FIRST_DRIVER_OF_CUDA_13 = 580


class Machine(NamedTuple):
    families: list[int]  # of its GPUs from Ampere on: 80 for the capabilities 8.x
    cuda: int  # the newest major version that its driver serves


class Choice(NamedTuple):
    nvcc: str = ""
    architectures: str = ""  # as CMake lists them
    why_none: str = ""


def _output(*command: str) -> str:
    if not shutil.which(command[0]):
        return ""
    return subprocess.run(command, capture_output=True, text=True).stdout


def machine() -> Machine:
    query = _output("nvidia-smi", "--query-gpu=compute_cap,driver_version", "--format=csv,noheader")
    gpus = [tuple(map(int, gpu)) for gpu in re.findall(r"^(\d+)\.\d, (\d+)", query, re.MULTILINE)]
    is_old = any(driver < _FIRST_DRIVER_OF_CUDA_13 for _, driver in gpus)
    return Machine(sorted({10 * major for major, _ in gpus if major >= 8}), 12 if is_old else 13)


def _major_of(nvcc: str) -> int:
    release = re.search(r"release (\d+)\.", _output(nvcc, "--version"))
    return int(release[1]) if release else 0


def _architectures(nvcc: str, families: list[int]) -> list[str]:
    known = {int(n) for n in re.findall(r"compute_(\d+)", _output(nvcc, "--list-gpu-arch"))}
    if not families:
        return [name for name in EVERY_ARCHITECTURE if int(name.split("-")[0]) in known]
    return sorted({f"{family}-real" if family in known else "90-virtual" for family in families})


def choose(is_forced: bool = False, nvcc: str = "", architectures: str = "") -> Choice:
    """For the GPUs that are present, unless it `is_forced` or the architectures are named."""
    architectures = architectures or os.environ.get("CUDAARCHS", "")
    here = Machine([], 99) if is_forced or architectures else machine()
    if not (is_forced or architectures or here.families):
        return Choice(
            why_none="the build found no NVIDIA GPU from Ampere on. Install jaxdense again beside "
            "one, or name it, as with CUDAARCHS=90"
        )
    own = nvcc or os.environ.get("CUDACXX") or shutil.which("nvcc") or ""
    installed = (Path(folder, "nvidia/cu13/bin/nvcc") for folder in sys.path)
    for each in (own, *(str(path) for path in installed if path.exists())):
        if 12 <= _major_of(each) <= here.cuda:
            return Choice(each, architectures or ";".join(_architectures(each, here.families)))
    found = f"only nvcc {_major_of(own)}" if _major_of(own) else "no nvcc"
    needed = "12, which is all that the driver serves," if here.cuda == 12 else "12 or newer"
    return Choice(
        why_none=f"the build found {found}. Put that of CUDA {needed} on the PATH, and install "
        "jaxdense again"
    )


def requirements() -> list[str]:
    """The compiler from PyPI, if a GPU would go without kernels and its driver can run these."""
    here = machine()
    return FROM_PYPI if here.families and here.cuda >= 13 and not choose().nvcc else []


def main(command: str, *arguments: str) -> None:
    if command == "cmake":
        wanted, *given = arguments
        print(*choose(wanted != "AUTO", *given), sep="\n")
    elif command == "requirements":
        print(*requirements(), sep="\n")
    elif (here := machine()).families:
        print(f"[cuda{here.cuda}]")


if __name__ == "__main__":
    main(*sys.argv[1:])
