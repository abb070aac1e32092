"""PPO on a cart-pole: many seeds at once under vmap, beside the same program in Flax and Optax."""

import argparse
import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array

import jaxdense as jd

CARTS, HORIZON, ROUNDS, EPOCHS, MINIBATCHES = 16, 64, 60, 4, 4
DISCOUNT, GAE_LAMBDA, CLIP_RATIO, CLIP_NORM = 0.99, 0.95, 0.2, 0.5
REWARD = 0.2  # for each step
RATE = optax.linear_schedule(1e-3, 0, ROUNDS * EPOCHS * MINIBATCHES)
SIZES = {"actor": (4, 64, 64, 2), "critic": (4, 64, 64, 1)}
FULL_EPISODE, SOLVED = 500, 475


class Library(NamedTuple):
    """All that differs between the two programs."""

    init: Callable[[Array], Any]
    params: Callable[[Any], Any]
    forward: Callable[[Any, str, Array], Array]
    descend: Callable[[Any, Callable[[Any], Array]], Any]


def with_jaxdense() -> Library:
    def init(key: Array) -> jd.TrainState:
        pairs = zip(SIZES.items(), jax.random.split(key), strict=True)
        networks = {name: jd.mlp(own, sizes, activation="tanh") for (name, sizes), own in pairs}
        return jd.init_state(networks, jd.Adam(RATE), clip_norm=CLIP_NORM)

    return Library(
        init,
        lambda state: state.params,
        lambda params, name, x: jd.forward(params[name], x),
        lambda state, objective: jd.update(state, jax.grad(objective)(state.params)),
    )


def with_flax() -> Library:
    optimizer = optax.chain(optax.clip_by_global_norm(CLIP_NORM), optax.adam(RATE))
    models = {
        name: nn.Sequential([nn.Dense(first), jnp.tanh, nn.Dense(second), jnp.tanh, nn.Dense(last)])
        for name, (_, first, second, last) in SIZES.items()
    }

    def init(key: Array) -> Any:
        pairs = zip(models.items(), jax.random.split(key), strict=True)
        params = {name: model.init(own, jnp.zeros(4)) for (name, model), own in pairs}
        return params, optimizer.init(params)

    def descend(state: Any, objective: Callable[[Any], Array]) -> Any:
        updates, moments = optimizer.update(jax.grad(objective)(state[0]), state[1])
        return optax.apply_updates(state[0], updates), moments

    return Library(
        init, lambda state: state[0], lambda p, name, x: models[name].apply(p[name], x), descend
    )


def upright(key: Array) -> Array:
    return jax.random.uniform(key, (CARTS, 4), minval=-0.05, maxval=0.05)


def pushed(carts: Array, rightward: Array) -> tuple[Array, Array]:
    """20 ms later, and which have failed. The equations are Barto, Sutton and Anderson's (1983)."""
    _, speed, angle, spin = carts.T
    sin, cos, mass, pole_mass, arm = jnp.sin(angle), jnp.cos(angle), 1.1, 0.1, 0.5
    push = (jnp.where(rightward, 10, -10) + pole_mass * arm * spin**2 * sin) / mass
    turn = (9.8 * sin - cos * push) / (arm * (4 / 3 - pole_mass * cos**2 / mass))
    carts += 0.02 * jnp.stack([speed, push - pole_mass * arm * turn * cos / mass, spin, turn], -1)
    return carts, (abs(carts[:, 0]) > 2.4) | (abs(carts[:, 2]) > jnp.radians(12))


def log_chance(logits: Array, actions: Array) -> Array:
    return jax.nn.log_sigmoid((logits[..., 1] - logits[..., 0]) * (2 * actions - 1))


def experience(library: Library, params: Any, carts: Array, key: Array) -> tuple[Array, Any]:
    """The carts afterwards, and rows of observation, action, log chance, advantage and return."""

    def act(carts: Array, key: Array) -> tuple[Array, Any]:
        choosing, resetting = jax.random.split(key)
        logits = library.forward(params, "actor", carts)
        actions = jax.random.categorical(choosing, logits)
        moved, failed = pushed(carts, actions)
        record = carts, actions, log_chance(logits, actions), failed
        return jnp.where(failed[:, None], upright(resetting), moved), record

    def look_back(later: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
        return (now[0] + now[1] * GAE_LAMBDA * later,) * 2

    carts, (seen, actions, logs, failed) = jax.lax.scan(act, carts, jax.random.split(key, HORIZON))
    values = library.forward(params, "critic", jnp.concatenate([seen, carts[None]]))[..., 0]
    discounts = DISCOUNT * ~failed
    errors = REWARD + discounts * values[1:] - values[:-1]
    _, advantages = jax.lax.scan(look_back, jnp.zeros(CARTS), (errors, discounts), reverse=True)
    rows = seen, actions, logs, advantages, advantages + values[:-1]
    return carts, jax.tree.map(lambda array: jax.lax.collapse(array, 0, 2), rows)


def objective(library: Library, batch: Any, params: Any) -> Array:
    seen, actions, logs, advantages, returns = batch
    ratio = jnp.exp(log_chance(library.forward(params, "actor", seen), actions) - logs)
    advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    clipped = jnp.clip(ratio, 1 - CLIP_RATIO, 1 + CLIP_RATIO)
    error = library.forward(params, "critic", seen)[:, 0] - returns
    return jnp.mean(error**2 / 2 - jnp.minimum(ratio * advantages, clipped * advantages))


def episode_length(library: Library, key: Array) -> Array:
    """Trains one agent. Returns for how many steps its likeliest actions keep a pole up."""

    def learn(state: Any, batch: Any) -> tuple[Any, None]:
        return library.descend(state, functools.partial(objective, library, batch)), None

    def one_round(carry: Any, key: Array) -> tuple[Any, None]:
        (state, carts), keys = carry, jax.random.split(key, 1 + EPOCHS)
        carts, rows = experience(library, library.params(state), carts, keys[0])
        orders = jax.vmap(lambda key: jax.random.permutation(key, CARTS * HORIZON))(keys[1:])
        batches = jax.tree.map(lambda a: a[orders.reshape(EPOCHS * MINIBATCHES, -1)], rows)
        return (jax.lax.scan(learn, state, batches)[0], carts), None

    def play(carry: Any, _: None) -> tuple[Any, Array]:
        carts, failed = pushed(carry[0], library.forward(params, "actor", carry[0]).argmax(-1))
        return (carts, carry[1] & ~failed), carry[1]

    keys = jax.random.split(key, 3 + ROUNDS)
    (state, _), _ = jax.lax.scan(one_round, (library.init(keys[0]), upright(keys[1])), keys[3:])
    params = library.params(state)
    _, standing = jax.lax.scan(play, (upright(keys[2]), jnp.ones(CARTS, bool)), length=FULL_EPISODE)
    return standing.sum(0).mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=256)
    keys, means = jax.random.split(jax.random.key(0), parser.parse_args().seeds), []
    for name, library in (("jaxdense", with_jaxdense()), ("Flax and Optax", with_flax())):
        run = jax.jit(jax.vmap(functools.partial(episode_length, library))).lower(keys).compile()
        start = time.perf_counter()
        lengths = run(keys).block_until_ready()
        seconds = time.perf_counter() - start
        means.append(lengths.mean())
        print(f"{name}: {seconds:.2f} s; poles stay up for {means[-1]:.0f} of {FULL_EPISODE} steps")
    raise SystemExit(0 if means[0] >= SOLVED else 1)


if __name__ == "__main__":
    main()
