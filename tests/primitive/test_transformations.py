"""Every op through every JAX transformation, against the same transformation of its reference."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdense as jd

from ..subjects import SUBJECTS, every_subject, expected_kernels
from ..support import (
    KEY,
    assert_close,
    compiled_text,
    has_xla_product,
    kernels_in,
    normal,
    python,
    reference,
)


def scalar(f):
    return lambda *xs: sum(jnp.sin(leaf).sum() for leaf in jax.tree.leaves(f(*xs)))


def grad(f):
    return lambda *xs: jax.grad(scalar(f), tuple(range(len(xs))))(*xs)


def along_a_line(f, xs):
    return lambda t: f(*(x * (1 + t[0]) + t[1] * jnp.cos(x) for x in xs))


def stacked(x):
    return jnp.stack([x, 0.5 * jnp.flip(x), -x])


def vmap_over(f, xs, chosen, axis=0):
    arrays = [jnp.moveaxis(stacked(x), 0, axis) if i in chosen else x for i, x in enumerate(xs)]
    return jax.vmap(f, [axis if i in chosen else None for i in range(len(xs))])(*arrays)


def forward_mode(f, xs):
    tangents = [jnp.cos(x) for x in xs]
    jacobian = jax.jacfwd(along_a_line(f, xs))(jnp.zeros(2))
    return jax.jvp(f, xs, tuple(tangents)), jax.linearize(f, *xs)[1](*tangents), jacobian


def reverse_mode(f, xs):
    def sums(t):
        return jnp.stack(
            [scalar(along_a_line(f, xs))(t), jax.tree.leaves(along_a_line(f, xs)(t))[0].mean()]
        )

    return grad(jax.checkpoint(f))(*xs), jax.jacrev(sums)(jnp.zeros(2))


def second_order(f, xs):
    return jax.hessian(scalar(along_a_line(f, xs)))(jnp.zeros(2)), grad(grad(f))(*xs)


def batching(f, xs):
    last = len(xs) - 1
    subsets = {(0,), (last,), tuple(range(len(xs))), tuple(range(1, last + 1)) or (0,)}
    nested = vmap_over(lambda *inner: vmap_over(f, inner, {last}), xs, {0})
    return nested, [vmap_over(f, xs, chosen, -1) for chosen in sorted(subsets)]


def batched_gradients(f, xs):
    return vmap_over(grad(f), xs, {0}), grad(lambda *ys: vmap_over(f, ys, {len(xs) - 1}))(*xs)


def loop(f, xs):
    def scanned(first, *rest):
        return jax.lax.scan(
            lambda total, x: (total + scalar(f)(x, *rest), None), 0.0, stacked(first)
        )[0]

    # Not `grad`: its sine of so large a total would magnify that total's rounding.
    return jax.value_and_grad(scanned, range(len(xs)))(*xs)


TRANSFORMATIONS = [forward_mode, reverse_mode, second_order, batching, batched_gradients, loop]


def _cases():
    """Each day a subject takes one transformation. CI runs every pair of op and transformation, for
    which an op's variants, such as "conv-gemm", take turns. `make test-all` runs all the rest."""
    for i, subject in enumerate(SUBJECTS):
        op = subject.name.partition("-")[0]
        variants = [each for each in SUBJECTS if each.name.partition("-")[0] == op]
        daily = [-SUBJECTS.index(each) % len(TRANSFORMATIONS) for each in variants]
        for j, transformation in enumerate(TRANSFORMATIONS):
            if j == -i % len(TRANSFORMATIONS):
                marks = [pytest.mark.extended] * (transformation is second_order)
            elif j not in daily and subject is variants[j % len(variants)]:
                marks = [pytest.mark.extended]
            else:
                marks = [pytest.mark.slow]
            yield pytest.param(
                subject, transformation, id=f"{subject.name}-{transformation.__name__}", marks=marks
            )


@pytest.mark.parametrize(("subject", "transformation"), list(_cases()))
@pytest.mark.sampled(2, "extended")
def test_transformation(subject, transformation):
    def transformed(*xs):
        return transformation(subject.function, xs)

    arrays = subject.arrays(np.float32, rows=4)
    assert_close(jax.jit(transformed)(*arrays), reference(transformed, *arrays), 2e-4)


@pytest.mark.usefixtures("on_kernels")
@pytest.mark.extended
@every_subject
def test_shapes_export_and_debug_nans(subject):
    function, arrays = jax.jit(subject.function), subject.arrays(np.float32)
    with jax.debug_nans(True):
        results = function(*arrays)
    shapes = jax.tree.map(
        lambda a: (a.shape, a.dtype), (jax.eval_shape(function, *arrays), results)
    )
    assert shapes[0] == shapes[1]
    checks = [jax.export.DisabledSafetyCheck.custom_call(target) for target in jd.ffi_targets()]
    exported = jax.export.export(function, disabled_checks=checks)(*arrays)
    assert "jaxdense_" in exported.mlir_module()
    assert_close(exported.call(*arrays), results, 0.0)


@pytest.mark.usefixtures("on_kernels")
@every_subject
def test_vmap_and_checkpoint_stay_on_the_same_kernels(subject):
    def lowered(function):
        text = jax.jit(function).lower(*subject.arrays(np.float32)).as_text("hlo")
        return kernels_in(text), text.count(" while(")

    f = subject.function
    for chosen in ({0}, set(range(len(subject.shapes)))):
        assert lowered(lambda *xs, chosen=chosen: vmap_over(f, xs, chosen)) == lowered(f)
    both = jax.value_and_grad(scalar(jax.checkpoint(f)), range(len(subject.shapes)))
    assert expected_kernels(subject) <= set(lowered(both)[0])


@pytest.mark.usefixtures("on_kernels")
def test_the_gradient_of_a_narrow_network_stays_native():
    blocks = jd.mlp(KEY, [5, 6, 3], norm="layer")
    assert not has_xla_product(
        compiled_text(jax.grad(scalar(jax.jit(jd.forward))), blocks, normal(4, 5))
    )


def test_an_ensemble_shares_its_input_without_a_copy():
    hlo = compiled_text(jax.vmap(jd.ops.matmul, (None, 0)), normal(9, 5), normal(4, 5, 3))
    assert "[4,9,5]" not in hlo


def test_linear_ops_transpose():
    w, dy = normal(5, 3), normal(4, 3)
    (dx,) = jax.linear_transpose(lambda x: jd.ops.matmul(x, w), normal(4, 5))(dy)
    assert_close(dx, dy @ w.T)


def test_export_with_a_symbolic_batch():
    blocks, labels = jd.mlp(KEY, [5, 6, 3], norm="batch"), np.arange(7) % 3
    step = jax.jit(
        lambda x, y: jd.train_step(jd.init_state(blocks, jd.SGD(0.1)), x, y, loss="cross_entropy")[
            1
        ]
    )
    checks = [jax.export.DisabledSafetyCheck.custom_call(target) for target in jd.ffi_targets()]
    shapes = jax.export.symbolic_args_specs((normal(7, 5), labels.astype(np.int32)), ("b, _", "b"))
    exported = jax.export.export(step, disabled_checks=checks)(*shapes)
    assert_close(exported.call(normal(7, 5), labels), step(normal(7, 5), labels))


def test_debug_nans_stops_at_the_op():
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="jaxdense"):
        jax.jit(lambda x: jd.ops.rms_norm(x, eps=0))(np.zeros(3, np.float32))


@pytest.mark.extended
def test_the_persistent_cache_serves_a_second_process(tmp_path):
    program = """
import jax, jaxdense as jd, numpy as np
hits = []
jax.monitoring.register_event_listener(lambda event, **_: hits.append(event.endswith("cache_hits")))
print(jax.jit(jd.ops.softmax)(np.zeros(2, np.float32)), any(hits))
"""
    cache = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    assert [python("-c", program, **cache).stdout for _ in range(2)] == [
        "[0.5 0.5] False\n",
        "[0.5 0.5] True\n",
    ]
