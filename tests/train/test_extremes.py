"""A step leaves a finite and correct state, or is skipped and counted."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxdense as jd

from ..support import KEY, assert_close, assert_same, normal, on_every_kernel, reference

LAST = 2**31 - 1
X, TARGETS = normal(8, 4), normal(8, 2, seed=1)


def updated(state, gradients):
    return jax.lax.scan(lambda state, g: (jd.update(state, g), None), state, gradients)[0]


def everywhere(state, gradients):
    args = state, np.float32(gradients)
    return [*on_every_kernel(updated, *args).values(), reference(updated, *args)]


def start(optimizer, **options):
    return jd.init_state(np.zeros(2, np.float32), optimizer, **options)


@pytest.mark.parametrize(
    ("state", "gradients", "w", "skipped"),
    [
        (lambda: start(jd.Adam(lambda t: 0.01 / jnp.sqrt(t))), [[1, 1]], [0, 0], 1),
        (lambda: start(jd.Adam(0.1)), [[2e19, 0], *[[1, 0]] * 5], [-0.5, 0], 1),
        (lambda: start(jd.Adam(0.1, clip_value=1)), [[1e30, -1]], [-0.1, 0.1], 0),
        (lambda: start(jd.SGD(1e-30)), [[1e30, 0]], [-1, 0], 0),
        (lambda: start(jd.SGD(0.1), clip_norm=1), [[1.5e19] * 2, [3, 4]], [-0.06, -0.08], 1),
        (lambda: start(jd.SGD(0.1), clip_norm=1e39), [[3, 4]], [-0.3, -0.4], 0),
        (lambda: start(jd.Adam(0.1, b1=1 - 1e-9, b2=1 - 1e-9)), [[1, 0]], [-0.1, 0], 0),
        (lambda: start(jd.Adam(0.1, eps=1e-50)), [[1, 0]], [-0.1, 0], 0),
        (lambda: start(jd.Adam(0.1)).replace(step=LAST - 1), [[1, 0]] * 4, [-1.78, 0], 0),
        (
            lambda: start(jd.Adam(0.1)).replace(step=9, skipped=5).replace(step=0),
            [[1, 0]],
            [-0.1, 0],
            0,
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:overflow encountered in cast")
def test_known_cases(state, gradients, w, skipped):
    for after in everywhere(state(), gradients):
        np.testing.assert_allclose(after.params, w, 1e-3)
        assert after.skipped == skipped


def test_the_count_of_steps_stays_large_and_is_saved(tmp_path):
    state = updated(start(jd.Adam(0.1)).replace(step=LAST - 1), np.ones((4, 2)))
    assert state.step == 2**31 - 2**24 + 2
    jd.save(path := tmp_path / "state", state)
    assert_same(jd.load_state(path, jd.Adam(0.1), like=state), state)
    # Format 1 let the count wrap around.
    path.write_bytes(path.read_bytes().replace(b"2130706434", b"-214748364"))
    assert jd.load_state(path, jd.Adam(0.1), like=state).step >= 2**31 - 2**24
    with pytest.raises(ValueError, match="step is -1"):
        state.replace(step=-1)


def powers(low, high):
    return st.floats(low, high).map(lambda exponent: float(np.float32(10.0**exponent)))


DECAYS = st.sampled_from([0, 0.5, 0.875, 1 - 2**-10, 1 - 2**-24])
EVERY_BACKEND = {name: jax.jit(jd.update) for name in ("native", "reference")}


@pytest.mark.usefixtures("on_cpu")
@settings(max_examples=150)
@given(
    is_adam=st.booleans(),
    rate=powers(-10, 38),
    decays=st.tuples(DECAYS, DECAYS),
    eps=powers(-12, 3),
    count=st.sampled_from([0, 1, 10**6, LAST - 2, LAST]),
    gradients=st.lists(powers(-10, 38.5) | st.just(0.0), min_size=3, max_size=3),
)
def test_any_step_follows_float64_or_is_skipped(is_adam, rate, decays, eps, count, gradients):
    b1, b2 = decays
    optimizer = jd.Adam(rate, b1=b1, b2=b2, eps=eps) if is_adam else jd.SGD(rate, momentum=b1)
    for backend, update in EVERY_BACKEND.items():
        state, w, first, second, applied = start(optimizer).replace(step=count), 0, 0, 0, count
        for gradient in gradients:
            with jd.use_backend(backend):
                before, state = state, update(state, np.float32([gradient, 0]))
            if state.skipped > before.skipped:
                assert max(rate, gradient) > 1e9
                assert_same((state.params, state._moments), (before.params, before._moments))
                continue
            applied += 1
            first = b1 * first + (1 - b1 * is_adam) * gradient
            second = b2 * second + (1 - b2) * gradient**2
            spread = (1 - b1**applied) * (np.sqrt(second / (1 - b2**applied)) + eps)
            w -= rate * first / (spread if is_adam else 1)
            np.testing.assert_allclose(state.params, [w, 0], 1e-4, 1e-30)


def test_fit_names_a_rate_that_is_not_finite():
    state = jd.init_state(jd.mlp(KEY, [4, 2]), jd.Adam(lambda t: 0.01 / jnp.sqrt(t)))
    with pytest.raises(FloatingPointError, match="the learning rate is inf"):
        jd.fit(state, X, TARGETS, loss="mse", epochs=1, batch_size=4, progress=False)


@pytest.mark.parametrize("back", [jnp.bfloat16, jnp.float32])
def test_a_cast_that_apply_returns_does_not_round_the_weights(back):
    def apply(params, x, key, training):
        w = params["w"].astype(jnp.bfloat16).astype(back)
        return x @ w, {"w": w, "count": params["count"] + 1}

    def without_it(params, x, key, training):
        outputs, new = apply(params, x, key, training)
        return outputs, new | {"w": params["w"]}

    # In bfloat16 this count would be rounded to its next value.
    state = jd.init_state({"w": normal(4, 2), "count": np.float32(259)}, jd.SGD(1e-4))
    step = jax.jit(functools.partial(jd.train_step, loss="mse"), static_argnames="apply")
    after = step(state, X, TARGETS, apply=apply)[0]
    assert after.params["count"] == 260
    assert_same(after, step(state, X, TARGETS, apply=without_it)[0])


def test_a_checkpoint_keeps_the_moments_of_a_frozen_block(tmp_path):
    adam, step = jd.Adam(0.1), jax.jit(lambda s: jd.train_step(s, X, TARGETS, loss="mse")[0])
    loaded = live = step(jd.init_state(jd.mlp(KEY, [4, 3, 2]), adam)).replace(
        optimizer=[None, adam]
    )
    for _ in range(2):
        jd.save(tmp_path / "state", loaded)
        loaded = jd.load_state(tmp_path / "state", [None, adam])
    assert_close(*(step(state.replace(optimizer=adam)).params for state in (loaded, live)))
