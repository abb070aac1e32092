"""Ordinary Flax training steps, with Flax's own layers or with one module of ours."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import linen, nnx

import jaxdense as jd

from .harness import Runner
from .with_jax import blocks_of, optax_parts, training_runner
from .workloads import EPS, Workload


class _Nnx(nnx.Module):
    def __init__(self, workload: Workload, rngs: nnx.Rngs) -> None:
        (*hidden, last), shared = (
            itertools.pairwise(workload.sizes),
            {"dtype": workload.dtype, "rngs": rngs},
        )
        norms: Any = {
            "rms": nnx.RMSNorm,
            "layer": nnx.LayerNorm,
            "batch": functools.partial(nnx.BatchNorm, momentum=0.9),
        }
        layers: list[Any] = []
        for shape in hidden:
            layers.append(nnx.Linear(*shape, use_bias=workload.norm != "batch", **shared))
            if workload.norm:
                layers.append(norms[workload.norm](shape[1], epsilon=EPS, **shared))
            layers.append(getattr(jax.nn, workload.activation))
            if workload.dropout:
                layers.append(nnx.Dropout(workload.dropout, rngs=rngs))
        self.layers = nnx.Sequential(*layers, nnx.Linear(*last, **shared))

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.layers(x)


class _Linen(linen.Module):
    workload: Workload

    @linen.compact
    def __call__(self, x: jax.Array, training: bool = False) -> jax.Array:
        workload = self.workload
        norms: Any = {
            "rms": linen.RMSNorm,
            "layer": linen.LayerNorm,
            "batch": functools.partial(linen.BatchNorm, not training, momentum=0.9),
        }
        for size in workload.sizes[1:-1]:
            x = linen.Dense(size, workload.norm != "batch", workload.dtype)(x)
            if workload.norm:
                x = norms[workload.norm](epsilon=EPS, dtype=workload.dtype)(x)
            x = getattr(jax.nn, workload.activation)(x)
            x = linen.Dropout(workload.dropout, deterministic=not training)(x)
        return linen.Dense(workload.sizes[-1], dtype=workload.dtype)(x)


def _mean_loss(workload: Workload) -> Callable[..., jax.Array]:
    loss = optax_parts(workload)[1]
    return lambda outputs, targets: loss(outputs.astype(jnp.float32), targets).mean()


def nnx_step(is_ours: bool, workload: Workload) -> Runner:
    """The module is split once, which is Flax's advice for a fast loop."""
    transformation, loss = optax_parts(workload)[0], _mean_loss(workload)

    def made(key: jax.Array) -> Any:
        rngs = nnx.Rngs(key)
        model = (
            jd.nnx.Chain(blocks_of(workload, key), rngs=rngs) if is_ours else _Nnx(workload, rngs)
        )
        return model, nnx.Optimizer(model, transformation, wrt=nnx.Param)

    graph = nnx.graphdef(nnx.eval_shape(lambda: made(jax.random.key(0))))

    def step(state: Any, x: jax.Array, targets: jax.Array) -> Any:
        model, optimizer = nnx.merge(graph, state)
        value, grads = nnx.value_and_grad(lambda model: loss(model(x), targets))(model)
        optimizer.update(model, grads)
        return nnx.state((model, optimizer)), value

    return training_runner(workload, lambda key: nnx.state(made(key)), step)


def linen_step(is_ours: bool, workload: Workload) -> Runner:
    transformation, loss = optax_parts(workload)[0], _mean_loss(workload)
    options = {name: getattr(workload, name) for name in ("norm", "activation", "dropout", "dtype")}
    model = jd.linen.MLP(workload.sizes[1:], eps=EPS, **options) if is_ours else _Linen(workload)

    def init(key: jax.Array) -> Any:
        variables = model.init(key, jnp.zeros((2, workload.sizes[0])))
        params, statistics = variables["params"], variables.get("batch_stats", {})
        return params, statistics, transformation.init(params), key.copy(), jnp.zeros((), jnp.int32)

    def step(state: Any, x: jax.Array, targets: jax.Array) -> Any:
        params, statistics, moments, key, count = state

        def objective(params: Any) -> Any:
            variables, rngs = (
                {"params": params, "batch_stats": statistics},
                {"dropout": jax.random.fold_in(key, count)},
            )
            outputs, changed = model.apply(variables, x, True, rngs=rngs, mutable=["batch_stats"])
            return loss(outputs, targets), changed["batch_stats"]

        (value, statistics), grads = jax.value_and_grad(objective, has_aux=True)(params)
        updates, moments = transformation.update(grads, moments, params)
        return (optax.apply_updates(params, updates), statistics, moments, key, count + 1), value

    return training_runner(workload, init, step)
