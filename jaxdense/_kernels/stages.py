"""What a layer of a chain is made of. It lists its stages, and `layers.fuse` does the rest.

A field that stands for an array holds one of the layer's leaves, as it is, or None.
"""

from collections.abc import Callable
from typing import Any, NamedTuple


class Cast(NamedTuple):
    """The stages that follow compute in this type."""

    dtype: Any


class Product(NamedTuple):
    """``x @ w + bias``. If it `is_side`, that waits for a `Gate`, and x goes on as it is."""

    w: Any
    bias: Any = None
    is_side: bool = False


class Gate(NamedTuple):
    """Multiplies x by the side that waits."""


class Keep(NamedTuple):
    """Opens a residual: x is kept for the matching `Add`. Residuals may nest."""


class Add(NamedTuple):
    """Closes the innermost residual."""


class Function(NamedTuple):
    """``function(x)``, or ``function(x, table)``, which no kernel of a layer can hold."""

    function: Callable[..., Any]
    dtype: Any  # of its result. None stands for the arithmetic type of x
    features: int | None = None  # of its result, unless they are those of x
    table: Any = None


class Norm(NamedTuple):
    """``norm(x) * norm_w + norm_b``, where `kind` is "rms", "layer" or "batch".

    BatchNorm divides by the running `mean` and `var`. With a `momentum` it takes the batch's own
    statistics instead, and moves the running ones toward them.
    """

    kind: str
    eps: float
    norm_w: Any = None
    norm_b: Any = None
    mean: Any = None
    var: Any = None
    momentum: float | None = None


class Activation(NamedTuple):
    kind: str
    coefficient: float = 0.0


class Dropout(NamedTuple):
    rate: float


Stage = Cast | Product | Gate | Keep | Add | Function | Norm | Activation | Dropout
