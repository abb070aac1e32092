"""Convolution: its geometry, its algorithms and its three passes."""
