"""A quick constructor for the pytrees that a jitted step rebuilds on every call."""

from typing import Any


class Record:
    """A base for frozen dataclasses with ``init=False``.

    The constructor that dataclasses generate takes a quarter of a microsecond for each field.
    """

    def __init__(self, **fields: Any) -> None:
        object.__setattr__(self, "__dict__", fields)
