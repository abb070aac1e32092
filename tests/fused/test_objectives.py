"""Layers of any width run on the fused kernels under any objective."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdense as jd
from jaxdense._kernels import chain
from jaxdense._kernels.fused import narrow

from ..support import KEY, assert_close, compiled_text, kernels_in, reference
from .support import NORMS, TYPES, Case, emulated_if, fused

SMALL = Case(12, (9, 16, 12, 3))


def objective(blocks, x):
    y, blocks = jd.forward_train(blocks, x, KEY)
    return jnp.sin(y.astype(jnp.float32)).sum() / 64, blocks


def check(case, function=None):
    function = function or jax.value_and_grad(objective, (0, 1), has_aux=True)
    args = case.blocks(), case.batch()[0]
    actual, kernels = fused(function, *args)
    assert_close(actual, reference(function, *args), case.tolerance)
    return kernels


@pytest.fixture(autouse=True)
def _none_is_narrow(monkeypatch, request):
    if "narrow" not in request.node.name:
        monkeypatch.setattr(chain, "_is_small", lambda _: False)


def test_each_layer_is_one_launch_in_each_direction():
    kernels = check(SMALL)
    assert kernels[:6] == ["forward"] * 3 + ["backward"] * 3
    assert sorted(kernels[6:]) == ["forward", "weight_gradients"]


@pytest.mark.parametrize(
    "changes",
    [
        emulated_if(
            True, {"norm": "batch", "dtype": "bfloat16", "output": (("activation", "relu"),)}
        ),
        emulated_if(False, {"sizes": (9, 3), "output": (("norm", "rms"), ("dropout", 0.5))}),
        emulated_if(False, {"sizes": (1024, 4096, 2048, 1024), "rows": 4096, "dtype": "bfloat16"}),
        emulated_if(False, {"sizes": (33, 130, 7), "rows": 20001, "norm": None}),
        *(
            emulated_if(
                False,
                {"sizes": (100, 517, 1024, 10), "rows": 333, "norm": norm, "dtype": TYPES[i % 3]},
            )
            for i, norm in enumerate(NORMS)
        ),
    ],
)
def test_other_chains(changes):
    assert "backward" in check(dataclasses.replace(SMALL, **changes))


@pytest.mark.extended
def test_a_narrow_network_goes_back_layer_by_layer_where_that_is_quicker(monkeypatch):
    monkeypatch.setattr(narrow, "steps_sooner", lambda *_: False)
    assert check(SMALL).count("backward") == 3


@pytest.mark.extended
def test_an_ensemble_and_rows_under_vmap():
    def each(blocks, x):
        def of_member(scale):
            scaled = jax.tree.map(lambda leaf: leaf * scale, blocks)
            return jax.grad(lambda b: jnp.sin(jax.vmap(lambda row: jd.forward(b, row))(x)).mean())(
                scaled
            )

        return jax.vmap(of_member)(jnp.array([1.0, 0.5]))

    assert check(SMALL, each).count("backward") == 3


@pytest.mark.extended
def test_second_derivatives_and_a_checkpoint():
    args, gradient = (SMALL.blocks(), SMALL.batch()[0]), jax.grad(lambda *a: objective(*a)[0], 1)
    second = jax.grad(lambda *args: jnp.square(gradient(*args)).sum())
    assert_close(jax.jit(second)(*args), reference(second, *args), SMALL.tolerance)
    saving = jax.checkpoint(lambda *a: objective(*a)[0], policy=jd.dots_saveable)
    assert check(SMALL, jax.value_and_grad(saving)).count("forward") == 3


@pytest.mark.extended
def test_a_narrow_network_under_shard_map_has_the_whole_batchs_masks():
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("data",))
    specs = {"in_specs": (jax.P(), jax.P("data")), "out_specs": jax.P()}
    whole = jax.shard_map(
        lambda *args: jax.lax.psum(objective(*args)[0], "data"), mesh=mesh, **specs
    )
    args = SMALL.blocks(), SMALL.batch()[0]
    expected = reference(jax.grad(lambda *args: objective(*args)[0]), *args)
    assert_close(jax.jit(jax.grad(whole))(*args), expected, SMALL.tolerance)


@pytest.mark.extended
def test_on_several_devices_the_general_kernels_run_once_each():
    if jax.device_count() < 2:
        pytest.skip("needs two devices")
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("data",))
    x = jax.device_put(SMALL.batch()[0], jax.NamedSharding(mesh, jax.P("data")))
    both = jax.value_and_grad(objective, has_aux=True)
    assert kernels_in(compiled_text(both, SMALL.blocks(), x)).count("normalize") == 2
    assert_close(
        jax.jit(both)(SMALL.blocks(), x), reference(both, SMALL.blocks(), x), SMALL.tolerance
    )
