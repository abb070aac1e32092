"""Notes which weight gradients are bare products, so that the optimiser can form them itself."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator

import jax
from jax import Array


@dataclasses.dataclass(frozen=True)
class Factors:
    """A weight gradient, with the two arrays whose product it is."""

    gradient: Array
    a: Array
    b: Array
    exact: bool


_recorded: contextvars.ContextVar[dict[int, Factors] | None] = contextvars.ContextVar(
    "jaxdense_factors", default=None
)


@contextlib.contextmanager
def recording_factors() -> Iterator[dict[int, Factors]]:
    """Collect the weight gradients that are traced inside, by their ``id``.

    If differentiation returns one of these very objects, nothing was added to it on the way. Its
    factors can then go to the optimiser in its place, and the product itself is dead code.
    """
    recorded: dict[int, Factors] = {}
    token = _recorded.set(recorded)
    try:
        yield recorded
    finally:
        _recorded.reset(token)


def record(factors: Factors) -> None:
    recorded = _recorded.get()
    if recorded is not None and isinstance(factors.gradient, jax.core.Tracer):
        recorded[id(factors.gradient)] = factors
