"""A quick constructor for the pytrees that a jitted step rebuilds on every call."""

from typing import Any, ClassVar


class Record:
    """A base for frozen dataclasses with ``init=False``.

    The constructor that dataclasses generate takes a quarter of a microsecond for each field.
    """

    _remedy: ClassVar[str] = ""  # for a user who calls it
    __match_args__: ClassVar[tuple[str, ...]]  # a dataclass's fields

    def __init__(self, *unnamed: Any, **fields: Any) -> None:
        if unnamed or len(fields) != len(self.__match_args__):
            raise TypeError(f"{type(self).__name__} cannot be made directly. {self._remedy}")
        object.__setattr__(self, "__dict__", fields)
