"""The kernel that keeps a whole network on the chip gives the reference's results."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdense as jd
from jaxdense._kernels.fused import narrow, narrow_plans
from jaxdense._train.state import moments_of

from ..support import KEY, assert_close, assert_same, reference
from .support import (
    A100,
    ADAM,
    H100,
    LOSSES,
    RTX_5090,
    SMOOTH,
    TYPES,
    Case,
    check_forward,
    check_step,
    emulated_if,
    force_narrow,
    fused,
)

SMALL = Case(40, (9, 20, 12, 3))
# What a plan must be like to take that way.
WAYS = {
    "steps": lambda plan: plan.steps and plan.tiles > 1,
    "one tile": lambda plan: 1 < plan.blocks == plan.tiles,
    "holds": lambda plan: plan.blocks > 1 and plan.holds,
    "streams": lambda plan: 1 < plan.blocks < plan.tiles and not plan.holds,
}


@pytest.fixture(autouse=True)
def _whenever_it_fits(monkeypatch):
    monkeypatch.setattr(narrow, "steps_sooner", lambda *_: True)
    monkeypatch.setattr(narrow, "infers_sooner", lambda *_: True)


def force(monkeypatch, way, team=1):
    force_narrow(monkeypatch, WAYS[way], team, has_few_multiprocessors=way != "one tile")


def test_a_small_step_is_one_launch(monkeypatch):
    force(monkeypatch, "steps")
    assert check_step(SMALL, SMALL.state(ADAM, clip_norm=0.1)) == ["narrow"]


@pytest.mark.parametrize(
    ("way", "dtype", "norm"),
    [
        emulated_if((j, k) == (i % 3, (i + 1 + i // 3) % 3), way, dtype, norm)
        for (i, way), (j, dtype), (k, norm) in itertools.product(
            enumerate(WAYS), enumerate(TYPES), enumerate([None, "rms", "layer"])
        )
        if (i + j + k) % 2 or (j, k) == (i % 3, (i + 1 + i // 3) % 3)
    ],
)
def test_each_way(monkeypatch, way, dtype, norm):
    number = list(WAYS).index(way) + 2 * TYPES.index(dtype) + (norm == "rms")
    force(monkeypatch, way)
    case = Case(75, (19, 48, 30, 18), dtype, norm, LOSSES[number % 3], ("relu", SMOOTH[number % 5]))
    assert check_step(case) == ["narrow"] + ["update"] * (way != "steps")


@pytest.mark.parametrize(
    ("way", "dtype", "sizes"),
    [
        emulated_if((i, j) in ((2, 0), (3, 1)), way, TYPES[1 + (i + j) % 2], sizes)
        for i, way in enumerate(WAYS)
        for j, sizes in enumerate([(19, 48, 30, 18), (70, 81, 3), (3, 100, 16, 65)])
    ],
)
def test_each_way_in_warpgroups(monkeypatch, way, dtype, sizes):
    force(monkeypatch, way, narrow_plans.WARPGROUP)
    case = Case(275, sizes, dtype, "layer" if len(sizes) == 3 else None, "mse", ("relu", "tanh"))
    assert check_step(case) == ["narrow"] + ["update"] * (way != "steps")
    assert check_forward(case) == ["narrow"]


@pytest.mark.parametrize(
    ("rows", "dtype", "team"),
    [
        emulated_if(True, 90, "float32", 1),
        emulated_if(False, 20, "float32", 1),
        emulated_if(False, 90, "float16", 1),
        emulated_if(True, 150, "bfloat16", narrow_plans.WARPGROUP),
    ],
)
def test_a_step_keeps_its_gradients_in_shared_memory(monkeypatch, rows, dtype, team):
    force_narrow(monkeypatch, lambda plan: plan.keeps_gradients, team)
    case = Case(rows, (19, 48, 30, 18), dtype)
    assert check_step(case, case.state(ADAM, clip_norm=0.1)) == ["narrow"]


@pytest.mark.hardware
def test_tanh_keeps_its_digits_near_zero_and_its_slope_in_the_tails():
    x = np.float32([-20, -6, -1, -(2.0**-20), 2.0**-7, 0.25, 3, 9])[:, None]
    one = jd.DenseBlock.from_arrays(np.ones((1, 1), np.float32))

    def curve(x):
        y, pull_back = jax.vjp(lambda x: jd.forward([one.replace(activation="tanh"), one], x), x)
        return y, *pull_back(jnp.ones_like(y))

    actual, kernels = fused(curve, x)
    assert kernels[:2] == ["narrow", "narrow"]
    np.testing.assert_allclose(actual, (np.tanh(x), np.cosh(x) ** -2), rtol=2**-10)


@pytest.mark.parametrize(
    "changes",
    [
        emulated_if(i < 2, changes)
        for i, changes in enumerate(
            [
                {"output": (("norm", "batch"), ("use_running_stats", True), ("use_bias", True))},
                {"output": (("norm", "rms"), ("activation", "tanh"), ("dropout", 0.5))},
                {"output": (("use_bias", False),), "activations": ("leaky_relu", "identity")},
                {"sizes": (9, 3), "output": (("activation", "relu"),)},
                {"sizes": (1, 1, 1), "norm": None, "loss": "mse", "rows": 1, "dropout": 0},
                {"sizes": (9, *[16] * 15, 3), "dropout": 0},
                {"sizes": (256, 100, 256), "dtype": "bfloat16", "rows": 9000},
                {"sizes": (3, 256, 30, 129), "rows": 5001},
                {"sizes": (40, 128, 128, 128, 7), "dtype": "float16", "rows": 30000},
                {"sizes": (32, 64, 64, 4), "dtype": "float16", "rows": 70000, "norm": None},
            ]
        )
    ],
)
def test_unusual_chains(changes):
    case = dataclasses.replace(SMALL, **changes)
    assert check_step(case)[0] == "narrow"
    assert check_forward(case) == ["narrow"]


@pytest.mark.parametrize("way", [emulated_if(True, "steps"), emulated_if(False, "holds")])
def test_weights_soft_targets_and_an_optimisers_options(monkeypatch, way):
    force(monkeypatch, way)
    x, labels = SMALL.batch()
    targets, weights = np.eye(3, dtype=np.float32)[labels] * 0.8 + 0.1, np.arange(40.0) % 3
    targets[0] = np.nan  # its weight is 0
    terms = {"l1": 0.01, "l2": 0.01, "clip_value": 0.3}
    optimizer = jd.SGD(lambda count: 0.1 * count, momentum=0.5, nesterov=True, **terms)
    state = SMALL.state(optimizer, clip_norm=0.1, loss_scale=8.0, ema=0.5)
    state = state.replace(step=7, skipped=2)
    step = functools.partial(SMALL.step, weights=weights.reshape(5, 8))
    check_step(SMALL, state, step, (x.reshape(5, 8, -1), targets.reshape(5, 8, -1)))


@pytest.mark.extended
@pytest.mark.parametrize("way", ["steps", "one tile"])
def test_a_step_that_is_not_finite_changes_only_the_counters(monkeypatch, way):
    force(monkeypatch, way)
    case = dataclasses.replace(SMALL, dtype="float16", norm=None, activations=("tanh", "tanh"))
    state, (x, labels) = case.state(ADAM, loss_scale="dynamic"), case.batch()
    step = jax.jit(case.step)
    good = jax.device_get(step(state.replace(loss_scale=64.0), x, labels)[0])
    assert (good.skipped, good._progress[0]) == (0, 1)
    faults = [(good, np.where(np.eye(40, 9), bad, x), labels) for bad in (np.nan, np.inf, 1e5)]
    faults += [(good, x, labels + 1), (good.replace(loss_scale=2.0**40), x, labels)]
    for before, *batch in faults:
        after = jax.device_get(step(before, *batch)[0])
        assert_same((after.params, after._moments), (good.params, good._moments))
        assert (after.step, after.skipped, after._progress[0]) == (2, 1, 0)
        assert after.loss_scale == before.loss_scale / 2


@pytest.mark.parametrize("way", [emulated_if(True, "steps"), emulated_if(False, "holds")])
def test_each_member_of_an_ensemble_has_its_own_batch_clip_and_update(monkeypatch, way):
    force(monkeypatch, way)
    state, (x, labels) = SMALL.state(ADAM, clip_norm=0.1, ema=0.5), SMALL.batch()

    def member(number):
        own = state.replace(params=jax.tree.map(lambda leaf: leaf * number, state.params))
        new, value = SMALL.step(own, x * number, labels)
        return jax.tree.map(jnp.subtract, new.params, own.params), moments_of(new).by_leaf(), value

    numbers = jnp.array([1.0, 2.0, 0.5])
    actual, kernels = fused(jax.vmap(member), numbers)
    assert kernels == (["narrow"] if way == "steps" else ["narrow", "update", "update"])
    assert_close(actual, reference(jax.vmap(member), numbers), SMALL.tolerance)


@pytest.mark.parametrize(
    ("dtype", "rows"),
    [emulated_if(dtype == "bfloat16", dtype, 40) for dtype in TYPES]
    + [emulated_if(False, dtype, rows) for dtype in TYPES for rows in (5, 20000)],
)
def test_any_objective_and_the_inputs_gradient(dtype, rows):
    case = dataclasses.replace(SMALL, dtype=dtype, rows=rows)

    def objective(blocks, x):
        return jnp.sin(jd.forward_train(blocks, x, KEY)[0].astype(jnp.float32)).sum() / 64

    both = jax.value_and_grad(objective, (0, 1))
    actual, kernels = fused(both, case.blocks(), case.batch()[0])
    assert kernels[:2] == ["narrow", "narrow"]
    assert_close(actual, reference(both, case.blocks(), case.batch()[0]), case.tolerance)


@pytest.mark.parametrize("device", [H100, A100, RTX_5090])
def test_every_candidate_fits_its_device_and_forms_each_gradient_once(device):
    rng, count = np.random.default_rng(0), 0
    for _ in range(20):
        sizes = np.exp(rng.uniform(0, np.log(256), rng.integers(2, 8))).astype(int).tolist()
        layers = tuple(
            narrow_plans.NarrowLayer(*pair, ("bias",), 1) for pair in itertools.pairwise(sizes)
        )
        problem = narrow_plans.NarrowProblem(int(rng.integers(1, 10**5)), layers, 2, 1, True)
        for plan in narrow_plans.candidates(device, problem):
            count += 1
            assert plan.launch.shared_bytes <= device.shared_bytes
            assert plan.blocks <= plan.tiles
            formed = [np.zeros(layer.squares) for layer in layers]
            for each in plan.rectangles:
                from_corner = formed[each.layer][each.top :, each.left :]
                from_corner[: each.down * plan.team, : each.across] += 1
            assert all((own == 1).all() for own in formed)
    assert count > 100
