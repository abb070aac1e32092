"""Four learning rates times three seeds, trained at once under vmap."""

import jax
import jax.numpy as jnp

import digits
import jaxdense as jd


def main() -> None:
    train, test = digits.load(None)
    x, labels = jnp.asarray(train.rows), jnp.asarray(train.labels)

    def step(state: jd.TrainState, rows: jax.Array) -> tuple[jd.TrainState, jax.Array]:
        return jd.train_step(state, x[rows], labels[rows], loss="cross_entropy")

    def accuracy(rate: jax.Array, key: jax.Array) -> jax.Array:
        state = jd.init_state(jd.mlp(key, [64, 64, 10], dropout=0.1), jd.Adam(rate), key)
        state, _ = jax.lax.scan(step, state, jax.random.randint(key, (300, 64), 0, len(x)))
        return jnp.mean(jd.forward(state.params, test.rows).argmax(-1) == test.labels)

    rates, keys = jnp.array([1e-4, 1e-3, 1e-2, 1e-1]), jax.random.split(jax.random.key(0), 3)
    table = jax.jit(jax.vmap(jax.vmap(accuracy, (None, 0)), (0, None)))(rates, keys)
    for rate, row in zip(rates, table, strict=True):
        print(f"rate {rate:.0e}: accuracy {row.mean():.3f} +- {row.std():.3f}")
    raise SystemExit(0 if table.mean(1).max() > 0.95 else 1)


if __name__ == "__main__":
    main()
