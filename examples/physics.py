"""A physics-informed network solves u'' = -pi^2 sin(pi x) with u(-1) = u(1) = 0."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

import jaxdense as jd

STEPS = 1500


def u(blocks: Any, x: jax.Array) -> jax.Array:
    return (1 - x**2) * jd.forward(blocks, x[None])[0]  # zero at both ends


def residual(blocks: Any, points: jax.Array) -> jax.Array:
    curvature = jax.vmap(jax.grad(jax.grad(u, 1), 1), (None, 0))(blocks, points)
    return jnp.mean((curvature + jnp.pi**2 * jnp.sin(jnp.pi * points)) ** 2)


def step(state: jd.TrainState, _: None) -> tuple[jd.TrainState, jax.Array]:
    points = jax.random.uniform(jax.random.fold_in(state.key, state.step), (64,), minval=-1)
    value, grads = jd.value_and_grad(residual, state, points)
    return jd.update(state, grads), value


def main() -> None:
    key = jax.random.key(0)
    blocks = jd.mlp(key, [1, 32, 32, 1], activation="tanh")
    state = jd.init_state(blocks, jd.Adam(optax.cosine_decay_schedule(1e-2, STEPS)), key)
    state, _ = jax.lax.scan(step, state, length=STEPS)
    grid = jnp.linspace(-1, 1, 101)
    error = jnp.abs(jax.vmap(u, (None, 0))(state.params, grid) - jnp.sin(jnp.pi * grid)).max()
    print(f"largest error against sin(pi x): {error:.2g}")
    raise SystemExit(0 if error < 0.01 else 1)


if __name__ == "__main__":
    main()
