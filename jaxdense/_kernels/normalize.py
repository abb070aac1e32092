"""Residual, norm, activation and dropout in one pass."""

import dataclasses
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .._base.arguments import arithmetic_type
from .._primitive import (
    Arrays,
    Keeping,
    Op,
    Path,
    Site,
    Spec,
    Substitute,
    expects_gpu,
    like,
    nominal,
)
from .._primitive.derivatives import pull_back
from . import masks
from .activations import activate
from .fused.call import Result, enumerator
from .fused.row_layout import SCALING
from .fused.rows import RowKernel, gains_from_scalings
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
class Normalize(Keeping):
    """``y = dropout(activation(norm(x + residual + bias) * norm_w + norm_b))``, or a part of it.

    The norm "columns" uses the operands `mean` and `var`. If a row norm `saves_scalings`, they
    are three numbers for each row, as in ``ffi/fused/rows/scaling.h``.
    """

    norm: str = "none"
    eps: float = 0.0
    activation: str = "identity"
    coefficient: float = 0.0
    dropout: float = 0.0
    stream: int = 0
    overwrites_x: bool = False
    saves_scalings: bool = False

    target = "normalize"
    rows = ("x", "residual", "y", "pre_norm", "scalings")

    @property
    def numbers_rows(self) -> bool:
        return self.dropout > 0

    @property
    def keeps(self) -> tuple[str, ...]:
        return ("scalings",) * self.saves_scalings

    @property
    def _returns_scalings(self) -> bool:
        return self.saves_scalings and self.returns_kept

    def for_shape(self, x: Array) -> "Normalize":
        """Saves the scalings where a GPU's backward pass gains from them."""
        return dataclasses.replace(self, saves_scalings=expects_gpu() and gains_from_scalings(x))

    def results(self, x: Spec, residual: Spec | None = None, **_: Spec) -> dict[str, Spec]:
        own = {"y": like(x)} if residual is None else {"y": like(x), "pre_norm": like(residual)}
        scalings = {"scalings": Spec((*x.shape[:-1], SCALING), jnp.float32)}
        return own | scalings if self._returns_scalings else own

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
            centre = rest = jnp.zeros_like(h[..., :1])
            if self.norm == "layer":
                h -= (centre := h.mean(-1, keepdims=True))
                h -= (rest := h.mean(-1, keepdims=True))  # the first one's rounding error
            h *= (inverse := jax.lax.rsqrt(jnp.square(h).mean(-1, keepdims=True) + self.eps))
            if self._returns_scalings:
                scalings = jnp.concatenate([inverse, centre, rest * inverse], -1)
                results["scalings"] = scalings.astype(jnp.float32)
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

    def expansion(self, site: Site, **operands: Spec) -> Substitute:
        """Only a generated kernel gives scalings. XLA drops the others if nothing reads them."""
        if not self._returns_scalings or (site.devices == 1 and self.generated(site, **operands)):
            return None
        usual = dataclasses.replace(self, saves_scalings=False)
        return lambda **operands: self.reference(**operands) | usual(**operands)

    def generated(
        self, site: Site, x: Spec, residual: Spec | None = None, **given: Spec
    ) -> Substitute:
        results, columns = self.results(x, residual), len(given.keys() & _COLUMN_OPERANDS)
        scalings = Result(*results.pop("scalings")) if self._returns_scalings else None
        traits = {"column_operands": columns, "activates": self.activates}
        kernel = self.is_row_norm and RowKernel.at(
            site, "normalize", [x, residual], results, **traits
        )
        if not kernel:
            return None
        return lambda x, residual=None, first_row=None, **rest: kernel(
            [x, residual], self.options | rest, first_row=first_row, scalings=scalings
        )

    def plain(self, site: Site, **operands: Spec) -> Substitute:
        """XLA joins elementwise work to that around it, which saves whole passes."""
        return None if self.is_row_norm else self.reference

    def in_place(self, operands: Arrays) -> dict[Path, Path]:
        return {("y",): ("x",)} if self.overwrites_x else {}

    def for_gradient(self) -> "Normalize":
        return dataclasses.replace(self, overwrites_x=False, returns_kept=self.saves_scalings)

    def backward(self, saved: Arrays, cotangents: Arrays, wanted: Collection[str]) -> Arrays:
        operands = dict(saved)
        if self.norm == "none" and self.activation == "identity" and "norm_w" not in saved:
            operands["x"] = cotangents["y"]  # never read, so the input need not be kept
        return self.gradients(operands, cotangents["y"], None, wanted)

    def gradients(
        self, operands: Arrays, dy: Array, dpre_norm: Array | None, wanted: Collection[str]
    ) -> Arrays:
        forward = dataclasses.replace(self, overwrites_x=False, saves_scalings=False)
        op = NormalizeBackward(forward, tuple(wanted))
        if "scalings" in operands:
            operands = operands | {"scalings": jax.lax.stop_gradient(operands["scalings"])}
        gradients = op(**operands, dy=dy, dpre_norm=dpre_norm)
        return {name: gradients[f"d{name}"] for name in wanted}


@dataclasses.dataclass(frozen=True)
class AddNormalize(Normalize):
    """With a residual, the backward pass starts from the rounded sum and needs neither term."""

    @property
    def keeps(self) -> tuple[str, ...]:
        return ("pre_norm", *super().keeps)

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
    """The gradients of `Normalize`. Row statistics and the mask are computed again.

    Any `scalings` only save work, so no derivative passes through them.
    """

    forward: Normalize
    wanted: tuple[str, ...]

    target = "normalize_backward"
    rows = ("x", "dy", "dpre_norm", "dx", "dresidual", "scalings")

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

    @property
    def _sums(self) -> list[str]:
        return [f"d{name}" for name in self.wanted if name in _COLUMN_OPERANDS]

    def _read(self, names: Collection[str]) -> list[str]:
        return [name for name in names if name != "norm_b" or self.forward.activation != "identity"]

    def _kernel(
        self, site: Site, x: Spec, dy: Spec, dpre_norm: Spec | None = None, **given: Spec
    ) -> RowKernel | None:
        if not self.forward.is_row_norm:
            return None
        return RowKernel.at(
            site,
            "normalize_backward",
            [x, dy, dpre_norm],
            {name: self.results(x, dy).get(name) for name in ("dx", "dresidual")},
            column_operands=len(self._read(given.keys() & _COLUMN_OPERANDS)),
            column_sums=len(self._sums),
            activates=self.forward.activates,
            is_backward=True,
            has_scalings="scalings" in given and "norm_w" in self.wanted,
        )

    def expansion(self, site: Site, **operands: Spec) -> Substitute:
        """A kernel that has no use for the scalings need not wait for them."""
        if "scalings" not in operands:
            return None
        if site.devices == 1 and (kernel := self._kernel(site, **operands)) and kernel.plan.beside:
            return None
        return lambda scalings, **rest: self(**rest)

    def generated(self, site: Site, x: Spec, **given: Spec) -> Substitute:
        if not (kernel := self._kernel(site, x, **given)):
            return None
        sums = {name: Result((kernel.plan.parts, x.shape[-1])) for name in self._sums}

        def run(x: Array, dy: Array, dpre_norm: Any = None, **rest: Any) -> Arrays:
            of_rows = {name: rest.pop(name, None) for name in ("first_row", "scalings")}
            layer = self.forward.options | {name: rest[name] for name in self._read(rest)} | sums
            made = kernel([x, dy, dpre_norm], layer, **of_rows, descends=True)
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
