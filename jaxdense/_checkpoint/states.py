"""What a training state holds beside its parameters."""

import dataclasses
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._forward import as_stack
from .._hosts import to_host
from .._moments import zero_moments
from .._parameters import Parameter
from .._state import TrainState, is_dynamic, key_fields, moments_by_leaf, parameters, state_around
from . import blocks, trees
from .files import TensorFile

# By the number of moments that each keeps.
_OPTIMIZERS = ("sgd", "sgd with momentum", "adam")


def _exact(array: Any) -> list[str]:
    return [float(value).hex() for value in to_host(array).flat]


def describe(state: TrainState) -> dict[str, Any]:
    def writer(leaf: Parameter, moments: Any) -> str | None:
        if moments is not None:
            return _OPTIMIZERS[len(moments)]
        return _OPTIMIZERS[0] if leaf.is_trained else None

    has_key = state._key_data is not None
    return {
        "step": int(state.step),
        "skipped": int(state.skipped),
        "key": to_host(state._key_data).tolist() if has_key else None,
        "key_impl": state._key_impl and str(state._key_impl),
        "scaling": state._scaling,
        "dynamic": is_dynamic(state),
        "loss_scale": _exact(state.loss_scale),
        "lr_scale": _exact(state.lr_scale),
        "clip_norm": None if state.clip_norm is None else _exact(state.clip_norm),
        "progress": _exact(state._progress),
        "optimizers": list(map(writer, parameters(state), moments_by_leaf(state))),
    }


def _moment_names(params: Any, is_chain: bool, position: int, count: int) -> list[str]:
    if is_chain:
        return blocks.moment_names(as_stack(params), position, count)
    return [trees.names_of(f"moment{i}", params)[position] for i in range(1, count + 1)]


def moments_to_tensors(state: TrainState, is_chain: bool) -> dict[str, np.ndarray]:
    if is_chain:
        return blocks.moments_to_tensors(as_stack(state.params), moments_by_leaf(state))
    return {
        name: moment
        for position, moments in enumerate(moments_by_leaf(state))
        if moments is not None
        for name, moment in zip(
            _moment_names(state.params, False, position, len(moments)),
            to_host(moments),
            strict=True,
        )
    }


def _parse(file: TensorFile, saved: Any) -> dict[str, Any]:
    """The state's fields and the other entries, checked."""

    def floats(name: str, shape: tuple[int, ...] = (), dtype: Any = np.float32) -> jax.Array:
        return jnp.asarray(
            np.array([float.fromhex(text) for text in saved[name]], dtype).reshape(shape)
        )

    try:
        key = None if saved["key"] is None else jnp.asarray(np.array(saved["key"], np.uint32))
        if key is not None and saved["key_impl"] is not None:
            key = jax.random.wrap_key_data(key, impl=saved["key_impl"])
        if not 0 <= saved["skipped"] <= saved["step"]:
            raise ValueError("it has skipped more steps than it took")
        if saved["scaling"] not in ("default", "fixed", "dynamic"):
            raise ValueError(f"the scaling {saved['scaling']!r} is unknown")
        return key_fields(key) | {
            "step": jnp.asarray(np.int32(saved["step"])),
            "skipped": jnp.asarray(np.int32(saved["skipped"])),
            "loss_scale": floats("loss_scale"),
            "lr_scale": floats("lr_scale"),
            "clip_norm": None
            if saved["clip_norm"] is None
            else floats("clip_norm", (), np.float64),
            "_progress": floats("progress", (3,)),
            "_scaling": saved["scaling"],
            "dynamic": bool(saved["dynamic"]),
            "optimizers": list(saved["optimizers"]),
        }
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        file.fail(f"the training state in its metadata is damaged ({error!r})")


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
    has_moments = saved is not None or (is_chain and blocks.has_moments(file))
    if writers is not None and len(writers) != len(jax.tree.leaves(params)):
        file.fail(f"its state is for {len(writers)} leaves, not {len(jax.tree.leaves(params))}")

    def moments_of(position: int, leaf: Parameter) -> jax.Array | None:
        was_frozen = writers is not None and writers[position] is None
        if leaf.rule is None or not leaf.is_trained or not has_moments or was_frozen:
            return zero_moments(leaf)
        count = leaf.rule.moment_count
        if writers is not None and writers[position] != _OPTIMIZERS[count]:
            file.fail(
                f"the moments of {leaf.name} are those of another optimiser: "
                f"{writers[position]}, not {_OPTIMIZERS[count]}. To start new ones, call "
                "init_state on what load returns"
            )
        moments = np.empty((count, *leaf.value.shape), leaf.value.dtype)
        for i, name in enumerate(_moment_names(params, is_chain, position, count)):
            moments[i] = file.read(name, leaf.value.shape)
        return jnp.asarray(moments) if count else None

    fresh = state_around(params, optimizer, moments_of, **options)
    if not has_moments:
        warnings.warn(
            f"jaxdense: {file.path} holds no training state, so training starts anew.", stacklevel=3
        )
    elif saved is None and step is None:
        warnings.warn(
            f"jaxdense: {file.path} holds no step count. Give it with step=.", stacklevel=3
        )
    if options.get("key") is not None or fields.get("_key_data") is None:
        fields |= key_fields(fresh.key)
    if "clip_norm" in options:
        fields["clip_norm"] = fresh.clip_norm
    if "loss_scale" in options:
        fields["_scaling"] = fresh._scaling
    state = dataclasses.replace(fresh, **fields)
    if is_dynamic(state) != was_dynamic or ("loss_scale" in options and not was_dynamic):
        state = dataclasses.replace(state, loss_scale=fresh.loss_scale)
    return (
        state if step is None else state.replace(step=step, skipped=min(step, int(state.skipped)))
    )
