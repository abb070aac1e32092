"""Train a classifier on scikit-learn's digits, or on a folder of files in the format of MNIST."""

import jax
import optax

import digits
import jaxdense as jd


def main() -> None:
    parser = digits.parser(__doc__)
    parser.add_argument("--dtype", default="float32", choices=["float32", "float16", "bfloat16"])
    options = parser.parse_args()
    train, test = digits.load(options.data)
    epochs, batch_size = options.epochs or (12 if options.data else 30), 128

    key = jax.random.key(0)
    sizes = [train.rows.shape[1], 512, 256, train.classes]
    blocks = jd.mlp(key, sizes, norm="layer", activation="mish", dropout=0.1, dtype=options.dtype)
    schedule = optax.cosine_decay_schedule(2e-3, epochs * train.batches(batch_size))
    state = jd.init_state(blocks, jd.Adam(schedule, weight_decay=0.01), key)
    state, _ = jd.fit(
        state, train.rows, train.labels, loss="cross_entropy", epochs=epochs, batch_size=batch_size
    )
    digits.report(jax.jit(jd.forward)(state.params, test.rows), test.labels, options.at_least)


if __name__ == "__main__":
    main()
