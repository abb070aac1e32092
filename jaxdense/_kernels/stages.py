"""What a layer of a chain is made of. It lists its stages, and `layers.fuse` does the rest.

A field that stands for an array holds one of the layer's leaves, as it is, or None.
"""

from typing import Any, NamedTuple


class Cast(NamedTuple):
    """The stages that follow compute in this type."""

    dtype: Any


class Product(NamedTuple):
    """``x @ w + bias``."""

    w: Any
    bias: Any = None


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
    negative_slope: float = 0.0


class Dropout(NamedTuple):
    rate: float


Stage = Cast | Product | Norm | Activation | Dropout
