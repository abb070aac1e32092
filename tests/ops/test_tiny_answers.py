"""Formulas keep their relative accuracy where the answer is tiny, on every back end."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

import jaxdense as jd

from ..support import KEY, normal, on_every_kernel, reference


def assert_relatively_close(expected, function, *args, rtol=2e-5, atol=0):
    results = on_every_kernel(function, *args) | {"reference": reference(function, *args)}
    for name, result in results.items():
        for got, wanted in zip(jax.tree.leaves(result), jax.tree.leaves(expected), strict=True):
            np.testing.assert_allclose(got, wanted, rtol, atol, err_msg=name)


@pytest.mark.parametrize("width", [7, 1001])
def test_layer_norm_on_rows_that_are_constant_or_almost(width):
    x = np.float32([[100.1], [-3e7], [1e4]]) + normal(3, width) * np.float32([[0], [0], [0.01]])
    dy, centred = normal(3, width, seed=1), x - x.mean(1, np.float64, keepdims=True)
    inverse = 1 / np.sqrt(centred.var(1, keepdims=True) + 1e-6)
    y = centred * inverse
    dx = inverse * (dy - dy.mean(1, keepdims=True) - y * (dy * y).mean(1, keepdims=True))

    def both(x, dy):
        y, pull_back = jax.vjp(functools.partial(jd.ops.layer_norm, eps=1e-6), x)
        return y, pull_back(dy)[0] / inverse.astype(np.float32)

    assert_relatively_close((y, dx / inverse), both, x, dy, atol=5e-6)


def test_batch_norm_on_a_constant_column():
    block = jd.DenseBlock.from_arrays(np.eye(3, dtype=np.float32), norm="batch")
    x = np.tile(np.float32([100.1, -3e7, 0.7]), (41, 1))
    assert_relatively_close(0 * x, lambda block, x: jd.forward_train(block, x)[0], block, x)


def test_binary_cross_entropy_of_confident_outputs():
    z = np.float32([[15], [20], [-15], [-60]])
    small = scipy.special.expit(-abs(z.astype(float))) * np.sign(z)
    loss = jax.value_and_grad(lambda z, t: jd.loss(z, t, "binary_cross_entropy"))
    expected = -np.log1p(-abs(small[:, 0])), -small
    assert_relatively_close(expected, jax.vmap(loss), z, (z > 0).astype(np.float32))


# The first of each row is far ahead, but for a tie in the last.
LOGITS = np.float32([[12, -3, 0], [25, 1, 2], [3, -60, -np.inf], [1, 1, -20]])
OTHERS = np.exp(LOGITS[:, 1:].astype(float) - LOGITS[:, :1])
CHANCES = OTHERS / (1 + OTHERS.sum(1, keepdims=True))
SLOPES = np.c_[-CHANCES.sum(1), CHANCES]


@pytest.mark.parametrize(
    "function",
    [
        lambda z: jd.loss(z, 0, "cross_entropy"),
        lambda z: jd.loss(z, jnp.array([1.0, 0, 0]), "cross_entropy"),
        lambda z: -jd.ops.log_softmax(z)[0],
    ],
)
def test_cross_entropy_of_confident_outputs(function):
    expected = np.log1p(OTHERS.sum(1)), SLOPES
    assert_relatively_close(expected, jax.vmap(jax.value_and_grad(function)), LOGITS)


def test_the_softmaxs_gradient_of_confident_outputs():
    expected = -SLOPES * (1 - CHANCES.sum(1, keepdims=True))
    assert_relatively_close(expected, jax.vmap(jax.grad(lambda z: jd.ops.softmax(z)[0])), LOGITS)


def sigmoid_slope(x):
    return scipy.special.expit(x) * scipy.special.expit(-x)


def test_the_activations_tails():
    x = np.array([-8.0, -6, 6, 20])
    u = np.sqrt(8 / np.pi) * (x + 0.044715 * x**3)
    du = np.sqrt(8 / np.pi) * (1 + 3 * 0.044715 * x**2)
    expected = {
        "gelu": (x * scipy.special.expit(u), scipy.special.expit(u) + x * sigmoid_slope(u) * du),
        "sigmoid": (scipy.special.expit(x), sigmoid_slope(x)),
        "tanh": (np.tanh(x), 4 * sigmoid_slope(2 * x)),
    }

    def curves(x):
        kinds = {kind: functools.partial(jd.ops.activation, kind=kind) for kind in expected}
        return {kind: (f(x), jax.grad(lambda x, f=f: f(x).sum())(x)) for kind, f in kinds.items()}

    assert_relatively_close(expected, curves, x.astype(np.float32))


@pytest.mark.parametrize("cell", ["tanh", "gru", "lstm"])
def test_a_saturated_gate_still_has_a_gradient(cell):
    net = jax.tree.map(jnp.zeros_like, jd.RNN.create(KEY, cell, 1, 1))
    one, slope = scipy.special.expit(20.0), sigmoid_slope(20.0)
    of_tanh = 4 * sigmoid_slope(40.0)
    expected = {
        "tanh": [of_tanh],
        "gru": [0, -slope, scipy.special.expit(-20.0) * of_tanh],
        "lstm": [slope / np.cosh(one) ** 2, 0, of_tanh / np.cosh(one) ** 2, np.tanh(one) * slope],
    }[cell]

    def output(bias):
        ((weights,),) = net.weights
        own = type(weights)(**vars(weights) | {"b_ih": bias})
        return jd.rnn(net.replace(weights=((own,),)), np.zeros((1, 1, 1)))[0].sum()

    bias = np.full(len(expected), 20, np.float32)
    assert_relatively_close(np.array(expected), jax.grad(output), bias)
