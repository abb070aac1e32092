"""Drawn options, shapes and types: every kernel agrees with the reference, in both passes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxdense as jd
from jaxdense import ops
from jaxdense._selfcheck.samples import Sample

from ..support import KEY, assert_close, on_every_kernel, reference

pytestmark = pytest.mark.usefixtures("x64")

SMOOTH = ["identity", "sigmoid", "tanh", "silu", "mish", "gelu"]
KINKED = ["relu", "leaky_relu"]


class Draws:
    """Hypothesis draws one seed, since its own first examples are always the simplest."""

    def __init__(self, seed):
        self._rng = np.random.default_rng(seed)
        self.dtype = jnp.dtype(self.of("float32", "float32", "float64", "float16", "bfloat16"))
        self.rows = self.size(2, 120)
        self.width = self.size(3, 140)

    def of(self, *choices):
        return choices[self._rng.integers(len(choices))]

    def size(self, low, high):
        return int(self._rng.integers(low, high + 1))

    def flag(self):
        return self.of(False, True)

    def activation(self):
        """In 16 bits, rounding may put a sum on the other side of a kink."""
        return self.of(*SMOOTH, *KINKED * (self.dtype.itemsize > 2))


X, V = ("rows", "width"), ("width",)


def matmul(d):
    transpose_b, columns = d.flag(), d.size(1, 150)
    if d.flag():
        return functools.partial(ops.matmul, transpose_a=True), (X, ("rows", columns))
    shape = (columns, "width") if transpose_b else ("width", columns)
    return functools.partial(ops.matmul, transpose_b=transpose_b), (X, shape)


def dense(d):
    columns = d.size(1, 150)
    function = functools.partial(ops.dense, activation=d.activation(), negative_slope=0.3)
    return function, (X, ("width", columns), (columns,))[: d.size(2, 3)]


def elementwise(d):
    kind, rate, alpha = d.of(*SMOOTH, *KINKED), d.of(0.0, 0.1, 0.75), d.of(1.0, -0.5)

    def function(a, b):
        results = ops.activation(a, kind), ops.dropout(b, rate, KEY), ops.add(a, b, alpha=alpha)
        return *results, ops.cast(a, jnp.float64), ops.fill(a.shape, alpha, a.dtype)

    return function, (X, X)


def softmax(d):
    function = functools.partial(d.of(ops.softmax, ops.log_softmax), axis=d.size(-3, 2))
    return function, (("rows", 3, "width"),)


def norms(d):
    function, rows, vectors = d.of(
        (ops.rms_norm, 1, 1),
        (ops.layer_norm, 1, 2),
        (ops.add_rms_norm, 2, 1),
        (ops.add_layer_norm, 2, 2),
    )
    shapes = (X,) * rows + (V,) * d.size(0, vectors)
    return functools.partial(function, eps=d.of(1e-6, 0.1)), shapes


def batch_norm(d):
    options = {"training": d.flag(), "momentum": d.of(0.0, 0.5, 1.0), "eps": d.of(0.01, 0.5)}
    return lambda x, *v: ops.batch_norm(x, *v[:3], 1 + v[3] ** 2, **options), (X, V, V, V, V)


def loss(d):
    kind = d.of("cross_entropy", "binary_cross_entropy", "mse")
    has_labels = kind == "cross_entropy" and d.flag()
    count = np.arange(d.rows)
    targets = count % d.width if has_labels else np.add.outer(count, range(d.width)) % 5 / 4
    options = {
        "weights": d.of(None, count % 3),
        "label_smoothing": 0.0 if kind == "mse" else d.of(0.0, 0.25),
        "reduction": d.of("mean", "sum", "none"),
    }
    return lambda z: jd.loss(z, targets, kind, **options), (X,)


def conv(d):
    algorithm = d.of("auto", "implicit_gemm", "gemm", "direct", "winograd")
    is_free = algorithm != "winograd"
    axes, groups = d.size(1, 3) if is_free else 2, d.of(1, 1, 3)
    window = [d.size(1, 3) if is_free else 3 for _ in range(axes)]
    options = {
        "strides": [d.size(1, 3 if is_free else 1) for _ in window],
        "dilation": [d.size(1, 2 if is_free else 1) for _ in window],
        "padding": d.of("SAME", "VALID", [(d.size(-1, 3), d.size(0, 2)) for _ in window]),
        "activation": d.activation(),
    }
    d.rows = d.size(1, 3)
    inputs, outputs = d.size(1, 20), groups * d.size(1, 20)
    images = ("rows", *(d.size(6, 9) for _ in window), groups * inputs)
    function = functools.partial(ops.conv, groups=groups, algorithm=algorithm, **options)
    return function, (images, (*window, inputs, outputs), (outputs,))


def pool(d):
    window = [d.size(2, 3) for _ in range(d.size(1, 3))]
    options = {
        "strides": d.of(None, [d.size(1, 4) for _ in window]),
        "padding": d.of("VALID", "SAME", 1),
        "ceil_mode": d.flag(),
        "channels_first": d.flag(),
    }
    function = d.of(ops.max_pool, functools.partial(ops.avg_pool, count_include_pad=d.flag()))
    d.rows = d.size(1, 3)
    images = ("rows", *(d.size(4, 7) for _ in window), "width")
    return lambda x: function(x, window, **options), (images,)


def lrn(d):
    options = {"size": d.size(1, 9), "alpha": d.of(1e-4, 2.0), "beta": d.of(0.5, 0.75)}
    return functools.partial(ops.lrn, k=d.of(1.0, 2.0), **options), (X,)


def rnn(d):
    d.rows, d.width, time = d.size(1, 20), d.size(1, 24), d.size(1, 4)
    skip_input = d.flag()
    net = jd.RNN.create(
        KEY,
        d.of("tanh", "lstm", "gru", *["relu"] * (d.dtype.itemsize > 2)),
        d.width,
        d.width if skip_input else d.size(1, 24),
        layers=d.size(1, 2),
        bidirectional=d.flag(),
        dropout=d.of(0.0, 0.25),
        skip_input=skip_input,
    )
    options = {
        "lengths": d.of(None, (np.arange(d.rows) + 1) % (time + 1)),
        "algorithm": d.of("standard", "persistent"),
    }

    def function(x):
        return jd.rnn(net.astype(x.dtype), x, training=True, key=KEY, **options)

    return function, (("rows", time, "width"),)


@pytest.mark.parametrize(
    "draw", [matmul, dense, elementwise, softmax, norms, batch_norm, loss, conv, pool, lrn, rnn]
)
@pytest.mark.parametrize("examples", [2, pytest.param(25, marks=pytest.mark.slow)])
@pytest.mark.sampled(3, "extended")
def test_ops(draw, examples):
    @settings(max_examples=examples)
    @given(st.integers(0, 2**32))
    def check(seed):
        d = Draws([seed, *draw.__name__.encode()])
        sample = Sample(draw.__name__, *draw(d), kernels=())
        arrays = sample.arrays(d.dtype, d.rows, d.width)
        expected = reference(sample.both_passes, *arrays)
        for name, results in on_every_kernel(sample.both_passes, *arrays).items():
            assert_close(results, expected, d.dtype, name)

    check()


@pytest.mark.parametrize(
    "examples",
    [pytest.param(4, marks=pytest.mark.extended), pytest.param(40, marks=pytest.mark.slow)],
)
def test_networks(examples):
    @settings(max_examples=examples)
    @given(st.integers(0, 2**32))
    def check(seed):
        d = Draws(seed)
        sizes = [d.of(3, 4, 16, 32, 64, 70) for _ in range(d.size(3, 5))]
        options = {
            "norm": d.of(None, None, "rms", "layer", "batch"),
            "activation": d.of("relu", "relu", "leaky_relu", *SMOOTH),
            "dropout": d.of(0.0, 0.0, 0.25),
            "use_bias": d.flag(),
            "output": {"activation": d.of("identity", "relu")},
        }
        blocks = jd.mlp(KEY, sizes, eps=0.01, dtype=jnp.float64, **options)
        blocks = jax.tree.map(lambda leaf: leaf + 0.25 * (leaf.ndim == 1), blocks)
        x = np.random.default_rng(seed).standard_normal((d.of(2, 13, 97, 500), sizes[0]))

        def step_and_predict(state, x):
            state, value = jd.train_step(state, x, jnp.ones((len(x), sizes[-1])), loss="mse")
            # As one vector, since a bias before BatchNorm has nothing but rounding errors.
            params = jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(state.params)])
            return params, value, jd.forward(state.params, x), jd.forward(state.params, x[0])

        arguments = jd.init_state(blocks, jd.SGD(1.0), KEY), x
        expected = reference(step_and_predict, *arguments)
        for name, results in on_every_kernel(step_and_predict, *arguments).items():
            assert_close(results, expected, "float64", name)

    check()
