"""`explain` names the kernels in order, and each cause of a slower way."""

import functools

import jax
import jax.numpy as jnp
import pytest

import jaxdense as jd
from jaxdense._base.misses import MISSES
from jaxdense._primitive import modules

from .support import KEY, normal, require

X = normal(24, 8)


def read(function, *args):
    """The kernels' lines without their shapes, and the keys of the reasons."""
    listing, *reasons = jd.explain(function, *args).split("\n\n")
    keys = {miss.text: key for key, miss in MISSES.items()}
    kernels = [line[2:].split(" -> ")[0] for line in listing.splitlines()[1:]]
    return kernels, {keys[reason.replace("\n", " ")] for reason in reasons}


def gradient(blocks):
    return jax.grad(lambda blocks: jnp.sin(jd.forward_train(blocks, X)[0]).sum())(blocks)


@pytest.mark.usefixtures("on_cpu")
def test_kernels_come_in_order_with_their_loops_and_without_dead_code():
    def function(x):
        jd.ops.lrn(x, 3)
        x = jax.lax.scan(lambda x, _: (jd.ops.softmax(x), None), jd.ops.rms_norm(x), length=5)[0]
        return jd.ops.matmul(x, x.T)

    assert read(function, X) == (["normalize", "in a loop:", "  softmax", "product"], set())
    shape = jax.ShapeDtypeStruct((3, 5), jnp.float32)
    assert jd.explain(jd.ops.softmax, shape) == "On 1 x cpu:\n  softmax -> f32[3,5]"
    with pytest.raises(TypeError, match="function is a"):
        jd.explain(X)


@pytest.mark.usefixtures("on_cpu")
def test_the_reasons_on_a_cpu():
    mlp = functools.partial(jd.mlp, KEY, [8, 16, 3])
    assert read(gradient, mlp()) == (["network", "network_gradient"], set())
    assert read(gradient, mlp(norm="batch"))[1] == {"batch_norm"}
    assert read(gradient, mlp(dtype="bfloat16"))[1] == {"cpu_types"}
    inner = jax.jit(jax.jacfwd(jd.ops.softmax))
    for _ in range(2):  # the second time it is not traced again
        assert read(lambda x: inner(x), X[0])[1] == {"derivative"}
    with jd.use_backend("reference"):
        assert read(jd.ops.softmax, X) == (["no kernel of ours"], {"backend"})


@pytest.mark.extended
def test_the_reasons_on_a_gpu():
    on_gpu = jax.default_backend() == "gpu"
    require(on_gpu or modules.load("_cuda_emulated"), "a GPU or the emulator")

    def of_step(sizes=(8, 16, 8), loss="mse", optimizer=None, precision="default", **options):
        state = jax.eval_shape(
            lambda: jd.init_state(jd.mlp(KEY, sizes, **options), optimizer or jd.SGD(0.1))
        )
        with jax.default_matmul_precision(precision):
            return read(lambda state: jd.train_step(state, X, X, loss=loss), state)

    with jd.use_backend("native" if on_gpu else "cuda-emulated"):
        assert of_step() == (["fused narrow"], set())
        assert of_step(precision="highest")[1] == {"precision"}
        stored_small = jd.mlp(KEY, [8, 300, 8], dtype="float16", param_dtype="float16")
        assert read(jd.forward, stored_small, X)[1] == {"types"}
        assert of_step(optimizer=(None, jd.SGD(0.1)))[1] == {"optimizer"}
        assert of_step((8, 8200, 8), norm="layer")[1] == {"plan"}
        assert of_step((8, 300, 8), lambda y, t: (y * t).sum())[1] == {"update"}
