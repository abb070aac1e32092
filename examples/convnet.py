"""Two convolutions with pooling and a dense head, trained with jd.update."""

from typing import Any

import jax
import numpy as np
import optax
from tqdm.auto import tqdm

import digits
import jaxdense as jd

BATCH_SIZE = 100


def create(key: jax.Array, side: int, classes: int) -> dict[str, Any]:
    keys, he = jax.random.split(key, 3), jax.nn.initializers.he_normal()
    filters = [
        (he(keys[0], (3, 3, 1, 32)), np.zeros(32)),
        (he(keys[1], (3, 3, 32, 64)), np.zeros(64)),
    ]
    head = jd.mlp(keys[2], [(side // 4) ** 2 * 64, 256, classes], norm="batch", dropout=0.3)
    return {"filters": filters, "head": head}


def features(params: dict[str, Any], images: jax.Array) -> jax.Array:
    x = images[..., None]
    for w, b in params["filters"]:
        x = jd.ops.max_pool(jd.ops.conv(x, w, b, padding="SAME", activation="relu"), 2)
    return x.reshape(len(x), -1)


def objective(params: dict[str, Any], images: jax.Array, labels: jax.Array, key: jax.Array) -> Any:
    logits, head = jd.forward_train(params["head"], features(params, images), key)
    return jd.loss(logits, labels, "cross_entropy", label_smoothing=0.05), params | {"head": head}


def step(
    state: jd.TrainState, images: jax.Array, labels: jax.Array
) -> tuple[jd.TrainState, jax.Array]:
    key = jax.random.fold_in(state.key, state.step)
    (value, params), grads = jd.value_and_grad(objective, state, images, labels, key, has_aux=True)
    return jd.update(state, grads, params=params), value


def main() -> None:
    options = digits.parser(__doc__).parse_args()
    train, test = digits.load(options.data)
    epochs, per_epoch = options.epochs or 5, len(train.labels) // BATCH_SIZE
    key, rng = jax.random.key(0), np.random.default_rng(0)
    optimizer = jd.Adam(optax.cosine_decay_schedule(2e-3, epochs * per_epoch), weight_decay=0.01)
    state = jd.init_state(create(key, train.images.shape[1], train.classes), optimizer, key)

    jitted = jax.jit(step, donate_argnums=0)
    orders = [rng.permutation(len(train.labels))[: per_epoch * BATCH_SIZE] for _ in range(epochs)]
    for rows in tqdm(np.reshape(orders, (-1, BATCH_SIZE)), unit="step"):
        state, value = jitted(state, train.images[rows], train.labels[rows])
        value.block_until_ready()

    predict = jax.jit(lambda params, images: jd.forward(params["head"], features(params, images)))
    logits = [predict(state.params, images) for images in np.array_split(test.images, 20)]
    digits.report(np.concatenate(logits), test.labels, options.at_least)


if __name__ == "__main__":
    main()
