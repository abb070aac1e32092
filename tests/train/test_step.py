import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxdense as jd
from jaxdense._kernels import network

from ..support import (
    KEY,
    assert_close,
    assert_kernels_agree,
    assert_kernels_give,
    assert_same,
    compiled_text,
    has_xla_product,
    kernels_in,
    moved_shapes,
    normal,
    on_every_kernel,
    reference,
)

X, LABELS = normal(30, 7), np.arange(30) % 3
STEP = functools.partial(jd.train_step, loss="cross_entropy")


def model(**options):
    return jd.mlp(KEY, [7, 19, 10, 3], **{"activation": "silu"} | options)


def objective(blocks, x, labels, key):
    logits, blocks = jd.forward_train(blocks, x, key)
    return jd.loss(logits, labels, "cross_entropy"), blocks


def composed_step(state, x, labels):
    key = jax.random.fold_in(state.key, state.step)
    (value, blocks), grads = jd.value_and_grad(objective, state, x, labels, key, has_aux=True)
    return jd.update(state, grads, params=blocks), value


def run(step, state, steps=4, x=X):
    return jax.lax.scan(lambda state, _: step(state, x, LABELS), state, length=steps)


@pytest.fixture(params=["one kernel", "layer by layer"])
def _either_path(request, monkeypatch):
    if request.param == "layer by layer":
        monkeypatch.setattr(network, "MAX_LAYERS", 0)


def matrices(tree):
    return jax.tree.map(lambda leaf: leaf.ndim == 2, tree)


def penalties(l1, l2):
    return optax.stateless_with_tree_map(
        lambda g, w: g + (w.ndim == 2) * (l1 * jnp.sign(w) + 2 * l2 * w)
    )


SCHEDULE = optax.warmup_cosine_decay_schedule(0.01, 0.05, 2, 6)


@pytest.mark.parametrize(
    ("ours", "clip_norm", "theirs"),
    [
        (jd.SGD(0.1), None, optax.sgd(0.1)),
        (jd.SGD(0.1, momentum=0.8, nesterov=True), None, optax.sgd(0.1, 0.8, nesterov=True)),
        (
            jd.Adam(SCHEDULE, b1=0.8, b2=0.9, eps=1e-3, weight_decay=0.3),
            None,
            optax.adamw(SCHEDULE, 0.8, 0.9, 1e-3, weight_decay=0.3, mask=matrices),
        ),
        (
            jd.Adam(0.01, l1=0.01, l2=0.02, clip_value=0.05, eps=1e-3),
            None,
            optax.chain(penalties(0.01, 0.02), optax.clip(0.05), optax.adam(0.01, eps=1e-3)),
        ),
        (
            jd.SGD(0.1, momentum=0.9, l2=0.1, clip_value=0.1),
            0.5,
            optax.chain(
                penalties(0, 0.1),
                optax.clip(0.1),
                optax.clip_by_global_norm(0.5),
                optax.sgd(0.1, 0.9),
            ),
        ),
    ],
    ids=["sgd", "nesterov", "adamw", "penalties", "clips"],
)
@pytest.mark.extended
@pytest.mark.usefixtures("_either_path")
@pytest.mark.sampled(3, "slow")
def test_a_run_matches_optax(ours, clip_norm, theirs):
    blocks = model(norm="batch", dropout=0.1)

    def optax_step(carry, x, labels):
        blocks, moments, count = carry
        key = jax.random.fold_in(jax.random.key(0), count)
        (value, blocks), grads = jax.value_and_grad(objective, has_aux=True)(blocks, x, labels, key)
        updates, moments = theirs.update(grads, moments, blocks)
        return (optax.apply_updates(blocks, updates), moments, count + 1), value

    def our_run(state):
        state, values = run(STEP, state, 8)
        return state.params, values

    (expected, *_), values = reference(lambda b: run(optax_step, (b, theirs.init(b), 0), 8), blocks)
    assert_kernels_give(
        (expected, values), our_run, jd.init_state(blocks, ours, KEY, clip_norm=clip_norm)
    )


@pytest.mark.usefixtures("_either_path")
@pytest.mark.parametrize(
    ("options", "rows", "loss"),
    [
        ({"norm": "layer", "dropout": 0.2}, 30, "cross_entropy"),
        ({"activation": "relu"}, 2100, "mse"),
        ({"use_bias": False, "output": {"norm": "rms"}}, 5, "binary_cross_entropy"),
        ({"norm": "batch", "dropout": 0.2}, 101, "cross_entropy"),
        ({"norm": "batch", "use_running_stats": True}, 210, "mse"),
    ],
)
@pytest.mark.sampled(3, "extended")
def test_a_step_matches_the_reference(options, rows, loss):
    state = jd.init_state(model(**options), jd.SGD(0.5, momentum=0.9), KEY)
    batch = normal(rows, 7), np.abs(np.sin(normal(rows, 3))), np.arange(rows) % 3
    assert_kernels_agree(
        lambda s, x, t, w: jd.train_step(s, x, t, loss=loss, weights=w), state, *batch
    )


@pytest.mark.usefixtures("_either_path")
def test_plain_adam_on_widths_of_whole_vectors():
    state = jd.init_state(jd.mlp(KEY, [7, 80, 48, 3]), jd.Adam(0.01, eps=1e-3, weight_decay=0.3))
    assert_kernels_agree(lambda s: run(STEP, s, 2), state)


@pytest.mark.parametrize(
    ("norm", "dtype"),
    [
        ("layer", "float32"),
        ("batch", "float32"),
        ("rms", "float16"),
        ("batch", "float64"),
        (None, "float64"),
    ],
)
@pytest.mark.sampled(2, "extended")
def test_the_fused_step_equals_its_parts(norm, dtype, request):
    if dtype == "float64":
        request.getfixturevalue("x64")
    state = jd.init_state(model(norm=norm, dropout=0.2, dtype=dtype), jd.Adam(0.01, eps=1e-3), KEY)
    for name, (fused, parts) in on_every_kernel(
        lambda s: (run(STEP, s), run(composed_step, s)), state
    ).items():
        assert_close(fused, parts, dtype, name)
        assert fused[0].skipped == 0


@pytest.mark.usefixtures("on_kernels")
@pytest.mark.parametrize("norm", [None, "layer", "batch"])
def test_the_compiled_step_is_native_and_in_place(norm):
    state = jd.init_state(jd.mlp(KEY, [7, 640, 512, 3], norm=norm, dropout=0.1), jd.Adam(0.1), KEY)
    compiled = jax.jit(STEP, donate_argnums=0).lower(state, X, LABELS).compile()
    hlo = compiled.as_text()
    assert kernels_in(hlo).count("product_update") == 3
    assert kernels_in(hlo).count("product") == 5  # no gradient for the input
    assert not has_xla_product(hlo)
    assert not {shape for shape in moved_shapes(hlo) if shape[-1] in (640, 512)}
    assert compiled.memory_analysis().temp_size_in_bytes < state.params[1].w.nbytes


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize("norm", ["layer", "batch"])
def test_a_narrow_network_takes_four_calls(norm):
    state = jd.init_state(model(norm=norm), jd.Adam(0.1))
    calls = kernels_in(compiled_text(STEP, state, X, LABELS))
    calls.remove("count")  # it may come before the update, or after
    assert calls == ["network_gradient", "finite", "update"]
    assert kernels_in(compiled_text(jd.forward, state.params, X)) == ["network"]


@pytest.mark.usefixtures("_either_path")
@pytest.mark.parametrize(("norm", "bad"), [(None, np.inf), ("batch", np.nan), ("batch", 1e30)])
def test_a_step_that_is_not_finite_changes_nothing(norm, bad):
    state, _ = jax.jit(lambda s: run(STEP, s, 1))(
        jd.init_state(model(norm=norm, activation="tanh"), jd.Adam(0.1))
    )
    x = X.copy()
    x[-1, -1] = bad  # tanh hides an infinity from the loss; 1e30 overflows only the variance
    for after, _ in on_every_kernel(lambda s: run(STEP, s, 1, x), state).values():
        assert_same(after, state.replace(step=2, skipped=1))


def test_a_weight_gradient_that_would_overflow_is_skipped():
    """Each row's term is finite, but not their sum."""
    state = jd.init_state(jd.DenseBlock.create(KEY, 2, 1, init="zeros"), jd.SGD(0.1))
    step = functools.partial(jd.train_step, loss="mse")
    for after, _ in on_every_kernel(
        step, state, np.full((64, 2), 1e20, np.float32), np.full((64, 1), 1e19, np.float32)
    ).values():
        assert after.skipped == 1


def test_a_skipped_step_does_not_advance_the_schedule_or_the_debiasing():
    state = jd.init_state({"w": np.ones(3)}, jd.Adam(SCHEDULE))
    good, bad = {"w": np.ones(3)}, {"w": np.float32([0, np.nan, 0])}
    assert_same(jd.update(jd.update(state, bad), good).params, jd.update(state, good).params)


@pytest.mark.usefixtures("_either_path")
@pytest.mark.parametrize("norm", ["batch", "layer"])
def test_an_optimizer_for_each_block_and_one_for_the_norms(norm):
    blocks = model(norm=norm)
    state = jd.init_state(blocks, [None, jd.SGD(0.1), jd.SGD(0.2)], norm_optimizer=jd.SGD(0.3))
    new = jax.jit(lambda s: STEP(s, X, LABELS))(state)[0].params
    grads = jax.grad(lambda b: objective(b, X, LABELS, None)[0])(blocks)
    assert_same(new[0], blocks[0])
    for position, leaf, rate in ((1, "w", 0.1), (1, "norm_w", 0.3), (2, "b", 0.2)):
        before, gradient = getattr(blocks[position], leaf), getattr(grads[position], leaf)
        assert_close(getattr(new[position], leaf), before - rate * gradient)


def test_vectors_keep_their_moments_when_their_optimizers_part():
    optimizer = jd.Adam(0.01, eps=1e-3)
    state, _ = jax.jit(lambda s: run(STEP, s))(jd.init_state(model(norm="layer"), optimizer))
    parted = state.replace(optimizer=[optimizer] * 3, norm_optimizer=optimizer)
    assert_kernels_give(run(STEP, state)[0].params, lambda s: run(STEP, s)[0].params, parted)


def test_decay_touches_only_weight_matrices():
    stacked = jax.vmap(lambda k: jd.DenseBlock.create(k, 2, 2, norm="rms"))(jax.random.split(KEY))
    params = {
        "stacked": stacked,
        "bare": np.ones((2, 2)),
        "vector": np.ones(2),
        "count": np.int32(3),
    }
    state = jd.init_state(params, jd.SGD(1.0, weight_decay=0.5))
    new = jd.update(state, jax.tree.map(jnp.zeros_like, params)).params
    assert_close(
        new, params | {"bare": params["bare"] / 2, "stacked": stacked.replace(w=stacked.w / 2)}
    )


@pytest.mark.slow
def test_more_parameters_than_one_call_takes():
    params = [normal(i % 5 + 1, 2, seed=i) for i in range(70)]
    state = jd.init_state(params, jd.Adam(0.1, l2=0.1), clip_norm=1.0)
    assert_kernels_agree(jd.update, state, params)
    assert jd.update(state, [*params[:-1], params[-1] * np.inf]).skipped == 1


@pytest.mark.extended
def test_a_model_of_ones_own_with_shared_weights_and_statistics():
    def apply(params, x, key, training):
        h = jd.ops.dense(jd.ops.dense(x, params["tied"], activation="tanh"), params["tied"])
        h, mean, var = jd.ops.batch_norm(h, None, None, *params["statistics"], training=training)
        return params["head"](jd.ops.dropout(h, 0.1, key)), params | {"statistics": (mean, var)}

    params = {
        "tied": normal(7, 7) / 3,
        "statistics": (np.zeros(7), np.ones(7)),
        "head": jd.DenseBlock.create(KEY, 7, 3),
    }
    state = jd.init_state(params, jd.SGD(0.1), KEY)

    def loss(outputs, labels):
        return optax.softmax_cross_entropy_with_integer_labels(outputs, labels).mean()

    step = functools.partial(jd.train_step, loss=loss, apply=apply)
    assert_kernels_agree(step, state, X, LABELS)
    assert np.all(step(state, X, LABELS)[0].params["statistics"][0] != 0)
    assert_same(step(state, X * np.nan, LABELS)[0].params, state.params)


@pytest.mark.usefixtures("_either_path")
@pytest.mark.parametrize("norm", ["layer", pytest.param("batch", marks=pytest.mark.extended)])
@pytest.mark.sampled(2, "extended")
def test_a_vmapped_sweep_gives_each_members_own_run(norm):
    def member(key, rate):
        blocks = jd.mlp(key, [7, 9, 3], norm=norm, dropout=0.1, activation="gelu")
        return run(STEP, jd.init_state(blocks, jd.SGD(rate, momentum=0.9), key), 2)

    keys, rates = jax.random.split(jax.random.PRNGKey(0), 3), np.float32([0.1, 0.2, 0.3])
    expected = reference(lambda *both: jax.lax.map(lambda pair: member(*pair), both), keys, rates)
    assert_kernels_give(expected, jax.vmap(member), keys, rates)


@pytest.mark.parametrize("kind", ["threefry2x32", "rbg", "raw"])
def test_apply_gets_the_key_with_the_step_folded_in(kind):
    key = jax.random.PRNGKey(7) if kind == "raw" else jax.random.key(7, impl=kind)
    state, steps = jd.init_state(np.ones(1), jd.SGD(0.1), key), np.int32([0, 1, 70001, 2**31 - 1])

    def draw(key):
        return jax.random.uniform(key)

    def drawn_at(step):
        return jd.train_step(
            state.replace(step=step),
            X,
            None,
            loss=lambda outputs, _: outputs,
            apply=lambda w, x, key, training: (draw(key) + 0 * w[0], w),
        )[1]

    expected = np.float32([draw(jax.random.fold_in(key, step)) for step in steps])
    assert_kernels_give(expected, lambda s: jax.lax.map(drawn_at, s), steps, tolerance=0.0)


def test_a_step_compiles_once_and_can_be_donated():
    traces, blocks, optimizer = [], model(norm="batch", dropout=0.1), jd.Adam(0.1)
    step = jax.jit(lambda s: (traces.append(1), STEP(s, X, LABELS))[1][0], donate_argnums=0)
    state = step(step(jd.init_state([*blocks], [optimizer] * 3, KEY, clip_norm=1)))
    state = step(
        state.replace(
            optimizer=[state.optimizer[0].replace(learning_rate=1)] * 3, lr_scale=0.5, clip_norm=2
        )
    )
    assert (len(traces), state.step, state.optimizer[2].learning_rate) == (1, 3, 1)
    assert np.isfinite(jd.forward(blocks, X)).all()
    assert state.key == KEY


def test_float16_recovers_from_overflow():
    state = jd.init_state(model(dtype=jnp.float16), jd.Adam(0.01))
    assert state.loss_scale == 2**15
    state, values = jax.jit(lambda s: run(STEP, s, 40))(state.replace(loss_scale=2.0**30))
    assert 5 < state.skipped < 20
    assert state.loss_scale == 2.0 ** (30 - state.skipped)
    assert values[-1] < 0.8 * values[0]


def test_the_dynamic_scale_doubles_and_stops_at_one():
    state = jd.init_state(np.ones(1), jd.SGD(0.0), loss_scale="dynamic")

    def after(steps, gradient):
        return jax.lax.fori_loop(
            0, steps, lambda _, s: jd.update(s, np.float32([gradient])), state
        ).loss_scale

    assert [after(1999, 1), after(2000, 1), after(20, np.inf)] == [2**15, 2**16, 1]


def test_a_zero_gradient_leaves_a_float16_block_as_it_is():
    state = jd.init_state(model(dtype=jnp.float16), jd.Adam(0.1))
    zeros = jax.tree.map(jnp.zeros_like, state.params)
    assert_kernels_give(state.params, lambda s: jd.update(s, zeros).params, state, tolerance=0.0)
    derivative = jax.grad(lambda g: jd.update(state, g).params[0].w.sum())(zeros)
    assert np.isfinite(derivative[0].w).all()


def test_changing_the_type_in_mid_training_keeps_the_moments():
    state, _ = STEP(jd.init_state(model(), jd.Adam(0.1)), X, LABELS)
    half = state.replace(params=[block.astype(jnp.float16) for block in state.params])
    assert (half.loss_scale, half.step) == (2**15, 1)
    assert_same(half.replace(params=state.params), state)


def test_printing():
    lines = repr(jd.init_state(model(), jd.Adam(1e-3, weight_decay=0.1))).splitlines()
    assert lines[1:3] == [
        "  step=0, skipped=0, loss_scale=1, lr_scale=1",
        "  optimizer=Adam(learning_rate=0.001, weight_decay=0.1)",
    ]
    assert lines[-2] == "  385 parameters in all"


def fresh(**options):
    return jd.init_state(model(**options), jd.SGD(0.1))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jd.SGD(-1), ValueError, "learning_rate is -1"),
        (lambda: jd.SGD("fast"), TypeError, "learning_rate"),
        (lambda: jd.SGD(0.1, nesterov=True), ValueError, "momentum is None"),
        (lambda: jd.Adam(0.1, b2=1), ValueError, "b2 is 1"),
        (lambda: jd.Adam(0.1).replace(lr=1), ValueError, "'lr'.*learning_rate"),
        (lambda: jd.init_state(model(), "adam"), TypeError, "holds a str, expected jd.SGD"),
        (lambda: jd.init_state(model(), [jd.SGD(0.1)]), ValueError, "1 entries.*3 entries"),
        (lambda: jd.init_state(model(), jd.SGD(0.1), loss_scale="auto"), ValueError, "'dynamic'"),
        (lambda: fresh(dtype=jnp.float16, param_dtype=jnp.float16), TypeError, "astype"),
        (lambda: fresh().replace(optimizer=jd.Adam(0.1)), ValueError, "0 moments"),
        (lambda: fresh().replace(params=model(norm="rms")), ValueError, "leaves"),
        (lambda: jd.update(fresh(), model()[::-1]), ValueError, r"grads\[0\].w has shape"),
        (lambda: STEP(model(), X, LABELS), TypeError, "init_state"),
        (lambda: STEP(fresh(), X[:0], LABELS[:0]), ValueError, "at least one row"),
        (lambda: STEP(fresh(dropout=0.1), X, LABELS), ValueError, "key is None"),
        (lambda: STEP(jd.init_state({"w": X}, jd.SGD(1)), X, LABELS), TypeError, "apply"),
        (
            lambda: STEP(fresh(), X, LABELS, apply=lambda p, x, k, t: x),
            TypeError,
            r"\(outputs, params\)",
        ),
        (
            lambda: jd.train_step(fresh(), X, X, loss=lambda y, t: y),
            ValueError,
            "expected a scalar",
        ),
        (
            lambda: jd.train_step(
                fresh(output={"activation": "sigmoid"}), X, X, loss="binary_cross_entropy"
            ),
            ValueError,
            "logits",
        ),
    ],
)
def test_mistakes(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.usefixtures("on_cpu")
def test_the_precision_changes_nothing_on_the_cpu():
    """At the default precision a step and a forward pass are each traced as one op."""
    state = jd.init_state(model(norm="layer", dropout=0.1), jd.Adam(SCHEDULE), KEY)

    def results(precision):
        def both(state):
            return STEP(state, X, LABELS), jd.forward(state.params, X)

        with jax.default_matmul_precision(precision):
            compiled = jax.jit(both).lower(state).compile()
        return sorted(kernels_in(compiled.as_text())), compiled(state)

    (kernels, actual), (expected_kernels, expected) = results("default"), results("highest")
    assert kernels == expected_kernels
    assert_same(actual, expected)
