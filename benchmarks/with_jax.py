"""The workloads in jaxdense, and in plain JAX with Optax."""

import dataclasses
import functools
import pathlib
import tempfile
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

import jaxdense as jd
from jaxdense._primitive import modules

from . import plain_models
from .harness import Runner, burst
from .workloads import EPS, GRID, LEARNING_RATE, WEIGHT_DECAY, Workload

SCANNED_STEPS = 100


def runner_of(function: Callable[..., Any], *args: Any, carries: bool = False) -> Runner:
    """Jit a function. If it `carries` a state, that is its donated first argument and result."""
    jax.jit(lambda x: jnp.tanh(x @ x).sum())(jnp.ones((8, 8)))  # the compiler's own start-up
    jitted = jax.jit(function, donate_argnums=(0,) if carries else ())
    first, *rest = jax.device_put(args)
    start = time.perf_counter()
    compiled = jitted.lower(first, *rest).compile()
    seconds = time.perf_counter() - start

    def step() -> Any:
        nonlocal first
        first, value = jitted(first, *rest)
        return first, value

    def temporary_bytes() -> int:
        return compiled.memory_analysis().temp_size_in_bytes + modules.cpu.workspace_bytes()

    run = step if carries else functools.partial(jitted, first, *rest)
    runner = Runner(run, jax.block_until_ready, seconds, temporary_bytes)
    runner.launches = lambda: len(gpu_events(runner, 1))
    return runner


def gpu_events(runner: Runner, calls: int) -> list[Any]:
    """The kernels and copies that so many calls put on the GPU."""
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            burst(runner, calls)
        (trace,) = pathlib.Path(folder).rglob("*.xplane.pb")
        return [
            event
            for plane in jax.profiler.ProfileData.from_file(str(trace)).planes
            for stream in plane.lines
            if "GPU" in plane.name and "Stream" in stream.name
            for event in stream.events
        ]


def _scanned(function: Callable[..., Any]) -> Callable[..., Any]:
    """A GPU finishes a step before Python has asked for the next, so many go into one call."""

    def many(first: Any, *rest: Any) -> Any:
        def one(carry: Any, _: None) -> Any:
            # The barrier keeps XLA from lifting work on the batch, such as a cast, out of the loop.
            return function(*jax.lax.optimization_barrier((carry, *rest)))

        return jax.lax.scan(one, first, length=SCANNED_STEPS)

    return many


def _initial(init: Callable[..., Any], key: jax.Array) -> Any:
    """Made on the CPU in one call: a GPU would compile each small op for each shape."""
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.device_get(jax.jit(init)(key))


def training_runner(
    workload: Workload, init: Callable[..., Any], step: Callable[..., Any]
) -> Runner:
    key = jax.random.key(0)
    if workload.members:
        key = jax.random.split(key, workload.members)
        init, step = jax.vmap(init), jax.vmap(step)
    if jax.default_backend() != "gpu":
        return runner_of(step, _initial(init, key), *workload.batch(), carries=True)
    runner = runner_of(_scanned(step), _initial(init, key), *workload.batch(), carries=True)
    return dataclasses.replace(runner, repeats=SCANNED_STEPS)


def blocks_of(workload: Workload, key: jax.Array) -> tuple[Any, ...]:
    options = {name: getattr(workload, name) for name in ("norm", "activation", "dtype", "dropout")}
    if workload.residuals:
        options |= {"depth": workload.residuals, "gated": workload.gated}
        return jd.residual_mlp(key, *workload.sizes, **options)
    grid = [jd.HashGrid.create(key, **GRID, dtype=workload.dtype)] if workload.has_grid else []
    return *grid, *jd.mlp(key, workload.sizes, eps=EPS, **options)


def jaxdense_state(workload: Workload, key: jax.Array) -> jd.TrainState:
    optimizer = jd.Adam(LEARNING_RATE, weight_decay=WEIGHT_DECAY)
    return jd.init_state(blocks_of(workload, key), optimizer, key, clip_norm=workload.clip_norm)


def jaxdense_step(workload: Workload) -> Runner:
    step = functools.partial(jd.train_step, loss=workload.loss)
    return training_runner(workload, functools.partial(jaxdense_state, workload), step)


def jaxdense_own_loss_step(workload: Workload) -> Runner:
    of_elements = optax_parts(workload)[1]

    def loss(outputs: jax.Array, targets: jax.Array) -> jax.Array:
        return of_elements(outputs.astype(jnp.float32), targets).mean()

    step = functools.partial(jd.train_step, loss=loss)
    return training_runner(workload, functools.partial(jaxdense_state, workload), step)


def jaxdense_composed_step(workload: Workload) -> Runner:
    def objective(blocks: Any, x: jax.Array, targets: jax.Array, key: jax.Array) -> Any:
        outputs, blocks = jd.forward_train(blocks, x, key)
        return jd.loss(outputs, targets, workload.loss), blocks

    def step(state: jd.TrainState, x: jax.Array, targets: jax.Array) -> Any:
        key = jax.random.fold_in(state.key, state.step)
        gradient = jax.value_and_grad(objective, has_aux=True)
        (value, blocks), grads = gradient(state.params, x, targets, key)
        return jd.update(state, grads, params=blocks), value

    return training_runner(workload, functools.partial(jaxdense_state, workload), step)


def _inference(
    forward: Callable[..., Any], make: Callable[..., Any], workload: Workload, scans: bool
) -> Runner:
    model, x = _initial(functools.partial(make, workload), jax.random.key(0)), workload.batch()[0]
    if not scans or jax.default_backend() != "gpu":
        return runner_of(forward, model, x)
    last = jnp.zeros((workload.rows, workload.sizes[-1]), workload.dtype)
    many = _scanned(lambda _, *args: (forward(*args), None))
    return dataclasses.replace(runner_of(many, last, model, x, carries=True), repeats=SCANNED_STEPS)


def jaxdense_forward(workload: Workload, scans: bool = True) -> Runner:
    return _inference(jd.forward, blocks_of, workload, scans)


def _is_decayed(path: Any, leaf: jax.Array) -> bool:
    return leaf.ndim == 2 and "table" not in jax.tree_util.keystr(path)


def optax_parts(workload: Workload) -> tuple[optax.GradientTransformation, Callable[..., Any]]:
    """The optimiser, and the loss of each element."""
    optimizer = optax.adamw(
        LEARNING_RATE,
        weight_decay=WEIGHT_DECAY,
        mask=functools.partial(jax.tree.map_with_path, _is_decayed),
    )
    if workload.clip_norm:
        optimizer = optax.chain(optax.clip_by_global_norm(workload.clip_norm), optimizer)
    loss = {
        "cross_entropy": optax.softmax_cross_entropy_with_integer_labels,
        "binary_cross_entropy": optax.sigmoid_binary_cross_entropy,
        "mse": optax.squared_error,
    }[workload.loss]
    return optimizer, loss


def optax_training(workload: Workload) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """``init(key)`` and ``step(state, x, targets)``."""
    optimizer, loss = optax_parts(workload)

    def init(key: jax.Array) -> Any:
        params, statistics = plain_models.init(workload, key)
        return params, statistics, optimizer.init(params), key.copy(), jnp.zeros((), jnp.int32)

    def step(state: Any, x: jax.Array, targets: jax.Array) -> Any:
        params, statistics, moments, key, count = state

        def objective(params: Any) -> Any:
            step_key = jax.random.fold_in(key, count)
            outputs, new_statistics = plain_models.apply(
                workload, (params, statistics), x, step_key
            )
            return loss(outputs.astype(jnp.float32), targets).mean(), new_statistics

        (value, statistics), grads = jax.value_and_grad(objective, has_aux=True)(params)
        updates, moments = optimizer.update(grads, moments, params)
        return (optax.apply_updates(params, updates), statistics, moments, key, count + 1), value

    return init, step


def optax_step(workload: Workload) -> Runner:
    return training_runner(workload, *optax_training(workload))


def jax_forward(workload: Workload, scans: bool = True) -> Runner:
    def forward(model: Any, x: jax.Array) -> jax.Array:
        return plain_models.apply(workload, model, x, None)[0]

    return _inference(forward, plain_models.init, workload, scans)


def awaited_forward(system: str, workload: Workload) -> Runner:
    """One call at a time, as a server or an agent makes them."""
    runner = {"jaxdense": jaxdense_forward, "JAX": jax_forward}[system](workload, scans=False)
    return Runner(lambda: runner.run().block_until_ready(), runner.wait)
