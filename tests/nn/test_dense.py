import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdense as jd

from ..support import (
    KEY,
    assert_close,
    assert_kernels_agree,
    assert_kernels_give,
    assert_same,
    normal,
)

X = normal(9, 4)


def block(*sizes, **options):
    return jd.DenseBlock.create(KEY, *(sizes or (4, 6)), **options)


def perturbed(blocks):
    return jax.tree.map(
        lambda a: a + 0.2 * np.abs(normal(*a.shape, seed=a.size)).astype(a.dtype), blocks
    )


@pytest.mark.parametrize(
    ("options", "leaves"),
    [
        ({}, "w b"),
        ({"use_bias": False}, "w"),
        ({"norm": "rms"}, "w b norm_w norm_b"),
        ({"norm": "batch"}, "w norm_w norm_b running_mean running_var"),
    ],
)
def test_leaves(options, leaves):
    assert [
        path[0].name for path, _ in jax.tree.leaves_with_path(block(**options))
    ] == leaves.split()


@pytest.mark.parametrize(
    ("options", "deviation"),
    [
        ({}, (2 / 500) ** 0.5),
        ({"activation": "gelu"}, (2 / 200) ** 0.5),
        ({"init": "xavier_normal"}, (2 / 500) ** 0.5),
        ({"init": "he_normal", "init_scale": 3}, 3 * (2 / 200) ** 0.5),
        ({"init": "zeros"}, 0),
        ({"init": jax.nn.initializers.normal(0.5)}, 0.5),
    ],
)
def test_initializers(options, deviation):
    assert_close(np.std(np.asarray(block(200, 300, **options).w)), deviation, 0.02)


def test_mlp_gives_its_options_to_the_hidden_blocks():
    *hidden, last = jd.mlp(
        KEY, [4, 4, 4, 2], norm="rms", dropout=0.1, dtype=jnp.float16, output={"activation": "tanh"}
    )
    assert [(b.norm, b.activation, b.dropout) for b in hidden] == [("rms", "relu", 0.1)] * 2
    assert (last.norm, last.activation, last.dropout, last.dtype, last.w.dtype) == (
        None,
        "tanh",
        0,
        np.float16,
        np.float32,
    )
    assert not np.array_equal(hidden[0].w, hidden[1].w)


@pytest.mark.parametrize("norm", [None, "rms", "layer", "batch"])
def test_forward_follows_the_formula(norm):
    b = perturbed(
        block(
            norm=norm,
            activation="leaky_relu",
            negative_slope=0.3,
            use_bias=True,
            dropout=0.5,
            eps=0.1,
        )
    )
    z = X @ b.w + b.b
    if norm:
        mean = {"rms": 0, "layer": z.mean(-1, keepdims=True), "batch": b.running_mean}[norm]
        var = b.running_var if norm == "batch" else ((z - mean) ** 2).mean(-1, keepdims=True)
        z = (z - mean) / np.sqrt(var + 0.1) * b.norm_w + b.norm_b
    expected = np.where(z > 0, z, 0.3 * z)
    identity = block(6, 6).replace(w=np.eye(6))
    results = expected, expected[0], expected
    assert_kernels_give(results, lambda b, x: (b(x), b(x[0]), jd.forward([b, identity], x)), b, X)


@pytest.mark.parametrize("norm", [None, "rms", "layer", "batch"])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.sampled(3, "extended")
def test_training_pass_and_gradients(norm, dtype):
    blocks = perturbed(
        jd.mlp(KEY, [4, 19, 7, 3], norm=norm, activation="mish", dropout=0.3, dtype=dtype)
    )

    def objective(blocks, x):
        y, blocks = jd.forward_train(blocks, x, jax.random.key(1))
        return jnp.square(y.astype(jnp.float32)).sum(), (y, blocks)

    assert_kernels_agree(
        jax.grad(objective, (0, 1), has_aux=True), blocks, normal(3, 11, 4), tolerance=dtype
    )


@pytest.mark.parametrize("rows", [1, 13, 1000])
def test_narrow_networks_in_one_kernel(rows):
    blocks = perturbed(jd.mlp(KEY, [4, 100, 16, 3], activation="tanh", output={"norm": "batch"}))
    assert_kernels_agree(jd.forward, blocks, normal(rows, 4))


def test_known_values_through_a_block():
    def through(x):
        b = block(len(x), len(x), norm="layer", eps=1e-5).replace(w=np.eye(len(x)))
        return b(x), jax.grad(lambda x: b(x).sum())(x)

    assert_kernels_give(
        (np.array([-1.224736, 0, 1.224736]), np.zeros(3)), through, np.float32([1, 2, 3])
    )
    expected = np.array([-1.341635, -0.447212, 0.447212, 1.341635]), np.zeros(4)
    assert_kernels_give(expected, through, np.float32([10000, 10001, 10002, 10003]))


def test_running_statistics():
    b = perturbed(block(norm="batch", norm_momentum=0.8))
    z, (_, new) = X @ b.w, jd.forward_train(b, X)
    expected = 0.8 * b.running_mean + 0.2 * z.mean(0), 0.8 * b.running_var + 0.2 * z.var(0)
    assert_close((new.running_mean, new.running_var), expected)
    assert not np.any(jax.grad(lambda b: b(X).sum())(b).running_var)
    tuned = b.replace(use_running_stats=True)
    assert_same(jd.forward_train(tuned, X[:1]), (b(X[:1]), tuned))


@pytest.mark.parametrize("norm", [None, "layer", "batch"])
def test_an_empty_batch(norm):
    blocks = jd.mlp(KEY, [4, 5, 2], norm=norm, dropout=0.1)
    y, same = jd.forward_train(blocks, X[:0], KEY)
    assert y.shape == jd.forward(blocks, X[:0]).shape == (0, 2)
    assert_same(same, blocks)
    gradients = jax.grad(lambda b: jd.forward_train(b, X[:0], KEY)[0].sum())(blocks)
    assert not any(np.any(leaf) for leaf in jax.tree.leaves(gradients))


def test_each_position_has_its_own_mask_and_containers_keep_their_kind():
    b = block(4, 4, dropout=0.5).replace(w=np.eye(4))
    (once, one), (twice, many) = (jd.forward_train(blocks, X, KEY) for blocks in (b, [b, b]))
    assert np.count_nonzero(twice) < np.count_nonzero(once)
    assert (type(one), type(many), type(jd.forward_train((b,), X, KEY)[1])) == (
        jd.DenseBlock,
        list,
        tuple,
    )


def test_replace_and_astype():
    b = block(norm="layer")
    assert b.replace(norm=None).norm_w is None
    assert b.replace(norm="batch").running_var.tolist() == [1] * 6
    assert not b.replace(b=None).use_bias
    assert_same(b.astype(jnp.float16).astype(jnp.float32), b)
    small = b.replace(norm="batch").astype(jnp.bfloat16, jnp.bfloat16)
    assert (small.w.dtype, small.running_var.dtype, small(X).dtype) == (
        jnp.bfloat16,
        np.float32,
        jnp.bfloat16,
    )
    with pytest.raises(dataclasses.FrozenInstanceError):
        b.w = None


def test_printing():
    assert repr(block(norm="batch", activation="relu")) == (
        "DenseBlock(4 -> 6, norm='batch', activation='relu', dtype=float32, 36 parameters)"
    )
    assert repr(jax.tree.map(lambda _: "leaf", block())) == "DenseBlock(w='leaf', b='leaf')"


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: block(norm="group"), ValueError, "None, 'rms', 'layer', 'batch'"),
        (lambda: block(activation="softmax"), ValueError, "jd.loss"),
        (lambda: block(dropout=1.0), ValueError, "dropout is 1.0"),
        (lambda: block(init="orthogonal"), ValueError, "'xavier_uniform'"),
        (lambda: block(dtype=jnp.int8), TypeError, "dtype"),
        (lambda: block(0, 3), ValueError, "in_features is 0"),
        (lambda: jd.mlp(0, [2, 2]), TypeError, "PRNG key"),
        (lambda: jd.mlp(KEY, [2]), ValueError, "sizes"),
        (lambda: jd.mlp(KEY, [2, 2], nrom="rms"), ValueError, "'nrom'.*norm"),
        (lambda: block().replace(b=np.ones(3)), ValueError, r"b has shape \(3,\), expected \(6,\)"),
        (lambda: block().replace(norm_w=np.ones(6)), ValueError, "norm_w is not used"),
        (
            lambda: block(init_scale=1e6).astype(jnp.float16, jnp.float16),
            ValueError,
            "overflow float16",
        ),
        (lambda: block()(X.astype(np.uint8)), TypeError, "x has type uint8"),
        (lambda: jd.DenseBlock(w=X, activation="relu"), TypeError, "create or .*from_arrays"),
        (lambda: jd.TrainState(block()), TypeError, "Call jd.init_state"),
        (lambda: jd.DenseBlock.from_arrays(X, norm_w=X[0]), ValueError, "norm_w is not used"),
        (lambda: jd.DenseBlock.from_arrays(X, init="zeros"), ValueError, "no option 'init'"),
        (
            lambda: block()(normal(3, 2, 2)),
            ValueError,
            "x has 2 features, but block 0 takes 4. Flatten",
        ),
        (
            lambda: jd.forward([block(), block()], X),
            ValueError,
            "block 0 gives 6 features, but block 1 takes 4",
        ),
        (lambda: jd.forward([], X), ValueError, "blocks is empty"),
        (lambda: jd.forward(jd.init_state(block(), None), X), TypeError, "state.params"),
        (lambda: jd.forward_train(block(dropout=0.1), X), ValueError, "key is None"),
        (lambda: jd.forward_train(block(norm="batch"), X[:1]), ValueError, "single row"),
    ],
)
def test_mistakes(call, error, message):
    with pytest.raises(error, match=message):
        call()
