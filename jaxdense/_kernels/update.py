"""The optimiser's step, on stored gradients or straight from a weight gradient's product.

``OptimizerOptions`` in ``ffi/common/options.h`` describes the operands that all parameters share.
"""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from .._primitive import Arrays, Op, Site, Spec, Substitute
from .parts import list_scratch
from .product import WeightGradient, fusion_pays, split_scratch

# As many as fit the arguments of a CUDA kernel.
MAX_PARAMETERS = 32
# The operand `settings`. SGD's momentum is b1. No clip_value is -1: JAX's debug mode would stop at
# an infinity.
SETTINGS = ("learning_rate", "l1", "l2", "weight_decay", "clip_value", "b1", "b2", "eps")
# A step with a larger rate or setting is skipped.
LARGEST_RATE = 2.0**32


def safe_sqrt(x: Array) -> Array:
    """The square root, with a derivative of 0 at 0 and not an infinite one."""
    return jnp.where(x == 0, 0, jnp.sqrt(jnp.where(x == 0, 1, x)))


def _settings(operands: Arrays, dtype: Any) -> Arrays:
    scalars = _by_name(operands["settings"])
    scalars |= {name: array for name, array in operands.items() if array.ndim == 0}
    return {name: a if name == "finite" else a.astype(dtype) for name, a in scalars.items()}


def _by_name(settings: Array) -> Arrays:
    named = dict(zip(SETTINGS, settings, strict=True))
    return named | {"clip_value": jnp.where(named["clip_value"] < 0, jnp.inf, named["clip_value"])}


class Limit(NamedTuple):
    """A step is taken only if all gradients, with the loss scale on them, are below this.

    It is the operand "limit", or follows from an optimiser's "settings" and the other operands.
    The kernels can work that out for float32, which saves XLA much of a small step's compilation.
    """

    operands: Arrays
    moment_count: int = 0

    def value(self, dtype: Any = jnp.float32) -> Array:
        """Below it, Adam's squares, the velocity and the change of a weight of `dtype` stay finite.

        It is 0 if a setting is NaN or absurd.
        """
        if "limit" in self.operands:
            return self.operands["limit"]
        s, info = _settings(self.operands, dtype), jnp.finfo(dtype)
        rate, scale = abs(s["learning_rate"] * s["lr_scale"]), s.get("loss_scale", 1)
        by_rate = jnp.minimum(2.0 ** (info.maxexp - 1), 2.0 ** (info.maxexp - 16) / rate)
        by_velocity = jnp.maximum(1 - s["b1"], 2.0**-24) * by_rate
        room = 2.0 ** (info.maxexp // 2 - 1) if self.moment_count == 2 else by_velocity
        others = rate * (1 + s["weight_decay"]) + s["l1"] + s["l2"] + s["b1"] + s["b2"] + s["eps"]
        is_usable = (abs(others) < LARGEST_RATE) & (s["clip_value"] > 0) & (scale > 0)
        limit = jnp.where(s["clip_value"] < room, jnp.inf, room * scale)
        return jnp.where(is_usable, jnp.minimum(limit, info.max), 0)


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


def averaged(average: Array, w: Array, decay: Array) -> Array:
    """``decay * average + (1 - decay) * w``, which stays put where the two are equal."""
    return w + decay.astype(w.dtype) * (average - w)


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
    direction, kept, given = gradient, [], [] if moments is None else list(moments)
    average = given.pop() if "ema" in s else None
    if len(given) == 2:
        limits = jnp.finfo(w.dtype)  # ffi/math/optimizer.h has the reasons
        s |= {name: jnp.where(s[name] < 1, s[name], 1 - limits.epsneg) for name in ("b1", "b2")}
        s["eps"] = jnp.maximum(s["eps"], 32 * limits.tiny**0.5)
        first = s["b1"] * given[0] + (1 - s["b1"]) * gradient
        second = s["b2"] * given[1] + (1 - s["b2"]) * jnp.square(gradient)
        count = jnp.maximum(operands["step"] - operands["skipped"], 0).astype(w.dtype) + 1
        spread = safe_sqrt(_debiased(second, s["b2"], count)) + s["eps"]
        direction, kept = _debiased(first, s["b1"], count) / spread, [first, second]
    elif given:
        velocity = gradient + s["b1"] * given[0]
        direction, kept = gradient + s["b1"] * velocity if nesterov else velocity, [velocity]
    if decayed:
        direction += s["weight_decay"] * w
    new_w = jnp.where(s["finite"], w - s["learning_rate"] * s["lr_scale"] * direction, w)
    if average is not None:
        kept.append(averaged(average, new_w, s["ema"]))
    return new_w, None if moments is None else jnp.where(s["finite"], jnp.stack(kept), moments)


@dataclasses.dataclass(frozen=True)
class _InPlaceStep(Op):
    moment_count: int
    nesterov: bool

    overwrites = ("w", "moments")


@dataclasses.dataclass(frozen=True)
class Update(_InPlaceStep):
    """One step for each of `members`, which has a `gradient`, a `w` and its `moments`."""

    decayed: int  # bit i: L1, L2 and weight decay touch member i
    packed: int = 0  # so many of the first have their moments side by side in the operand `moments`

    target = "update"

    def results(self, members: list[Arrays], **shared: Spec) -> Arrays:
        return {"members": [Op.results(self, **own) for own in members]} | super().results(**shared)

    def reference(self, members: list[Arrays], **shared: Array) -> Arrays:
        stepped, first = [], 0
        for i, member in enumerate(members):
            w, moments, decayed = member["w"], member.get("moments"), bool(self.decayed >> i & 1)
            if i < self.packed:
                moments, first = shared["moments"][:, first : first + w.size], first + w.size
            w, moments = _step(member["gradient"], w, moments, shared, decayed, self.nesterov)
            stepped.append({"new_w": w, "new_moments": moments})
        pack: list[Any] = [member.pop("new_moments") for member in stepped[: self.packed]]
        return {"members": stepped} | ({"new_moments": jnp.concatenate(pack, -1)} if pack else {})


@dataclasses.dataclass(frozen=True)
class ProductUpdate(_InPlaceStep):
    """One step for the weight matrix `w`, whose gradient ``a.T @ b`` never reaches memory."""

    exact: bool

    target = "product_update"
    rows = ("a", "b")

    def attributes(self) -> dict[str, Any]:
        return super().attributes() | {"transpose_a": True, "transpose_b": False}

    def in_turn(self, a: Array, b: Array, w: Array, moments: Any = None, **shared: Array) -> Arrays:
        gradient = WeightGradient(w.dtype, self.exact)(a=a, b=b)["y"]
        member = {"gradient": gradient, "w": w, "moments": moments}
        op = Update(self.moment_count, self.nesterov, decayed=1)
        return op(members=[member], **shared)["members"][0]

    def expansion(self, site: Site, a: Spec, b: Spec, **_: Spec) -> Substitute:
        is_fused = site.devices == 1 and fusion_pays(site, *WeightGradient.sizes(a, b))
        return None if is_fused else self.in_turn

    def scratch(self, site: Site, a: Spec, b: Spec, w: Spec, **_: Spec) -> Spec | None:
        return split_scratch(site, *WeightGradient.sizes(a, b), w.shape, w.dtype)


@dataclasses.dataclass(frozen=True)
class GradientNorm(Op):
    """The sum of squares of the `gradient` of each of `members`, as the global clip sees it."""

    decayed: int

    target = "gradient_norm"

    def results(self, members: list[Arrays], **_: Spec) -> Arrays:
        return {"squares": Spec((), members[0]["w"].dtype)}

    def reference(self, members: list[Arrays], **shared: Array) -> Arrays:
        settings = _settings(shared, members[0]["w"].dtype)
        shaped = (
            _shaped(member["gradient"], member["w"], settings, bool(self.decayed >> i & 1))
            for i, member in enumerate(members)
        )
        return {"squares": jnp.stack([jnp.square(gradient).sum() for gradient in shaped]).sum()}

    def scratch(self, site: Site, members: list[Arrays], **_: Spec) -> Spec:
        return list_scratch(site, [member["gradient"] for member in members])
