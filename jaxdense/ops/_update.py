"""The optimiser's step, on stored gradients or straight from a weight gradient's product.

``OptimizerOptions`` in ``ffi/common/options.h`` describes the operands that all parameters share.
"""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any

import jax.numpy as jnp
from jax import Array

from .._ffi import Arrays, Op, Site, Spec, like
from ._parts import list_scratch
from ._product import WeightGradient, fusion_pays, split_scratch

# As many as fit the arguments of a CUDA kernel.
MAX_PARAMETERS = 32
# The operand `settings`. SGD's momentum is b1.
SETTINGS = ("learning_rate", "l1", "l2", "weight_decay", "clip_value", "b1", "b2", "eps")


def safe_sqrt(x: Array) -> Array:
    """The square root, with a derivative of 0 at 0 and not an infinite one."""
    return jnp.where(x == 0, 0, jnp.sqrt(jnp.where(x == 0, 1, x)))


def _settings(operands: Arrays, dtype: Any) -> Arrays:
    scalars = dict(zip(SETTINGS, operands["settings"], strict=True))
    scalars |= {name: array for name, array in operands.items() if array.ndim == 0}
    return {name: a if name == "finite" else a.astype(dtype) for name, a in scalars.items()}


def _shaped(gradient: Array, w: Array, settings: Arrays, decayed: bool) -> Array:
    """The gradient as the global clip sees it."""
    if "loss_scale" in settings:
        gradient /= settings["loss_scale"]
    if decayed:
        gradient += settings["l1"] * jnp.sign(w) + 2 * settings["l2"] * w
    return jnp.clip(gradient, -settings["clip_value"], settings["clip_value"])


def _debiased(moment: Array, decay: Array, count: Array) -> Array:
    """``moment / (1 - decay**count)``, without that difference's cancellation."""
    log_decay = jnp.log(jnp.where(decay == 0, 1e-30, decay))
    return moment / -jnp.expm1(count * log_decay)


def _step(
    gradient: Array,
    w: Array,
    moments: Array | None,
    operands: Arrays,
    decayed: bool,
    nesterov: bool,
) -> tuple[Array, Array | None]:
    s = _settings(operands, w.dtype)
    gradient = _shaped(jnp.where(s["finite"], gradient, 0), w, s, decayed) * s.get("clip_scale", 1)
    direction, kept = gradient, []
    if moments is not None and len(moments) == 2:
        first = s["b1"] * moments[0] + (1 - s["b1"]) * gradient
        second = s["b2"] * moments[1] + (1 - s["b2"]) * jnp.square(gradient)
        count = (operands["step"] - operands["skipped"] + 1).astype(w.dtype)
        spread = safe_sqrt(_debiased(second, s["b2"], count)) + s["eps"]
        direction, kept = _debiased(first, s["b1"], count) / spread, [first, second]
    elif moments is not None:
        velocity = gradient + s["b1"] * moments[0]
        direction, kept = gradient + s["b1"] * velocity if nesterov else velocity, [velocity]
    if decayed:
        direction += s["weight_decay"] * w
    new_w = jnp.where(s["finite"], w - s["learning_rate"] * s["lr_scale"] * direction, w)
    return new_w, None if moments is None else jnp.where(s["finite"], jnp.stack(kept), moments)


def _count(operands: Collection[str]) -> int:
    return sum(name.startswith("gradient") for name in operands)


@dataclasses.dataclass(frozen=True)
class _InPlaceStep(Op):
    """Each `w` and `moments` operand is overwritten by the result "new_" + its name."""

    moment_count: int
    nesterov: bool

    def in_place(self, operands: Collection[str]) -> dict[str, str]:
        return {f"new_{n}": n for n in operands if n.rstrip("0123456789") in ("w", "moments")}

    def results(self, **operands: Spec) -> dict[str, Spec]:
        return {new: like(operands[old]) for new, old in self.in_place(operands).items()}


@dataclasses.dataclass(frozen=True)
class Update(_InPlaceStep):
    """One step for `gradient0`, `w0`, `moments0`, `gradient1`, and so on."""

    decayed: int  # bit i: L1, L2 and weight decay touch parameter i
    packed: int = 0  # so many of the first have their moments side by side in `moments`

    target = "update"

    def reference(self, **operands: Array) -> Arrays:
        results: dict[str, Any] = {}
        first = 0
        for i in range(_count(operands)):
            gradient, w = operands[f"gradient{i}"], operands[f"w{i}"]
            moments, decayed = operands.get(f"moments{i}"), bool(self.decayed >> i & 1)
            if i < self.packed:
                moments, first = operands["moments"][:, first : first + w.size], first + w.size
            stepped = _step(gradient, w, moments, operands, decayed, self.nesterov)
            results[f"new_w{i}"], results[f"new_moments{i}"] = stepped
        if self.packed:
            parts = [results[f"new_moments{i}"] for i in range(self.packed)]
            results["new_moments"] = jnp.concatenate(parts, -1)
        return {name: results[name] for name in self.in_place(operands)}


@dataclasses.dataclass(frozen=True)
class ProductUpdate(_InPlaceStep):
    """One step for the weight matrix `w`, whose gradient ``a.T @ b`` never reaches memory."""

    exact: bool

    target = "product_update"
    rows = ("a", "b")

    def attributes(self) -> dict[str, Any]:
        return super().attributes() | {"transpose_a": True, "transpose_b": False}

    def _stored(self, run: Callable[..., Arrays], a: Array, b: Array, **operands: Array) -> Arrays:
        """The same through a stored gradient. ``run(op, **operands)`` applies an op."""
        gradient = run(WeightGradient(operands["w"].dtype, self.exact), a=a, b=b)["y"]
        members = {f"{old}0": operands.pop(old) for old in self.in_place(operands).values()}
        results = run(
            Update(self.moment_count, self.nesterov, decayed=1),
            gradient0=gradient,
            **members,
            **operands,
        )
        return {name.removesuffix("0"): array for name, array in results.items()}

    def reference(self, **operands: Array) -> Arrays:
        return self._stored(lambda op, **given: op.reference(**given), **operands)

    def expansion(self, site: Site, a: Spec, b: Spec, **_: Spec) -> Callable[..., Arrays] | None:
        if site.devices == 1 and fusion_pays(site, *WeightGradient.sizes(a, b)):
            return None
        return lambda **operands: self._stored(lambda op, **given: op(**given), **operands)

    def scratch(self, site: Site, a: Spec, b: Spec, w: Spec, **_: Spec) -> Spec | None:
        return split_scratch(site, *WeightGradient.sizes(a, b), w.shape, w.dtype)


@dataclasses.dataclass(frozen=True)
class GradientNorm(Op):
    """The sum of squares of `gradient0`, `gradient1`, ... as the global clip sees them."""

    decayed: int

    target = "gradient_norm"

    def results(self, gradient0: Spec, **_: Spec) -> dict[str, Spec]:
        return {"squares": Spec((), gradient0.dtype)}

    def reference(self, **operands: Array) -> Arrays:
        settings = _settings(operands, operands["gradient0"].dtype)
        shaped = (
            _shaped(
                operands[f"gradient{i}"], operands[f"w{i}"], settings, bool(self.decayed >> i & 1)
            )
            for i in range(_count(operands))
        )
        return {"squares": jnp.stack([jnp.square(gradient).sum() for gradient in shaped]).sum()}

    def scratch(self, site: Site, **operands: Spec) -> Spec:
        return list_scratch(site, [operands[f"gradient{i}"] for i in range(_count(operands))])
