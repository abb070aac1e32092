"""Chains of any of our layers load without `like`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdense as jd

from ..support import KEY, assert_same

X = np.random.default_rng(0).random((6, 2), np.float32)


def every_layer():
    return (
        jd.HashGrid.create(KEY, 2, levels=2, log2_size=6, interpolation="smoothstep"),
        jd.Frequencies.create(4, 1),
        *jd.residual_mlp(KEY, 8, 4, 2, depth=1, norm="batch", gated=True, dropout=0.1),
        jd.Residual(
            jd.DenseBlock.create(KEY, 2, 2, activation="sine", frequency=3, dtype="bfloat16")
        ),
    )


def test_the_layers_come_back_with_their_options(tmp_path):
    layers = every_layer()
    for model in (layers, list(layers[:2]), layers[1], layers[3]):
        jd.save(tmp_path / "file", model)
        assert_same(jd.load(tmp_path / "file"), model)


@pytest.mark.extended
def test_training_continues_to_the_bit(tmp_path):
    step = jax.jit(lambda state: jd.train_step(state, X, X, loss="huber"))
    state, _ = step(jd.init_state(every_layer(), jd.Adam(0.1), KEY, ema=0.5))
    jd.save(tmp_path / "file", state)
    (loaded, value), (kept, expected) = (
        step(jd.load_state(tmp_path / "file", jd.Adam(0.1))),
        step(state),
    )
    assert_same((loaded.params, loaded.ema_params, value), (kept.params, kept.ema_params, expected))


def test_a_function_as_an_activation_needs_like(tmp_path):
    blocks = jd.mlp(KEY, [2, 3, 2], activation=jnp.cos)
    jd.save(tmp_path / "file", blocks)
    with pytest.raises(jd.CheckpointError, match="like"):
        jd.load(tmp_path / "file")
    assert_same(jd.load(tmp_path / "file", like=jax.tree.map(jnp.zeros_like, blocks)), blocks)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [(b"Norm", b"Nerm", "no layer that this release knows"), (b"layer\\", b"lager\\", "'lager'")],
)
def test_an_unknown_layer_or_option_is_named(tmp_path, old, new, message):
    jd.save(path := tmp_path / "file", jd.Norm.create(3))
    path.write_bytes(path.read_bytes().replace(old, new))
    with pytest.raises(jd.CheckpointError, match=message):
        jd.load(path)
