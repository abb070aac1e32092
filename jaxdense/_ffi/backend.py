"""The user's choice of back end."""

import os
from contextlib import AbstractContextManager

import jax

from .._arguments import one_of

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
            there is none. ``"native"`` raises there instead. ``"reference"`` runs plain
            ``jax.numpy``. ``"cuda-emulated"`` runs the CUDA kernels on the host, in a test build.
    """
    return _choice(one_of("name", name, BACKENDS))
