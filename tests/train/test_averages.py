"""`ema`, `accumulate` and the view of the moments."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxdense as jd

from ..support import (
    KEY,
    assert_close,
    assert_same,
    compiled_text,
    kernels_in,
    normal,
    on_every_kernel,
    reference,
)

step = jax.jit(functools.partial(jd.train_step, targets=normal(12, 3), loss="mse"))


def model():
    return jd.mlp(KEY, [4, 8, 3], norm="batch", activation="tanh")


@pytest.mark.parametrize(
    "optimizer",
    [
        jd.Adam(0.1, eps=0.1),
        pytest.param(jd.SGD(0.1), marks=pytest.mark.extended),
        pytest.param(jd.SGD(0.1, momentum=0.5), marks=pytest.mark.extended),
    ],
    ids=repr,
)
def test_every_update_kernel_moves_the_average(optimizer):
    blocks = jd.mlp(KEY, [5, 601, 333], norm="batch", activation="tanh")
    one = functools.partial(jd.train_step, x=normal(6, 5), targets=normal(6, 333), loss="mse")
    state = jd.init_state(blocks, optimizer, ema=0.75)
    assert_same(state.ema_params, blocks)
    with jax.default_device(jax.devices("cpu")[0]), jd.use_backend("native"):
        assert {"product_update", "update"} <= set(kernels_in(compiled_text(one, state)))
    before = reference(one, state)[0]
    plain = reference(lambda state: one(one(state)[0])[0], jd.init_state(blocks, optimizer))
    for after, _ in [*on_every_kernel(one, before).values(), reference(one, before)]:
        assert_close((after.params, after.moments), (plain.params, plain.moments))
        leaves = (jax.tree.leaves(t) for t in (after.ema_params, before.ema_params, after.params))
        for new, old, w, trains in zip(
            *leaves, jax.tree.leaves(jd.trainable_mask(blocks)), strict=True
        ):
            np.testing.assert_allclose(new, 0.75 * old + 0.25 * w if trains else w, 1e-6, 1e-7)


def test_both_survive_a_checkpoint_at_any_step_and_a_skipped_step_touches_neither(tmp_path):
    optimizer = [jd.Adam(0.1), jd.SGD(0.1)]
    states = [jd.init_state(model(), optimizer, accumulate=2, ema=0.9)]
    for seed in range(4):
        jd.save(tmp_path / "state", states[-1])
        assert_same(jd.load_state(tmp_path / "state", optimizer), states[-1])
        skipped = step(states[-1], np.full((12, 4), np.nan, np.float32))[0]
        assert_same(skipped.replace(step=seed, skipped=0), states[-1])
        states.append(step(states[-1], normal(12, 4, seed=seed))[0])
    w = [np.asarray(state.params[1].w) for state in states]
    assert_same((w[1], w[3]), (w[0], w[2]))
    expected = 0.9 * (0.9 * w[0] + 0.1 * w[2]) + 0.1 * w[4]
    np.testing.assert_allclose(states[4].ema_params[1].w, expected, 1e-5)

    changed = jd.load_state(tmp_path / "state", optimizer, accumulate=5, ema=None)
    assert (changed.step, changed.ema_params) == (5, None)
    assert not any(mean.any() for mean in jax.tree.leaves(changed._accumulator))
    assert_same(changed.moments, states[3].moments)
    jd.save(tmp_path / "state", changed)
    assert_same(jd.load_state(tmp_path / "state", optimizer, ema=0.5).ema_params, changed.params)


@pytest.mark.extended
def test_a_frozen_leaf_keeps_its_average_which_catches_up(tmp_path):
    state = step(jd.init_state(model(), jd.SGD(0.5), ema=0.5), normal(12, 4))[0]
    frozen = step(state.replace(optimizer=[None, jd.SGD(0.5)]), normal(12, 4))[0]
    assert_close(frozen.ema_params[0].w, (state.ema_params[0].w + state.params[0].w) / 2)
    jd.save(tmp_path / "state", frozen)
    assert_same(
        jd.load_state(tmp_path / "state", [None, jd.SGD(0.5)]).ema_params, frozen.ema_params
    )
    with pytest.raises(ValueError, match="has no average"):
        jd.init_state(model(), [None, jd.SGD(0.5)], ema=0.5).replace(optimizer=jd.SGD(0.5))


@pytest.mark.extended
def test_both_work_in_jaxs_strict_modes():
    state = jd.init_state(model(), [jd.Adam(0.1), optax.sgd(0.1)], accumulate=2, ema=0.9)
    with (
        jax.debug_nans(True),
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
    ):
        assert step(state, normal(12, 4))[0].skipped == 0


def test_the_moments_by_parameter():
    state = jd.init_state(model(), [jd.Adam(0.1), jd.SGD(0.1)], ema=0.5)
    assert jd.init_state(model(), jd.Adam(0.1)).ema_params is None
    first, second = jd.update(state, jax.tree.map(jnp.ones_like, state.params)).moments
    assert_close(first.norm_w, np.array([[0.1] * 8, [0.001] * 8]))
    assert (first.w.shape, first.running_var, second.w) == ((2, 4, 8), None, None)


@pytest.mark.parametrize(
    "options", [{"ema": 1}, {"ema": -0.1}, {"accumulate": 0}, {"accumulate": 1.5}]
)
def test_bad_options_are_named(options):
    with pytest.raises((ValueError, TypeError), match=f"{next(iter(options))} is"):
        jd.init_state(model(), jd.SGD(0.1), **options)


def test_a_lost_accumulated_gradient_is_noticed(tmp_path):
    state = jd.init_state(jd.mlp(KEY, [2, 3]), jd.SGD(0.1), accumulate=2)
    jd.save(path := tmp_path / "file", state)
    path.write_bytes(path.read_bytes().replace(b'accumulated[0].w":', b'accumulated[0].x":'))
    with pytest.raises(jd.CheckpointError, match=r"accumulated\[0\].w"):
        jd.load_state(path, jd.SGD(0.1))
