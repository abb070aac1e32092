"""The algorithms that are JAX's own functions. JAX transposes them for the gradients."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .problem import Problem

# A transform's length, unless the filter needs more. Longer ones leave the cache.
_FFT_TILE = {1: 1024, 2: 64, 3: 16}


def by_xla(problem: Problem, x: Array, w: Array, exact: bool) -> Array:
    windows, spatial = problem.windows, "DHW"[-problem.windows.axes :]
    return jax.lax.conv_general_dilated(
        x,
        w,
        windows.stride,
        windows.padding,
        rhs_dilation=windows.dilation,
        dimension_numbers=(f"N{spatial}C", f"{spatial}IO", f"N{spatial}C"),
        feature_group_count=problem.groups,
        precision="highest" if exact else "default",
    )


def by_fft(problem: Problem, x: Array, w: Array, exact: bool) -> Array:
    """Overlap-save: each tile is one circular correlation, of which the wrapped end is dropped."""
    windows, axes, zero = problem.windows, problem.windows.axes, jnp.zeros((), x.dtype)
    w = jax.lax.pad(w, zero, [*((0, 0, gap - 1) for gap in windows.dilation), (0, 0, 0), (0, 0, 0)])
    lengths, kept = [], []
    for axis, extent in enumerate(windows.extent):
        span = (windows.output[axis] - 1) * windows.stride[axis] + 1
        length = 1 << (min(span + extent - 1, max(_FFT_TILE[axes], 2 * extent)) - 1).bit_length()
        hop = length - extent + 1
        tiles, low = -(-span // hop), windows.padding[axis][0]
        config = [(0, 0, 0)] * x.ndim
        config[1 + 2 * axis] = (low, (tiles - 1) * hop + length - low - windows.input[axis], 0)
        x = jnp.take(
            jax.lax.pad(x, zero, config),
            np.arange(tiles)[:, None] * hop + np.arange(length),
            1 + 2 * axis,
            mode="clip",
        )
        lengths.append(length)
        kept.append(np.divmod(np.arange(windows.output[axis]) * windows.stride[axis], hop))

    # x is now [batch, tiles, length, tiles, length, ..., channels].
    inner = tuple(range(2, 2 * axes + 1, 2))
    of_x = jnp.fft.rfftn(x, lengths, inner)
    of_w = jnp.fft.rfftn(w, lengths, tuple(range(axes))).conj()
    tiled, plain = "aubvcw"[: 2 * axes], "uvw"[:axes]
    spectrum = jnp.einsum(
        f"n{tiled}gi,{plain}igo->n{tiled}go",
        of_x.reshape(*of_x.shape[:-1], problem.groups, w.shape[-2]),
        of_w.reshape(*of_w.shape[:-1], problem.groups, problem.outputs // problem.groups),
        precision="highest" if exact else "default",
    )
    y = jnp.fft.irfftn(spectrum.reshape(*of_x.shape[:-1], problem.outputs), lengths, inner)
    for axis, (tile, within) in enumerate(kept):
        y = y.reshape(*y.shape[: axis + 1], y.shape[axis + 1] * lengths[axis], *y.shape[axis + 3 :])
        y = jnp.take(y, tile * lengths[axis] + within, axis + 1, mode="clip")
    return y
