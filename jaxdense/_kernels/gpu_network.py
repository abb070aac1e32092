"""Networks that expand to the kernels of `fused` on a GPU, under any objective."""

import contextlib
import dataclasses
import math
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .._base.misses import missing
from .._primitive import Arrays, Keeping, Site, Spec, Substitute, like
from .fused import inference, narrow, passes
from .fused.call import Caller
from .fused.gpu import target_at
from .fused.layers import NoPlanError, saved_specs
from .fused.update import Updater
from .layers import FusedLayer
from .network import Network, NetworkBackward, as_gradients, by_operand
from .product import suits_tensor_cores


@dataclasses.dataclass(frozen=True)
class _AlsoFused(Network):
    """On a GPU it expands to the kernels of `fused`, if they have a plan."""

    def fused(self, call: Caller, x: Array, layers: list[FusedLayer], **given: Any) -> Arrays:
        raise NotImplementedError

    def expansion(self, site: Site, x: Spec, layers: list[Arrays], **given: Spec) -> Substitute:
        if site.kernels == "cpu":
            if "saved" in (*self.keeps, *given):  # the CPU's network kernel saves nothing
                return self.in_turn
            in_turn = super().expansion(site, x, layers)
            is_held_back = self.composition is None and self.dtype.itemsize == 2
            return in_turn and missing("cpu_types" if is_held_back else None)(in_turn)
        if not suits_tensor_cores(self.dtype, self.exact):
            return missing("precision")(self.in_turn)
        # Only the general kernels number the rows of a device's piece for dropout.
        if "first_row" in given or not (target := target_at(site)):
            return missing("sharding")(self.in_turn)

        def on_gpu(x: Array, layers: list[Arrays], **given: Any) -> Arrays:
            with contextlib.suppress(NoPlanError):
                call = Caller(target, site.groups)
                return self.fused(call, x, self.fused_layers(layers), **given)
            return missing("plan")(self.in_turn)(x, layers, **given)

        return on_gpu


@dataclasses.dataclass(frozen=True)
class Inference(_AlsoFused):
    """A `Network` of any width. It is differentiated layer by layer, on the general kernels."""

    def fused(self, call: Caller, x: Array, layers: list[FusedLayer], **given: Any) -> Arrays:
        if not given:
            return {"y": inference.infer(call, layers, x)}
        if narrow.infers_sooner(call, layers, x):
            return {"y": narrow.forward(call, layers, x, given)}
        return {"y": passes.forward(call, layers, x, given)[0]}


@dataclasses.dataclass(frozen=True)
class Recomputing(Inference):
    """One that keeps only x for its backward pass, which takes any cotangent."""

    composition = None

    def backward(self, saved: Arrays, cotangents: Arrays, wanted: Collection[str]) -> Arrays | None:
        if set(cotangents) != {"y"}:
            return None
        op = Backward(self.passes, self.links, self.dtype, self.exact, "x" in wanted)
        results = op(**saved, dy=cotangents["y"])
        return {"layers": by_operand(results["gradients"]), "x": results.get("dx")}


@dataclasses.dataclass(frozen=True)
class Layered(Recomputing, Keeping):
    """One that has `saved` each layer's results for that pass, if it is differentiated.

    Without a plan it saves zeros, and the backward pass repeats its calls, which XLA then merges.
    """

    keeps = ("saved",)
    holds_products = True

    @property
    def rows(self) -> tuple[str, ...]:  # type: ignore[override]
        return () if self.returns_kept else Network.rows

    def results(self, x: Spec, layers: list[Arrays], **_: Spec) -> Arrays:
        rows, chain = math.prod(x.shape[:-1]), self.fused_layers(layers)
        saved = [saved_specs(layer, rows) for layer in chain if self.returns_kept]
        return super().results(x, layers) | {"measured": self.measured(layers), "saved": saved}

    def in_turn(self, x: Array, layers: list[Arrays], **given: Any) -> Arrays:
        def run(x: Array, layers: list[Arrays]) -> Arrays:
            return Network.in_turn(self, x, layers, **given)

        specs = self.results(like(x), layers)["saved"]
        results = jax.vjp(run, x, layers)[0] if self.returns_kept else run(x, layers)
        return results | {"saved": jax.tree.map(lambda spec: jnp.zeros(*spec), specs)}

    def fused(self, call: Caller, x: Array, layers: list[FusedLayer], **given: Any) -> Arrays:
        if not (self.returns_kept or any(layer.measures for layer in layers)):
            return super().fused(call, x, layers, **given)
        if not passes.has_plans(call, layers, math.prod(x.shape[:-1])):
            raise NoPlanError
        y, saved = passes.forward(call, layers, x, given)
        measured = [{f"batch_{n}": own[n] for n in ("mean", "var") if n in own} for own in saved]
        return {"y": y, "measured": measured, "saved": saved}


@dataclasses.dataclass(frozen=True)
class Backward(_AlsoFused, NetworkBackward):
    """It may be given what a `Layered` has `saved`."""

    def fused(self, call: Caller, x: Array, layers: list[FusedLayer], **given: Any) -> Arrays:
        dy, saved = given.pop("dy"), given.pop("saved", None)
        found = None if saved else narrow.backward(call, layers, x, given, dy, self.wants_dx)
        if found is None:
            if not passes.has_plans(call, layers, math.prod(x.shape[:-1])):
                raise NoPlanError
            with missing(None if saved else "chip"):
                saved = saved or passes.forward(call, layers, x, given)[1]
                found = passes.backward(call, layers, x, given, saved, dy, self.wants_dx)
        totals = Updater(
            call, found[0], [layer.shape for layer in layers], False, stores=True
        ).totals()
        return {"gradients": as_gradients(totals), "dx": found[1]}
