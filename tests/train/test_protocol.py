"""The optimiser protocol has room for rules that keep a state of their own."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxdense as jd
from jaxdense._optim.protocol import Rule

from ..support import KEY, assert_close, assert_same, compiled_text, kernels_in, normal


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class OptaxRule(Rule):
    transformation: Any = dataclasses.field(metadata={"static": True})
    own: Any = None

    kind = "optax"
    optimizer = property(lambda self: self.transformation)

    def init(self, parameters):
        values = {p: leaf.value for p, leaf in parameters.items()}
        return dataclasses.replace(self, own=self.transformation.init(values))

    def squares(self, parameters, gradients, loss_scale):
        return sum(jnp.square(gradients[p]).sum() for p in parameters)

    def apply(self, parameters, gradients, moments, step):
        values = {p: leaf.value for p, leaf in parameters.items()}
        updates, own = self.transformation.update(
            {p: gradients[p] for p in values}, self.own, values
        )
        new, old = (optax.apply_updates(values, updates), own), (values, self.own)
        values, own = jax.tree.map(functools.partial(jnp.where, step.finite), new, old)
        return values, moments, dataclasses.replace(self, own=own)


def test_an_accumulating_optax_rule_trains_beside_one_of_ours():
    blocks, x, targets = jd.mlp(KEY, [4, 700, 500]), normal(6, 4), normal(6, 500)
    theirs = optax.MultiSteps(optax.adam(0.01, eps=1e-3), 2).gradient_transformation()
    step = jax.jit(functools.partial(jd.train_step, targets=targets, loss="mse"))
    state = jd.init_state(blocks, [OptaxRule(theirs), jd.SGD(0.1)])
    assert kernels_in(compiled_text(step, state, x)).count("product_update") == 1

    both = optax.partition({0: theirs, 1: optax.sgd(0.1)}, (0, 1))

    @jax.jit
    def optax_step(blocks, own):
        gradients = jax.grad(lambda b: jd.loss(jd.forward(b, x), targets, "mse"))(blocks)
        updates, own = both.update(gradients, own, blocks)
        return optax.apply_updates(blocks, updates), own

    own = both.init(blocks)
    for _ in range(3):
        state, (blocks, own) = step(state, x)[0], optax_step(blocks, own)
    assert_close(state.params, blocks)
    skipped = step(state, x * np.nan)[0]
    assert_same(skipped.replace(step=3, skipped=0), state)
