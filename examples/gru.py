"""A GRU reads each image row by row, and a block classifies its final state."""

from typing import Any

import jax
import optax

import digits
import jaxdense as jd


def apply(params: Any, images: jax.Array, key: jax.Array | None, training: bool) -> Any:
    net, head = params
    _, final = jd.rnn(net, 4 * images - 1)
    return head(final[-1]), params


def main() -> None:
    options = digits.parser(__doc__).parse_args()
    train, test = digits.load(options.data)
    epochs, batch_size = options.epochs or 12, 100
    keys = jax.random.split(jax.random.key(0))
    params = (
        jd.RNN.create(keys[0], "gru", train.images.shape[2], 128),
        jd.DenseBlock.create(keys[1], 128, train.classes),
    )
    schedule = optax.cosine_decay_schedule(5e-3, epochs * train.batches(batch_size))
    state = jd.init_state(params, jd.Adam(schedule, weight_decay=0.05), clip_norm=1.0)
    state, _ = jd.fit(
        state,
        train.images,
        train.labels,
        loss="cross_entropy",
        epochs=epochs,
        batch_size=batch_size,
        apply=apply,
    )
    digits.report(apply(state.params, test.images, None, False)[0], test.labels, options.at_least)


if __name__ == "__main__":
    main()
