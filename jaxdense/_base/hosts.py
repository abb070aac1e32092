"""Arrays that may span several processes."""

from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils


def spans_processes(array: Any) -> bool:
    return isinstance(array, jax.Array) and not array.is_fully_addressable


def to_host(array: Any) -> np.ndarray:
    """The whole array. If processes hold parts of it, all of them must call this."""
    if spans_processes(array) and not array.is_fully_replicated:
        return multihost_utils.process_allgather(array, tiled=True)
    return np.asarray(array)


def from_first_process(flag: bool) -> bool:
    """Process 0's flag, which makes the others wait for it."""
    return bool(multihost_utils.broadcast_one_to_all(np.int32(flag)))
