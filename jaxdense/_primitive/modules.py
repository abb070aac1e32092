"""Loads the native modules and registers their handlers with XLA."""

import functools
import importlib
import os
import re
from pathlib import Path
from types import ModuleType

import jax

from .._base.arguments import one_of
from .threads import chosen_threads, cores_of_quota

# From narrow to wide vectors. A cap admits every set up to its own.
INSTRUCTION_SETS = ("baseline", "neon", "avx2", "avx512")

# The prefix of each module's targets, and the platform that they are registered for.
_TARGETS = {
    "_cpu": ("jaxdense_", "cpu"),
    "_cuda": ("jaxdense_", "CUDA"),
    "_cuda_emulated": ("jaxdense_emulated_", "cpu"),
}


def target_name(module: str, kernel: str) -> str:
    return _TARGETS[module][0] + kernel


def jaxlib_ffi_version() -> tuple[int, int] | None:
    """The version of the FFI that the installed jaxlib speaks, if its headers say."""
    header = Path(jax.ffi.include_dir(), "xla", "ffi", "api", "c_api.h")
    text = header.read_text(encoding="utf-8") if header.exists() else ""
    found = dict(re.findall(r"#define XLA_FFI_API_(MAJOR|MINOR) (\d+)", text))
    return (int(found["MAJOR"]), int(found["MINOR"])) if len(found) == 2 else None


def check_ffi_version(built: tuple[int, int], installed: tuple[int, int] | None) -> None:
    """Refuse a jaxlib that would reject the handlers, or misread them."""
    if installed is None or (built[0] == installed[0] and built[1] <= installed[1]):
        return
    remedy = "Upgrade jax" if built > installed else "Upgrade jaxdense, or install an older jax"
    raise ImportError(
        f"jaxdense was built for version {built[0]}.{built[1]} of XLA's FFI, but jaxlib "
        f"{jax.lib.__version__} has {installed[0]}.{installed[1]}. {remedy}."
    )


@functools.cache
def load(name: str) -> ModuleType | None:
    """The native module of that name with its handlers registered, or None if it was not built."""
    try:
        module = importlib.import_module(f"jaxdense.{name}")
    except ModuleNotFoundError:
        return None
    check_ffi_version(module.ffi_version, jaxlib_ffi_version())
    for kernel, handler in module.handlers.items():
        target = target_name(name, kernel)
        try:
            jax.ffi.register_ffi_target(target, handler, platform=_TARGETS[name][1])
        except jax.errors.JaxRuntimeError as error:  # XLA serves a version for at least a year
            raise ImportError(
                f"jaxlib {jax.lib.__version__} refuses jaxdense's kernels, which were built for "
                "version {}.{} of XLA's FFI. ".format(*module.ffi_version)
                + "Upgrade jaxdense, or install an older jax."
            ) from error
        jax.ffi.register_ffi_target_as_batch_partitionable(target)
    return module


def widest_set(usable: list[str], cap: str) -> str:
    """The last of the instruction sets that are built and can run here, up to the cap."""
    limit = INSTRUCTION_SETS.index(one_of("JAXDENSE_CPU_ISA", cap, INSTRUCTION_SETS))
    if admitted := [name for name in usable if INSTRUCTION_SETS.index(name) <= limit]:
        return admitted[-1]
    cause = f"JAXDENSE_CPU_ISA={cap} forbids" if usable else "this processor lacks"
    raise ImportError(
        f"jaxdense was built for one instruction set, which {cause}. Run `make build`."
    )


def _load_cpu() -> ModuleType:
    module = load("_cpu")
    if module is None:
        raise ImportError(
            "jaxdense's native module is missing: this is a source tree that has not been built. "
            "Run `make build` in it, or `pip install` it and import from another folder."
        )
    cap = os.environ.get("JAXDENSE_CPU_ISA") or INSTRUCTION_SETS[-1]
    module.select_instruction_set(widest_set(module.available_instruction_sets(), cap))
    module.set_threads(chosen_threads(), cores_of_quota())
    return module


cpu = _load_cpu()
# An exported or cached program names its targets without being lowered again.
cuda = load("_cuda")


def ffi_targets() -> tuple[str, ...]:
    """The names of this build's custom calls, which ``jax.export`` must be told to allow.

    Their signatures are private: an exported program needs the release that exported it.
    """
    built = {name: module for name in _TARGETS if (module := load(name))}
    return tuple(sorted({target_name(name, k) for name, m in built.items() for k in m.handlers}))


def cuda_release(version: int) -> str:
    """CUDA numbers its release 12.9 as 12090."""
    return f"{version // 1000}.{version % 1000 // 10}"


def code_in(architectures: str) -> tuple[list[int], list[int]]:
    """The capabilities that have machine code, and those that have PTX, in CMake's notation."""
    found = re.findall(r"(\d+)[af]?(-real|-virtual)?", architectures)
    machine_code = [int(number) for number, only in found if only != "-virtual"]
    return machine_code, [int(number) for number, only in found if only != "-real"]


def why_unusable(
    runtime: int, architectures: str, driver: int, capability: tuple[int, int]
) -> str | None:
    """Why a GPU cannot run the CUDA module."""
    (major, minor), (machine_code, ptx) = capability, code_in(architectures)
    own, gpu = 10 * major + minor, f"the GPU has compute capability {major}.{minor}"
    if major < 8:
        return (
            f"{gpu}, but the kernels need 8.0. Use an Ampere or newer GPU, or set "
            "JAXDENSE_BACKEND=reference"
        )
    needs_ptx = not any(10 * major <= number <= own for number in machine_code)
    if needs_ptx and not any(number <= own for number in ptx):
        return f"{gpu}, but the kernels were built for {architectures}. Install jaxdense again here"
    # Machine code runs on any driver of its major version, but PTX needs one at least as new.
    if driver < (runtime if needs_ptx else runtime // 1000 * 1000):
        built, has = cuda_release(runtime), cuda_release(driver)
        return (
            f"the kernels were built with CUDA {built}, but the driver has CUDA {has}. "
            f"Upgrade the driver, or install jaxdense again with nvcc {has} or older"
        )
    return None


def local_gpus() -> tuple[int, ...]:
    """Their CUDA ordinals. There are none when compiling for a GPU that another machine has."""
    try:
        return tuple(device.local_hardware_id for device in jax.local_devices(backend="cuda"))
    except RuntimeError:
        return ()


@functools.cache
def load_beside_other_gpus() -> None:
    """Loads the general kernels ahead if collectives are possible; see ``ffi/cuda/loading.h``."""
    if cuda and local_gpus() and jax.device_count("cuda") > 1:
        for ordinal in local_gpus():
            cuda.load_general_kernels(ordinal)


@functools.cache
def why_not_native(platform: str) -> str | None:
    """Why the platform has no kernels here, and the remedy; None if it has."""
    if platform == "cpu":
        return None
    if platform != "cuda":
        return f"there are no kernels for the platform {platform!r}"
    if cuda is None:
        return f"there are no CUDA kernels, since {cpu.why_no_cuda}"
    built = cuda.runtime_version, cuda.architectures
    problems = (why_unusable(*built, *cuda.describe_device(i)) for i in local_gpus())
    return next(filter(None, problems), None)
