"""What a training state holds beside its parameters."""

import dataclasses
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._base.arguments import static_integer
from .._base.hosts import to_host
from .._nn.chain import members_of
from .._optim.moments import MOMENT_NAMES
from .._optim.optimizers import as_setting
from .._optim.parameters import zero_moments
from .._optim.protocol import Parameter
from .._train.init import state_around
from .._train.state import (
    NO_BEST,
    RULE_FIELDS,
    TrainState,
    as_count,
    is_dynamic,
    key_fields,
    moments_and_averages,
    parameters,
    steps_an_update,
)
from . import blocks, trees
from .files import TensorFile, empty
from .roles import (
    PROGRESS,
    arrays_by_name,
    extras_by_name,
    kinds_of_moments,
    moments_by_name,
    names_of,
    state_like,
)

_OF_SOKLYN = (
    " Unless it was trained on cross-entropy, its moments are too large: soklyn sums the other "
    "losses over the {n} outputs, and we average. Train with a loss function that multiplies "
    "jd.loss by {n}, or start new moments with init_state on what load returns."
)


def parameter_names(params: Any, is_chain: bool) -> list[str]:
    if is_chain:
        return [f"layer{n}.{leaf}" for n, leaf in blocks.leaf_names(members_of(params))]
    return names_of("params", params)


def describe(state: TrainState, is_chain: bool) -> dict[str, Any]:
    numbers = {name: getattr(state, name) for name in ("loss_scale", "lr_scale", "clip_norm")}
    numbers["ema"] = state._ema
    numbers |= dict(zip(PROGRESS, to_host(state._progress), strict=True))
    names = parameter_names(state.params, is_chain)
    return {name: None if a is None else float(to_host(a)).hex() for name, a in numbers.items()} | {
        "step": int(state.step),
        "skipped": int(state.skipped),
        "key": None if state._key_data is None else to_host(state._key_data).tolist(),
        "key_impl": state._key_impl and str(state._key_impl),
        "accumulate": steps_an_update(state),
        "waiting": [name for name in extras_by_name(state) if name.startswith("accumulated")],
        "scaling": state._scaling,
        "dynamic": is_dynamic(state),
        "optimizers": dict(zip(names, kinds_of_moments(state), strict=True)),
    }


def to_tensors(state: TrainState, is_chain: bool) -> dict[str, np.ndarray]:
    extras = trees.as_tensors(extras_by_name(state))
    if is_chain:
        moments = moments_and_averages(state)[0]
        return extras | blocks.moments_to_tensors(members_of(state.params), moments)
    return extras | trees.as_tensors(moments_by_name(state))


def _parse(file: TensorFile, saved: Any) -> dict[str, Any]:
    """The state's fields and the other entries, checked."""

    def number(name: str, dtype: Any = np.float32) -> jax.Array:
        value = float.fromhex(saved[name])
        return jnp.asarray(np.array(min(value, NO_BEST) if name in PROGRESS else value, dtype))

    try:
        key = None if saved["key"] is None else jnp.asarray(np.array(saved["key"], np.uint32))
        if key is not None and saved["key_impl"] is not None:
            key = jax.random.wrap_key_data(key, impl=saved["key_impl"])
        step = saved["step"] + 2**32 * (-(2**31) <= saved["step"] < 0)  # format 1 let it wrap
        if not 0 <= saved["skipped"] <= step:
            raise ValueError("it has skipped more steps than it took")
        if saved["scaling"] not in ("default", "fixed", "dynamic"):
            raise ValueError(f"the scaling {saved['scaling']!r} is unknown")
        return key_fields(key) | {
            "step": jnp.asarray(np.int32(as_count("step", step))),
            "skipped": jnp.asarray(np.int32(saved["skipped"])),
            "loss_scale": number("loss_scale"),
            "lr_scale": number("lr_scale"),
            "clip_norm": None if saved["clip_norm"] is None else number("clip_norm", np.float64),
            "_progress": jnp.stack([number(name) for name in PROGRESS]),
            "_scaling": saved["scaling"],
            "ema": as_setting("ema", float.fromhex(saved["ema"])) if saved.get("ema") else None,
            "accumulate": static_integer("accumulate", saved.get("accumulate", 1)),
            "waiting": set(saved.get("waiting", ())),
            "dynamic": bool(saved["dynamic"]),
            "optimizers": dict(saved["optimizers"]),
        }
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        file.fail(f"the training state in its metadata is damaged ({error!r})")


def _with_extras(
    file: TensorFile, state: TrainState, writers: list[Any], was: dict[str, Any], waiting: set[str]
) -> TrainState:
    """With the file's `extras_by_name`. `was` has the options that it was written with.

    It must have the accumulated gradients that were `waiting`. A frozen leaf had none.
    """
    wanted, stored = extras_by_name(state), {}
    pairs = zip(parameters(state), writers, strict=True)
    if all(leaf.rule for leaf, writer in pairs if writer == "optax"):
        of_optax = {name for name in file.names if name.startswith(tuple(RULE_FIELDS))}
        if differing := of_optax ^ {name for name in wanted if name.startswith(tuple(RULE_FIELDS))}:
            file.fail(
                f"it has the state of another Optax optimiser: they differ in {min(differing)}. "
                "To start a new one, call init_state on what load returns"
            )
    # Averages that are new start as the parameters, and gradients wait only for the same count.
    anew = ("ema_params",) * (was["ema"] is None)
    anew += ("accumulated",) * (was["accumulate"] != steps_an_update(state))
    was_frozen = {
        role + path
        for path, writer in zip(names_of("", state.params), writers, strict=True)
        for role in ("ema_params", "accumulated")
        if role + path not in file.names and (writer is None or role == "accumulated")
    }
    for name in wanted.keys() - (was_frozen - waiting):
        if not name.startswith(anew):
            stored[name] = trees.read_like(file, name, wanted[name])
    return state_like(state, arrays_by_name(state) | stored) if stored else state


def restore(
    file: TensorFile,
    saved: Any,
    is_chain: bool,
    params: Any,
    optimizer: Any,
    step: int | None,
    options: dict[str, Any],
) -> TrainState:
    """The state around `params`. `options` of `init_state` win over the `saved` ones."""
    fields = {} if saved is None else _parse(file, saved)
    writers, was_dynamic = fields.pop("optimizers", None), fields.pop("dynamic", None)
    was = {"ema": fields.pop("ema", None), "accumulate": fields.pop("accumulate", 1)}
    waiting = fields.pop("waiting", set())
    has_moments = saved is not None or (is_chain and blocks.has_moments(file))
    names = parameter_names(params, is_chain)
    if writers is not None and (stray := set(names).symmetric_difference(writers)):
        file.fail(f"its state and the model differ in the leaf {min(map(str, stray))}")

    def moments_for(position: int, leaf: Parameter) -> jax.Array | None:
        kind = own_kind = leaf.rule.kind if leaf.rule and leaf.is_trained else None
        if writers is not None:
            kind = writers[names[position]]  # a frozen leaf keeps its moments for later
        if kind is None or not has_moments:
            return zero_moments(leaf)
        if own_kind not in (None, kind):
            file.fail(
                f"the moments of {leaf.name} are those of another optimiser: {kind}, not "
                f"{own_kind}. To start new ones, call init_state on what load returns"
            )
        roles = MOMENT_NAMES.get(str(kind), ())
        if is_chain:
            tensors = blocks.moment_names(members_of(params), position, len(roles))
        else:
            tensors = [role + jax.tree_util.keystr(leaf.path) for role in roles]
        moments = empty((len(tensors), *leaf.value.shape), leaf.value.dtype)
        for i, name in enumerate(tensors):
            file.read_into(name, moments[i, ...])
        has_average = "ema_params" + jax.tree_util.keystr(leaf.path) in file.names
        keeps_average = has_average and (was | options)["ema"] is not None
        return jax.device_put(moments) if tensors or keeps_average else None

    fresh = state_around(params, optimizer, moments_for, **was | options)
    if writers is not None:
        fresh = _with_extras(file, fresh, [writers[name] for name in names], was, waiting)
    if not has_moments:
        warnings.warn(
            f"jaxdense: {file.path} holds no training state, so training starts anew.", stacklevel=3
        )
    elif saved is None:
        outputs = members_of(params)[-1].out_features
        count = " It holds no step count. Give it with step=." * (step is None)
        scale = _OF_SOKLYN.format(n=outputs) * (outputs > 1)
        if count or scale:
            warnings.warn(f"jaxdense: {file.path} is soklyn's.{count}{scale}", stacklevel=3)
    if options.get("key") is not None or fields.get("_key_data") is None:
        fields |= key_fields(fresh.key)
    if "clip_norm" in options:
        fields["clip_norm"] = fresh.clip_norm
    if "loss_scale" in options:
        fields["_scaling"] = fresh._scaling
    state = dataclasses.replace(fresh, **fields)
    if saved is not None and (every := steps_an_update(state)) != was["accumulate"]:
        skipped = int(state.skipped)  # the count of updates must stay, for schedules and for Adam
        state = state.replace(
            step=skipped + (int(state.step) - skipped) // was["accumulate"] * every
        )
    if is_dynamic(state) != was_dynamic or ("loss_scale" in options and not was_dynamic):
        state = dataclasses.replace(state, loss_scale=fresh.loss_scale)
    return (
        state if step is None else state.replace(step=step, skipped=min(step, int(state.skipped)))
    )
