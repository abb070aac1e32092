"""Random chains of blocks, and their comparison with the reference."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdense as jd
from jaxdense._kernels.fused import gpu, narrow_plans, plans
from jaxdense._kernels.fused.gpu import Gpu
from jaxdense._selfcheck.samples import TOLERANCES

from ..support import KEY, assert_close, kernels_in, reference

H100 = Gpu(132, 227 << 10, (132, 66, 39, 30, 22, 17, 15, 15), True, True, 7)
A100 = Gpu(108, 163 << 10, (108,), False, False)
RTX_5090 = Gpu(170, 99 << 10, tuple(160 // size for size in range(1, 9)), False, False)
TYPES = ("float32", "float16", "bfloat16")
NORMS = (None, "rms", "layer", "batch")
LOSSES = ("cross_entropy", "binary_cross_entropy", "mse")
SMOOTH = ("sigmoid", "tanh", "silu", "mish", "gelu")
# With this eps a step is a smooth function of the gradient.
ADAM = jd.Adam(0.5, eps=0.1, weight_decay=0.01)


def emulated_if(is_chosen, *values):
    return pytest.param(*values, marks=pytest.mark.extended if is_chosen else pytest.mark.hardware)


def coarse(array):
    """Values that every type holds exactly."""
    return np.round(np.asarray(array) * 32).astype(np.float32) / 32


def drawn_like(layers, rng):
    def drawn(path, leaf):
        if leaf.ndim == 2:
            signs = rng.integers(-3, 4, leaf.shape)
            return (signs / 2 ** round(1 + np.log2(len(signs)) / 2)).astype(np.float32)
        centre = path[-1].name in ("norm_w", "running_var")
        return coarse(centre + rng.uniform(-0.5, 0.5, leaf.shape)) + np.float32(2**-20)

    return jax.tree_util.tree_map_with_path(drawn, layers)


@dataclasses.dataclass(frozen=True)
class Case:
    rows: int
    sizes: tuple[int, ...]
    dtype: str = "float32"
    norm: str | None = "layer"
    loss: str = "cross_entropy"
    # Only the first layer's sums are exact, so only there can an activation have a kink.
    activations: tuple[str, str] = ("silu", "tanh")
    dropout: float = 0.25
    output: tuple = ()

    @property
    def hidden_layers(self):
        return max(1, len(self.sizes) - 2)

    @property
    def tolerance(self):
        """TF32 has float16's digits. Each layer rounds once on the way there and once back."""
        one = TOLERANCES["float16" if self.dtype == "float32" else self.dtype]
        return one * self.hidden_layers**0.5

    def blocks(self):
        rng, blocks = np.random.default_rng(1), []
        for i, shape in enumerate(itertools.pairwise(self.sizes)):
            hidden = {
                "norm": self.norm,
                "activation": self.activations[i > 0],
                "dropout": self.dropout,
            }
            options = dict(self.output) if i == len(self.sizes) - 2 else hidden
            create = functools.partial(
                jd.DenseBlock.create, KEY, *shape, dtype=self.dtype, **options
            )
            blocks.append(drawn_like(jax.eval_shape(create), rng))
        return blocks

    def batch(self):
        rng = np.random.default_rng(2)
        x = coarse(rng.uniform(-2, 2, (self.rows, self.sizes[0])))
        if self.loss == "cross_entropy":
            return x, rng.integers(self.sizes[-1], size=self.rows, dtype=np.int32)
        return x, rng.random((self.rows, self.sizes[-1]), np.float32)

    def state(self, optimizer=None, **options):
        options = {"loss_scale": 256.0 if self.dtype == "float16" else None} | options
        return jd.init_state(self.blocks(), optimizer or jd.SGD(0.5, momentum=0.9), KEY, **options)

    def step(self, state, x, targets, **options):
        return jd.train_step(state, x, targets, loss=self.loss, **options)


def force(monkeypatch, route):
    """Returns the plans that took the route. A layer that it does not suit keeps its own."""
    taken, own_choice = [], plans.plan_layer

    def choose(device, problem):
        product = route and problem.depth and plans.product_kernel(device, problem, *route)
        if route and not product:
            return own_choice(device, problem)
        finish = None if route and not route[2] else plans.plan_pass(device, problem)
        taken.append(plans.LayerPlan(product, finish))
        return taken[-1]

    monkeypatch.setattr(plans, "plan_layer", choose)
    return taken


def force_narrow(monkeypatch, suits, team=1, has_few_multiprocessors=True):
    def choose(device, problem):
        # The emulator has the warpgroup products of this kernel, but not those of the others.
        device = device._replace(warpgroups=device.warpgroups or device == gpu._EMULATED)
        if team > 1 and not device.warpgroups:
            pytest.skip("only Hopper has warpgroups")
        if has_few_multiprocessors:  # then a few rows make several tiles for each block
            device = device._replace(multiprocessors=2 * problem.groups)
        plans = [plan for plan in narrow_plans.candidates(device, problem) if plan.team == team]
        suited = filter(suits, plans) if problem.goes_back else plans
        return max(suited, key=lambda plan: (min(plan.row_warps, 2), -plan.warps * plan.tiles))

    monkeypatch.setattr(narrow_plans, "plan_narrow", choose)


def both_passes(function):
    def run(arguments, cotangents):
        results, pull_back = jax.vjp(function, *arguments)
        return results, pull_back(cotangents)

    return run


def fused(function, *args):
    """The function's results, and the kernels that gave them, which must all be the fused ones."""
    compiled = jax.jit(lambda *args: function(*args)).lower(*args).compile()
    kernels = kernels_in(compiled.as_text())
    assert kernels
    assert all(kernel.startswith("fused_") for kernel in kernels)
    return jax.device_get(compiled(*args)), [kernel.removeprefix("fused_") for kernel in kernels]


def assert_same_step(actual, expected, before, tolerance):
    """Compares what the step has changed, since the rest would hide an error."""

    def changes(result):
        state, value = result
        first = jax.device_get(before.params)
        moved = jax.tree.map(jnp.subtract, state.params, first)
        averages = state.ema_params and jax.tree.map(jnp.subtract, state.ema_params, first)
        return {"value": value, "params": moved, "moments": state.moments, "averages": averages}

    for counter in ("step", "skipped", "loss_scale", "_progress"):
        np.testing.assert_array_equal(getattr(actual[0], counter), getattr(expected[0], counter))
    with jax.default_device(jax.devices("cpu")[0]):
        pairs = (
            jax.tree_util.tree_leaves_with_path(changes(actual)),
            jax.tree.leaves(changes(expected)),
        )
    for (path, got), wanted in zip(*pairs, strict=True):
        assert_close(got, wanted, tolerance, jax.tree_util.keystr(path))


def check_step(case, state=None, step=None, batch=None):
    state, step, batch = state or case.state(), step or case.step, batch or case.batch()
    actual, kernels = fused(step, state, *batch)
    assert actual[0].skipped == state.skipped
    assert_same_step(actual, reference(step, state, *batch), state, case.tolerance)
    return kernels


def check_forward(case):
    args = case.blocks(), case.batch()[0]
    actual, kernels = fused(jd.forward, *args)
    assert set(kernels) in ({"whole_rows"}, {"narrow"}) or kernels.count("forward") == len(args[0])
    assert_close(actual, reference(jd.forward, *args), case.tolerance)
    return kernels
