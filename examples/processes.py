"""Data-parallel training in several processes, which resumes from its checkpoint.

Start it once for each process, with --index 0, 1, and so on.
"""

import argparse
from pathlib import Path

import jax

import digits
import jaxdense as jd

BATCH_SIZE = 128


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path, help="a path that every process sees")
    parser.add_argument("--coordinator", default="127.0.0.1:29500", help="process 0's address")
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--index", type=int, required=True)
    parser.add_argument("--epochs", type=int, default=20)
    options = parser.parse_args()
    jax.distributed.initialize(
        options.coordinator,
        options.processes,
        options.index,
        cluster_detection_method="deactivate",
        coordinator_bind_address=options.coordinator,
    )

    train, _ = digits.load(None)
    key, optimizer = jax.random.key(0), jd.SGD(0.02, momentum=0.9)
    if options.checkpoint.exists():
        state = jd.load_state(options.checkpoint, optimizer)
    else:
        state = jd.init_state(
            jd.mlp(key, [64, 32, 10], norm="batch", activation="silu", dropout=0.1), optimizer, key
        )

    def on_epoch(state: jd.TrainState, history: jd.History) -> None:
        jd.save(options.checkpoint, state)  # every process calls it, and the first one writes
        print(f"step {state.step}: loss {history['loss'][-1]:.4f}", flush=True)

    left = options.epochs - int(state.step) // train.batches(BATCH_SIZE)
    jd.fit(
        state,
        train.rows,
        train.labels,
        loss="cross_entropy",
        epochs=left,
        batch_size=BATCH_SIZE,
        on_epoch=on_epoch,
        progress=False,
    )


if __name__ == "__main__":
    main()
