"""A whole training step of a chain of blocks, as one op."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .._base.misses import missing
from .._kernels import masks
from .._kernels.chain import infer
from .._kernels.chain import obstacle as obstacle_of_layers
from .._kernels.fused import narrow, passes
from .._kernels.fused.call import Caller
from .._kernels.fused.gpu import target_at
from .._kernels.fused.layers import NoPlanError
from .._kernels.fused.tiles import MAX_MEMBERS
from .._kernels.fused.update import Member, Updater
from .._kernels.layers import lacks_rows
from .._nn.chain import Chain
from .._nn.layer import Role
from .._optim.native import NativeRule
from .._optim.parameters import by_rule
from .._primitive import Arrays, Op, Site, Spec
from ..ops._loss import Loss, averaging
from .gradients import step_by_gradients
from .objective import Objective
from .state import (
    TrainState,
    active_loss_scale,
    is_dynamic,
    kernels_fold,
    moments_of,
    parameters,
    step_key,
)
from .update import GOOD_STEPS_TO_DOUBLE, LARGEST_DYNAMIC_SCALE, Rates, gradient_limit

# The fields of a state that a step changes.
_CHANGED = ("params", "_moments", "step", "skipped")
_CHANGED_IF_DYNAMIC = ("loss_scale", "_progress")
# The fused kernels decay a product's weights, and train all else but BatchNorm's statistics.
_ROLES = {"w": {Role.WEIGHT}, "mean": {Role.STATISTIC}, "var": {Role.STATISTIC}}


def obstacle(state: TrainState, chain: Chain, x: Array, given: Arrays) -> str | None:
    """The key in `MISSES` of what keeps any GPU's plan from taking this step."""
    leaves, moments, chain = parameters(state), moments_of(state), chain.past_encodings()
    used = [pair for layer in chain.numbered for pair in (layer.operands | layer.running).items()]
    # The step by gradients raises the error.
    is_refused = (state.key is None and chain.drops) or lacks_rows(chain.numbered, x)
    trains_all = (
        not (is_refused or state._accumulator)
        and sorted(position for _, position in used) == list(range(len(leaves)))
        and all(leaves[p].role in _ROLES.get(name, {Role.BIAS, Role.NORM}) for name, p in used)
        and all(isinstance(leaf.rule, NativeRule) for leaf in leaves)
        and len({leaves[position].rule for position in moments.packed}) <= 1
    )
    is_float32 = all(
        a.dtype == jnp.float32 for a in jax.tree.leaves((state.params, moments.arrays))
    )
    return obstacle_of_layers(chain.layers, x, *jax.tree.leaves((given, state))) or (
        "types" if not is_float32 else None if trains_all else "optimizer"
    )


def _changed(state: TrainState) -> dict[str, Any]:
    return {
        name: getattr(state, name) for name in _CHANGED + _CHANGED_IF_DYNAMIC * is_dynamic(state)
    }


def _mask_operands(state: TrainState) -> Arrays:
    if kernels_fold(state.key):
        return {"seed": masks.seed_of(state.key), "step": state.step}
    return {"seed": masks.seed_of(step_key(state))}


def _members(state: TrainState, chain: Chain, updater: Updater) -> dict[int, Member]:
    """By their positions among the leaves, with those in the pack of moments first."""
    values, members = jax.tree.leaves(state.params), {}
    each = zip(chain.numbered, updater.gradients.layers, updater.weight_sources(), strict=True)
    for layer, gradients, of_w in each:
        for name, p in (layer.operands | layer.running).items():
            if name == "w":
                members[p] = Member("decayed_step", of_w, values[p], state._moments[p])
            elif name in gradients.parts:
                action = "average" if name in layer.running else "step"
                source = {"parts": gradients.parts[name]}
                members[p] = Member(action, source, values[p], state._moments[p], layer.momentum)
    # Vectors go before matrices, so that their short blocks are not the last to end. The first
    # layer goes last, so that the next step finds its weights in the cache.
    packed = moments_of(state).packed
    others = sorted(members.keys() - set(packed), key=lambda p: (members[p].w.ndim, -p))
    return {position: members[position] for position in (*packed, *others)}


def _is_one_launch(state: TrainState) -> bool:
    """Whether one launch can step every leaf, and only trained ones."""
    leaves = parameters(state)
    trains_all = all(leaf.is_trained for leaf in leaves)
    return trains_all and len(by_rule(leaves)) == 1 and len(leaves) < MAX_MEMBERS


def _update(
    call: Caller, state: TrainState, chain: Chain, gradients: passes.Passes, rates: Rates
) -> Arrays:
    leaves, moments = parameters(state), moments_of(state)
    shapes = [layer.shape for layer in chain.layers]
    updater = Updater(call, gradients, shapes, state.clip_norm is not None)
    members = _members(state, chain, updater)
    # One launch for each optimiser, unless it has more members than fit beside the loss.
    launches: list[Any] = []
    for rule, rate in zip(by_rule(leaves), rates, strict=True):
        own = [position for position in members if leaves[position].rule is rule]
        launches += [
            (rule, rate, own[i : i + MAX_MEMBERS - 1]) for i in range(0, len(own), MAX_MEMBERS - 1)
        ]

    scalars = {"lr_scale": state.lr_scale, "clip_norm": state.clip_norm, "ema": state._ema}
    if len(rates) > 1:
        scalars["limit"] = gradient_limit(state, rates, active_loss_scale(state)).value()
    if state.clip_norm is not None and not gradients.launch:
        trained = [
            (rule, [members[p] for p in own if leaves[p].is_trained]) for rule, _, own in launches
        ]
        scalars["squares"] = jnp.concatenate(
            [updater.squares(rule.settings, own) for rule, own in trained if own]
        )
    counters = {"step": state.step, "skipped": state.skipped}
    if is_dynamic(state):
        counters |= {"loss_scale": state.loss_scale, "progress": state._progress}

    values = [leaf.value for leaf in leaves]
    totals: Arrays = {}
    for rule, rate, own in launches:
        options = scalars | {
            "settings": rule.settings,
            "learning_rate": rate,
            "moment_count": rule.moment_count,
            "nesterov": rule.nesterov,
            "good_steps_to_double": GOOD_STEPS_TO_DOUBLE,
            "largest_loss_scale": LARGEST_DYNAMIC_SCALE,
        }
        pack = moments.pack if own[:1] == moments.packed[:1] else None
        stepped, pack, counted = updater.step(
            [members[p] for p in own], options, pack, {} if totals else counters
        )
        totals = totals or counted
        moments = moments.updated(
            {p: new.moments for p, new in zip(own, stepped, strict=True)}, pack
        )
        for position, new in zip(own, stepped, strict=True):
            values[position] = new.w
    value, totals["_progress"] = totals.pop("value"), totals.pop("progress", state._progress)
    params = jax.tree.unflatten(jax.tree.structure(state.params), values)
    state = dataclasses.replace(state, params=params, _moments=moments.arrays, **totals)
    return {"changed": _changed(state), "value": value}


@dataclasses.dataclass(frozen=True)
class TrainStep(Op):
    """`train_step` with a named loss. The device is not known while that is traced, so it is an op.

    On one GPU it expands to the kernels of `_kernels.fused`, and anywhere else to the usual step.
    """

    loss: Loss
    precision: str | None

    target = "generated"

    def results(self, state: TrainState, **_: Any) -> Arrays:
        return {"changed": _changed(state), "value": Spec((), jnp.float32)}

    def in_turn(self, state: TrainState, rates: Rates, x: Array, given: Arrays) -> Arrays:
        targets = given["labels" if "labels" in given else "targets"]
        objective = Objective(x, targets, self.loss, given.get("weights"))
        with jax.default_matmul_precision(self.precision):
            state, value = step_by_gradients(state, objective, rates)
        return {"changed": _changed(state), "value": value}

    def on_gpu(
        self, call: Caller, state: TrainState, rates: Rates, x: Array, given: Arrays
    ) -> Arrays:
        chain = Chain(state.params, training=True)
        loss, of_loss = averaging(self.loss, chain.outputs_for(x), given)
        chain, encoded = chain.past_encodings(), infer(chain.encodings, x)
        of_loss = of_loss | {"step": state.step, "skipped": state.skipped}
        if (scale := active_loss_scale(state)) is not None:
            of_loss["loss_scale"] = scale
        mask = _mask_operands(state) if chain.drops else {}
        clips = state.clip_norm is not None
        with contextlib.suppress(NoPlanError):
            problem = call, chain.layers, encoded, mask, loss, of_loss
            gradients = narrow.differentiate(*problem, _is_one_launch(state), clips)
            if gradients is None:
                with missing(narrow.obstacle(chain.layers)):
                    gradients = passes.differentiate(*problem)
            return _update(call, state, chain, gradients, rates)
        return missing("plan")(self.in_turn)(state, rates, x, given)

    @property
    def composition(self) -> Callable[..., Arrays]:
        return self.in_turn

    def expansion(self, site: Site, **_: Any) -> Callable[..., Arrays]:
        target = target_at(site)
        return (
            functools.partial(self.on_gpu, Caller(target, site.groups))
            if target
            else missing("sharding")(self.in_turn)
        )


def train_step(
    state: TrainState, x: Array, given: Arrays, loss: Loss, rates: Rates
) -> tuple[TrainState, Array]:
    precision = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
    results = TrainStep(loss, precision)(state=state, rates=rates, x=x, given=given)
    return dataclasses.replace(state, **results["changed"]), results["value"]
