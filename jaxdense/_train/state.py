"""`TrainState`: everything that a training run carries from step to step."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._base.arguments import arithmetic_type, as_key, is_typed_key, one_of
from .._base.record import Record
from .._kernels.counters import LAST_STEP, STEP_AFTER_LAST, FoldIn
from .._nn.layer import check_option_names, is_layer, layers_in, size_of
from .._optim.accumulator import Accumulator
from .._optim.moments import Layout, Moments
from .._optim.optimizers import as_setting, shown
from .._optim.parameters import as_rules, by_rule, map_rules, parameters_of
from .._optim.protocol import Parameter, Rule

_FIRST_DYNAMIC_SCALE = 2.0**15
# Steps since the dynamic loss scale last changed; the best monitored value, the epochs since, and
# a number that stands for what was monitored, or 0.
GOOD_STEPS, PLATEAU_BEST, PLATEAU_COUNT, PLATEAU_SUBJECT = range(4)
NO_BEST = float(np.finfo(np.float32).max)  # JAX's debug mode would stop at an infinity

RULE_FIELDS = {"optimizer": "_rules", "norm_optimizer": "_norm_rules"}


@dataclasses.dataclass(frozen=True, eq=False, repr=False, init=False)
class TrainState(Record):
    """A frozen pytree, made by `init_state`. A step keeps its structure, and it can be donated.

    Attributes:
        params: the model.
        optimizer: as given to `init_state`, like ``norm_optimizer``, ``clip_norm`` and ``key``.
        step: the number of steps so far. From 2**31 on, it circles through its last 2**24 values.
        skipped: how many of them were not finite, and so changed nothing.
        loss_scale: the current factor on the loss.
        lr_scale: a factor on every learning rate, and on Optax's updates. It is 1 at first.
        ema_params: the running average of ``params``, or None without ``ema``.
        moments: ``params`` with each leaf's moments in its place, ``[count, *shape]``, or None.
            `Adam` has two and `SGD` at most one; Optax's state is not among them.
    """

    params: Any
    clip_norm: Array | None
    step: Array
    skipped: Array
    loss_scale: Array
    lr_scale: Array

    _rules: Any
    _norm_rules: Any
    _moments: tuple[Any, ...]  # these two are the fields of `Moments`
    _layout: Layout = dataclasses.field(metadata={"static": True})
    _ema: Array | None  # the decay
    _accumulator: Accumulator | None
    _progress: Array  # at GOOD_STEPS and the others
    # A typed key costs every jitted call as much as eight arrays do.
    _key_data: Array | None
    _key_impl: Any = dataclasses.field(metadata={"static": True})  # None for a raw key
    _scaling: str = dataclasses.field(metadata={"static": True})  # "default", "fixed", "dynamic"

    _remedy = "Call jd.init_state, or replace on a state."

    @property
    def optimizer(self) -> Any:
        return map_rules(lambda rule: rule.optimizer, self._rules)

    @property
    def norm_optimizer(self) -> Any:
        return map_rules(lambda rule: rule.optimizer, self._norm_rules)

    @property
    def key(self) -> Array | None:
        if self._key_impl is None or not isinstance(self._key_data, np.ndarray | Array):
            return self._key_data
        return jax.random.wrap_key_data(self._key_data, impl=self._key_impl)

    @property
    def ema_params(self) -> Any:
        if self._ema is None:
            return None
        pairs = zip(moments_and_averages(self)[1], jax.tree.leaves(self.params), strict=True)
        return _like_params(self, [w if average is None else average for average, w in pairs])

    @property
    def moments(self) -> Any:
        return _like_params(self, moments_and_averages(self)[0])

    def replace(self, **changes: Any) -> "TrainState":
        """A checked copy with other attributes.

        New ``params`` may differ in ``dtype``, ``dropout`` or ``activation``, but not in their
        leaves' shapes. The moments and the step stay, and a default loss scale follows the type.
        """
        plain = ("params", "clip_norm", "step", "skipped", "loss_scale", "lr_scale")
        check_option_names("TrainState.replace", changes, (*plain, *RULE_FIELDS, "key"))
        fields = {name: value for name, value in changes.items() if name in plain}
        if "key" in changes:
            fields |= key_fields(changes["key"])
        for name in changes.keys() & {"step", "skipped", "lr_scale"}:
            old = getattr(self, name)
            value = (as_setting if name == "lr_scale" else as_count)(name, changes[name])
            fields[name] = jnp.broadcast_to(jnp.array(value, old.dtype), old.shape)
        if "step" in changes and "skipped" not in changes:
            fields["skipped"] = jnp.minimum(self.skipped, fields["step"])
        for name in changes.keys() & RULE_FIELDS:
            fields[RULE_FIELDS[name]] = as_rules(name, changes[name])
        if changes.get("clip_norm") is not None:
            fields["clip_norm"] = jnp.array(as_setting("clip_norm", changes["clip_norm"]))
        state = dataclasses.replace(self, **fields)
        if changes.keys() & {"params", "optimizer", "norm_optimizer"}:
            _check_moments(state, self)
            state = _taking_over(state, self)
        if "loss_scale" in changes:
            scale = scale_fields(changes["loss_scale"], state.params)
            if scale["_scaling"] == "fixed" and is_dynamic(self):
                scale["_scaling"] = self._scaling  # a new value, from which the scale moves on
            return dataclasses.replace(state, **scale)
        if is_dynamic(state) != is_dynamic(self):
            return dataclasses.replace(state, **scale_fields(None, state.params))
        return state

    def __repr__(self) -> str:
        def summary(node: Any) -> str:
            return f"{node.dtype}{list(node.shape)}" if hasattr(node, "shape") else repr(node)

        nodes = jax.tree_util.tree_leaves_with_path(self.params, is_leaf=is_layer)
        total = sum(getattr(node, "num_params", size_of(node)) for _, node in nodes)
        counters = ("step", "skipped", "loss_scale", "lr_scale")
        lines = [", ".join(f"{name}={shown(getattr(self, name), 10)}" for name in counters)]
        lines.append(f"optimizer={self.optimizer!r}")
        if self.norm_optimizer is not None:
            lines.append(f"norm_optimizer={self.norm_optimizer!r}")
        if self.clip_norm is not None:
            lines.append(f"clip_norm={shown(self.clip_norm, 10)}")
        lines += [f"params{jax.tree_util.keystr(path)}: {summary(node)}" for path, node in nodes]
        return "\n  ".join(["TrainState(", *lines, f"{total:,} parameters in all"]) + "\n)"


jax.tree_util.register_dataclass(TrainState)


def as_count(name: str, value: Any) -> Any:
    if isinstance(value, jax.core.Tracer):
        return value
    if (count := np.asarray(value)).min() < 0:
        raise ValueError(f"{name} is {value}, expected at least 0.")
    return np.where(count > LAST_STEP, STEP_AFTER_LAST + count.astype(np.int64) % 2**24, count)


def as_state(state: Any) -> TrainState:
    if not isinstance(state, TrainState):
        raise TypeError(
            f"state is a {type(state).__name__}, expected a TrainState from jd.init_state."
        )
    return state


def parameters(state: TrainState) -> list[Parameter]:
    return parameters_of(state.params, state._rules, state._norm_rules)


def moments_of(state: TrainState) -> Moments:
    return Moments(state._moments, state._layout)


def moments_and_averages(state: TrainState) -> tuple[list[Any], list[Any]]:
    """For each leaf, or None. The axes of an ensemble stay in front."""
    by_leaf, lead = moments_of(state).by_leaf(), (slice(None),) * state.step.ndim
    if state._ema is None:
        return by_leaf, [None] * len(by_leaf)
    return (
        [None if a is None or a.shape[len(lead)] == 1 else a[*lead, :-1] for a in by_leaf],
        [None if a is None else a[*lead, -1] for a in by_leaf],
    )


def _like_params(state: TrainState, leaves: list[Any]) -> Any:
    return jax.tree.unflatten(jax.tree.structure(state.params), leaves)


def steps_an_update(state: TrainState) -> int:
    return state._accumulator.every if state._accumulator else 1


def updates_of(state: TrainState, step: Array, skipped: Array) -> Array:
    """How many updates have been applied, at those values of the state's counters."""
    return (step - skipped) // state._accumulator.every if state._accumulator else step - skipped


def with_rules(state: TrainState, new: Mapping[Rule, Rule]) -> TrainState:
    rules, norm_rules = map_rules(
        lambda rule: new.get(rule, rule), (state._rules, state._norm_rules)
    )
    return dataclasses.replace(state, _rules=rules, _norm_rules=norm_rules)


def kernels_fold(key: Any) -> bool:
    """Whether our kernels can fold a step into this kind of key."""
    return str(jax.random.key_impl(key)) == FoldIn.impl


def step_key(state: TrainState) -> Array | None:
    if (key := state.key) is None:
        return None
    if not kernels_fold(key):
        return jax.random.fold_in(key, state.step)
    folded = FoldIn()(seed=state._key_data, step=state.step)["folded"]
    return dataclasses.replace(state, _key_data=folded).key


def _computes_in_float16(params: Any) -> bool:
    return any(layer.dtype == np.float16 for layer in layers_in(params))


def is_dynamic(state: TrainState) -> bool:
    if state._scaling == "default":
        return _computes_in_float16(state.params)
    return state._scaling == "dynamic"


def active_loss_scale(state: TrainState) -> Array | None:
    """The loss scale, or None where it is known to be 1."""
    return state.loss_scale if state._scaling == "fixed" or is_dynamic(state) else None


def scale_fields(loss_scale: Any, params: Any) -> dict[str, Any]:
    if loss_scale is None:
        scaling, value = "default", _FIRST_DYNAMIC_SCALE if _computes_in_float16(params) else 1
    elif isinstance(loss_scale, str):
        scaling, value = one_of("loss_scale", loss_scale, ("dynamic",)), _FIRST_DYNAMIC_SCALE
    else:
        scaling, value = "fixed", as_setting("loss_scale", loss_scale)
    return {"_scaling": scaling, "loss_scale": jnp.array(value, jnp.float32)}


def key_fields(key: Any) -> dict[str, Any]:
    if key is None:
        return {"_key_data": None, "_key_impl": None}
    impl = jax.random.key_impl(key) if is_typed_key(as_key("key", key)) else None
    return {"_key_data": jnp.array(jax.random.key_data(key)), "_key_impl": impl}


def check_trainable(parameter: Parameter) -> None:
    dtype = parameter.value.dtype
    if dtype != arithmetic_type(dtype):
        remedy = (
            "array.astype(jnp.float32)"
            if parameter.is_bare
            else f"astype(jnp.{dtype}, param_dtype=jnp.float32)"
        )
        raise TypeError(
            f"{parameter.name} is {dtype}, too coarse for small steps; expected float32 or "
            f"float64. Convert it with {remedy}."
        )


def _check_moments(state: TrainState, before: TrainState) -> None:
    new, old = parameters(state), jax.tree.leaves(before.params)
    if len(new) != len(old):
        raise ValueError(
            f"params has {len(new)} leaves, but the state's moments are for {len(old)}. "
            "Call jd.init_state for another architecture."
        )
    for parameter, leaf, moments in zip(new, old, moments_of(state).by_leaf(), strict=True):
        if jnp.shape(parameter.value) != leaf.shape:
            came = jnp.shape(parameter.value)
            raise ValueError(f"{parameter.name} has shape {came}, expected {leaf.shape}.")
        if parameter.rule is None or not parameter.is_trained:
            continue
        check_trainable(parameter)
        if moments is None and state._ema is not None:
            raise ValueError(f"{parameter.name} has no average. Call jd.init_state to start one.")
        count = 0 if moments is None else moments.shape[state.step.ndim] - (state._ema is not None)
        if parameter.rule.moment_count != count:
            raise ValueError(
                f"{parameter.name} has {count} moments, but {parameter.rule.optimizer} keeps "
                f"{parameter.rule.moment_count}. Call jd.init_state to start new ones."
            )


def _taking_over(state: TrainState, before: TrainState) -> TrainState:
    """The state with what its rules keep in themselves, and its accumulator, fitted to it."""
    leaves = parameters(state)
    old = {tuple(own): rule for rule, own in by_rule(parameters(before)).items()}
    rules = {
        rule: rule.taking_over(old.get(tuple(own)), own) for rule, own in by_rule(leaves).items()
    }
    accumulator = state._accumulator and state._accumulator.fitted_to(leaves)
    return dataclasses.replace(with_rules(state, rules), _accumulator=accumulator)
