"""Our modules under Flax's own transformations, and our pytrees in its checkpoints."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint
import pytest
from flax import linen, nnx, serialization

import jaxdense as jd

from ..support import KEY, assert_close, assert_same, compiled_text, kernels_in, normal, python

X, TARGETS = normal(12, 4), normal(12, 3, seed=1)
OPTIONS = {"norm": "batch", "activation": "tanh"}
# The decay would show in any statistic that it touched.
ADAMW = optax.adamw(0.05, weight_decay=2.0)


def mse(outputs):
    return jnp.square(outputs - TARGETS).mean()


def after_three_steps(blocks):
    state = jd.init_state(blocks, ADAMW)
    step = jax.jit(functools.partial(jd.train_step, loss="mse"))
    for _ in range(3):
        state = step(state, X, TARGETS)[0]
    return state.params


@pytest.mark.usefixtures("on_kernels")
def test_nnx_trains_a_chain_as_we_do():
    blocks = jd.mlp(KEY, [4, 8, 3], **OPTIONS)
    model = jd.nnx.Chain(blocks)
    optimizer = nnx.Optimizer(model, ADAMW, wrt=nnx.Param)

    @nnx.jit(donate_argnums=(0, 1))
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: mse(model(X)))(model))

    assert "normalize_backward" in kernels_in(step.lower(model, optimizer).compile().as_text())
    for _ in range(3):
        step(model, optimizer)
    assert_close(model.layers, after_three_steps(blocks))
    model.eval()
    assert_same(model(X), jd.forward(model.layers, X))


@pytest.mark.extended
def test_nnx_modes_and_masks():
    blocks = jd.mlp(KEY, [4, 8, 3], dropout=0.5, **OPTIONS)
    model = jd.nnx.Chain(blocks, rngs=nnx.Rngs(0))
    assert not np.array_equal(model(X), model(X))
    assert_same(model(X, rngs=nnx.Rngs(1)), model(X, rngs=nnx.Rngs(1)))
    before = model.layers
    assert_same(
        nnx.view(model, deterministic=True, use_running_average=True)(X), jd.forward(before, X)
    )
    model.set_attributes(use_running_average=True)
    assert not np.array_equal(model(X), jd.forward(before, X))
    assert_same(model.layers, before)
    model.set_attributes(deterministic=True, use_running_average=False)
    y, after = jd.forward_train([block.replace(dropout=0) for block in before], X)
    assert_same((model(X), model.layers[0].running_var), (y, after[0].running_var))
    with pytest.raises(ValueError, match="dropout, but no rngs"):
        jd.nnx.Chain(blocks)(X)


@pytest.mark.extended
def test_nnx_vmap_and_scan():
    def make(key):
        return jd.mlp(key, [4, 8, 4], **OPTIONS)

    keys = jax.random.split(KEY, 3)
    stack = nnx.vmap(lambda key: jd.nnx.Chain(make(key)))(keys)
    each = [jd.forward_train(make(key), X) for key in keys]
    assert_close(nnx.vmap(lambda model: model(X))(stack), np.stack([y for y, _ in each]))
    assert_close(stack.layers[0].running_mean[2], each[2][1][0].running_mean)
    in_turn = nnx.scan(lambda x, model: model(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
    expected = functools.reduce(lambda x, key: jd.forward_train(make(key), x)[0], keys, X)
    assert_close(in_turn(X, stack), expected)


def blocks_in(variables, like):
    statistics = variables.get("batch_stats", {})
    return tuple(
        block.replace(**variables["params"][f"block_{i}"], **statistics.get(f"block_{i}", {}))
        for i, block in enumerate(like)
    )


@pytest.mark.usefixtures("on_kernels")
def test_linen_trains_an_mlp_as_we_do():
    model, like = jd.linen.MLP([8, 3], **OPTIONS), jd.mlp(KEY, [4, 8, 3], **OPTIONS)
    variables = model.init(KEY, X, training=True)
    expected, moments = (
        after_three_steps(blocks_in(variables, like)),
        ADAMW.init(variables["params"]),
    )

    def objective(params, variables):
        y, new = model.apply(variables | {"params": params}, X, True, mutable=["batch_stats"])
        return mse(y), new

    def step(variables, moments):
        grads, new = jax.grad(objective, has_aux=True)(params := variables["params"], variables)
        updates, moments = ADAMW.update(grads, moments, params)
        return new | {"params": optax.apply_updates(params, updates)}, moments

    assert "normalize_backward" in kernels_in(compiled_text(step, variables, moments))
    for _ in range(3):
        variables, moments = jax.jit(step)(variables, moments)
    assert_close(blocks_in(variables, like), expected)
    assert_close(model.apply(variables, X), jd.forward(expected, X))


@pytest.mark.extended
def test_linen_options_and_lifted_transformations():
    model = jd.linen.MLP((8, 3), dropout=0.5, init="zeros", output={"activation": "sigmoid"})
    variables = model.init(KEY, X)
    assert not variables["params"]["block_0"]["w"].any()
    assert (model.apply(variables, X) == 0.5).all()
    model = jd.linen.MLP((8, 3), dropout=0.5)
    variables = model.init(KEY, X)
    masked = [
        model.apply(variables, X, True, rngs={"dropout": jax.random.key(i)}) for i in (1, 1, 2)
    ]
    assert [np.array_equal(masked[0], other) for other in masked[1:]] == [True, False]

    class Layer(linen.Module):
        @linen.compact
        def __call__(self, x, _):
            return linen.jit(jd.linen.MLP)((8, 4), name="mlp")(x), None

    lifting = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
    deep = linen.scan(Layer, length=2, **lifting)()
    (y, _), variables = deep.init_with_output(KEY, X, None)
    stacked, like = variables["params"]["mlp"], jd.mlp(KEY, [4, 8, 4])
    first, second = (
        blocks_in({"params": jax.tree.map(lambda a, i=i: a[i], stacked)}, like) for i in (0, 1)
    )
    assert_close(y, jd.forward(first + second, X))
    wide = linen.vmap(jd.linen.MLP, in_axes=None, axis_size=2, **lifting)((8, 4))
    assert_close(wide.apply({"params": stacked}, X)[1], jd.forward(second, X))


def trained_and_blank():
    def make(key):
        blocks = jd.mlp(key, [4, 8, 3], dropout=0.1, **OPTIONS)
        state = jd.init_state(blocks, [jd.Adam(0.1), ADAMW], key, ema=0.5, accumulate=2)
        return {"state": state, "blocks": blocks, "rnn": jd.RNN.create(key, "gru", 2, 3)}

    tree = make(KEY)
    for _ in range(3):
        tree["state"] = jd.update(tree["state"], tree["blocks"])
    return tree, make(jax.random.key(1))


@pytest.mark.extended
def test_flax_serialization_and_orbax(tmp_path):
    tree, blank = trained_and_blank()
    stored = serialization.to_bytes(tree)
    assert_same(serialization.from_bytes(blank, stored), tree)
    assert set(serialization.to_state_dict(tree["blocks"][1])) == {"w", "b"}
    with pytest.raises(ValueError, match=r"has w of shape \(4, 8\), expected"):
        serialization.from_bytes(blank | {"blocks": jd.mlp(KEY, [5, 8, 3], **OPTIONS)}, stored)
    with orbax.checkpoint.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "orbax", tree)
        checkpointer.wait_until_finished()
        assert_same(checkpointer.restore(tmp_path / "orbax", blank), tree)


@pytest.mark.extended
def test_the_neighbours_are_optional():
    program = """
import sys, jaxdense as jd
assert not {"flax", "optax", "torch", "h5py", "orbax"} & set(sys.modules)
sys.modules["torch"] = sys.modules["flax"] = None
for use in (lambda: jd.from_torch(0), lambda: jd.nnx, lambda: jd.linen):
    try:
        use()
    except ImportError as error:
        print(error)
del sys.modules["flax"]
from flax import serialization
assert serialization.is_serializable(jd.DenseBlock)
"""
    assert python("-c", program).stdout.splitlines() == [
        "jd.from_torch needs torch: pip install torch",
        "jaxdense.nnx needs flax: pip install flax",
        "jaxdense.linen needs flax: pip install flax",
    ]
