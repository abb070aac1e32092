"""A whole training step of a chain of blocks, as one op."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .. import _stack
from .._ffi import Arrays, Op, Site, Spec, like, numbered, use_backend
from .._forward import as_stack
from .._layer import Role
from .._parameters import Parameter
from .._state import TrainState, active_loss_scale, is_dynamic, parameters
from .._stepping import Rates, rules_of, step_key
from ..ops import _mask
from ..ops._loss import Loss, as_mean
from . import layers
from .call import Caller
from .chain import can_fuse
from .gpu import target_at
from .update import MAX_MEMBERS, Member, Updater

# The fields of a state that a step changes.
_CHANGED = ("params", "_moments", "step", "skipped")
_CHANGED_IF_DYNAMIC = ("loss_scale", "_progress")
# The operand of `Normalize` that each vector of a block becomes.
_OPERANDS = {
    "b": "shift",
    "norm_w": "scale",
    "norm_b": "bias",
    "running_mean": "mean",
    "running_var": "var",
}

# (state, x, targets, loss, weights, rates) -> (state, value), on any device
GeneralStep = Callable[..., tuple[TrainState, Array]]


def fits(state: TrainState, *batch: Array) -> bool:
    """Whether a GPU's plan could take this step."""
    leaves = parameters(state)
    pack_rules = {leaves[position].rule for position, _ in state._layout}
    blocks = as_stack(state.params)
    # The general step says what is wrong with these two.
    lacks_key = state.key is None and any(block.dropout for block in blocks)
    lacks_rows = batch[0].size == batch[0].shape[-1] and any(b.norm == "batch" for b in blocks)
    return (
        can_fuse(blocks, *batch, *jax.tree.leaves(state))
        and not (lacks_key or lacks_rows)
        and all(leaf.rule is not None for leaf in leaves)
        and len(pack_rules) <= 1
        and all(moments.dtype == jnp.float32 for moments in jax.tree.leaves(state._moments))
    )


def _changed(state: TrainState) -> dict[str, Any]:
    return {
        name: getattr(state, name) for name in _CHANGED + _CHANGED_IF_DYNAMIC * is_dynamic(state)
    }


def _named(stem: str, tree: Any) -> dict[str, Any]:
    return numbered({stem: leaf} for leaf in jax.tree.leaves(tree))


def _rebuilt(stem: str, structure: Any, arrays: dict[str, Any]) -> Any:
    return structure.unflatten([arrays[f"{stem}{i}"] for i in range(structure.num_leaves)])


def _mask_operands(state: TrainState) -> Arrays:
    key = state.key
    if key is None or not any(block.dropout for block in as_stack(state.params)):
        return {}
    if str(jax.random.key_impl(key)) == "threefry2x32":  # the kernels can fold the step in
        return {"seed": _mask.seed_of(key), "step": state.step}
    return {"seed": _mask.seed_of(step_key(state))}


def _members(state: TrainState, leaves: Sequence[Parameter], updater: Updater) -> dict[int, Member]:
    """By their positions among the leaves, with those in the pack of moments first."""
    blocks, in_pack = as_stack(state.params), dict(state._layout)
    of_weights = updater.weight_sources()
    owners = [i for i, block in enumerate(blocks) for _ in jax.tree.leaves(block)]
    members = {}
    for position, (leaf, i, moments) in enumerate(
        zip(leaves, owners, state._moments, strict=False)
    ):
        parts = updater.gradients.layers[i].parts.get(_OPERANDS.get(leaf.path[-1].name, ""))
        if leaf.role is Role.WEIGHT:
            members[position] = Member("decayed_step", of_weights[i], leaf.value, moments)
        elif parts is not None:
            action = "step" if leaf.is_trained else "average"
            members[position] = Member(
                action, {"parts": parts}, leaf.value, moments, blocks[i].norm_momentum
            )
    # Vectors go before matrices, so that their short blocks are not the last to end. The first
    # layer goes last, so that the next step finds its weights in the cache.
    others = sorted(members.keys() - in_pack.keys(), key=lambda p: (members[p].w.ndim, -p))
    return {position: members[position] for position in (*in_pack, *others)}


def _update(
    call: Caller, state: TrainState, gradients: layers.Gradients, rates: Rates
) -> tuple[TrainState, Array]:
    leaves = parameters(state)
    shapes = [block.w.shape for block in as_stack(state.params)]
    updater = Updater(call, gradients, shapes, state.clip_norm is not None)
    members = _members(state, leaves, updater)
    # One launch for each optimiser, unless it has more members than fit beside the loss.
    launches = []
    for rule, rate in zip(rules_of(leaves), rates, strict=True):
        own = [position for position in members if leaves[position].rule is rule]
        launches += [
            (rule, rate, own[i : i + MAX_MEMBERS - 1]) for i in range(0, len(own), MAX_MEMBERS - 1)
        ]

    scalars = {"lr_scale": state.lr_scale, "clip_norm": state.clip_norm}
    if state.clip_norm is not None:
        trained = [
            (rule, [members[p] for p in own if leaves[p].is_trained]) for rule, _, own in launches
        ]
        scalars["squares"] = jnp.concatenate(
            [updater.squares(rule, own) for rule, own in trained if own]
        )
    counted = {"step": state.step, "skipped": state.skipped}
    if is_dynamic(state):
        counted |= {"loss_scale": state.loss_scale, "progress": state._progress}

    values, moments = [leaf.value for leaf in leaves], list(state._moments)
    totals: Arrays = {}
    for rule, rate, own in launches:
        has_pack = bool(state._layout) and own[0] == state._layout[0][0]
        pack = moments[-1] if has_pack else None
        new = updater.step(
            rule,
            [members[p] for p in own],
            scalars | {"learning_rate": rate},
            pack,
            {} if totals else counted,
        )
        totals = totals or new
        moments[-1] = new.get("new_moments", moments[-1])
        for i, position in enumerate(own):
            values[position], moments[position] = new[f"new_w{i}"], new.get(f"new_moments{i}")
    return dataclasses.replace(
        state,
        params=jax.tree.unflatten(jax.tree.structure(state.params), values),
        _moments=tuple(moments),
        step=totals["new_step"],
        skipped=totals["new_skipped"],
        loss_scale=totals.get("new_loss_scale", state.loss_scale),
        _progress=totals.get("new_progress", state._progress),
    ), totals["value"]


@dataclasses.dataclass(frozen=True)
class TrainStep(Op):
    """`train_step` with a named loss. It takes the batch and the leaves of ``(state, rates)``.

    On one GPU it expands to the kernels of this package. Anywhere else it is `general`.
    """

    structure: Any
    loss: str
    general: GeneralStep
    precision: str | None

    target = "generated"

    def results(self, **operands: Spec) -> dict[str, Spec]:
        shapes = {name: jax.ShapeDtypeStruct(s.shape, s.dtype) for name, s in operands.items()}
        changed = _named("new", _changed(_rebuilt("leaf", self.structure, shapes)[0]))
        return {name: like(array) for name, array in changed.items()} | {
            "value": Spec((), jnp.float32)
        }

    def _general(self, x: Array, weights: Array | None = None, **operands: Array) -> Arrays:
        state, rates = _rebuilt("leaf", self.structure, operands)
        targets = operands["labels" if "labels" in operands else "targets"]
        with jax.default_matmul_precision(self.precision):
            state, value = self.general(state, x, targets, self.loss, weights, rates)
        return _named("new", _changed(state)) | {"value": value}

    def _fused(self, call: Caller, x: Array, **operands: Array) -> Arrays:
        state, rates = _rebuilt("leaf", self.structure, operands)
        blocks = as_stack(state.params)
        given: Arrays = {
            name: operands[name] for name in ("labels", "targets", "weights") if name in operands
        }
        factor, given = as_mean(given, x.shape[:-1])
        given |= {"step": state.step, "skipped": state.skipped}
        if (scale := active_loss_scale(state)) is not None:
            given["loss_scale"] = scale
        gradients = layers.differentiate(
            call,
            _stack.as_layers(blocks, training=True),
            layers.as_factor(x, blocks[0].dtype),
            _mask_operands(state),
            Loss(self.loss, factor=factor),
            given,
        )
        state, value = _update(call, state, gradients, rates)
        return _named("new", _changed(state)) | {"value": value}

    @property
    def composition(self) -> Callable[..., Arrays]:
        return self._general

    def reference(self, **operands: Array) -> Arrays:
        with use_backend("reference"):
            return self._general(**operands)

    def expansion(self, site: Site, **_: Spec) -> Callable[..., Arrays]:
        if (target := target_at(site)) is None:
            return self._general

        def expanded(**operands: Array) -> Arrays:
            with contextlib.suppress(layers.NoPlanError):
                return self._fused(Caller(target, site.groups), **operands)
            return self._general(**operands)

        return expanded


def train_step(
    state: TrainState, x: Array, given: Arrays, loss: str, rates: Rates, general: GeneralStep
) -> tuple[TrainState, Array]:
    precision = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
    op = TrainStep(jax.tree.structure((state, rates)), loss, general, precision)
    results = op(x=x, **given, **_named("leaf", (state, rates)))
    changed = _rebuilt("new", jax.tree.structure(_changed(state)), results)
    return dataclasses.replace(state, **changed), results["value"]
