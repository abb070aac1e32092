"""JAX's debugging modes and policies work on our code."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdense as jd

from ..support import KEY, assert_close, kernels_in, normal

X, LABELS = normal(8, 4), np.arange(8, dtype=np.int32) % 3
MODES = {
    "strict types": lambda: jax.numpy_dtype_promotion("strict"),
    "strict ranks": lambda: jax.numpy_rank_promotion("raise"),
    "infinities": lambda: jax.debug_infs(True),
    "NaNs": lambda: jax.debug_nans(True),
    "leaks": jax.checking_leaks,
    "key reuse": lambda: jax.debug_key_reuse(True),
}


def apply(params, x, key, training):
    return jax.jit(jd.forward_train)(params, x, key)


@pytest.mark.extended
@pytest.mark.parametrize("mode", MODES)
def test_training_under_a_debugging_mode(mode, tmp_path):
    with MODES[mode]():
        blocks = jd.mlp(jax.random.key(0), [4, 8, 3], norm="batch", dropout=0.1, dtype=jnp.float16)
        state = jd.init_state(blocks, jd.Adam(0.1), jax.random.key(1), clip_norm=1)
        step = functools.partial(jd.train_step, loss="cross_entropy")
        state = state.replace(loss_scale=8.0)
        state = jax.jit(functools.partial(step, apply=apply))(state, X, LABELS)[0]
        state = jd.update(state, state.params)
        options = {"validation": (X, LABELS), "plateau": jd.Plateau(patience=1), "progress": False}
        state, _ = jd.fit(state, X, LABELS, loss="cross_entropy", epochs=1, batch_size=8, **options)
        jd.save(tmp_path / "state", state)
        state = jd.load_state(tmp_path / "state", jd.Adam(0.1))
    assert (state.step, state.skipped) == (3, 0)


@pytest.mark.usefixtures("on_kernels")
def test_our_policy_saves_our_products():
    blocks = jd.mlp(KEY, [4, 8, 8, 3], norm="batch")

    def gradient(policy):
        loss = jax.checkpoint(lambda b: jnp.sin(jd.forward_train(b, X)[0]).sum(), policy=policy)
        lowered = jax.jit(jax.value_and_grad(loss)).lower(blocks)
        return lowered.compile()(blocks), kernels_in(lowered.as_text("hlo")).count("product")

    (saved, fewer), (repeated, more) = map(gradient, (jd.dots_saveable, None))
    assert more == fewer + 3
    assert_close(saved, repeated)
