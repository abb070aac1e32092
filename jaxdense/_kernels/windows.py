"""The geometry that convolution and pooling share."""

import dataclasses
import math
import numbers
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from .._base.arguments import as_floating, one_of, static_flag, static_integer
from .._primitive import Shaped

Sizes = tuple[int, ...]
# Kernels find a place within an image in 32 bits.
_MAX_POINTS, _MAX_TAPS = 2**29, 2**24


@dataclasses.dataclass(frozen=True)
class Windows:
    """One entry for each spatial axis."""

    input: Sizes
    output: Sizes
    window: Sizes
    stride: Sizes
    dilation: Sizes
    padding: tuple[tuple[int, int], ...]

    @property
    def axes(self) -> int:
        return len(self.input)

    @property
    def extent(self) -> Sizes:
        return tuple(
            (size - 1) * gap + 1 for size, gap in zip(self.window, self.dilation, strict=True)
        )

    def attributes(self) -> dict[str, int]:
        """For kernels, which always see three axes."""
        fields = vars(self) | {"padding": tuple(low for low, _ in self.padding)}
        return {
            f"{name}{axis}": size
            for name, sizes in fields.items()
            for axis, size in enumerate((int(name != "padding"),) * (3 - self.axes) + sizes)
        }

    def rows_of(self, images: Shaped) -> Sizes:
        return images.shape[: -1 - self.axes]

    def flattened(self, images: Array) -> Array:
        """With one batch axis, where ``vmap`` has added more."""
        return images.reshape(math.prod(self.rows_of(images)), *images.shape[-1 - self.axes :])


def as_images(x: Any, channels_first: bool) -> Array:
    """``[batch, *spatial, channels]``."""
    x = as_floating("x", x)
    if not 3 <= x.ndim <= 5:
        layout = "[batch, channels, *spatial]" if channels_first else "[batch, *spatial, channels]"
        raise ValueError(f"x has shape {x.shape}, expected {layout} with 1 to 3 spatial axes.")
    return jnp.moveaxis(x, 1, -1) if static_flag("channels_first", channels_first) else x


def in_layout(y: Array, channels_first: bool) -> Array:
    return jnp.moveaxis(y, -1, 1) if channels_first else y


def per_axis(name: str, value: Any, axes: int) -> Sizes:
    sizes = value if isinstance(value, Sequence) else (value,) * axes
    if len(sizes) != axes:
        raise ValueError(
            f"{name} is {value!r}, expected one number, or one for each of {axes} axes."
        )
    return tuple(static_integer(name, size) for size in sizes)


def _padding(
    padding: Any, shape: Sizes, extent: Sizes, stride: Sizes
) -> tuple[tuple[int, int], ...]:
    if isinstance(padding, str):
        one_of("padding", padding, ("VALID", "SAME", "SAME_LOWER"))
        needed = (
            max(0, (-(-n // s) - 1) * s + e - n)
            for n, e, s in zip(shape, extent, stride, strict=True)
        )
        halves = [
            (0, 0) if padding == "VALID" else (total // 2, total - total // 2) for total in needed
        ]
        return tuple(
            (high, low) if padding == "SAME_LOWER" else (low, high) for low, high in halves
        )
    return padding_pairs(padding, len(shape))


def padding_pairs(padding: Any, axes: int) -> tuple[tuple[int, int], ...]:
    entries = padding if isinstance(padding, Sequence) else (padding,) * axes
    pairs = [(entry, entry) if isinstance(entry, numbers.Number) else entry for entry in entries]
    if len(pairs) != axes or not all(isinstance(p, Sequence) and len(p) == 2 for p in pairs):
        raise ValueError(
            f"padding is {padding!r}, expected a (low, high) pair for each of {axes} axes."
        )
    return tuple(
        (
            static_integer("padding", low, -_MAX_POINTS),
            static_integer("padding", high, -_MAX_POINTS),
        )
        for low, high in pairs
    )


def windows_over(
    shape: Sizes, window: Sizes, strides: Any, padding: Any, dilation: Any, ceil_mode: bool = False
) -> Windows:
    stride = per_axis("strides", strides, len(shape))
    dilation = per_axis("dilation", dilation, len(shape))
    windows = Windows(shape, (), window, stride, dilation, ())
    padding, output = _padding(padding, shape, windows.extent, stride), []
    for axis, (size, extent, step, (low, high)) in enumerate(
        zip(shape, windows.extent, stride, padding, strict=True)
    ):
        room = size + low + high - extent
        if room < (1 - step if ceil_mode else 0):
            raise ValueError(
                f"the window spans {extent} along spatial axis {axis}, which is larger than the "
                f"padded input's {size + low + high}."
            )
        # As in PyTorch, a last partial window must start inside the input or the low padding.
        partial = ceil_mode and room % step > 0 and (room // step + 1) * step < size + low
        output.append(room // step + 1 + partial)
    padded = math.prod(
        max(n, n + max(low, 0) + max(high, 0))
        for n, (low, high) in zip(shape, padding, strict=True)
    )
    if max(padded, *stride, *dilation) > _MAX_POINTS or math.prod(window) > _MAX_TAPS:
        raise ValueError(
            f"a padded image has {padded} points and a window {math.prod(window)}; the limits are "
            "2**29 (for a stride too) and 2**24."
        )
    return dataclasses.replace(windows, output=tuple(output), padding=padding)
