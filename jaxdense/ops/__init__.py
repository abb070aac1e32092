"""Single ops, each with native forward and backward kernels.

Features are the last axis, behind any number of leading axes. A result has the type of ``x``, and
sums are kept in float32 (float64 for float64).
"""

from ._batch_norm import batch_norm
from ._combine import add, cast, fill
from ._conv import conv
from ._conv_transpose import conv_transpose
from ._conv_tuning import conv_workspace_size, find_conv_algorithm
from ._lrn import lrn
from ._normalize import activation, add_layer_norm, add_rms_norm, dropout, layer_norm, rms_norm
from ._pool import avg_pool, max_pool
from ._product import dense, matmul
from ._softmax import log_softmax, softmax

__all__ = [
    "activation",
    "add",
    "add_layer_norm",
    "add_rms_norm",
    "avg_pool",
    "batch_norm",
    "cast",
    "conv",
    "conv_transpose",
    "conv_workspace_size",
    "dense",
    "dropout",
    "fill",
    "find_conv_algorithm",
    "layer_norm",
    "log_softmax",
    "lrn",
    "matmul",
    "max_pool",
    "rms_norm",
    "softmax",
]
