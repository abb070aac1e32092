"""The workloads' networks in plain JAX. As in Flax, a norm works in float32 whatever the type."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .workloads import EPS, EXPANSION, GRID, Workload

_PRIMES = np.uint32([1, 2654435761, 805459861])


def _levels() -> Iterator[tuple[float, int, int]]:
    """Each one's scale, side and entries."""
    for level in range(GRID["levels"]):
        scale = GRID["base_resolution"] * GRID["per_level_scale"] ** level - 1
        side = math.ceil(scale) + 1
        yield scale, side, min(8 * math.ceil(side**3 / 8), 2 ** GRID["log2_size"])


def _level(table: jax.Array, x: jax.Array, scale: float, side: int) -> jax.Array:
    position = x[:, None] * scale + 0.5
    # Corners along the first axis are often neighbours in the table, so they follow each other.
    cell, ups = jnp.floor(position), np.uint32(list(np.ndindex(2, 2, 2)))[:, ::-1]
    weights = math.prod(jnp.unstack(jnp.where(ups, position - cell, 1 - position + cell), axis=-1))
    corners = jnp.unstack(cell.astype(jnp.uint32) + ups, axis=-1)
    if side**3 <= len(table):
        entries = corners[0] + side * (corners[1] + side * corners[2])
    else:
        entries = functools.reduce(jnp.bitwise_xor, map(jnp.multiply, corners, _PRIMES))
    return (weights[..., None] * table[(entries % len(table)).astype(jnp.int32)]).sum(1)


def _encoded(tables: list[jax.Array], x: jax.Array) -> jax.Array:
    """A table for each level is faster than one for all."""
    each = zip(tables, _levels(), strict=True)
    return jnp.concatenate([_level(table, x, scale, side) for table, (scale, side, _) in each], -1)


def init(workload: Workload, key: jax.Array) -> tuple[dict[str, Any], list[Any]]:
    """The parameters and the running statistics."""
    keys = (jax.random.fold_in(key, i) for i in itertools.count())

    def dense(*shape: int, has_bias: bool = True) -> dict[str, Any]:
        w = jax.nn.initializers.he_uniform()(next(keys), shape)
        return {"w": w} | ({"b": jnp.zeros(shape[1])} if has_bias else {})

    def norm(width: int) -> dict[str, Any]:
        return {"scale": jnp.ones(width), "bias": jnp.zeros(width)} if workload.norm else {}

    def residual(width: int) -> list[Any]:
        sizes, gated = (width, EXPANSION * width), workload.gated
        wide = [dense(*sizes, has_bias=not gated) for _ in range(1 + gated)]
        return [norm(width), *wide, dense(*reversed(sizes))]

    *hidden, last = itertools.pairwise(workload.sizes)
    is_batch = workload.norm == "batch"
    params = {
        "hidden": [dense(*shape, has_bias=not is_batch) | norm(shape[1]) for shape in hidden],
        "residuals": [residual(last[0]) for _ in range(workload.residuals)],
        "last": dense(*last),
    }
    if workload.has_grid:
        params["table"] = [
            jax.random.uniform(next(keys), (size, GRID["features"]), minval=-1e-4, maxval=1e-4)
            for *_, size in _levels()
        ]
    return params, [(jnp.zeros(n), jnp.ones(n)) for _, n in hidden if is_batch]


def apply(workload: Workload, model: Any, x: jax.Array, key: jax.Array | None) -> Any:
    """The outputs and the new statistics. It trains if there is a key."""
    params, statistics = model[0], list(model[1])
    activate = getattr(jax.nn, workload.activation)

    def dense(x: jax.Array, layer: Any) -> jax.Array:
        y = x.astype(workload.dtype) @ layer["w"].astype(workload.dtype)
        return y + layer["b"].astype(workload.dtype) if "b" in layer else y

    def norm(x: jax.Array, layer: Any, i: int = 0) -> jax.Array:
        x = x.astype(jnp.float32)
        if workload.norm == "rms":
            x *= jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + EPS)
        elif workload.norm == "layer":
            x = jax.nn.standardize(x, epsilon=EPS)
        else:
            mean, var = statistics[i]
            if key is not None:
                old, (mean, var) = statistics[i], (x.mean(0), x.var(0))
                statistics[i] = (0.9 * old[0] + 0.1 * mean, 0.9 * old[1] + 0.1 * var)
            x = (x - mean) * jax.lax.rsqrt(var + EPS)
        return (x * layer["scale"] + layer["bias"]).astype(workload.dtype)

    x = _encoded(params["table"], x) if workload.has_grid else x
    for i, layer in enumerate(params["hidden"]):
        x = dense(x, layer)
        for scales, gate, *up, down in params["residuals"]:
            normed = norm(x, scales)
            wide = activate(dense(normed, gate))
            x += dense(wide * dense(normed, *up) if up else wide, down)
        x = norm(x, layer, i) if workload.norm else x
        x = x if workload.residuals else activate(x)
        if key is not None and workload.dropout:
            kept = jax.random.bernoulli(jax.random.fold_in(key, i), 1 - workload.dropout, x.shape)
            x = jnp.where(kept, x / (1 - workload.dropout), 0)
    return dense(x, params["last"]), statistics
