"""Any Optax transformation trains a state as a plain Optax loop would."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxdense as jd

from ..support import KEY, assert_close, assert_same, compiled_text, kernels_in, normal

X, TARGETS = normal(12, 4), normal(12, 3, seed=1)
step = jax.jit(functools.partial(jd.train_step, targets=TARGETS, loss="mse"))


def model(**options):
    return jd.mlp(KEY, [4, 8, 3], activation="tanh", **options)


def by_optax(transformation, blocks, batches):
    transformation = optax.masked(transformation, jd.trainable_mask)

    def objective(blocks, x):
        y, blocks = jd.forward_train(blocks, x)
        return jd.loss(y, TARGETS, "mse"), blocks

    def one(carry, x):
        gradients, fresh = jax.grad(objective, has_aux=True)(carry[0], x)
        updates, own = transformation.update(gradients, carry[1], carry[0])
        return (optax.apply_updates(fresh, updates), own), None

    return jax.lax.scan(one, (blocks, transformation.init(blocks)), np.array(batches))[0][0]


@pytest.mark.parametrize(
    "transformation",
    [
        optax.adamw(0.01, weight_decay=0.5),
        pytest.param(optax.lion(0.01), marks=pytest.mark.extended),
        pytest.param(optax.contrib.muon(0.01), marks=pytest.mark.extended),
        pytest.param(
            optax.chain(
                optax.clip_by_global_norm(0.1), optax.sgd(optax.linear_schedule(1, 0, 5), 0.9)
            ),
            marks=pytest.mark.extended,
        ),
    ],
    ids=["adamw", "lion", "muon", "chain"],
)
def test_steps_follow_optax_and_resume_to_the_bit(tmp_path, transformation):
    batches = [normal(12, 4, seed=seed) for seed in range(4)]
    states = [jd.init_state(model(norm="batch"), transformation)]
    for x in batches:
        states.append(step(states[-1], x)[0])
    assert_close(states[-1].params, by_optax(transformation, model(norm="batch"), batches))
    jd.save(tmp_path / "state", states[3])
    assert_same(step(jd.load_state(tmp_path / "state", transformation), batches[3])[0], states[4])
    assert_same(jd.load(tmp_path / "state"), states[3].params)
    skipped = step(states[4], X * np.nan)[0]
    assert skipped.skipped == 1
    assert_same(skipped.replace(step=4, skipped=0), states[4])


def test_it_sees_only_its_part_and_ours_keep_their_fused_update():
    seen = []

    def init(params):
        seen.append(params)
        return optax.EmptyState()

    watching = optax.GradientTransformation(init, optax.sgd(0.1).update)
    blocks = jd.mlp(KEY, [4, 700, 500], norm="batch")
    state = jd.init_state(blocks, [watching, jd.SGD(0.1)], norm_optimizer=jd.SGD(0.1))
    (part,) = seen
    assert (part.w.shape, part.norm_w, part.running_var) == ((4, 700), None, None)
    state = state.replace(optimizer=[optax.sgd(0.1), jd.SGD(0.1)])
    one = functools.partial(jd.train_step, targets=normal(12, 500), loss="mse")
    with jax.default_device(jax.devices("cpu")[0]), jd.use_backend("native"):
        assert kernels_in(compiled_text(one, state, X)).count("product_update") == 1
    ours = jax.jit(one)(jd.init_state(blocks, jd.SGD(0.1)), X)[0]
    assert_close(jax.jit(one)(state, X)[0].params, ours.params)


@pytest.mark.extended
def test_the_states_own_options_apply_to_it():
    options = {"clip_norm": 0.05, "loss_scale": 64.0, "ema": 0.5, "accumulate": 2}
    pairs = (optax.sgd(0.5, 0.9), jd.SGD(0.5, momentum=0.9))
    theirs, ours = (jd.init_state(model(), o, **options).replace(lr_scale=0.25) for o in pairs)
    for seed in range(4):
        theirs, ours = (step(state, normal(12, 4, seed=seed))[0] for state in (theirs, ours))
    assert_close((theirs.params, theirs.ema_params), (ours.params, ours.ema_params))


@pytest.mark.extended
def test_an_update_that_is_not_finite_skips_the_step_for_every_optimiser():
    state = jd.init_state(model(), [jd.Adam(0.1), optax.adam(lambda count: 1 / count)])
    after = step(state, X)[0]
    assert after.skipped == 1
    assert_same(after.replace(step=0, skipped=0), state)


def test_its_state_goes_on_under_other_numbers_and_is_not_lost_in_silence(tmp_path):
    state = jd.update(jd.init_state(model(), optax.adam(0.1)), model())
    slower = state.replace(
        optimizer=optax.adam(0.01), params=[b.astype("bfloat16") for b in state.params]
    )
    assert_same(jax.tree.leaves(slower._rules), jax.tree.leaves(state._rules))
    assert jd.update(slower, slower.params).step == 2
    with pytest.raises(ValueError, match=r"params\[0\].w has no state for this Optax"):
        state.replace(optimizer=optax.lion(0.1))
    jd.save(tmp_path / "state", state)
    for other, cause in [(optax.sgd(0.1), "another Optax"), (jd.Adam(0.1), "optax, not adam")]:
        with pytest.raises(jd.CheckpointError, match=cause):
            jd.load_state(tmp_path / "state", other)
    with pytest.raises(TypeError, match="holds a function, expected"):
        jd.init_state(model(), optax.adam)


@pytest.mark.extended
def test_an_ensemble_with_keys_in_its_optimisers_state_is_saved_whole(tmp_path):
    noisy = optax.chain(optax.add_noise(0.1, 0.5, jax.random.key(1)), optax.adam(0.1))
    make = jax.vmap(lambda key: jd.init_state(jd.mlp(key, [4, 3]), noisy, ema=0.5, accumulate=2))
    many, fresh = jax.jit(jax.vmap(step, (0, None))), make(jax.random.split(KEY, 2))
    states = many(many(many(fresh, X)[0], X)[0], X)[0]
    jd.save(tmp_path / "states", states)
    resumed, expected = many(jd.load(tmp_path / "states", like=fresh), X)[0], many(states, X)[0]
    assert_same((resumed.params, resumed.ema_params), (expected.params, expected.ema_params))


@pytest.mark.extended
def test_fit_reports_the_rate_if_optax_tells_it():
    run = functools.partial(
        jd.fit, x=X, targets=TARGETS, loss="mse", epochs=3, batch_size=12, progress=False
    )
    falling = {"patience": 0, "factor": 0.5, "monitor": "loss"}
    silent, telling = optax.sgd(-0.01), optax.inject_hyperparams(optax.sgd)(0.0625)
    state, history = run(jd.init_state(model(), silent), plateau=jd.Plateau(**falling))
    assert np.isnan(history["learning_rate"]).all()
    assert state.lr_scale == 0.25
    assert run(jd.init_state(model(), telling))[1]["learning_rate"] == [0.0625] * 3
    with pytest.raises(ValueError, match="inject_hyperparams"):
        run(state, plateau=jd.Plateau(**falling, min_learning_rate=1e-4))


def test_accumulation_follows_multi_steps_and_a_skipped_step_does_not_count():
    batches = [normal(12, 4, seed=seed) for seed in range(7)]
    rate = optax.linear_schedule(0.1, 0.01, 2)
    state = jd.init_state(model(norm="batch"), jd.Adam(rate), accumulate=3)
    for x in (*batches[:2], X * jnp.inf, *batches[2:]):
        state = step(state, x)[0]
    theirs = optax.MultiSteps(optax.adam(rate), 3).gradient_transformation()
    assert_close(state.params, by_optax(theirs, model(norm="batch"), batches))
    assert (state.step, state.skipped) == (8, 1)
