"""The fused step keeps everything that `train_step` promises."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdense as jd
from jaxdense._train.state import moments_of

from ..support import KEY, assert_close, assert_same, compiled_text, kernels_in, reference
from .support import ADAM, Case, assert_same_step, check_forward, check_step, fused

pytestmark = pytest.mark.usefixtures("layer_by_layer")

SMALL = Case(12, (9, 16, 12, 3))


def test_a_step_is_one_launch_for_each_layer_and_direction_and_one_for_all_updates():
    kernels = check_step(SMALL, SMALL.state(ADAM))
    assert kernels == ["forward"] * 2 + ["loss"] + ["backward"] * 2 + ["update"]


@pytest.mark.extended
@pytest.mark.parametrize(
    ("optimizer", "options", "updates"),
    [
        (jd.Adam(0.5, eps=0.1, l1=0.01, l2=0.01, clip_value=0.3), {"clip_norm": 0.1}, 2),
        (jd.SGD(lambda count: 0.5 + count), {"loss_scale": 8.0}, 1),
        (jd.SGD(0.5, momentum=0.5, nesterov=True), {"clip_norm": 100.0, "ema": 0.25}, 2),
        (ADAM, {"norm_optimizer": jd.SGD(0.25), "clip_norm": 0.1}, 4),
        ([ADAM, jd.SGD(0.5), jd.SGD(0.25, momentum=0.5)], {"ema": 0.5}, 3),
    ],
)
def test_optimisers(optimizer, options, updates):
    case = dataclasses.replace(SMALL, norm="batch")
    state = case.state(optimizer, **options).replace(step=7, skipped=2, lr_scale=0.5)
    assert check_step(case, state).count("update") == updates


@pytest.mark.extended
@pytest.mark.parametrize(
    "changes",
    [
        {"output": (("norm", "layer"), ("activation", "tanh"), ("dropout", 0.5)), "loss": "mse"},
        {"output": (("norm", "batch"),), "dtype": "bfloat16"},
        {"output": (("norm", "batch"), ("use_running_stats", True), ("use_bias", True))},
        {
            "output": (("use_bias", False),),
            "norm": None,
            "activations": ("leaky_relu", "identity"),
        },
        {"sizes": (9, 3)},
        {"sizes": (1, 1, 1), "norm": None, "loss": "mse", "rows": 1, "dropout": 0},
        {"sizes": (9, *[16] * 15, 3), "dropout": 0},
    ],
)
@pytest.mark.sampled(2, "hardware")
def test_unusual_chains(changes):
    case = dataclasses.replace(SMALL, **changes)
    check_step(case)
    check_forward(case)


@pytest.mark.extended
def test_weights_soft_targets_and_batch_axes():
    x, labels = SMALL.batch()
    targets, weights = np.eye(3, dtype=np.float32)[labels] * 0.8 + 0.1, np.arange(12.0) % 3
    targets[0] = np.nan  # its weight is 0

    def step(state, x, targets):
        return SMALL.step(state, x, targets, weights=weights.reshape(3, 4))

    check_step(SMALL, step=step, batch=(x.reshape(3, 4, -1), targets.reshape(3, 4, -1)))


@pytest.mark.extended
@pytest.mark.parametrize("key", [jax.random.PRNGKey(5), jax.random.key(5, impl="rbg")])
def test_other_keys_give_the_references_masks(key):
    check_step(SMALL, SMALL.state().replace(key=key, step=2**31 - 2))


@pytest.mark.extended
@pytest.mark.parametrize("norm", ["batch", None, "layer"])
def test_a_step_that_is_not_finite_changes_only_the_counters(norm):
    case = Case(12, (9, 16, 12, 3), "float16", norm, activations=("tanh", "tanh"))
    state, (x, labels) = (
        case.state(ADAM, loss_scale="dynamic").replace(loss_scale=64.0),
        case.batch(),
    )
    step = jax.jit(case.step)
    good = jax.device_get(step(state, x, labels)[0])
    assert (good.skipped, good._progress[0]) == (0, 1)
    faults = [(good, np.where(np.eye(12, 9), bad, x), labels) for bad in (np.nan, np.inf, 1e5)]
    faults += [(good, x, labels + 1), (good.replace(loss_scale=2.0**40), x, labels)]
    for before, *batch in faults:
        after = jax.device_get(step(before, *batch)[0])
        assert_same((after.params, after._moments), (good.params, good._moments))
        assert (after.step, after.skipped, after._progress[0]) == (2, 1, 0)
        assert after.loss_scale == before.loss_scale / 2
    ripe = dataclasses.replace(good, _progress=np.array([1999, 3, 4], np.float32))
    doubled = step(ripe, x, labels)[0]
    assert (doubled.loss_scale, doubled._progress.tolist()) == (128, [0, 3, 4])


@pytest.mark.extended
def test_a_gradient_that_would_overflow_is_skipped_though_its_factors_are_finite():
    case = Case(12, (9, 3), loss="mse")
    x, targets = case.batch()
    state = case.state()
    (after, _), _ = fused(case.step, state, x * 1e20, targets)
    assert after.skipped == 1
    assert_same(after.params, state.params)


@pytest.mark.extended
@pytest.mark.parametrize("mapped", ["state", "batch", "rate"])
def test_vmap(mapped):
    state, (x, labels) = SMALL.state(ADAM, clip_norm=0.1), SMALL.batch()

    def member(number):
        scaled = state.replace(params=jax.tree.map(lambda leaf: leaf * number, state.params))
        own = {"state": scaled, "batch": state, "rate": state.replace(lr_scale=number)}[mapped]
        new, value = SMALL.step(own, x * number if mapped == "batch" else x, labels)
        return jax.tree.map(jnp.subtract, new.params, own.params), moments_of(new).by_leaf(), value

    numbers = jnp.array([1.0, 2.0, 0.5])
    actual, kernels = fused(jax.vmap(member), numbers)
    assert len(kernels) == 7
    assert_close(actual, reference(jax.vmap(member), numbers), SMALL.tolerance)


@pytest.mark.extended
def test_scanned_steps_follow_the_reference_and_repeat_to_the_bit():
    def steps(state, x, labels):
        return jax.lax.scan(lambda state, _: SMALL.step(state, x, labels), state, length=4)

    args = SMALL.state(jd.Adam(0.05, eps=0.1)), *SMALL.batch()
    actual, _ = fused(steps, *args)
    assert_same_step(actual, reference(steps, *args), args[0], SMALL.tolerance)
    assert_same(fused(steps, *args)[0], actual)


@pytest.mark.extended
def test_a_step_and_a_forward_pass_can_be_differentiated():
    state, (x, labels) = SMALL.state(), SMALL.batch()

    def after_a_step(scale):
        params = SMALL.step(state.replace(lr_scale=scale), x, labels)[0].params
        return jd.loss(jd.forward(params, x), labels, "cross_entropy")

    slope = jax.grad(after_a_step)
    assert_close(jax.jit(slope)(0.5), reference(slope, 0.5), SMALL.tolerance)


@pytest.mark.extended
@pytest.mark.parametrize("reason", ["exact products", "a very wide norm"])
def test_what_the_plans_cannot_take_runs_on_the_general_kernels(reason):
    case = dataclasses.replace(SMALL, sizes=(9, 8200, 3)) if reason == "a very wide norm" else SMALL
    state = case.state(ADAM)
    with jax.default_matmul_precision("highest" if reason == "exact products" else "default"):
        kernels = set(kernels_in(compiled_text(case.step, state, *case.batch())))
        actual = jax.device_get(jax.jit(case.step)(state, *case.batch()))
    assert "product" in kernels
    assert not kernels & {"fused_forward", "fused_backward", "fused_update"}
    assert_same_step(actual, reference(case.step, state, *case.batch()), state, case.tolerance)


@pytest.mark.hardware
@pytest.mark.parametrize(
    "case", [Case(200, (784, 2048, 10)), Case(4096, (1024, 4096, 1024), "bfloat16")]
)
def test_averages_of_large_tiles(case):
    check_step(case, case.state(ADAM, ema=0.5))


@pytest.mark.extended
def test_beside_a_frozen_block_only_the_loss_and_the_update_are_general():
    state = SMALL.state([None, ADAM, ADAM])
    kernels = set(kernels_in(compiled_text(SMALL.step, state, *SMALL.batch())))
    assert {"fused_backward", "update"} <= kernels
    actual = jax.device_get(jax.jit(SMALL.step)(state, *SMALL.batch()))
    assert_same_step(actual, reference(SMALL.step, state, *SMALL.batch()), state, SMALL.tolerance)


def test_bad_input_is_still_refused_while_tracing():
    x, labels = SMALL.batch()
    with pytest.raises(ValueError, match="key is None, but block 0 has dropout"):
        jax.eval_shape(SMALL.step, SMALL.state().replace(key=None), x, labels)
    state = jd.init_state(jd.mlp(KEY, [9, 4, 3], norm="batch"), ADAM)
    with pytest.raises(ValueError, match="BatchNorm needs at least two"):
        jax.eval_shape(SMALL.step, state, x[:1], labels[:1])
