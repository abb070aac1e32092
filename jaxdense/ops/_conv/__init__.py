"""Convolution: its geometry, its algorithms, its three passes and the public functions."""

from .api import conv
from .tuning import conv_workspace_size, find_conv_algorithm

__all__ = ["conv", "conv_workspace_size", "find_conv_algorithm"]
