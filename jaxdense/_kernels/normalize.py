"""Residual, norm, activation and dropout in one pass."""

import dataclasses
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .._base.arguments import arithmetic_type
from .._primitive import Arrays, Op, Path, Site, Spec, Substitute, like, nominal
from .._primitive.derivatives import pull_back
from . import masks
from .activations import activate
from .fused.call import Result, enumerator
from .fused.rows import RowKernel
from .parts import row_parts

_COLUMN_OPERANDS = ("bias", "norm_w", "norm_b", "mean", "var")
# Beyond this, XLA differentiates a row norm for which no kernel can be generated.
_WIDE_COLUMNS = 8192


def rounded(x: Array, dtype: Any) -> Array:
    """``x.astype(dtype)``, in a form whose rounding XLA may not optimise away."""
    if jnp.finfo(dtype).bits == 16:
        x = jax.lax.reduce_precision(x, jnp.finfo(x.dtype).nexp, jnp.finfo(dtype).nmant)
    return x.astype(dtype)


@dataclasses.dataclass(frozen=True)
class Normalize(Op):
    """``y = dropout(activation(norm(x + residual + bias) * norm_w + norm_b))``, or a part of it.

    The norm "columns" uses the operands `mean` and `var`.
    """

    norm: str = "none"
    eps: float = 0.0
    activation: str = "identity"
    coefficient: float = 0.0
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
        if "bias" in column:
            h += column["bias"]
        if self.norm == "columns":
            h = (h - column["mean"]) * jax.lax.rsqrt(column["var"] + self.eps)
        elif self.norm != "none":
            if self.norm == "layer":
                h -= h.mean(-1, keepdims=True)
                h -= h.mean(-1, keepdims=True)  # the first one's rounding error
            h *= jax.lax.rsqrt(jnp.square(h).mean(-1, keepdims=True) + self.eps)
        if "norm_w" in column:
            h *= column["norm_w"]
        if "norm_b" in column:
            h += column["norm_b"]
        h = activate(h, self.activation, self.coefficient)
        if self.dropout:
            seed, first_row = given["seed"], given.get("first_row")
            kept = masks.kept(h.shape, self.dropout, seed, self.stream, first_row)
            h = jnp.where(kept, h * (1 / (1 - self.dropout)), 0)
        return {"y": h.astype(x.dtype)} | results

    @property
    def is_row_norm(self) -> bool:
        return self.norm in ("rms", "layer")

    @property
    def activates(self) -> bool:
        return self.activation != "identity" or self.dropout > 0

    @property
    def options(self) -> dict[str, Any]:
        """As `LayerSpec` in ``ffi/fused/spec.h`` has them."""
        numbers = ("eps", "coefficient", "dropout", "stream")
        return {name: getattr(self, name) for name in numbers} | {
            "norm": enumerator("Norm", self.norm),
            "activation": enumerator("Activation", self.activation),
        }

    def generated(
        self, site: Site, x: Spec, residual: Spec | None = None, **given: Spec
    ) -> Substitute:
        results, columns = self.results(x, residual), len(given.keys() & _COLUMN_OPERANDS)
        traits = {"column_operands": columns, "activates": self.activates}
        kernel = self.is_row_norm and RowKernel.at(
            site, "normalize", [x, residual], results, **traits
        )
        if not kernel:
            return None
        return lambda x, residual=None, first_row=None, **rest: kernel(
            [x, residual], self.options | rest, first_row=first_row
        )

    def plain(self, site: Site, **operands: Spec) -> Substitute:
        """XLA joins elementwise work to that around it, which saves whole passes."""
        return None if self.is_row_norm else self.reference

    def in_place(self, operands: Arrays) -> dict[Path, Path]:
        return {("y",): ("x",)} if self.overwrites_x else {}

    def for_gradient(self) -> "Normalize":
        return dataclasses.replace(self, overwrites_x=False)

    def backward(self, saved: Arrays, cotangents: Arrays, wanted: Collection[str]) -> Arrays:
        operands = dict(saved)
        if self.norm == "none" and self.activation == "identity" and "norm_w" not in saved:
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

    def results(self, x: Spec, dy: Spec, **_: Spec) -> dict[str, Spec]:
        column = Spec(x.shape[-1:], arithmetic_type(x.dtype, dy.dtype))
        of_rows = {"x": like(dy), "residual": like(x)}
        return {f"d{name}": of_rows.get(name, column) for name in self.wanted}

    def reference(
        self, x: Array, dy: Array, dpre_norm: Array | None = None, **given: Array
    ) -> Arrays:
        real = arithmetic_type(x.dtype, dy.dtype)
        operands = {"norm_b": jnp.zeros(x.shape[-1:], real), **given, "x": x.astype(real)}
        moving = {name: operands[name] for name in {"x", *self.wanted} - {"residual"}}
        gradients = pull_back(self.forward.reference, operands, moving, {"y": dy.astype(real)})
        dx = gradients["x"] if dpre_norm is None else gradients["x"] + dpre_norm.astype(real)
        gradients |= {"x": dx.astype(dy.dtype), "residual": dx.astype(x.dtype)}
        return {f"d{name}": gradients[name] for name in self.wanted}

    def generated(
        self, site: Site, x: Spec, dy: Spec, dpre_norm: Spec | None = None, **given: Spec
    ) -> Substitute:
        forward, specs = self.forward, self.results(x, dy)
        matrices = {name: specs.pop(name, None) for name in ("dx", "dresidual")}
        unread = {"norm_b"} if forward.activation == "identity" else set()
        columns = len((given.keys() & _COLUMN_OPERANDS) - unread)
        traits = {"column_operands": columns, "column_sums": len(specs)}
        traits |= {"activates": forward.activates, "is_backward": True}
        kernel = forward.is_row_norm and RowKernel.at(
            site, "normalize_backward", [x, dy, dpre_norm], matrices, **traits
        )
        if not kernel:
            return None
        sums = {name: Result((kernel.plan.parts, x.shape[-1])) for name in specs}

        def run(
            x: Array, dy: Array, dpre_norm: Any = None, first_row: Any = None, **rest: Any
        ) -> Any:
            read = {name: each for name, each in rest.items() if name not in unread}
            layer = forward.options | read | sums
            made = kernel([x, dy, dpre_norm], layer, first_row=first_row, descends=True)
            return made | kernel.totals({name: made[name] for name in sums})

        return run

    def plain(self, site: Site, **operands: Spec) -> Substitute:
        """The general kernel is slow on wide rows."""
        is_wide = nominal(operands["x"].shape[-1]) > _WIDE_COLUMNS
        if self.forward.is_row_norm and is_wide and not self.generated(site, **operands):
            return self.reference
        return self.forward.plain(site, **operands) and self.reference

    def scratch(self, site: Site, x: Spec, dy: Spec, **_: Spec) -> Spec | None:
        if set(self.wanted).isdisjoint(_COLUMN_OPERANDS):
            return None
        parts = row_parts(site, x, least_rows=1 if site.kernels == "cuda" else 32)
        return Spec((parts, 3, x.shape[-1]), arithmetic_type(x.dtype, dy.dtype))
