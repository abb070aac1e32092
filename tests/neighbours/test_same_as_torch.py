"""Layers, activations and losses give PyTorch's values and gradients in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdense as jd
from jaxdense._kernels.activations import ACTIVATIONS

from ..support import KEY, assert_kernels_give, normal, optional

pytestmark = pytest.mark.usefixtures("x64")
doubles = functools.partial(normal, dtype=np.float64)


@pytest.fixture
def torch():
    return optional("torch")


def assert_same_as(torch, theirs, ours, *arguments):
    """Both take the same pytrees: one of tensors, and one of arrays."""
    tensors = jax.tree.map(lambda a: torch.tensor(np.asarray(a), requires_grad=True), arguments)
    y, leaves = theirs(*tensors), jax.tree.leaves(tensors)
    dy = doubles(*y.shape, seed=9)
    gradients = torch.autograd.grad(y, leaves, torch.tensor(dy), materialize_grads=True)

    def both(*arguments):
        y, pull_back = jax.vjp(ours, *arguments)
        return y, pull_back(dy)

    expected = [tensor.detach().numpy() for tensor in (y, *gradients)]
    assert_kernels_give(expected, both, *arguments, tolerance="float64")


def activations(torch, frequency=1.0):
    own = {
        "identity": lambda z: z,
        "gelu": functools.partial(torch.nn.functional.gelu, approximate="tanh"),
        "gelu_exact": torch.nn.functional.gelu,
        "exp": torch.exp,
        "squared_relu": lambda z: z.relu().square(),
        "sine": lambda z: torch.sin(frequency * z),
    }
    return {kind: own.get(kind) or getattr(torch.nn.functional, kind) for kind in ACTIVATIONS}


def test_activations(torch):
    theirs = activations(torch, 30.0)
    assert_same_as(
        torch,
        lambda x: torch.stack([f(z) for f, z in zip(theirs.values(), x, strict=True)]),
        lambda x: jnp.stack(
            [jd.ops.activation(x[i], k, frequency=30) for i, k in enumerate(theirs)]
        ),
        1.5 * doubles(len(theirs), 50),
    )


def in_torch(torch, layer, x):
    """`forward_train`, for layers whose leaves are tensors."""
    functional = torch.nn.functional

    def linear(w, b):
        return functional.linear(x, w.T, b)

    def activated(z):
        return activations(torch, layer.frequency).get(layer.activation, torch.cos)(z)

    match layer:
        case tuple():
            return functools.reduce(lambda x, each: in_torch(torch, each, x), layer, x)
        case jd.Residual():
            return x + in_torch(torch, layer.layers, x)
        case jd.DenseBlock():
            return activated(linear(layer.w, layer.b))
        case jd.GatedBlock():
            return activated(linear(layer.w_gate, layer.b_gate)) * linear(layer.w_up, layer.b_up)
        case jd.Frequencies():
            angles = x[..., None] * torch.pi * 2.0 ** torch.arange(layer.count)
            return torch.stack([angles.sin(), angles.cos()], -1).flatten(1)
        case jd.Norm(kind="rms"):
            bias = 0 if layer.norm_b is None else layer.norm_b
            return functional.rms_norm(x, x.shape[1:], layer.norm_w, layer.eps) + bias
        case jd.Norm(kind="layer"):
            return functional.layer_norm(x, x.shape[1:], layer.norm_w, layer.norm_b, layer.eps)
    return functional.batch_norm(x, None, None, layer.norm_w, layer.norm_b, True, eps=layer.eps)


WIDE = {"dtype": jnp.float64}
dense = functools.partial(jd.DenseBlock.create, KEY, **WIDE)
gated = functools.partial(jd.GatedBlock.create, KEY, **WIDE)
norm = functools.partial(jd.Norm.create, **WIDE)
residual_mlp = functools.partial(jd.residual_mlp, KEY, 5, 6, 3, depth=2, expansion=2, **WIDE)
CHAINS = {
    "gated residuals": lambda: residual_mlp(gated=True, activation="silu", norm="rms"),
    "residuals": lambda: residual_mlp(activation="gelu_exact"),
    "batch residuals": lambda: residual_mlp(norm="batch", activation="elu")[1:-2],
    "norm": lambda: (norm(5, "rms", use_bias=False, eps=0.1),),
    "gate": lambda: (gated(5, 7, use_bias=True, activation="sine", frequency=3.0),),
    "nested": lambda: (
        jd.Residual(
            [jd.Residual(gated(5, 5)), norm(5), jd.Residual(dense(5, 5, activation="exp"))]
        ),
    ),
    "functions": lambda: (
        jd.Frequencies.create(5, 3),
        dense(30, 4, activation=jnp.cos),
        jd.Residual(gated(4, 4, activation=jnp.cos)),
    ),
}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.extended] * (i > 0)) for i, n in enumerate(CHAINS)]
)
def test_layers(torch, name):
    rng = np.random.default_rng(0)
    layers = jax.tree.map(lambda leaf: rng.normal(0, 0.4, leaf.shape), jax.eval_shape(CHAINS[name]))
    assert_same_as(
        torch,
        functools.partial(in_torch, torch),
        lambda layers, x: jd.forward_train(layers, x)[0],
        layers,
        doubles(9, layers[0].in_features),
    )


def test_losses_of_differences(torch):
    targets, functional = doubles(6, 5, seed=1), torch.nn.functional

    def theirs(z, t=torch.tensor(targets)):  # noqa: B008
        relative = ((z - t).square() / (z.detach().square() + 0.01)).mean()
        huber = functional.huber_loss(z, t, delta=0.7)
        return torch.stack([functional.l1_loss(z, t), huber, relative])

    losses = jd.Loss("mae"), jd.Loss("huber", delta=0.7), jd.Loss("relative_mse")
    z = np.where(np.eye(6, 5), targets, doubles(6, 5))
    assert_same_as(torch, theirs, lambda z: jnp.stack([loss(z, targets) for loss in losses]), z)


@pytest.mark.parametrize("smoothing", [0.0, pytest.param(0.2, marks=pytest.mark.extended)])
@pytest.mark.parametrize("is_soft", [False, pytest.param(True, marks=pytest.mark.extended)])
def test_class_weights_and_an_ignored_label(torch, smoothing, is_soft):
    by_class, reductions = np.array([1, 0, 2.5, 0.5]), ("mean", "sum")
    targets = (
        np.asarray(jax.nn.softmax(doubles(6, 4))) if is_soft else np.array([0, 1, -100, 3, 2, 2])
    )
    theirs = functools.partial(
        torch.nn.functional.cross_entropy,
        target=torch.tensor(targets),
        weight=torch.tensor(by_class),
        label_smoothing=smoothing,
    )
    options = {"label_smoothing": smoothing, "ignore_label": None if is_soft else -100}
    ours = jd.Loss("cross_entropy", class_weights=by_class, **options)
    assert_same_as(
        torch,
        lambda z: torch.stack([theirs(z, reduction=r) for r in reductions]),
        lambda z: jnp.stack([ours(z, targets, reduction=r) for r in reductions]),
        doubles(6, 4, seed=1),
    )


@pytest.mark.extended
def test_conv_transpose(torch):
    assert_same_as(
        torch,
        lambda *arguments: torch.conv_transpose2d(*arguments, 2, 1, (1, 0), 2),
        functools.partial(
            jd.ops.conv_transpose,
            strides=2,
            padding=((1, 2), (0, 0)),
            groups=2,
            transpose_kernel=True,
            channels_first=True,
        ),
        doubles(2, 4, 5, 3),
        doubles(4, 3, 3, 2, seed=1),
        doubles(6, seed=2),
    )
