"""Single ops in jaxdense and in plain JAX: the forward and the backward pass together."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxdense as jd

from .harness import Runner, busy_seconds
from .op_rows import CELLS, Row
from .with_jax import gpu_events, runner_of


def _plain(op: str) -> Callable[..., Any]:
    """As in Flax, a norm works in float32 whatever the type."""

    def layer_norm(x: Any, scale: Any, bias: Any, axis: int = -1) -> Any:
        standard = jax.nn.standardize(x.astype(jnp.float32), axis, epsilon=1e-6)
        return (standard * scale + bias).astype(x.dtype)

    def rms_norm(x: Any, scale: Any) -> Any:
        wide = x.astype(jnp.float32)
        inverse = jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + 1e-6)
        return (wide * inverse * scale).astype(x.dtype)

    def after_adding(norm: Any, x: Any, residual: Any, *vectors: Any) -> Any:
        total = x + residual
        return norm(total, *vectors), total

    def cross_entropy(logits: Any, labels: Any) -> Any:
        wide = logits.astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(wide, labels).mean()

    def conv(x: Any, w: Any, padding: int, strides: int = 1, groups: int = 1) -> Any:
        layouts = "NHWC", "HWIO", "NHWC"
        return jax.lax.conv_general_dilated(
            x, w, [strides] * 2, [(padding, padding)] * 2, None, None, layouts, groups
        )

    def pool(
        start: float, join: Any, x: Any, window: int, strides: int = 0, padding: int = 0
    ) -> Any:
        sizes, steps = ((1, size, size, 1) for size in (window, strides or window))
        margins = [(0, 0), *[(padding, padding)] * 2, (0, 0)]
        return jax.lax.reduce_window(x, np.array(start, x.dtype), join, sizes, steps, margins)

    def lrn(x: Any, size: int, alpha: float, beta: float, k: float) -> Any:
        sums = jax.lax.reduce_window(x * x, 0.0, jax.lax.add, (1, 1, 1, size), (1,) * 4, "SAME")
        return x * (k + alpha / size * sums) ** -beta

    def dropout(x: Any, rate: float, key: Any) -> Any:
        return jnp.where(jax.random.bernoulli(key, 1 - rate, x.shape), x / (1 - rate), 0)

    def scan(cell: Any, x: Any, w: Any, states: int) -> Any:
        w = jax.tree.map(lambda leaf: leaf.astype(x.dtype), w)
        inputs = x.swapaxes(0, 1) @ w.w_ih + w.b_ih  # one product for all steps
        state = (jnp.zeros((len(x), len(w.w_hh)), x.dtype),) * states
        return jax.lax.scan(functools.partial(cell, w), state, inputs)[1].swapaxes(0, 1)

    def lstm(w: Any, state: Any, inputs: Any) -> Any:
        i, f, g, o = jnp.split(inputs + state[0] @ w.w_hh + w.b_hh, 4, -1)
        c = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
        h = jax.nn.sigmoid(o) * jnp.tanh(c)
        return (h, c), h

    def gru(w: Any, state: Any, inputs: Any) -> Any:
        (xr, xz, xn) = jnp.split(inputs, 3, -1)
        (hr, hz, hn) = jnp.split(state[0] @ w.w_hh + w.b_hh, 3, -1)
        fresh = jnp.tanh(xn + jax.nn.sigmoid(xr + hr) * hn)
        h = fresh + jax.nn.sigmoid(xz + hz) * (state[0] - fresh)
        return (h,), h

    composed = {
        "add_layer_norm": functools.partial(after_adding, layer_norm),
        "add_rms_norm": functools.partial(after_adding, rms_norm),
        "batch_norm": functools.partial(layer_norm, axis=0),
        "softmax": jax.nn.softmax,
        "log_softmax": jax.nn.log_softmax,
        "matmul": jnp.matmul,
        "max_pool": functools.partial(pool, -np.inf, jax.lax.max),
        "avg_pool": lambda x, window: pool(0, jax.lax.add, x, window) / window**2,
        "activation": lambda x, kind: getattr(jax.nn, kind)(x),
        "add": jnp.add,
        "copy": jnp.negative,
        "cast": lambda x, dtype: x.astype(dtype),
        "lstm": functools.partial(scan, lstm, states=2),
        "gru": functools.partial(scan, gru, states=1),
    }
    return (locals() | composed)[op]


def _ours(op: str) -> Callable[..., Any]:
    def batch_norm(x: Any, scale: Any, bias: Any) -> Any:
        return jd.ops.batch_norm(x, scale, bias, bias * 0, scale * 0 + 1, training=True)[0]

    others = {
        "cross_entropy": lambda logits, labels: jd.loss(logits, labels, "cross_entropy"),
        "batch_norm": batch_norm,
        **dict.fromkeys(CELLS, lambda x, net: jd.rnn(net, x)[0]),
    }
    return others.get(op) or getattr(jd.ops, op)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _random(seed: int, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    return 0.1 * jax.random.normal(jax.random.key(seed), shape, dtype)


def op_runner(row: Row, function: Callable[..., Any], *weights: Any, **options: Any) -> Runner:
    arguments = [*(_random(i, *each) for i, each in enumerate(row.typed_shapes)), *weights]
    given = {"labels": row.labels()} if row.op == "cross_entropy" else {}
    given |= {"key": jax.random.key(0)} if row.op == "dropout" else {}

    def forward(arguments: Any, given: Any) -> Any:
        return function(*arguments, **given, **dict(row.options), **options)

    def both_passes(arguments: Any, given: Any, cotangents: Any) -> Any:
        results, pull_back = jax.vjp(lambda arguments: forward(arguments, given), arguments)
        (gradients,) = pull_back(cotangents)
        # x and the residual share a gradient. PyTorch returns it once; jit would have to copy it.
        return results, gradients[1:] if row.op.startswith("add") else gradients

    if row.is_objective:
        runner = runner_of(jax.value_and_grad(forward), arguments, given)
    elif row.backward:
        results = jax.eval_shape(forward, arguments, given)
        cotangents = jax.tree.map(lambda s: _random(9, s.shape, s.dtype.name), results)
        runner = runner_of(both_passes, arguments, given, cotangents)
    else:
        runner = runner_of(forward, arguments, given)
    if jax.default_backend() != "gpu":
        return runner

    def clock(calls: int) -> float:
        spans = [(event.start_ns / 1e9, event.end_ns / 1e9) for event in gpu_events(runner, calls)]
        return busy_seconds(spans) / calls

    return dataclasses.replace(runner, clock=clock)


def _nets(row: Row) -> list[jd.RNN]:
    if row.op not in CELLS:
        return []
    sizes = row.shapes[0][-1], row.hidden
    with jax.default_device(jax.devices("cpu")[0]):
        return [jax.device_get(jd.RNN.create(jax.random.key(0), row.op, *sizes, dtype=row.dtype))]


def in_jaxdense(row: Row) -> Runner:
    return op_runner(row, _ours(row.op), *_nets(row))


def conv_by(algorithm: str, row: Row) -> Runner:
    return op_runner(row, jd.ops.conv, algorithm=algorithm)


def in_jax(row: Row) -> Runner:
    return op_runner(row, _plain(row.op), *(net.weights[0][0] for net in _nets(row)))
