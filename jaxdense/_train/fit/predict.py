"""`predict`: inference on data as `fit` takes it."""

from typing import Any

import jax
import numpy as np

from ..._base.arguments import static_integer
from ..._base.hosts import to_host
from ..objective import Apply
from .data import PIECE_BYTES, Dataset
from .steps import outputs_of

_MOST_ROWS = 1024
_compiled = jax.jit(outputs_of, static_argnames="apply")


def predict(
    params: Any, x: Any, *, batch_size: int | None = None, apply: Apply | None = None
) -> np.ndarray:
    """`forward` in batches, on whatever `fit` takes, and with the same checks.

    Args:
        x: ``[rows, ...]``. A frame's columns must be in the order that they had in training.
        batch_size: by default 1,024 rows, or fewer if they are large.
        apply: as for `train_step`; it is called with ``training=False``.

    Returns:
        ``[rows, ...]``, on the host.
    """
    data = Dataset("", x)
    if apply is None:
        data.suit_blocks(params)
    data.check_values()
    default = max(1, min(_MOST_ROWS, PIECE_BYTES // data.row_bytes))
    step = default if batch_size is None else static_integer("batch_size", batch_size)
    key, outputs = jax.random.key(0), []
    for first in range(0, max(1, data.rows), step):
        batch = data.take(slice(first, first + step))[0]
        outputs.append(jax.tree.map(to_host, _compiled(params, key, batch, apply)))
    return jax.tree.map(lambda *batches: np.concatenate(batches), *outputs)
