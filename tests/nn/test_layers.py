"""`Norm`, `GatedBlock` and `Residual`, alone and in chains."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdense as jd

from ..support import (
    KEY,
    assert_close,
    assert_kernels_agree,
    assert_same,
    compiled_text,
    kernels_in,
    normal,
)

X, TARGETS = normal(40, 5), normal(40, 3, seed=1)
dense = functools.partial(jd.DenseBlock.create, KEY)
gated = functools.partial(jd.GatedBlock.create, KEY)


def residual_mlp(width=8, **options):
    return jd.residual_mlp(KEY, 5, width, 3, **{"depth": 2, "expansion": 2} | options)


def step(state, x=X, loss="mse"):
    state, value = jd.train_step(state, x, TARGETS, loss=loss)
    return state.params, value


def state_of(layers):
    rng = np.random.default_rng(0)
    drawn = jax.tree.map(lambda leaf: leaf + rng.random(leaf.shape, np.float32) / 5, layers)
    return jd.init_state(drawn, jd.SGD(0.5), KEY)


CHAINS = {
    "gated": lambda: residual_mlp(gated=True, activation="silu", norm="rms", dropout=0.25),
    "plain": lambda: residual_mlp(activation="softplus", dropout=0.25),
    "batch": lambda: residual_mlp(norm="batch", activation="tanh"),
    "too wide for one kernel": lambda: residual_mlp(200, gated=True, activation="tanh"),
    "nested": lambda: (
        dense(5, 6),
        jd.Residual([gated(6, 4, use_bias=True), jd.Residual(dense(4, 4)), dense(4, 6)]),
        gated(6, 3, dropout=0.5),
    ),
    "open ends": lambda: (
        jd.Residual([jd.Norm.create(5), dense(5, 5, activation="tanh", dropout=0.5)]),
        dense(5, 3),
        jd.Residual(gated(3, 3)),
    ),
    "encoded": lambda: (jd.Frequencies.create(5, 2), *jd.mlp(KEY, [20, 9, 3], activation="sine")),
    "function": lambda: jd.mlp(KEY, [5, 9, 9, 3], activation=jax.nn.celu, dropout=0.25),
}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.extended] * (i > 0)) for i, n in enumerate(CHAINS)]
)
def test_a_step_and_inference_on_every_kernel(name):
    assert_kernels_agree(lambda s: (step(s), jd.forward(s.params, X)), state_of(CHAINS[name]()))


@pytest.mark.extended
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_in_16_bits(dtype):
    layers = residual_mlp(gated=True, activation="silu", dtype=dtype)
    both = jax.value_and_grad(lambda layers: jd.loss(jd.forward(layers, X), TARGETS, "mse"))
    assert_kernels_agree(both, layers, tolerance=dtype)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_gate_of_several_runs_with_a_ragged_end(dtype):
    def gradients(block, x):
        y, pull_back = jax.vjp(jd.forward, block, x)
        return y, pull_back(normal(*y.shape, dtype=y.dtype))

    block = gated(5, 301, activation="leaky_relu", negative_slope=0.3, use_bias=True, dtype=dtype)
    assert_kernels_agree(gradients, block, X, tolerance=dtype)


@pytest.mark.extended
@pytest.mark.parametrize("kind", ["mae", jd.Loss("huber", delta=0.5), "relative_mse"], ids=str)
def test_each_loss_in_the_network_kernel(kind):
    assert_kernels_agree(functools.partial(step, loss=kind), state_of(jd.mlp(KEY, [5, 8, 3])))


@pytest.mark.usefixtures("on_cpu")
def test_a_narrow_chain_is_one_kernel_and_a_wide_one_adds_in_its_norms():
    narrow, wide = (
        kernels_in(compiled_text(step, jd.init_state(residual_mlp(width, gated=True), jd.SGD(0.1))))
        for width in (8, 256)
    )
    assert set(narrow) == {"network_gradient", "finite", "update"}
    assert (wide.count("normalize"), wide.count("product_update")) == (3, 8)
    assert (wide.count("gate"), wide.count("gate_backward")) == (2, 2)
    assert "combine" not in wide


def test_each_dropout_in_a_residual_has_its_own_mask():
    copy = jd.DenseBlock.from_arrays(np.eye(64, dtype=np.float32), dropout=0.5)
    y, _ = jd.forward_train([jd.Residual(copy), jd.Residual(copy)], np.ones((4, 64)), KEY)
    assert set(np.unique(y)) == {1, 3, 9}


def test_a_float32_norm_keeps_the_sum_of_16_bit_blocks_in_float32():
    layer = jd.Residual([jd.Norm.create(5), dense(5, 5, init="zeros", dtype=jnp.bfloat16)])
    assert_same(layer(X), X)
    assert layer.astype(jnp.bfloat16)(X).dtype == jnp.bfloat16


def test_a_batch_norm_inside_a_residual_moves_its_statistics():
    layer = jd.Residual(jd.Norm.create(5, "batch", norm_momentum=0.25))
    (norm,) = jd.forward_train(layer, X)[1].layers
    assert_close((norm.running_mean, norm.running_var), (0.75 * X.mean(0), 0.25 + 0.75 * X.var(0)))
    assert layer.num_params == 10


def test_sirens_initial_weights():
    blocks = jd.mlp(KEY, [2, 96, 96, 96], activation="sine", frequency=30)
    limits = [np.abs(block.w).max() for block in blocks]
    np.testing.assert_allclose(limits, [1 / 2, 1 / 120, 1 / 120], rtol=0.03)


def test_they_print_and_pickle():
    layer = jd.Residual([jd.Norm.create(5, "rms"), gated(5, 5, activation="gelu")])
    assert repr(layer) == (
        "Residual([Norm(5 -> 5, kind='rms', dtype=float32, 10 parameters), "
        "GatedBlock(5 -> 5, activation='gelu', dtype=float32, 50 parameters)])"
    )
    assert_same(pickle.loads(pickle.dumps(layer)), layer)
    assert layer.layers[1].replace(use_bias=True).b_up.shape == (5,)


@pytest.mark.extended
def test_an_ensemble_and_a_scan_over_stacked_residuals():
    def create(key):
        return jd.residual_mlp(key, 5, 5, 5, depth=1, gated=True)[1]

    stack = jax.vmap(create)(jax.random.split(KEY, 3))
    each = [jax.tree.map(lambda leaf, i=i: leaf[i], stack) for i in range(3)]
    assert_close(jax.vmap(lambda layer: layer(X))(stack), np.stack([layer(X) for layer in each]))
    scanned, _ = jax.lax.scan(lambda x, layer: (layer(x), None), X, stack)
    assert_close(scanned, jd.forward(each, X))
    with pytest.raises(ValueError, match="stacked blocks"):
        stack(X)


@pytest.mark.extended
def test_fit_with_a_loss_keeps_its_accuracy_and_ignores_a_label():
    labels = X[:, :3].argmax(-1)
    loss = jd.Loss("cross_entropy", class_weights=[1, 2, 0.5], ignore_label=-1)
    data = X, np.where(np.arange(40) % 4, labels, -1)
    state = jd.init_state(residual_mlp(gated=True), jd.Adam(0.02))
    state, history = jd.fit(state, *data, loss=loss, epochs=30, batch_size=16, validation=data)
    assert history["val_accuracy"][-1] == 1
    assert_close(history["val_loss"][-1], loss(jd.forward(state.params, X), data[1]), 1e-3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jd.Residual(dense(5, 6)), ValueError, "turn 5 features into 6"),
        (lambda: jd.Residual([dense(5, 6), dense(7, 5)]), ValueError, r"layers\[1\] takes 7"),
        (lambda: jd.Residual([]), ValueError, "layers is empty"),
        (lambda: jd.Residual(jnp.tanh), TypeError, "expected a DenseBlock or another layer"),
        (lambda: jd.Norm.create(5, "group"), ValueError, "kind is 'group'"),
        (lambda: jd.Norm.create(5).replace(running_var=X[0]), ValueError, "is not used"),
        (lambda: gated(5, 6).replace(w_up=X), ValueError, r"w_up has shape \(40, 5\)"),
        (lambda: gated(5, 6, frequency=0), ValueError, "frequency is 0"),
        (lambda: dense(5, 6, activation=jnp.sum)(X), ValueError, r"shape \(40, 6\) into \(\)"),
        (lambda: residual_mlp(depth=0), ValueError, "depth is 0"),
        (lambda: jd.forward_train(residual_mlp(dropout=0.1), X), ValueError, "block 1 has dropout"),
        (lambda: jd.DenseBlock.from_arrays(X, X[0, :4]), ValueError, r"b has shape \(4,\)"),
    ],
)
def test_mistakes(call, error, message):
    with pytest.raises(error, match=message):
        call()
