"""A recurrent layer in one launch."""

import jax
import numpy as np
import pytest

import jaxdense as jd
from jaxdense._kernels.fused import recurrent
from jaxdense._kernels.fused.recurrent import RecurrentPlan
from jaxdense._kernels.recurrence import GATES
from jaxdense._selfcheck.samples import TOLERANCES

from ..support import KEY, assert_close, assert_same, kernels_in, normal, reference
from .support import A100, H100, TYPES, coarse, emulated_if


def problem(cell, rows, steps, hidden, dtype, masks=("lengths", "resets"), **options):
    rng = np.random.default_rng(0)
    blank = jax.eval_shape(lambda: jd.RNN.create(KEY, cell, 8, hidden, dtype=dtype, **options))
    net = jax.tree.map(lambda s: np.float32(rng.uniform(-1, 1, s.shape) / hidden**0.5), blank)
    if cell == "relu":  # away from the kink, which rounding could cross
        signs = np.float32(rng.choice([-4, 4], hidden))
        net = jax.tree.map(lambda leaf: signs if leaf.ndim == 1 else leaf / 8, net)
    shape = (net.layers * (1 + net.bidirectional), rows, hidden)
    states = tuple(coarse(normal(*shape, seed=i)) for i in range(1 + (cell == "lstm")))
    given = {"lengths": rng.integers(0, steps + 1, rows), "resets": rng.random((rows, steps)) < 0.2}
    given["lengths"][0] = steps

    def run(net, x, initial, masks):
        results, pull_back = jax.vjp(
            lambda net, x, initial: jd.rnn(net, x, initial=initial, **masks), net, x, initial
        )
        drawn = jax.tree.map(lambda r: coarse(normal(*r.shape, seed=7)).astype(r.dtype), results)
        return results, pull_back(drawn)

    initial = states if cell == "lstm" else states[0]
    return run, net, coarse(normal(rows, steps, 8)), initial, {name: given[name] for name in masks}


def check(run, *args, dtype):
    compiled = jax.jit(run).lower(*args).compile()
    kernels = {name for name in kernels_in(compiled.as_text()) if "recurren" in name}
    assert kernels == {"fused_recurrent_forward", "fused_recurrent_backward"}
    actual = jax.device_get(compiled(*args))
    # TF32 has float16's digits. The state is rounded on the way there, and its gradient back.
    assert_close(actual, reference(run, *args), 2 * TOLERANCES[dtype.replace("32", "16")])
    return actual


def test_an_lstm_with_lengths_and_resets():
    check(*problem("lstm", 3, 5, 20, "float32"), dtype="float32")


@pytest.mark.parametrize(
    ("cell", "dtype"),
    [
        emulated_if((i + 1) % 3 == j, cell, dtype)
        for i, cell in enumerate(GATES)
        for j, dtype in enumerate(TYPES)
    ],
)
def test_each_cell(cell, dtype):
    check(*problem(cell, 11, 6, 30 + len(cell), dtype), dtype=dtype)


@pytest.mark.extended
def test_both_directions():
    check(*problem("gru", 3, 4, 16, "float16", ["lengths"], bidirectional=True), dtype="float16")


# The fields of `RecurrentPlan`: units, row_tiles, warps, warps_deep.
@pytest.mark.parametrize(
    ("cell", "rows", "hidden", "dtype", "fields"),
    [
        emulated_if(True, "lstm", 19, 75, "float32", (16, 2, 4, 2)),
        emulated_if(True, "gru", 9, 91, "bfloat16", (48, 1, 8, 4)),
        emulated_if(True, "tanh", 2, 150, "float16", (16, 1, 4, 1)),
        emulated_if(True, "lstm", 25, 112, "float32", (32, 3, 4, 1)),
    ],
)
def test_each_arrangement(monkeypatch, cell, rows, hidden, dtype, fields):
    monkeypatch.setattr(recurrent, "plan_recurrence", lambda _, p: RecurrentPlan(p, *fields))
    check(*problem(cell, rows, 5, hidden, dtype), dtype=dtype)


@pytest.mark.extended
def test_members_with_their_own_weights():
    run, net, *rest = problem("gru", 3, 4, 18, "float16")
    nets = jax.tree.map(lambda leaf: np.stack([leaf, -leaf]), net)
    check(jax.vmap(run, (0, None, None, None)), nets, *rest, dtype="float16")


@pytest.mark.parametrize(
    ("device", "cell", "itemsize", "largest"),
    [(H100, "lstm", 4, 512), (H100, "lstm", 2, 768), (H100, "gru", 4, 512), (A100, "lstm", 4, 128)],
)
def test_the_sizes_that_stay_on_chip(device, cell, itemsize, largest):
    assert recurrent.largest_hidden(device, GATES[cell], itemsize) == largest


@pytest.mark.hardware
@pytest.mark.parametrize(
    ("cell", "rows", "hidden", "dtype"),
    [
        ("lstm", 32, 256, "float32"),
        ("lstm", 64, 512, "float16"),
        ("lstm", 70, 501, "float32"),
        ("lstm", 1, 767, "bfloat16"),
        ("gru", 256, 128, "float32"),
        ("gru", 1500, 33, "bfloat16"),
        ("gru", 301, 385, "float16"),
        ("tanh", 130, 1000, "float32"),
        ("relu", 5000, 3, "float16"),
    ],
)
def test_large_layers_repeat_to_the_bit(cell, rows, hidden, dtype):
    run, *args = problem(cell, rows, 12, hidden, dtype)
    assert_same(check(run, *args, dtype=dtype), jax.device_get(jax.jit(run)(*args)))
