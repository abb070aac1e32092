"""Both kinds of fused step hold up at the ends of float32's range."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdense as jd
from jaxdense._kernels.fused import narrow
from jaxdense._train.state import moments_of

from ..support import KEY, assert_same, reference
from .support import ADAM, Case, fused
from .test_narrow import emulated_if, force

CASE = Case(40, (9, 12, 3), norm=None, loss="mse", dropout=0)


@pytest.fixture(
    params=[emulated_if(way != "one tile", way) for way in ("layers", "steps", "one tile")]
)
def way(request, monkeypatch):
    if request.param == "layers":
        request.getfixturevalue("layer_by_layer")
    else:
        monkeypatch.setattr(narrow, "steps_sooner", lambda *_: True)
        force(monkeypatch, request.param)


@pytest.mark.usefixtures("way")
def test_a_step_that_would_overflow_is_skipped_and_the_count_does_not_wrap():
    state, (x, targets) = CASE.state(ADAM, clip_norm=1).replace(step=2**31 - 1), CASE.batch()
    step = jax.jit(CASE.step)
    good = step(state, x, targets)[0]
    assert (good.step, good.skipped) == (2**31 - 2**24, 0)
    infinite = dataclasses.replace(state, lr_scale=jnp.float32(np.inf))
    for before, scale in ((state, 1e21), (infinite, 1)):
        after = step(before, x, targets * np.float32(scale))[0]
        assert after.skipped == 1
        assert_same((after.params, after._moments), (state.params, state._moments))


@pytest.mark.extended
@pytest.mark.usefixtures("layer_by_layer")
def test_one_optimisers_infinite_rate_stops_them_all():
    state = CASE.state([ADAM, jd.SGD(lambda count: 1 / count)])
    (after, _), _ = fused(CASE.step, state, *CASE.batch())
    assert after.skipped == 1
    assert_same(after.params, state.params)


@pytest.mark.usefixtures("way")
def test_a_constant_row_is_normalised_to_zero_and_a_confident_one_has_its_tiny_loss():
    first, last = jd.mlp(KEY, [9, 77, 3], norm="layer", activation="identity")
    bias = np.float32([20, 0, 1])
    blocks = first.replace(b=np.full(77, 100.1)), last.replace(b=bias)
    step = functools.partial(jd.train_step, loss="cross_entropy")
    state, x = jd.init_state(blocks, jd.SGD(1.0, momentum=0.5)), np.zeros((40, 9), np.float32)
    (after, value), _ = fused(step, state, x, np.zeros(40, np.int32))
    chances = np.exp(bias[1:] - 20.0)
    np.testing.assert_allclose(value, chances.sum(), 1e-4)
    (velocity,) = moments_of(after).by_leaf()[-1]
    np.testing.assert_allclose(velocity, [-chances.sum(), *chances], 1e-4)
    for rows in (1, 40):
        assert_same(fused(jd.forward, blocks, x[:rows])[0], np.tile(bias, (rows, 1)))


@pytest.mark.extended
def test_batch_norm_on_a_constant_column():
    blocks = jd.mlp(KEY, [9, 12, 3], norm="batch", activation="identity", norm_momentum=0)
    step = functools.partial(jd.train_step, loss="mse")
    x, targets = np.full((301, 9), 100.1, np.float32), np.zeros((301, 3), np.float32)
    (after, value), _ = fused(step, jd.init_state(blocks, ADAM), x, targets)
    assert value == after.params[0].running_var.max() == 0


@pytest.mark.hardware
@pytest.mark.usefixtures("layer_by_layer")
@pytest.mark.parametrize("activation", ["silu", "gelu"])
def test_the_quick_gates_keep_their_tails(activation):
    """Only a GPU has the quick forms. A product in TF32 leaves these values as they are."""
    sizes = np.float32([2**-20, 0.25, 3, 5, 8, 40, 96, 2**20, 2**100])
    x = np.stack([sizes, -sizes])
    block = jd.DenseBlock.from_arrays(np.eye(len(sizes), dtype=np.float32), activation=activation)

    def both(block, x):
        y, pull_back = jax.vjp(lambda x: jd.forward(block, x), x)
        return y, pull_back(jnp.ones_like(y))[0]

    pairs = zip(fused(both, block, x)[0], reference(both, block, x), strict=True)
    for actual, expected in pairs:
        np.testing.assert_allclose(actual, expected, rtol=2**-9, atol=1e-30)
