"""The user's choice of back end."""

import os
from contextlib import AbstractContextManager
from typing import Any

import jax

from .._base.arguments import one_of
from . import modules

BACKENDS = ("auto", "native", "reference", "cuda-emulated")

# A user context is part of jit's cache key, so a jitted function retraces when it changes.
_choice = jax.make_user_context(
    default_value=one_of("JAXDENSE_BACKEND", os.environ.get("JAXDENSE_BACKEND") or "auto", BACKENDS)
)


def current_backend() -> str:
    return _choice.value


def use_backend(name: str) -> AbstractContextManager[None]:
    """Choose what runs the ops traced inside a ``with`` block, on this thread.

    The variable ``JAXDENSE_BACKEND``, read at import, sets the default.

    Args:
        name: ``"auto"`` runs the device's native kernel, or the reference with one warning where
            there is none. On a GPU it leaves some single ops to XLA, as `explain` shows.
            ``"native"`` runs the kernels for those too, and raises where there is none.
            ``"reference"`` runs plain ``jax.numpy``. ``"cuda-emulated"`` runs the CUDA kernels on
            the host, in a test build.
    """
    return _choice(one_of("name", name, BACKENDS))


def default_device() -> Any:
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return chosen if hasattr(chosen, "platform") else jax.local_devices(backend=chosen)[0]


def expects_gpu() -> bool:
    """A guess, while tracing, at where the work will run. It may only choose between equal ways."""
    return current_backend() == "cuda-emulated" or default_device().platform == "gpu"


def describe_backend(device: Any = None) -> str:
    """What the current choice runs on a device, in words for a log. By default on JAX's default."""
    device = device or default_device()
    platform = device.platform
    if platform == "gpu":
        platform = "cuda" if "cuda" in device.client.platform_version.lower() else "rocm"
    if current_backend() == "reference":
        return "the jax.numpy reference, as chosen"
    if current_backend() == "cuda-emulated":
        return "CUDA kernels under emulation"
    if reason := modules.why_not_native(platform):
        return f"the jax.numpy reference: {reason}"
    return (
        f"native {modules.cpu.selected_instruction_set() if platform == 'cpu' else 'CUDA'} kernels"
    )
