"""Four host devices give one device's results, and only sums cross between them."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxdense as jd
from jaxdense._primitive import hides_cotangents

from ..subjects import SUBJECTS, expected_kernels
from ..support import KEY, assert_close, kernels_in, normal, reference

MODES = {"auto": AxisType.Auto, "explicit": AxisType.Explicit}


@pytest.fixture(autouse=True)
def _on_host():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def mesh_of(mode, shape=(4,), names=("data",)):
    types = (MODES.get(mode, AxisType.Auto),) * len(shape)
    return jax.make_mesh(shape, names, types, devices=jax.devices("cpu"))


def place(tree, mesh, *spec):
    return jax.device_put(tree, NamedSharding(mesh, P(*spec)))


def collectives(hlo):
    return set(
        re.findall(r" (all-gather|all-reduce|all-to-all|collective-permute)(?:-start)?\(", hlo)
    )


@pytest.mark.parametrize(
    "mode",
    ["auto", *(pytest.param(m, marks=pytest.mark.extended) for m in ("explicit", "shard_map"))],
)
@pytest.mark.parametrize(
    "subject",
    [s for s in SUBJECTS if s.shapes[0][:1] == ("rows",) and "train_step" not in s.name],
    ids=lambda s: s.name,
)
def test_an_op_on_a_sharded_batch(subject, mode):
    arrays, mesh = subject.arrays(np.float32, rows=8), mesh_of(mode)
    specs = tuple(P("data") if shape[:1] == ("rows",) else P() for shape in subject.shapes)

    def objective(function, *xs):
        results = function(*xs)
        return sum(jnp.sin(leaf).sum() for leaf in jax.tree.leaves(results)), results

    def both_passes(function):
        return jax.jit(
            jax.grad(functools.partial(objective, function), range(len(arrays)), has_aux=True)
        )

    expected, function = both_passes(subject.function)(*arrays), subject.function
    if mode == "shard_map":
        out_specs = jax.tree.map(lambda a: P("data") if a.shape[:1] == (8,) else P(), expected[1])
        local = function
        if subject.name in (
            "matmul-tn",
            "mse",
            "huber",
            "binary_cross_entropy",
        ):  # sums over the rows it is given
            local = lambda *xs: jax.lax.psum(subject.function(*xs), "data")  # noqa: E731
        function = jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=out_specs)
    with jax.set_mesh(mesh):
        sharded = [place(array, mesh, *spec) for array, spec in zip(arrays, specs, strict=True)]
        compiled = both_passes(function).lower(*sharded).compile()
        assert_close(compiled(*sharded), expected)
    assert collectives(compiled.as_text()) <= {"all-reduce"}
    assert expected_kernels(subject) <= set(kernels_in(compiled.as_text()))


@pytest.mark.extended
def test_rows_cut_along_two_axes_in_the_meshs_order_get_one_devices_masks():
    block, x = jd.DenseBlock.create(KEY, 3, 32, dropout=0.5), normal(8, 3)
    rows, mesh = P(("d", "m")), mesh_of("auto", (2, 2), ("d", "m"))

    def dropped(x):
        return jd.forward_train(block, x, KEY)[0] == 0

    sharded = jax.jit(jax.shard_map(dropped, mesh=mesh, in_specs=rows, out_specs=rows))
    assert np.array_equal(sharded(x), dropped(x))


@pytest.mark.parametrize("mode", [*MODES, "shard_map"])
def test_a_loss_as_the_objective(mode):
    z, labels = normal(8, 11, dtype=jnp.bfloat16), np.arange(8)
    both = jax.value_and_grad(functools.partial(jd.loss, kind="cross_entropy", reduction="sum"))
    expected, mesh = reference(both, z, labels), mesh_of("auto" if mode == "auto" else "explicit")

    @functools.partial(jax.shard_map, mesh=mesh, in_specs=P("data"), out_specs=(P(), P("data")))
    def on_each(z, labels):
        value, gradient = both(z, labels)
        return jax.lax.psum(value, "data"), gradient

    with jax.set_mesh(mesh):
        args = place((z, labels), mesh, "data")
        compiled = jax.jit(on_each if mode == "shard_map" else both).lower(*args).compile()
        assert_close(compiled(*args), expected, "bfloat16")
        assert hides_cotangents(args[0]) == (mode != "auto")
    assert collectives(compiled.as_text()) <= {"all-reduce"}
    assert len(kernels_in(compiled.as_text())) == (1 if mode == "auto" else 2)


def run(step, state, batches):
    values = []
    for batch in batches:
        state, value = step(state, *batch)
        values.append(value)
    return state, values


def train(state, x, labels, weights):
    return jd.train_step(state, x, labels, loss="cross_entropy", weights=weights)


def training_run(norm, **options):
    blocks = jd.mlp(KEY, [8, 12, 12, 4], norm=norm, activation="gelu", dropout=0.2)
    state = jd.init_state(blocks, jd.SGD(0.1, momentum=0.9), KEY, **options)
    batches = [
        (normal(16, 2, 8, seed=i), np.arange(32).reshape(16, 2) % 4, np.abs(normal(16, 2)))
        for i in range(4)
    ]
    batches[2][0][13, 1, 0] = np.inf  # one device sees it, and all must skip
    return jax.device_get(state), batches


@pytest.mark.parametrize("mode", [*MODES, "shard_map"])
@pytest.mark.parametrize(
    ("norm", "options"), [("batch", {}), ("layer", {}), (None, {"clip_norm": 0.5})]
)
def test_a_data_parallel_run(mode, norm, options):
    state, batches = training_run(norm, **options)
    expected, mesh, step = run(jax.jit(train), state, batches), mesh_of(mode), train
    if mode == "shard_map":
        step = jax.shard_map(train, mesh=mesh, in_specs=(P(), *[P("data")] * 3), out_specs=P())
    with jax.set_mesh(mesh):
        state, batches = place(state, mesh), place(batches, mesh, "data")
        compiled = jax.jit(step).lower(state, *batches[0]).compile()
        result = run(compiled, state, batches)
    assert_close(result, expected)
    assert result[0].skipped == 1
    assert collectives(compiled.as_text()) == {"all-reduce"}
    assert (
        kernels_in(compiled.as_text()).count("product") <= 8
    )  # no weight gradient is formed twice


@pytest.mark.parametrize("mode", MODES)
def test_sharded_weights_and_moments_on_two_mesh_axes(mode):
    state, batches = training_run("batch")
    expected, mesh = run(jax.jit(train), state, batches), mesh_of(mode, (2, 2), ("data", "model"))

    def by_columns(leaf):
        return place(
            leaf, mesh, *([*[None] * (leaf.ndim - 1), "model"] if leaf.shape[-1:] == (12,) else [])
        )

    with jax.set_mesh(mesh):
        result = run(jax.jit(train), jax.tree.map(by_columns, state), place(batches, mesh, "data"))
    assert_close(result, expected)


@pytest.mark.parametrize("mode", MODES)
def test_a_sharded_inner_axis_and_a_sharded_ensemble(mode):
    mesh, x, scales = mesh_of(mode), normal(3, 8, 64), normal(4, 64)

    def one(x, scale):
        return jd.ops.dropout(jd.ops.rms_norm(x, scale), 0.5, KEY)

    ensemble = jax.vmap(one, (None, 0))
    expected = one(x, scales[0]), ensemble(x, scales)
    with jax.set_mesh(mesh):
        calls = (
            (one, place(x, mesh, None, "data"), scales[0]),
            (ensemble, x, place(scales, mesh, "data")),
        )
        for (function, *args), wanted in zip(calls, expected, strict=True):
            compiled = jax.jit(function).lower(*args).compile()
            assert_close(compiled(*args), wanted)
            assert not collectives(compiled.as_text())


@pytest.mark.parametrize("mode", [*MODES, "shard_map"])
@pytest.mark.sampled(3, "extended")
def test_an_ensemble_trains_with_its_members_on_different_devices(mode):
    def start(key):
        return jd.init_state(jd.mlp(key, [5, 8, 3], dropout=0.1), jd.Adam(0.1, eps=0.1), key)

    step = jax.vmap(lambda state, x: jd.train_step(state, x, x[:, :3], loss="mse"))
    args, mesh = (jax.vmap(start)(jax.random.split(KEY, 8)), normal(8, 16, 5)), mesh_of(mode)
    expected = jax.jit(step)(*args)
    if mode == "shard_map":
        step = jax.shard_map(step, mesh=mesh, in_specs=P("data"), out_specs=P("data"))
    with jax.set_mesh(mesh):
        args = place(args, mesh, "data")
        compiled = jax.jit(step).lower(*args).compile()
        assert_close(compiled(*args), expected)
        assert ("works in place" in jd.explain(step, *args)) == (mode != "shard_map")
    assert not collectives(compiled.as_text())
    assert ("update" in kernels_in(compiled.as_text())) == (mode == "shard_map")
