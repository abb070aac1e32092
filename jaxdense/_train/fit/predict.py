"""`predict`: inference on data as `fit` takes it."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from ..._base.arguments import static_integer
from ..._base.hosts import to_host
from ..objective import Apply
from .data import Dataset
from .steps import outputs_of
from .stream import is_stream


def _datasets(x: Any) -> Iterator[Dataset]:
    if not is_stream(x):
        yield Dataset("", x)
        return
    first = None
    for number, batch in enumerate(x):
        data = Dataset(f"batch {number}'s ", batch[0] if isinstance(batch, tuple | list) else batch)
        data.arrange_as(first := first or data)
        yield data


def predict(
    params: Any, x: Any, *, batch_size: int | None = None, apply: Apply | None = None
) -> np.ndarray:
    """`forward` in batches, on whatever `fit` takes, and with the same checks.

    Args:
        x: ``[rows, ...]``, or an iterable of batches, which may be without targets. A frame's
            columns must be in the order that they had in training.
        batch_size: by default 1,024 rows, or fewer if they are large.
        apply: as for `train_step`; it is called with ``training=False``.

    Returns:
        ``[rows, ...]``, on the host.
    """
    step = None if batch_size is None else static_integer("batch_size", batch_size)
    key, outputs = jax.random.key(0), []
    for data in _datasets(x):
        if apply is None:
            data.suit_blocks(params)
        data.check_values()
        rows = step or data.usual_batch_size
        for first in range(0, max(1, data.rows), rows):
            batch = data.take(slice(first, first + rows))[0]
            outputs.append(jax.tree.map(to_host, outputs_of(params, key, batch, apply)))
    if not outputs:
        raise ValueError("x has no batches, but predict needs at least one.")
    return jax.tree.map(lambda *batches: np.concatenate(batches), *outputs)
