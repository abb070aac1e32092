"""Residuals and gates on the fused kernels, by every plan."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdense as jd
from jaxdense._kernels import chain
from jaxdense._kernels.fused import narrow, narrow_plans, plans

from ..support import KEY, assert_close, assert_same, compiled_text, kernels_in, reference
from .support import (
    TYPES,
    Case,
    assert_same_step,
    check_step,
    drawn_like,
    emulated_if,
    force,
    force_narrow,
    fused,
)


@dataclasses.dataclass(frozen=True)
class Linked(Case):
    """A `residual_mlp` whose `sizes` are inputs, width and outputs, unless it has `layers`."""

    gated: bool = True
    depth: int = 1
    expansion: int = 2
    layers: object = None

    @property
    def hidden_layers(self):
        return 1 + 2 * self.depth

    def blocks(self):
        options = {name: getattr(self, name) for name in ("gated", "depth", "expansion", "dropout")}
        create = functools.partial(jd.residual_mlp, KEY, *self.sizes, norm=self.norm, **options)
        layers = jax.eval_shape(
            lambda: [
                layer.astype(self.dtype)
                for layer in (self.layers or create)(activation=self.activations[0])
            ]
        )
        if self.norm == "batch":  # a last one would cancel every bias, and so its gradient
            layers[-2] = jd.Norm.create(self.sizes[1], dtype=self.dtype)
        return drawn_like(layers, np.random.default_rng(1))


dense = functools.partial(jd.DenseBlock.create, KEY)
gated = functools.partial(jd.GatedBlock.create, KEY)


def nested(**options):
    inner = jd.Residual(dense(12, 12, norm="rms", **options)), dense(12, 20)
    return dense(9, 20), jd.Residual([gated(20, 12, use_bias=True), *inner]), dense(20, 3)


def nested_linear(**options):
    inner = dense(20, 12), jd.Residual([gated(12, 7, use_bias=True, **options), dense(7, 12)])
    return dense(9, 20), jd.Residual([*inner, dense(12, 20)]), gated(20, 3, dropout=0.5)


def open_ends(**options):
    first = jd.Residual([jd.Norm.create(9), dense(9, 9, dropout=0.5, **options)])
    return first, dense(9, 3), jd.Residual(gated(3, 3, **options))


SMALL = Linked(20, (9, 20, 3))


@pytest.mark.usefixtures("layer_by_layer")
def test_a_residual_adds_no_launch_and_a_gate_has_one():
    assert check_step(SMALL) == ["forward"] * 3 + ["loss"] + ["backward"] * 3 + ["update"]


ROUTES = [(16, 64, 0), (64, 128, 0), (96, 64, 0), (32, 32, 2), None]


@pytest.mark.usefixtures("layer_by_layer")
@pytest.mark.parametrize(
    ("route", "dtype"),
    [
        emulated_if(j == (i + 1) % 3 and i != 2, route, dtype)
        for (i, route), (j, dtype) in itertools.product(enumerate(ROUTES), enumerate(TYPES))
    ],
    ids=str,
)
def test_each_route(monkeypatch, route, dtype):
    taken, number = force(monkeypatch, route), ROUTES.index(route) + TYPES.index(dtype)
    monkeypatch.setattr(plans, "joins_twins", lambda *_: route is not None and not route[2])
    norm = ("layer", "rms", "batch")[number % 3]
    check_step(Linked((route or [16])[0] + 5, (37, 70, 10), dtype, norm))
    assert taken


@pytest.mark.usefixtures("layer_by_layer")
@pytest.mark.parametrize(
    ("route", "dtype"),
    [
        emulated_if(i < 2, route, TYPES[1 + i % 2])
        for i, route in enumerate(
            [(16, 128, 0), (32, 64, 2), (128, 128, 0), (80, 64, 0), (16, 32, 0), None]
        )
    ],
    ids=str,
)
def test_each_route_on_copies_of_the_weights(monkeypatch, route, dtype):
    taken = force(monkeypatch, route)
    monkeypatch.setattr(plans, "gain_by_copy", lambda *_: 1)
    monkeypatch.setattr(plans, "joins_twins", lambda *_: route is not None and route[1] == 128)
    kernels = check_step(Linked((route or [16])[0] + 5, (40, 136, 10), dtype))
    assert kernels[0] == "round_copies"
    assert any(plan.last.problem.w_itemsize == 2 for plan in taken)


def objective(layers, x):
    return jnp.square(jd.forward_train(layers, x, KEY)[0].astype(jnp.float32) - 1).sum() / 2048


def check_passes(case):
    """Under an objective of one's own, and in inference."""
    args, kernels = (case.blocks(), case.batch()[0]), []
    for function in (jax.value_and_grad(objective, (0, 1)), jd.forward):
        actual, own = fused(function, *args)
        assert_close(actual, reference(function, *args), case.tolerance)
        kernels += own
    return kernels


def check_on_the_chip(monkeypatch, **changes):
    monkeypatch.setattr(narrow, "steps_sooner", lambda *_: True)
    monkeypatch.setattr(narrow, "infers_sooner", lambda *_: True)
    case = dataclasses.replace(SMALL, **changes)
    assert check_step(case)[0] == "narrow"
    assert check_passes(case).count("narrow") == 3


@pytest.mark.usefixtures("layer_by_layer")
@pytest.mark.parametrize(
    "layers", [emulated_if(True, open_ends), emulated_if(False, nested), emulated_if(False, None)]
)
def test_unusual_chains_layer_by_layer(monkeypatch, layers):
    monkeypatch.setattr(chain, "_is_small", lambda _: False)
    case = dataclasses.replace(SMALL, layers=layers, depth=2)
    check_step(case)
    assert "backward" in check_passes(case)


@pytest.mark.parametrize(
    "changes",
    [
        emulated_if(i < 2, changes)
        for i, changes in enumerate(
            [
                {"dtype": "bfloat16", "depth": 2, "norm": "rms"},
                {"layers": nested_linear, "depth": 2},
                {"gated": False, "dtype": "float16", "rows": 20000, "sizes": (9, 64, 3)},
                {"rows": 5001, "sizes": (17, 33, 5), "depth": 2},
            ]
        )
    ],
)
def test_a_narrow_chain_stays_on_the_chip(monkeypatch, changes):
    check_on_the_chip(monkeypatch, **changes)


@pytest.mark.parametrize("layers", [emulated_if(True, None), emulated_if(False, nested_linear)])
def test_a_narrow_chain_in_warpgroups(monkeypatch, layers):
    force_narrow(monkeypatch, lambda plan: plan.tiles > 1, narrow_plans.WARPGROUP)
    check_on_the_chip(monkeypatch, rows=140, dtype="float16", layers=layers, depth=2)


@pytest.mark.hardware
@pytest.mark.parametrize(
    "case",
    [
        Linked(256, (64, 512, 10), gated=False, depth=2, expansion=4),
        Linked(4096, (64, 256, 10), "bfloat16", depth=4, expansion=4),
        Linked(3001, (100, 1030, 7), "float16", "rms", "huber", expansion=3),
        Linked(100, (30, 130, 7), depth=6),
    ],
)
def test_large_chains_on_their_own_plans(case):
    check_step(case)
    check_passes(case)


@pytest.mark.extended
@pytest.mark.parametrize("is_narrow", [True, False])
@pytest.mark.parametrize(
    ("loss", "activation"),
    [
        (jd.Loss("huber", delta=0.3), "gelu_exact"),
        (jd.Loss("cross_entropy", label_smoothing=0.2, ignore_label=1), "softplus"),
    ],
    ids=str,
)
@pytest.mark.sampled(3, "hardware")
def test_a_losss_options(monkeypatch, is_narrow, loss, activation):
    monkeypatch.setattr(narrow, "steps_sooner", lambda *_: is_narrow)
    case = Case(20, (9, 12, 3), loss=loss.kind, activations=(activation,) * 2)
    kernels = check_step(case, step=functools.partial(jd.train_step, loss=loss))
    assert ("narrow" in kernels) == is_narrow


@pytest.mark.parametrize("rows", [emulated_if(True, 40), emulated_if(False, 100000)])
def test_a_field_with_a_hash_grid_repeats_to_the_bit(rows):
    case = Case(rows, (8, 16, 3), "float16", None, "mse", ("tanh", "tanh"), 0)
    grid = jd.HashGrid.create(KEY, 3, levels=4, log2_size=10, base_resolution=4, dtype="float16")
    layers = grid.replace(table=5e3 * grid.table), *case.blocks()
    state = jd.init_state(layers, jd.SGD(50.0), loss_scale=2.0**14)
    args = state, np.random.default_rng(0).random((rows, 3), np.float32), case.batch()[1]
    kernels = kernels_in(compiled_text(case.step, *args))
    assert {"hash_grid", "fused_narrow", "hash_grid_backward"} <= set(kernels)
    first, second = (jax.device_get(jax.jit(case.step)(*args)) for _ in range(2))
    assert_same(first, second)
    assert_same_step(first, reference(case.step, *args), state, case.tolerance)
