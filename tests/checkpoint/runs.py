"""Short runs with every kind of state, through the public interface alone.

As a script it writes their checkpoints of one format into a folder. Those in `files` were written
by the release that had the format, and must never change: they stand for the ones that users have.
"""

import dataclasses
import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxdense as jd

X = np.random.default_rng(0).standard_normal((8, 4)).astype(np.float32)
LABELS = np.arange(8) % 3
STEPS_BEFORE = 2


def blocks(key=None, **options):
    key = jax.random.key(1) if key is None else key
    return jd.mlp(key, [4, 6, 3], **{"activation": "silu", "dropout": 0.25} | options)


def plain_step(state):
    return jd.train_step(state, X, LABELS, loss="cross_entropy")[0]


@dataclasses.dataclass(frozen=True)
class Run:
    start: Callable[[], Any]
    step: Callable[[Any], Any] = plain_step
    optimizers: dict | None = None  # for `load_state`; without them the whole tree is loaded
    needs_like: bool = False

    def saved(self):
        return functools.reduce(
            lambda tree, _: self.jitted(tree), range(STEPS_BEFORE), self.start()
        )

    @functools.cached_property
    def jitted(self):
        return jax.jit(self.step)

    def load(self, path):
        if self.optimizers is None:
            return jd.load(path, like=self.start())
        return jd.load_state(
            path, like=self.start() if self.needs_like else None, **self.optimizers
        )


def chain(model, optimizer, norm_optimizer=None, key=None, changes=(), **options):
    given = {"optimizer": optimizer, "norm_optimizer": norm_optimizer}

    def start():
        own_key = jax.random.key(2) if key is None else key()
        return jd.init_state(model(), key=own_key, **given, **options).replace(**dict(changes))

    return Run(start, optimizers=given)


ADAM = jd.Adam(0.01, eps=1e-3, weight_decay=0.1)
MOMENTUM = jd.SGD(0.1, momentum=0.9, nesterov=True)


def own_model():
    net = jd.RNN.create(jax.random.key(3), "gru", 2, 3)
    return jd.init_state(
        {"net": net, "gain": np.ones(3, np.float32)}, {"net": ADAM, "gain": MOMENTUM}
    )


def own_step(state):
    def apply(params, x, key, training):
        return jd.rnn(params["net"], x.reshape(8, 2, 2))[0][:, -1] * params["gain"], params

    return jd.train_step(state, X, LABELS, loss="cross_entropy", apply=apply)[0]


def member(key, rate):
    model = blocks(key, norm="layer")
    return jd.init_state(model, ADAM.replace(learning_rate=rate), key, norm_optimizer=MOMENTUM)


def frozen_later():
    state = plain_step(jd.init_state(blocks(), ADAM, jax.random.key(2)))
    return state.replace(optimizer=[None, ADAM])


def after_a_plateau():
    state = jd.init_state(blocks(), MOMENTUM, jax.random.key(2))
    options = {"plateau": jd.Plateau(patience=0, factor=0.5, monitor="loss"), "progress": False}
    return jd.fit(state, X, LABELS, loss="cross_entropy", epochs=3, batch_size=8, **options)[0]


RUNS = {
    "adam": chain(lambda: blocks(norm="layer"), ADAM, jd.SGD(0.1), clip_norm=0.5),
    "sgd": chain(
        lambda: list(blocks()), jd.SGD(lambda n: 0.3 / (1 + n)), key=lambda: jax.random.PRNGKey(2)
    ),
    "momentum": chain(lambda: blocks(norm="batch"), [MOMENTUM, None], changes={"lr_scale": 0.5}),
    "float16": chain(lambda: blocks(norm="rms", dtype=jnp.float16), ADAM),
    "bfloat16": chain(lambda: blocks(dtype=jnp.bfloat16), MOMENTUM, loss_scale=8),
    "float64": chain(lambda: blocks(norm="batch", dtype=jnp.float64), ADAM),
    "frozen": Run(frozen_later, optimizers={"optimizer": [None, ADAM]}),
    "plateau": Run(after_a_plateau, optimizers={"optimizer": MOMENTUM}),
    "own": Run(own_model, own_step, {"optimizer": {"net": ADAM, "gain": MOMENTUM}}, True),
    "ensemble": Run(
        lambda: jax.vmap(member)(
            jax.random.split(jax.random.key(4), 3), jnp.array([1, 2, 3]) / 100
        ),
        jax.vmap(plain_step),
    ),
    "nested": Run(
        lambda: {"actor": frozen_later(), "critic": own_model()},
        lambda tree: {"actor": plain_step(tree["actor"]), "critic": own_step(tree["critic"])},
    ),
}


def outcome(tree):
    """What a user sees of the states in a tree."""
    states = jax.tree.leaves(tree, lambda node: isinstance(node, jd.TrainState))
    seen = [(s.params, s.step, s.skipped, s.loss_scale, s.lr_scale) for s in states]
    return [np.asarray(leaf) for leaf in jax.tree.leaves(seen)]


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    for name, run in RUNS.items():
        jax.config.update("jax_enable_x64", name == "float64")
        jd.save(folder / f"{name}.safetensors", saved := run.saved())
        np.savez(folder / f"{name}-next.npz", *outcome(run.jitted(saved)))
