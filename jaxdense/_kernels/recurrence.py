"""One direction of one recurrent layer, over a whole sequence."""

import dataclasses
import math
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .._base.arguments import arithmetic_type
from .._base.misses import missing
from .._primitive import Arrays, Keeping, Op, Site, Spec, Substitute, like, nominal
from .activations import sigmoid, sigmoid_slope, tanh, tanh_slope
from .fused.call import Caller
from .fused.recurrent import largest_hidden, one_launch
from .normalize import rounded
from .product import (
    Epilogue,
    WeightGradient,
    dot,
    rounded_factor,
    suits_tensor_cores,
    wants_exact_products,
)

GATES = {"relu": 1, "tanh": 1, "lstm": 4, "gru": 3}

# On a CPU, packed weights that stay in a core's share of the last cache.
_CPU_RESIDENT_BYTES = 4 << 20
# Fewer steps do not repay bringing the weights onto a few multiprocessors.
_LEAST_RESIDENT_STEPS = 4


def _fits_on_chip(kernels: str, cell: str, hidden: int, dtype: Any) -> bool:
    gates = GATES[cell]
    if kernels == "cpu":
        return gates * hidden**2 * arithmetic_type(dtype).itemsize <= _CPU_RESIDENT_BYTES
    # In stages of shared memory, each 64 columns by 128 bytes; see ffi/ops/recurrence/cuda.cu.
    depth = 128 // dtype.itemsize
    forward = math.ceil(hidden / (64 if gates == 1 else 16)) * math.ceil(hidden / depth)
    backward = math.ceil(hidden / 64) * math.ceil(gates * hidden / depth)
    return max(forward, backward) <= (7 if dtype.itemsize == 8 else 8)


def _cell(
    cell: str, inputs: list[Array], products: list[Array], h: Array, c: Array
) -> tuple[Array, Array, list[Array]]:
    """The new h and c, and what the backward pass keeps."""
    sums = [a + b for a, b in zip(inputs, products, strict=True)]
    if cell == "lstm":
        c, kept = sigmoid(sums[1]) * c + sigmoid(sums[0]) * tanh(sums[2]), [*sums, c]
        return sigmoid(sums[3]) * tanh(c), c, kept
    if cell == "gru":
        reset, z = sums[:2]
        fresh = inputs[2] + sigmoid(reset) * products[2]
        return sigmoid(-z) * tanh(fresh) + sigmoid(z) * h, c, [reset, z, fresh, products[2]]
    return tanh(sums[0]) if cell == "tanh" else jax.nn.relu(sums[0]), c, sums


def _cell_backward(
    cell: str, kept: list[Array], h: Array, dh: Array, dc: Array
) -> tuple[list[Array], list[Array], Array, Array]:
    """The gradients of the inputs and of the products, and those of h and c that pass them by."""
    if cell == "lstm":
        i, f, g, o, c = kept
        new_c = sigmoid(f) * c + sigmoid(i) * tanh(g)
        dc += dh * sigmoid(o) * tanh_slope(new_c)
        gates = [
            dc * tanh(g) * sigmoid_slope(i),
            dc * c * sigmoid_slope(f),
            dc * sigmoid(i) * tanh_slope(g),
            dh * tanh(new_c) * sigmoid_slope(o),
        ]
        return gates, gates, jnp.zeros_like(dh), dc * sigmoid(f)
    if cell == "gru":
        reset, z, fresh, product = kept
        dfresh = dh * sigmoid(-z) * tanh_slope(fresh)
        gates = [dfresh * product * sigmoid_slope(reset), dh * (h - tanh(fresh)) * sigmoid_slope(z)]
        return [*gates, dfresh], [*gates, dfresh * sigmoid(reset)], dh * sigmoid(z), dc
    gates = [dh * tanh_slope(kept[0]) if cell == "tanh" else jnp.where(kept[0] > 0, dh, 0)]
    return gates, gates, jnp.zeros_like(dh), dc


@dataclasses.dataclass(frozen=True)
class _Sequence(Op):
    cell: str
    reverse: bool
    algorithm: str
    exact: bool = dataclasses.field(default_factory=wants_exact_products)

    feature_axes = 2

    def attributes(self) -> dict[str, Any]:
        return super().attributes() | {"persistent": self.algorithm == "persistent"}

    def _one_launch(self, site: Site, dtype: Any) -> Caller | None:
        suits = suits_tensor_cores(dtype, self.exact) and self.algorithm != "standard"
        return Caller.for_pieces(site) if suits else None

    def generated(self, site: Site, **operands: Spec) -> Substitute:
        lead, hidden = operands[self.rows[0]], operands["w"].shape[0]
        if any(nominal(size) is not size for size in lead.shape):
            return None
        is_needed = self.algorithm == "persistent" and not _fits_on_chip(
            site.kernels, self.cell, hidden, lead.dtype
        )
        if lead.shape[-2] < _LEAST_RESIDENT_STEPS and not is_needed:
            return None
        call, results = self._one_launch(site, lead.dtype), self.results(**operands)
        return call and one_launch(call, self.cell, self.reverse, GATES[self.cell], lead, results)

    def _largest_persistent(self, site: Site, dtype: Any) -> int:
        sizes = range(1, 1025)
        general = max(n for n in sizes if _fits_on_chip(site.kernels, self.cell, n, dtype))
        call = self._one_launch(site, dtype)
        return (
            largest_hidden(call.device.gpu, GATES[self.cell], dtype.itemsize) if call else general
        )

    def expansion(self, site: Site, w: Spec, **operands: Spec) -> Substitute:
        if self.generated(site, w=w, **operands):
            return None
        lead, hidden, algorithm = operands[self.rows[0]], w.shape[0], self.algorithm
        fits = _fits_on_chip(site.kernels, self.cell, hidden, lead.dtype)
        if algorithm == "persistent" and not fits:
            raise ValueError(
                "the algorithm 'persistent' keeps the weights on chip, and they do not fit: "
                f"hidden_size is {hidden}, but a {lead.dtype} {self.cell} on {site.kernels} allows "
                f"{self._largest_persistent(site, lead.dtype)}. Use 'standard'."
            )
        if algorithm == "auto":
            # A CPU's threads need rows of their own, or else they share each step.
            rows = math.prod(map(nominal, lead.shape[:-2])) * site.groups
            algorithm = (
                "persistent" if fits and (site.kernels == "cuda" or rows >= 8) else "standard"
            )
        if algorithm == self.algorithm and w.dtype == lead.dtype:
            return None
        op = dataclasses.replace(self, algorithm=algorithm)
        is_missed = (self.algorithm, algorithm) == ("auto", "standard") and lead.shape[-2] != 1
        return missing("stepped" if is_missed else None)(
            lambda w, **rest: op(w=w.astype(lead.dtype), **rest)
        )

    def scratch(self, site: Site, w: Spec, **operands: Spec) -> Spec:
        rows = operands[self.rows[0]].shape[:-2]
        return Spec((3, *rows, w.shape[0]), arithmetic_type(w.dtype))

    def _scan(
        self, step: Any, state: Any, sequences: list[Array], given: Arrays, reverse: bool
    ) -> Any:
        """``step(state, active, zeroed, *slices)`` along the time axis, the last but one.

        ``zeroed(array)`` clears the rows that are reset before this step.
        """
        lengths, resets = given.get("lengths"), given.get("resets")

        def at_time(state: Any, now: Any) -> Any:
            active = True if lengths is None else (now[0] < lengths)[..., None]

            def zeroed(array: Array) -> Array:
                return (
                    array
                    if resets is None
                    else jnp.where(resets[..., now[0], None] & active, 0, array)
                )

            return step(state, active, zeroed, *now[1:])

        timed = [jnp.arange(sequences[0].shape[-2]), *(jnp.moveaxis(s, -2, 0) for s in sequences)]
        state, results = jax.lax.scan(at_time, state, timed, reverse=reverse)
        return state, [jnp.moveaxis(result, 0, -2) for result in results]


@dataclasses.dataclass(frozen=True)
class Recurrence(_Sequence, Keeping):
    """From `inputs`, which is ``x @ w_ih`` with the biases, and the state `h` (and `c`).

    h is rounded to the inputs' type at each step; c is not. Only the GRU has a second `bias`.
    """

    target = "recurrence"
    rows = ("inputs", "h", "c", "lengths", "resets", "y", "final_h", "final_c", "kept", "previous")
    keeps = ("kept", "previous")

    def results(self, inputs: Spec, h: Spec, **_: Spec) -> dict[str, Spec]:
        y = Spec((*inputs.shape[:-1], h.shape[-1]), h.dtype)
        results = {"y": y, "final_h": like(h)} | (
            {"final_c": like(h)} if self.cell == "lstm" else {}
        )
        if not self.returns_kept:
            return results
        width = inputs.shape[-1] + h.shape[-1] * (GATES[self.cell] > 1)
        return results | {
            "kept": Spec((*inputs.shape[:-1], width), arithmetic_type(h.dtype)),
            "previous": y,
        }

    def reference(self, inputs: Array, w: Array, h: Array, **given: Array) -> Arrays:
        dtype, real, gates = h.dtype, arithmetic_type(h.dtype), GATES[self.cell]
        w = rounded_factor(w, dtype)

        def step(state: Any, active: Any, zeroed: Any, now: Array) -> Any:
            h, c = map(zeroed, state)
            products = dot(h, w, ((h.ndim - 1,), (0,)), self.exact) + given.get("bias", 0)
            parts = (jnp.split(array, gates, -1) for array in (jnp.where(active, now, 0), products))
            new_h, new_c, kept = _cell(self.cell, next(parts), next(parts), h, c)
            new_h += jax.lax.stop_gradient(rounded(new_h, dtype).astype(real) - new_h)
            state = jnp.where(active, new_h, h), jnp.where(active, new_c, c)
            return state, (
                jnp.where(active, new_h, 0),
                jnp.where(active, jnp.concatenate(kept, -1), 0),
                h,
            )

        state = h.astype(real), given.get("c", h).astype(real)
        (h, c), (y, kept, previous) = self._scan(
            step, state, [inputs.astype(real)], given, self.reverse
        )
        results = {"y": y, "final_h": h, "final_c": c, "previous": previous}
        return {name: array.astype(dtype) for name, array in results.items()} | {"kept": kept}

    def backward(self, saved: Arrays, cotangents: Arrays, wanted: Collection[str]) -> Arrays | None:
        if not set(self.keeps).isdisjoint(cotangents):
            return None
        forms = {"y": saved["previous"], "final_h": saved["h"]} | (
            {"final_c": saved["c"]} if "c" in saved else {}
        )
        given = {
            f"d{name}": cotangents[name] if name in cotangents else jnp.zeros_like(form)
            for name, form in forms.items()
        }
        results = RecurrenceBackward(self.cell, self.reverse, self.algorithm, self.exact)(
            **given, **{name: saved.get(name) for name in ("w", "lengths", "resets", *self.keeps)}
        )
        gradients = {name: results[f"d{name}"] for name in ("inputs", "h", "c") if name in wanted}
        dproducts = results["dproducts" if "dproducts" in results else "dinputs"]
        if "w" in wanted:
            product = WeightGradient(saved["w"].dtype, self.exact)
            gradients["w"] = product(a=saved["previous"], b=dproducts)["y"]
        if "bias" in wanted:
            gradients["bias"] = Epilogue().back_to_sums({}, dproducts, wanted)["bias"]
        return gradients


@dataclasses.dataclass(frozen=True)
class RecurrenceBackward(_Sequence):
    target = "recurrence_backward"
    rows = (
        "dy",
        "dfinal_h",
        "dfinal_c",
        "lengths",
        "resets",
        "kept",
        "previous",
        "dinputs",
        "dproducts",
        "dh",
        "dc",
    )

    def results(self, dy: Spec, dfinal_h: Spec, w: Spec, **_: Spec) -> dict[str, Spec]:
        gates = Spec((*dy.shape[:-1], w.shape[1]), dy.dtype)
        extra = {"lstm": {"dc": like(dfinal_h)}, "gru": {"dproducts": gates}}.get(self.cell, {})
        return {"dinputs": gates, "dh": like(dfinal_h)} | extra

    def reference(
        self, dy: Array, dfinal_h: Array, w: Array, kept: Array, previous: Array, **given: Array
    ) -> Arrays:
        real, w = kept.dtype, rounded_factor(w, dy.dtype)

        def step(state: Any, active: Any, zeroed: Any, dy: Array, kept: Array, h: Array) -> Any:
            parts = jnp.split(kept, kept.shape[-1] // h.shape[-1], -1)
            of_inputs, of_products, dh, dc = _cell_backward(
                self.cell, parts, h, state[0] + dy, state[1]
            )
            gates = [
                jnp.where(active, jnp.concatenate(of, -1), 0) for of in (of_inputs, of_products)
            ]
            dh += dot(gates[1], w, ((h.ndim - 1,), (1,)), self.exact)
            dh, dc = jnp.where(active, dh, state[0]), jnp.where(active, dc, state[1])
            return (zeroed(dh), zeroed(dc)), gates

        state = dfinal_h.astype(real), given.get("dfinal_c", dfinal_h).astype(real)
        sequences = [array.astype(real) for array in (dy, kept, previous)]
        (dh, dc), (dinputs, dproducts) = self._scan(step, state, sequences, given, not self.reverse)
        results = {"dinputs": dinputs, "dproducts": dproducts, "dh": dh, "dc": dc}
        return {
            name: results[name].astype(dy.dtype)
            for name in self.results(like(dy), like(dfinal_h), like(w))
        }
