"""A new kind of layer is one class, as docs/architecture.md says. No training code knows of it."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdense as jd
from jaxdense._kernels import stages
from jaxdense._nn.chain import ChainLayer
from jaxdense._nn.layer import Role

from ..support import KEY, assert_close, assert_kernels_give, compiled_text, kernels_in, normal


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class NormedLowRank(ChainLayer):
    """``tanh(batch_norm(x) @ down @ up)``."""

    down: jax.Array
    up: jax.Array
    mean: jax.Array
    var: jax.Array

    dtype = np.dtype(np.float32)
    in_features = property(lambda self: self.down.shape[0])
    out_features = property(lambda self: self.up.shape[1])

    def _role(self, leaf_name):
        return Role.WEIGHT if leaf_name in ("down", "up") else Role.STATISTIC

    def _stages(self, training):
        return [
            stages.Norm(
                "batch", 1e-3, mean=self.mean, var=self.var, momentum=0.5 if training else None
            ),
            stages.Product(self.down),
            stages.Product(self.up),
            stages.Activation("tanh"),
        ]


X, TARGETS = normal(12, 5), normal(12, 4, seed=1)
STEP = functools.partial(jd.train_step, x=X, targets=TARGETS, loss="mse")


def model(activation):
    first = jd.DenseBlock.create(KEY, 5, 6, activation=activation)
    return first, NormedLowRank(normal(6, 2), normal(2, 4), jnp.zeros(6), jnp.ones(6))


# Only without an activation can the norm join the product before it.
@pytest.mark.parametrize("activation", ["identity", "silu"])
def test_it_trains_as_its_formula_does(activation):
    def objective(first, down, up):
        h = getattr(jax.nn, activation)(X @ first.w + first.b)
        y = jnp.tanh((h - h.mean(0)) / jnp.sqrt(h.var(0) + 1e-3) @ down @ up)
        return jnp.mean((y - TARGETS) ** 2), h

    first, own = layers = model(activation)
    trained = first, own.down, own.up
    (value, h), gradients = jax.value_and_grad(objective, (0, 1, 2), has_aux=True)(*trained)
    first, down, up = jax.tree.map(lambda leaf, gradient: leaf - gradient, trained, gradients)
    expected = (first.w, NormedLowRank(down, up, h.mean(0) / 2, (1 + h.var(0)) / 2)), value

    def stepped(state):
        state, value = STEP(state)
        return (state.params[0].w, state.params[1]), value

    assert_kernels_give(expected, stepped, jd.init_state(layers, jd.SGD(1.0)))


@pytest.mark.usefixtures("on_cpu")
def test_it_gets_inference_and_the_fused_update():
    _, own = layers = model("silu")
    h = normal(3, 6)
    assert_close(own(h), jnp.tanh(h / np.sqrt(1 + 1e-3) @ own.down @ own.up))
    state = jd.init_state(layers, jd.Adam(0.1))
    assert kernels_in(compiled_text(STEP, state)).count("product_update") == 3
