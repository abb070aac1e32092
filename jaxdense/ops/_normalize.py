"""Residual, norm, activation and dropout in one pass, and the public ops that are parts of it."""

import dataclasses
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from .._arguments import (
    arithmetic_type,
    as_floating,
    as_rows,
    per_feature,
    static_number,
)
from .._ffi import Arrays, Op, Site, Spec, like
from .._ffi.derivatives import pull_back
from . import _mask
from ._activations import activate, as_activation
from ._parts import row_parts

_COLUMN_OPERANDS = ("shift", "scale", "bias", "mean", "var")


def rounded(x: Array, dtype: Any) -> Array:
    """``x.astype(dtype)``, in a form whose rounding XLA may not optimise away."""
    if jnp.finfo(dtype).bits == 16:
        x = jax.lax.reduce_precision(x, jnp.finfo(x.dtype).nexp, jnp.finfo(dtype).nmant)
    return x.astype(dtype)


@dataclasses.dataclass(frozen=True)
class Normalize(Op):
    """``y = dropout(activation(norm(x + residual + shift) * scale + bias))``; any part may go.

    The norm "columns" uses the operands `mean` and `var`.
    """

    norm: str = "none"
    eps: float = 0.0
    activation: str = "identity"
    negative_slope: float = 0.0
    dropout: float = 0.0
    stream: int = 0
    overwrites_x: bool = False

    target = "normalize"
    rows = ("x", "residual", "y", "pre_norm")

    @property
    def numbers_rows(self) -> bool:
        return self.dropout > 0

    def results(self, x: Spec, residual: Spec | None = None, **_: Spec) -> dict[str, Spec]:
        return {"y": like(x)} if residual is None else {"y": like(x), "pre_norm": like(residual)}

    def reference(self, x: Array, residual: Array | None = None, **given: Array) -> Arrays:
        real = arithmetic_type(x.dtype, x.dtype if residual is None else residual.dtype)
        h, results = x.astype(real), {}
        if residual is not None:
            results["pre_norm"] = rounded(h + residual.astype(real), residual.dtype)
            h = results["pre_norm"].astype(real)
        column = {
            name: jnp.expand_dims(given[name], range(x.ndim - 1))
            for name in _COLUMN_OPERANDS
            if name in given
        }
        if "shift" in column:
            h += column["shift"]
        if self.norm == "columns":
            h = (h - column["mean"]) * jax.lax.rsqrt(column["var"] + self.eps)
        elif self.norm != "none":
            if self.norm == "layer":
                h -= h.mean(-1, keepdims=True)
            h *= jax.lax.rsqrt(jnp.square(h).mean(-1, keepdims=True) + self.eps)
        if "scale" in column:
            h *= column["scale"]
        if "bias" in column:
            h += column["bias"]
        h = activate(h, self.activation, self.negative_slope)
        if self.dropout:
            seed, first_row = given["seed"], given.get("first_row")
            kept = _mask.kept(h.shape, self.dropout, seed, self.stream, first_row)
            h = jnp.where(kept, h * (1 / (1 - self.dropout)), 0)
        return {"y": h.astype(x.dtype)} | results

    def in_place(self, operands: Collection[str]) -> dict[str, str]:
        return {"y": "x"} if self.overwrites_x else {}

    def for_pieces(self, operands: Arrays, first_rows: Array) -> tuple[Op, Arrays]:
        return self, _mask.numbered_from(operands, first_rows)

    def for_gradient(self) -> "Normalize":
        return dataclasses.replace(self, overwrites_x=False)

    def backward(self, saved: Arrays, cotangents: Arrays, wanted: Collection[str]) -> Arrays:
        operands = dict(saved)
        if self.norm == "none" and self.activation == "identity" and "scale" not in saved:
            operands["x"] = cotangents["y"]  # never read, so the input need not be kept
        return self.gradients(operands, cotangents["y"], None, wanted)

    def gradients(
        self, operands: Arrays, dy: Array, dpre_norm: Array | None, wanted: Collection[str]
    ) -> Arrays:
        op = NormalizeBackward(self.for_gradient(), tuple(wanted))
        gradients = op(**operands, dy=dy, dpre_norm=dpre_norm)
        return {name: gradients[f"d{name}"] for name in wanted}


@dataclasses.dataclass(frozen=True)
class AddNormalize(Normalize):
    """With a residual, the backward pass starts from the rounded sum and needs neither term."""

    keeps = ("pre_norm",)

    def backward(self, saved: Arrays, cotangents: Arrays, wanted: Collection[str]) -> Arrays:
        operands = dict(saved)
        x, residual = operands.pop("x"), operands.pop("residual")
        operands["x"] = operands.pop("pre_norm")
        dy = cotangents["y"] if "y" in cotangents else jnp.zeros_like(x)
        shared = x.dtype == residual.dtype and "x" in wanted
        distinct = [name for name in wanted if not (shared and name == "residual")]
        gradients = self.gradients(operands, dy, cotangents.get("pre_norm"), distinct)
        return gradients | {"residual": gradients["x"]} if shared else gradients


@dataclasses.dataclass(frozen=True)
class NormalizeBackward(Op):
    """The gradients of `Normalize`. Row statistics and the mask are computed again."""

    forward: Normalize
    wanted: tuple[str, ...]

    target = "normalize_backward"
    rows = ("x", "dy", "dpre_norm", "dx", "dresidual")

    @property
    def numbers_rows(self) -> bool:
        return self.forward.numbers_rows

    def attributes(self) -> dict[str, Any]:
        return self.forward.attributes()

    def results(self, x: Spec, dy: Spec, **_: Spec) -> dict[str, Spec]:
        column = Spec(x.shape[-1:], arithmetic_type(x.dtype, dy.dtype))
        of_rows = {"x": like(dy), "residual": like(x)}
        return {f"d{name}": of_rows.get(name, column) for name in self.wanted}

    def reference(
        self, x: Array, dy: Array, dpre_norm: Array | None = None, **given: Array
    ) -> Arrays:
        real = arithmetic_type(x.dtype, dy.dtype)
        operands = {"bias": jnp.zeros(x.shape[-1:], real), **given, "x": x.astype(real)}
        moving = {"x", *self.wanted} - {"residual"}
        gradients = pull_back(self.forward, operands, {"y": dy.astype(real)}, moving)
        dx = gradients["x"] if dpre_norm is None else gradients["x"] + dpre_norm.astype(real)
        gradients |= {"x": dx.astype(dy.dtype), "residual": dx.astype(x.dtype)}
        return {f"d{name}": gradients[name] for name in self.wanted}

    def scratch(self, site: Site, x: Spec, dy: Spec, **_: Spec) -> Spec | None:
        if set(self.wanted).isdisjoint(_COLUMN_OPERANDS):
            return None
        parts = row_parts(site, x, least_rows=1 if site.kernels == "cuda" else 32)
        return Spec((parts, 3, x.shape[-1]), arithmetic_type(x.dtype, dy.dtype))

    def for_pieces(self, operands: Arrays, first_rows: Array) -> tuple[Op, Arrays]:
        return self, _mask.numbered_from(operands, first_rows)


def as_eps(eps: Any) -> float:
    return static_number("eps", eps, 0)


def as_dropout_rate(name: str, rate: Any) -> float:
    return static_number(name, rate, 0, 1, ends="[)")


def _row_norm(norm: str, eps: float, x: Any, scale: Any, bias: Any, **residual: Any) -> Arrays:
    x = as_rows("x", x)
    residual = {name: as_floating(name, value) for name, value in residual.items()}
    if residual and residual["residual"].shape != x.shape:
        raise ValueError(
            f"residual has shape {residual['residual'].shape}, expected x's {x.shape}."
        )
    real = arithmetic_type(x.dtype, *(array.dtype for array in residual.values()))
    return (AddNormalize if residual else Normalize)(norm, as_eps(eps))(
        x=x,
        **residual,
        scale=per_feature("scale", scale, x.shape[-1], real),
        bias=per_feature("bias", bias, x.shape[-1], real),
    )


def rms_norm(x: ArrayLike, scale: ArrayLike | None = None, *, eps: float = 1e-6) -> Array:
    """Scale each row to unit root mean square: ``x / sqrt(mean(x**2) + eps) * scale``.

    Args:
        x: ``[..., features]``.
        scale: ``[features]``; ones if omitted.
    """
    return _row_norm("rms", eps, x, scale, None)["y"]


def layer_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    eps: float = 1e-6,
) -> Array:
    """Standardise each row: ``(x - mean(x)) / sqrt(var(x) + eps) * scale + bias``.

    Args:
        x: ``[..., features]``.
        scale: ``[features]``; ones if omitted.
        bias: ``[features]``; zeros if omitted.
    """
    return _row_norm("layer", eps, x, scale, bias)["y"]


def add_rms_norm(
    x: ArrayLike, residual: ArrayLike, scale: ArrayLike | None = None, *, eps: float = 1e-6
) -> tuple[Array, Array]:
    """``pre_norm = x + residual`` and ``y = rms_norm(pre_norm, scale)``, in one pass.

    Args:
        x: ``[..., features]``.
        residual: the same shape, in any floating type.
        scale: ``[features]``; ones if omitted.

    Returns:
        ``(y, pre_norm)``. The sum is rounded to ``residual``'s type, and ``y`` is the norm of that
        rounded value in ``x``'s type. Gradients flow through both.
    """
    results = _row_norm("rms", eps, x, scale, None, residual=residual)
    return results["y"], results["pre_norm"]


def add_layer_norm(
    x: ArrayLike,
    residual: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    eps: float = 1e-6,
) -> tuple[Array, Array]:
    """``pre_norm = x + residual`` and ``y = layer_norm(pre_norm, scale, bias)``, in one pass.

    Shapes, types and results are those of `add_rms_norm`; ``bias`` is ``[features]``.
    """
    results = _row_norm("layer", eps, x, scale, bias, residual=residual)
    return results["y"], results["pre_norm"]


def activation(x: ArrayLike, kind: str, *, negative_slope: float = 0.01) -> Array:
    """Apply an activation to each element, in place if ``x`` is donated.

    Args:
        x: any shape.
        kind: ``"identity"``, ``"relu"``, ``"leaky_relu"``, ``"sigmoid"``, ``"tanh"``, ``"silu"``,
            ``"mish"`` or ``"gelu"`` (the tanh form), each as in ``jax.nn``.
        negative_slope: for ``"leaky_relu"``.
    """
    x = as_floating("x", x)
    op = Normalize(
        activation=as_activation("kind", kind),
        negative_slope=static_number("negative_slope", negative_slope),
        overwrites_x=True,
    )
    return op(x=jnp.atleast_1d(x))["y"].reshape(x.shape)


def dropout(x: ArrayLike, rate: float, key: Array) -> Array:
    """Zero each element with probability ``rate``, and scale the rest by ``1 / (1 - rate)``.

    The mask depends on the key and the element's index alone, so it is the same for every back
    end, type and sharding.

    Args:
        x: any shape.
        rate: in ``[0, 1)``.
        key: a PRNG key.
    """
    x, rate = as_floating("x", x), as_dropout_rate("rate", rate)
    rows = jnp.atleast_1d(x)
    mask = _mask.operands(rows, key)
    return Normalize(dropout=rate)(x=rows, **mask)["y"].reshape(x.shape) if rate else x
