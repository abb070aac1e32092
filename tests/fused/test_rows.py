"""The row-wise kernels: norms, softmax and losses."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import jaxdense as jd
from jaxdense._kernels import loss as loss_kernels
from jaxdense._kernels.fused import row_plans, rows
from jaxdense._kernels.fused.row_layout import RowProblem
from jaxdense._kernels.normalize import Normalize
from jaxdense._primitive import modules

from ..support import (
    as_on_a_gpu,
    assert_close,
    assert_same,
    compiled_text,
    kernels_in,
    normal,
    reference,
)
from .support import A100, H100, RTX_5090, TYPES, both_passes, emulated_if, fused


@pytest.fixture(autouse=True)
def _at_any_size(monkeypatch):
    monkeypatch.setattr(rows, "LEAST_ELEMENTS", 0)


def _hidden_layer(x, bias, norm_w, norm_b):
    op = Normalize("layer", 1e-6, "silu", dropout=0.25, stream=3)
    return op(x=x, bias=bias, norm_w=norm_w, norm_b=norm_b, seed=np.uint32([5, 6]))["y"]


def _loss(kind, has_labels=False, **options):
    def loss(outputs):
        place = jnp.arange(outputs.size).reshape(outputs.shape)
        labels = jnp.arange(len(outputs)) * 2731 % outputs.shape[-1]
        targets = labels if has_labels else (place % 5 / 8).astype(outputs.dtype)
        weights = jnp.arange(len(outputs)) % 3 if options else None
        # The factor keeps the gradient of a mean over features within float16's normal range.
        losses = jd.loss(outputs, targets, kind, weights=weights, reduction="none", **options)
        return losses * (1 if kind == "cross_entropy" else 64)

    return loss


# Each has so many matrices, and then so many vectors.
OPS = {
    "rms_norm": (jd.ops.rms_norm, 1, 0),
    "layer_norm": (jd.ops.layer_norm, 1, 2),
    "add_rms_norm": (jd.ops.add_rms_norm, 2, 1),
    "add_layer_norm": (jd.ops.add_layer_norm, 2, 2),
    "hidden_layer": (_hidden_layer, 1, 3),
    "softmax": (jd.ops.softmax, 1, 0),
    "log_softmax": (jd.ops.log_softmax, 1, 0),
    "cross_entropy": (_loss("cross_entropy", True), 1, 0),
    "smoothed": (_loss("cross_entropy", True, label_smoothing=0.25), 1, 0),
    "soft_targets": (_loss("cross_entropy"), 1, 0),
    "binary": (_loss("binary_cross_entropy", label_smoothing=0.25), 1, 0),
    "mse": (_loss("mse"), 1, 0),
}


def problem(name, shape, *types):
    function, matrices, vectors = OPS[name]
    arguments = [
        normal(*shape, seed=i, dtype=jnp.dtype(dtype))
        for i, dtype in zip(range(matrices), itertools.cycle(types))
    ] + [normal(shape[-1], seed=5 + i) for i in range(vectors)]
    results = jax.eval_shape(function, *arguments)
    cotangents = jax.tree.map(lambda s: normal(*s.shape, seed=9, dtype=s.dtype), results)
    return both_passes(function), arguments, cotangents


def check(run, *args, dtype):
    actual, kernels = fused(run, *args)
    assert all(kernel.startswith("rows_") for kernel in kernels)
    assert_close(actual, reference(run, *args), dtype)
    return actual


def test_a_residual_norm_with_unaligned_rows():
    check(*problem("add_layer_norm", (70, 43), "bfloat16"), dtype="bfloat16")


def test_cross_entropy_makes_no_wide_copy_of_narrow_logits():
    run, *args = problem("cross_entropy", (5, 1001), "bfloat16")
    check(run, *args, dtype="bfloat16")
    assert "f32[5,1001]" not in compiled_text(run, *args)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        emulated_if(i % 3 == j, name, dtype)
        for i, name in enumerate(OPS)
        for j, dtype in enumerate(TYPES)
    ],
)
def test_each_op(name, dtype):
    check(*problem(name, (37, 96 + len(name)), dtype), dtype=dtype)


@pytest.mark.extended
def test_a_residual_in_another_type():
    check(*problem("add_rms_norm", (21, 130), "bfloat16", "float32"), dtype="bfloat16")


def save_for_backward(monkeypatch, saved):
    """What a cross-entropy over float32 keeps, at any size."""
    monkeypatch.setattr(loss_kernels, "expects_gpu", lambda: False)
    monkeypatch.setattr(loss_kernels, "_SCALED_ELEMENTS", 1 << 40 if saved == "gradient" else 0)
    monkeypatch.setattr(loss_kernels, "_CACHED_BYTES", 1 << 40 if saved == "statistics" else 0)
    monkeypatch.setattr(loss_kernels, "_SHORT_COLUMNS", 0)


def arrange(monkeypatch, knobs, **changes):
    """The `knobs` are `arranged`'s arguments, from `slots` on. The `changes` are the problem's."""
    few = H100._replace(clusters=(1,) * 8, shared_bytes=99 << 10)  # so that teams take many rows
    monkeypatch.setattr(
        row_plans, "plan_rows", lambda _, p: row_plans.arranged(few, p._replace(**changes), *knobs)
    )


@pytest.mark.parametrize(
    ("name", "shape", "knobs"),
    [
        emulated_if(True, "add_layer_norm", (301, 7), (2, 64, 1, 3, True, 1)),
        emulated_if(True, "add_layer_norm", (45, 1027), (2, 192, 1, 2, True, 1)),
        emulated_if(True, "layer_norm", (29, 3001), (2, 0, 4, 2, True, 1)),
        emulated_if(True, "log_softmax", (150, 523), (12, 32, 1, 0, False, 1)),
        emulated_if(True, "rms_norm", (150, 523), (12, 32, 1, 0, False, 1)),
        emulated_if(True, "add_layer_norm", (45, 1027), (2, 0, 1, 1, True, 1)),
        emulated_if(True, "add_rms_norm", (29, 3001), (2, 0, 4, 1, True, 1, True)),
        emulated_if(True, "add_layer_norm", (21, 1027), (2, 96, 1, 2, True, 1, True)),
        emulated_if(True, "layer_norm", (29, 3001), (2, 0, 4, 2, True, 1, True)),
        # A cluster's blocks take strips, with teams of one warp or of several.
        emulated_if(True, "layer_norm", (29, 3001), (3, 256, 4, 3, True, 1)),
        emulated_if(True, "add_layer_norm", (21, 2050), (2, 256, 3, 2, True, 1)),
        emulated_if(True, "hidden_layer", (19, 1024), (1, 128, 2, 2, True, 1)),
        # Some teams take rows in turn, and the others share few rows or none.
        emulated_if(True, "layer_norm", (47, 1027), (2, 96, 1, 2, True, 3, True)),
        emulated_if(True, "layer_norm", (13, 1027), (2, 96, 1, 2, True, 3, True)),
        emulated_if(True, "softmax", (3, 9001), (12, 0, 3, 1, False, 0)),
        emulated_if(True, "smoothed", (3, 3072), (1, 64, 1, 1, False, 0)),
        # NVRTC 13.0 has given this one's gradient wrong addresses.
        emulated_if(False, "cross_entropy", (8010, 4854), (10, 128, 1, 1, False, 0)),
    ],
)
def test_each_arrangement(monkeypatch, name, shape, knobs):
    arrange(monkeypatch, knobs)
    save_for_backward(monkeypatch, "nothing")
    check(*problem(name, shape, "float16"), dtype="float16")


@pytest.mark.parametrize(
    ("shape", "knobs"),
    [
        emulated_if(True, (27, 1001), (2, 256, 1, 2, True, 1, False, 1)),
        emulated_if(True, (37, 1001), (2, 128, 2, 3, True, 1, False, 2)),
    ],
)
@pytest.mark.parametrize("is_small", [False, True])
def test_a_norm_whose_last_turn_has_few_rows(monkeypatch, shape, knobs, is_small):
    """On small inputs those rows are spread over the blocks, and each is kept in registers."""
    monkeypatch.setattr(RowProblem, "is_small", is_small)
    arrange(monkeypatch, knobs)
    plan = row_plans.plan_rows(H100, RowProblem(*shape, 1, 8, 4, 1, 2, is_backward=True))
    assert plan.spreads == plan.keeps_row == is_small
    check(*problem("layer_norm", shape, "bfloat16"), dtype="bfloat16")


@pytest.mark.parametrize(
    ("name", "shape", "types"),
    [
        ("layer_norm", (45, 523), ["bfloat16"]),
        emulated_if(True, "layer_norm", (131, 1026), ["float16"]),
        emulated_if(True, "add_layer_norm", (2, 1025), ["float32"]),
        emulated_if(True, "add_rms_norm", (70, 1000), ["float32"]),
        emulated_if(True, "add_rms_norm", (21, 1027), ["bfloat16", "float32"]),
        emulated_if(False, "layer_norm", (522, 8657), ["float16"]),
        emulated_if(False, "add_rms_norm", (16, 65536), ["bfloat16"]),
    ],
)
def test_few_wide_rows_have_no_parts_to_add(name, shape, types):
    run, *args = problem(name, shape, *types)
    actual, kernels = fused(run, *args)
    assert sorted(kernels) == ["rows_normalize", "rows_normalize_backward"]  # and no totals
    assert_close(actual, reference(run, *args), types[0])


@pytest.mark.extended
def test_column_blocks_keep_their_digits_and_their_columns():
    x, dy = np.float32(1000 + normal(7, 1001) / 100), normal(7, 1001, seed=1)
    x[-1] = 2.0**100  # whose distance from 0 would overflow, once it is normalized
    dy[3, 0] = dy[4, -1] = np.nan  # each shares a vector with another row
    run = both_passes(functools.partial(jd.ops.layer_norm, eps=1e-30))
    (_, (_, dscale, dbias)), kernels = fused(run, [x, *np.ones((2, 1001), np.float32)], dy)
    assert "rows_totals" not in kernels
    wide = x.astype(np.float64)
    y = (wide - wide.mean(-1, keepdims=True)) / np.sqrt(wide.var(-1, keepdims=True) + 1e-30)
    assert_close([dscale[1:-1], dbias[1:-1]], [(dy * y).sum(0)[1:-1], dy.sum(0)[1:-1]])
    assert np.isnan([dscale[0], dscale[-1], dbias[0], dbias[-1]]).all()


@pytest.mark.extended
@pytest.mark.parametrize("name", ["layer_norm", "add_rms_norm"])
def test_column_blocks_after_a_forward_pass_on_the_general_kernel(monkeypatch, name):
    monkeypatch.setattr(Normalize, "generated", lambda *_, **__: None)
    run, (x, *rest), cotangents = problem(name, (20, 523), "float32")
    args = [x + 3, *rest], cotangents
    kernels = kernels_in(compiled_text(run, *args))
    assert sorted(kernels) == ["fused_rows_normalize_backward", "normalize"]
    assert_close(jax.jit(run)(*args), reference(run, *args))


@pytest.mark.extended
def test_a_second_derivative_passes_through_no_scalings():
    _, (x, scale, bias), dy = problem("layer_norm", (20, 523), "float32")

    def size_of_gradient(x, scale):
        dscale = jax.grad(lambda scale: (jd.ops.layer_norm(x, scale, bias) * dy).sum())(scale)
        return jnp.square(dscale).sum()

    check(jax.value_and_grad(size_of_gradient), x, scale, dtype="float32")


@pytest.mark.extended
@pytest.mark.parametrize("how", ["checkpoint", "scan", "members", "cotangents"])
def test_scalings_under_a_transformation(how):
    _, (x, *vectors), dy = problem("layer_norm", (2, 6, 516), "float32")
    norm = jd.ops.layer_norm

    def scanned(x, *vectors):
        return jax.lax.scan(lambda x, _: (norm(x, *vectors), None), x, length=2)[0]

    def for_each_cotangent(arguments, dy):
        return jax.vmap(jax.vjp(norm, *arguments)[1])(jnp.stack([dy, dy[::-1]]))

    run = {
        "checkpoint": both_passes(jax.checkpoint(norm)),
        "scan": both_passes(scanned),
        "members": both_passes(jax.vmap(norm, (0, None, None))),
        "cotangents": for_each_cotangent,
    }[how]
    check(run, [x, *vectors], dy, dtype="float32")


@pytest.mark.parametrize(("shape", "argnums"), [((64, 1024), 0), ((4096, 1024), (0, 1))])
def test_a_norms_gradient_needs_its_forward_pass_only_for_column_blocks(shape, argnums):
    gradient = jax.grad(lambda x, scale: jd.ops.rms_norm(x, scale).sum(), argnums)
    args = (jax.ShapeDtypeStruct(each, "float32") for each in (shape, shape[1:]))
    kernels = kernels_in(compiled_text(gradient, *args))
    assert "fused_rows_normalize_backward" in kernels
    assert "fused_rows_normalize" not in kernels


def cut_into_strips(monkeypatch, knobs, shared_bytes=99 << 10):
    """The `knobs` are `in_strips`'s arguments, from `slots` on. Returns the plans that it made."""
    few = H100._replace(multiprocessors=7, shared_bytes=shared_bytes)
    made, own_choice = [], row_plans.plan_rows

    def choose(device, problem):
        if problem.activates and problem.is_backward:
            return own_choice(device, problem)
        made.append(row_plans.in_strips(few, problem, *knobs))
        return made[-1]

    monkeypatch.setattr(row_plans, "plan_rows", choose)
    return made


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "knobs", "shared_bytes", "stages"),
    [
        emulated_if(True, "layer_norm", (29, 4001), "bfloat16", (3, 32, 8), 99 << 10, {3, 4}),
        emulated_if(True, "layer_norm", (3, 4001), "float16", (3, 32, 8), 56 << 10, {2, 4}),
        emulated_if(True, "hidden_layer", (13, 3002), "float32", (4, 64, 2), 99 << 10, {4}),
        emulated_if(True, "add_rms_norm", (7, 9000), "float16", (2, 96, 1), 99 << 10, {4}),
        emulated_if(True, "add_rms_norm", (11, 2048), "float32", (3, 64, 2), 99 << 10, {4}),
        # These sort their rows.
        emulated_if(True, "add_layer_norm", (19, 3071), "float16", (4, 64, 1), 40 << 10, {3, 4}),
        emulated_if(True, "rms_norm", (10, 4099), "float32", (3, 64, 1), 99 << 10, {4}),
    ],
)
def test_a_norm_in_strips(monkeypatch, name, shape, dtype, knobs, shared_bytes, stages):
    plans = cut_into_strips(monkeypatch, knobs, shared_bytes)
    check(*problem(name, shape, dtype), dtype=dtype)
    assert {plan.stages for plan in plans} == stages


@pytest.mark.extended
def test_strips_get_new_mail_in_each_call_and_for_each_member(monkeypatch):
    plans = cut_into_strips(monkeypatch, (3, 32, 4))

    def twice(x, scales):
        def step(x, scale):
            return jax.vmap(jd.ops.rms_norm)(x, scale) + 1, None

        return jax.lax.scan(step, x, scales)[0]

    args = [normal(2, 8, 1001), normal(3, 2, 1001, seed=1)], normal(2, 8, 1001, seed=2)
    check(both_passes(twice), *args, dtype="float32")
    assert {(plan.problem.groups, plan.strips) for plan in plans} == {(2, 3)}


@pytest.mark.extended
def test_only_the_input_gradient_of_a_wide_activated_norm():
    """The forward pass takes strips. This backward pass has no column sums, and still may not."""
    _, (x, *vectors), dy = problem("hidden_layer", (3, 70_001), "float16")
    check(both_passes(lambda x: _hidden_layer(x, *vectors)), [x], dy, dtype="float16")


@pytest.mark.extended
def test_no_nan_looks_like_empty_mail(monkeypatch):
    cut_into_strips(monkeypatch, (3, 32, 4))
    run, (x, *vectors), dy = problem("layer_norm", (6, 1001), "float32")
    x[2, 500] = np.int32(-1).view(np.float32)
    (y, (dx, *_)), _ = fused(run, [x, *vectors], dy)
    expected, (expected_dx, *_) = reference(run, [x, *vectors], dy)
    assert np.isnan([y[2], dx[2]]).all()
    assert_close(np.delete([y, dx], 2, 1), np.delete([expected, expected_dx], 2, 1))


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "width", "knobs"),
    [
        emulated_if(True, "add_layer_norm", (301, 7), "bfloat16", 1, (4, 64, 1, 2, True, 1)),
        emulated_if(True, "hidden_layer", (77, 131), "float32", 1, (9, 128, 1, 2, True, 1)),
        emulated_if(True, "log_softmax", (33, 47), "float16", 1, (12, 128, 1, 1, False, 0)),
        emulated_if(True, "soft_targets", (70, 10), "bfloat16", 1, (12, 64, 1, 1, False, 0)),
        # An odd row shares a pair with its neighbour, at its start or at its end.
        emulated_if(True, "add_layer_norm", (301, 7), "float16", 2, (2, 64, 1, 2, True, 1)),
        emulated_if(True, "layer_norm", (301, 103), "bfloat16", 2, (7, 128, 1, 3, True, 1)),
        emulated_if(True, "hidden_layer", (301, 33), "float16", 2, (9, 64, 1, 2, True, 1)),
        emulated_if(True, "add_rms_norm", (51, 251), "bfloat16", 2, (4, 256, 1, 2, True, 1)),
        emulated_if(True, "layer_norm", (301, 50), "float16", 2, (7, 128, 1, 2, True, 1)),
        emulated_if(True, "log_softmax", (33, 47), "float16", 2, (6, 128, 1, 1, False, 0)),
        emulated_if(True, "smoothed", (71, 85), "bfloat16", 2, (20, 64, 1, 1, False, 0)),
    ],
)
def test_short_rows_in_sheets(monkeypatch, name, shape, dtype, width, knobs):
    arrange(monkeypatch, knobs, width=width)
    save_for_backward(monkeypatch, "nothing")
    check(*problem(name, shape, dtype), dtype=dtype)


@pytest.mark.parametrize(
    ("kind", "targets", "shape", "dtype"),
    [
        emulated_if(True, "cross_entropy", "labels", (1500, 3), "bfloat16"),
        emulated_if(True, "cross_entropy", "labels", (2100, 2), "float16"),
        emulated_if(True, "cross_entropy", "labels", (131, 32), "float32"),
        emulated_if(True, "cross_entropy", "labels", (71, 85), "float16"),
        emulated_if(True, "cross_entropy", "labels", (3, 9001), "bfloat16"),
        emulated_if(True, "cross_entropy", "float32", (301, 10), "bfloat16"),
        emulated_if(True, "cross_entropy", "float32", (5, 1301), "float32"),
        emulated_if(True, "huber", "float32", (701, 3), "float32"),
    ],
)
@pytest.mark.parametrize("is_weighted", [False, True])
def test_a_total_loss_and_its_gradient(monkeypatch, kind, targets, shape, dtype, is_weighted):
    """The gradient's vectors and blocks take no notice of where rows end."""
    save_for_backward(monkeypatch, "statistics")
    numbers = np.arange(shape[0])
    given = numbers * 2731 % shape[1] if targets == "labels" else abs(normal(*shape, seed=1))
    options = {"weights": numbers % 3} if is_weighted else {}
    options |= {"label_smoothing": 0.25} if is_weighted and kind == "cross_entropy" else {}
    run = both_passes(lambda z: jd.loss(z, given, kind, reduction="sum", **options))
    args = [normal(*shape, dtype=jnp.dtype(dtype))], np.float32(-3)
    actual, kernels = fused(run, *args)
    assert sorted(kernels) == ["rows_loss", "rows_loss_backward"]
    expected = reference(run, *args)
    assert_close(actual[0], expected[0])
    assert_close(actual[1], expected[1], dtype)


def total_entropy(z):
    return jd.loss(z, jnp.arange(len(z)) * 2731 % z.shape[-1], "cross_entropy", reduction="sum")


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((71, 85), "bfloat16"),
        emulated_if(True, (131, 34), "bfloat16"),
        emulated_if(True, (301, 7), "float32"),
        emulated_if(True, (3, 20_001), "float32"),
    ],
)
def test_one_pass_gives_an_objective_and_its_gradient(shape, dtype):
    run, z = jax.value_and_grad(total_entropy), normal(*shape, dtype=jnp.dtype(dtype))
    actual, kernels = fused(run, z)
    assert kernels == ["rows_loss"]
    expected = reference(run, z)
    assert_close(actual[0], expected[0])
    assert_close(actual[1], expected[1], dtype)


def test_the_scaled_gradient_alone_of_wide_logits_takes_one_pass():
    gradient = jax.grad(lambda z: 128 * total_entropy(z))
    z = jax.ShapeDtypeStruct((1024, 50257), "bfloat16")
    assert kernels_in(compiled_text(gradient, z)) == ["fused_rows_loss"]


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_no_small_gradient_is_left_for_xla_to_scale(reduction):
    run = both_passes(lambda z: jd.loss(z, np.arange(31), "cross_entropy", reduction=reduction))
    z = jax.ShapeDtypeStruct((31, 1001), "float32")
    cotangent = jax.ShapeDtypeStruct((31,) * (reduction == "none"), "float32")
    kernels = kernels_in(compiled_text(run, [z], cotangent))
    assert sorted(kernels) == ["fused_rows_loss", "fused_rows_loss_backward"]


@pytest.mark.parametrize(
    ("name", "saved"),
    [
        emulated_if(True, "log_softmax", "nothing"),
        emulated_if(True, "smoothed", "nothing"),
        emulated_if(True, "smoothed", "statistics"),
        emulated_if(True, "smoothed", "gradient"),
    ],
)
def test_values_that_are_not_finite_stay_in_their_rows(monkeypatch, name, saved):
    save_for_backward(monkeypatch, saved)
    run, (x,), cotangents = problem(name, (9, 21), "float32")
    x[2, 0], x[3, -1], x[4, 1:], x[6] = np.nan, np.nan, -np.inf, np.nan  # row 6 has weight 0
    actual, expected = fused(run, [x], cotangents)[0], reference(run, [x], cotangents)
    finite_rows = [0, 1, 5, 7, 8] + [6] * (name == "smoothed")
    assert_close(*jax.tree.map(lambda a: a[finite_rows], (actual, expected)))
    assert np.isnan(actual[0][2]).all()
    assert np.isnan(actual[1][0][2]).all()


@pytest.mark.parametrize(
    "knobs",
    [
        emulated_if(True, None),  # the shape's own plan
        emulated_if(True, (32, 64, 1, 1, False, 0)),  # teams share a warp
        emulated_if(True, (4, 192, 1, 1, False, 0)),  # or a block
        emulated_if(True, (2, 0, 4, 2, True, 1)),
        emulated_if(True, (2, 256, 2, 2, True, 1)),  # a cluster's strips
        emulated_if(True, (3, 32, 4)),  # strips with mail
        emulated_if(True, (2, 64, 4)),
    ],
)
def test_a_large_mean_costs_a_norm_no_digits(monkeypatch, knobs):
    """Only some rows need their second measurement, beside others that must not notice it."""
    if knobs:
        (cut_into_strips if len(knobs) == 3 else arrange)(monkeypatch, knobs)
    means = np.array([1000, 0, 0.009, 0.011, -0.1, 0, 1e20])[:, None]
    x = np.float32(means + normal(7, 1001) / 100)
    wide = x.astype(np.float64)
    expected = (wide - wide.mean(-1, keepdims=True)) / np.sqrt(wide.var(-1, keepdims=True) + 1e-6)
    dy = 1 + normal(7, 1001, seed=1)
    y, (dx,) = fused(both_passes(jd.ops.layer_norm), [x], dy)[0]
    assert_close(y, expected)
    centred = dy - dy.mean(-1, keepdims=True) - expected * (dy * expected).mean(-1, keepdims=True)
    assert_close(dx, centred / np.sqrt(wide.var(-1, keepdims=True) + 1e-6))


@pytest.mark.parametrize(
    ("targets", "smoothing", "knobs"),
    [
        emulated_if(True, "labels", 0, None),  # the shape's own plan
        emulated_if(True, "labels", 0, (3, 0, 2, 0, False, 0)),
        emulated_if(True, "labels", 0, (3, 0, 2, 1, False, 0)),
        emulated_if(True, "labels", 0.25, (12, 64, 1, 0, False, 0)),
        emulated_if(True, "one_hot", 0, (3, 0, 2, 0, False, 0)),
    ],
)
@pytest.mark.parametrize("saved", ["nothing", "statistics"])
def test_cross_entropy_keeps_its_digits(monkeypatch, targets, smoothing, knobs, saved):
    if knobs:
        arrange(monkeypatch, knobs)
    z, labels = normal(8, 1001), np.array([0, 1000, 500, 3, 1000, 0, 777, 5])
    z[[0, 1, 2, 3], labels[:4]] = 30  # tiny losses,
    z[3, 900] = 30  # unless another output is as large
    z[4], z[5] = np.linspace(-500, 500, 1001), np.linspace(-90, 200, 1001)  # ever new maxima
    z[6, :700] = -1e9 if smoothing else -np.inf  # masked classes come first
    z[7] -= 1e4
    hot = np.eye(1001, dtype=np.float32)[labels]

    def loss(z):
        given = labels if targets == "labels" else hot
        return jd.loss(z, given, "cross_entropy", label_smoothing=smoothing, reduction="none")

    save_for_backward(monkeypatch, saved)
    losses, (gradient,) = fused(both_passes(loss), [z], np.ones(8, np.float32))[0]
    shifted = z - z.max(-1, keepdims=True).astype(np.float64)
    excess = np.sort(np.exp(shifted))[:, :-1].sum(-1, keepdims=True)
    smooth = (1 - smoothing) * hot + smoothing / 1001
    terms = smooth * (np.log1p(excess) - np.where(smooth > 0, shifted, 0))
    np.testing.assert_allclose(losses, terms.sum(-1), 2e-5)
    slopes = (np.exp(shifted) - smooth - smooth * excess) / (1 + excess)
    np.testing.assert_allclose(gradient, slopes, 2e-5, 1e-9 if smoothing else 1e-37)


@pytest.mark.parametrize(
    "knobs",
    [
        emulated_if(True, (3, 128, 1, 0, False, 0)),  # a row that is read only once
        emulated_if(True, (3, 0, 2, 0, False, 0)),
        emulated_if(True, (3, 0, 2, 1, False, 0)),  # a cluster's warps have their own maxima
    ],
)
def test_a_softmax_without_a_common_maximum_keeps_its_digits(monkeypatch, knobs):
    arrange(monkeypatch, knobs)
    z = normal(6, 1001)
    z[0, 900], z[1, [3, 500]] = 30, 30  # one output has almost all of the probability, or two have
    z[2] = np.linspace(-500, 500, 1001)  # ever new maxima
    z[3, :700], z[4], z[5] = -np.inf, np.finfo(np.float32).min, -np.inf  # masks
    actual = fused(jd.ops.log_softmax, z)[0]
    shifted = z[:5] - z[:5].max(-1, keepdims=True).astype(np.float64)
    excess = np.sort(np.exp(shifted))[:, :-1].sum(-1, keepdims=True)
    np.testing.assert_allclose(actual[:5], shifted - np.log1p(excess), 2e-5)
    assert np.isnan(actual[5]).all()


@pytest.mark.extended
@pytest.mark.parametrize("columns", [101, 1001])
def test_the_gradient_of_a_confident_log_softmax_keeps_its_digits(columns):
    z, labels = normal(3, columns), [0, 50, columns - 1]
    z[range(3), labels] = 25
    hot = np.eye(columns, dtype=np.float32)[labels]
    _, (gradient,) = fused(both_passes(jd.ops.log_softmax), [z], hot)[0]
    others = np.exp(z.astype(np.float64) - 25) * (1 - hot)
    excess = others.sum(-1, keepdims=True)
    np.testing.assert_allclose(gradient, (hot * excess - others) / (1 + excess), 2e-5)


@pytest.mark.extended
def test_members_with_their_own_scale():
    _, (x, scale, bias), _ = problem("layer_norm", (12, 21), "float32")
    run = both_passes(jax.vmap(jd.ops.layer_norm, (None, 0, None)))
    check(run, [x, np.stack([scale, -bias, 2 * scale]), bias], normal(3, 12, 21), dtype="float32")


@pytest.mark.extended
def test_members_whose_scales_start_unaligned_in_a_clusters_strips(monkeypatch):
    arrange(monkeypatch, (2, 128, 2, 2, True, 1))
    arguments = [normal(3, 8, 501), normal(3, 501, seed=1), normal(3, 501, seed=2)]
    run = both_passes(jax.vmap(jd.ops.layer_norm))
    check(run, arguments, normal(3, 8, 501, seed=3), dtype="float32")


@pytest.mark.extended
def test_members_with_their_own_total(monkeypatch):
    save_for_backward(monkeypatch, "statistics")
    run = both_passes(jax.vmap(lambda z: jd.loss(z, np.arange(12), "cross_entropy")))
    check(run, [normal(3, 12, 21)], normal(3), dtype="float32")


@pytest.mark.extended
@pytest.mark.parametrize("name", ["hidden_layer", "add_layer_norm", "smoothed"])
def test_each_device_takes_its_own_rows(monkeypatch, name):
    if jax.device_count() == 1:
        pytest.skip("needs several devices")
    save_for_backward(monkeypatch, "statistics")
    run, arguments, cotangents = problem(name, (48, 53), "float32")
    mesh = jax.sharding.Mesh(jax.devices(), "batch")
    by_rows = NamedSharding(mesh, PartitionSpec("batch"))
    matrices = slice(OPS[name][1])
    arguments[matrices], cotangents = jax.device_put((arguments[matrices], cotangents), by_rows)
    check(run, arguments, cotangents, dtype="float32")
    assert "all-gather" not in compiled_text(run, arguments, cotangents)


def kind_of(plan):
    """What chooses among the kernels' branches."""
    members = plan.team * plan.cluster
    scope = "lanes" if members <= 32 else "cluster" if plan.cluster > 1 else "warps"
    scope += " in strips" * (plan.all_strips > 1) + " with mail" * (plan.strips > 1)
    scope += " sharing columns" * plan.shares_columns
    scope += " keeping rows" * plan.keeps_row + " spread" * plan.spreads
    scope += " beside column blocks" * bool(plan.beside)
    ends = {1: "sheets", 2: "pairs"}.get(
        plan.problem.width, "sorted" if plan.sorts_rows else "masks"
    )
    return scope, plan.stages, plan.holds_columns, ends, plan.problem.period > 1, not plan.measuring


def drawn_shapes(count, elements):
    rng = np.random.default_rng(0)
    for i in range(count):
        columns = round(2 ** rng.uniform(1, 22))
        yield max(2, elements // columns), columns | 1 if i % 2 else -(-columns // 8) * 8


def drawn_problems(elements):
    """With the problem of each kind of kernel in `softmax`, `add_layer_norm` and a loss."""
    for i, shape in enumerate(drawn_shapes(600, elements)):
        size = jnp.dtype(dtype := TYPES[i % 3]).itemsize
        base = functools.partial(RowProblem, *shape, 1, 16 // size)
        yield ("softmax", shape, dtype), [base(size), base(2 * size)]
        saves = row_plans.suits_column_blocks(*shape, size)
        norms = [base(2 * size, 2), base(3 * size, 1, 2, is_backward=True, has_scalings=saves)]
        yield ("add_layer_norm", shape, dtype), norms
        losses = [base(size, is_loss=True, only_reads=only_reads) for only_reads in (True, False)]
        yield ("cross_entropy", shape, dtype), losses


@pytest.mark.parametrize("device", [H100, A100, RTX_5090], ids=["H100", "A100", "RTX 5090"])
def test_every_plan_fits_its_device(device):
    largest_cluster = max(filter(device.clusters_of, (1, 8, 16)))
    for _, problems in itertools.islice(drawn_problems(1 << 24), 300):
        for each in problems:
            whole = row_plans.plan_rows(device, each)
            assert not whole.measuring or each.columns > 8192 * largest_cluster
            for plan in filter(None, (whole, whole.measuring)):
                assert plan.launch.shared_bytes <= device.shared_bytes
                assert plan.launch.blocks_at_once
                assert device.clusters_of(plan.launch.cluster)
                members = plan.team * plan.cluster * plan.strips
                assert plan.team <= 32 or plan.teams < 16  # a block's barriers
                assert plan.slots * members * plan.problem.width >= each.columns
                assert plan.strips == 1 or plan.launch.blocks <= device.multiprocessors
                assert plan.teams == 1 or not plan.sorts_rows


@pytest.mark.parametrize("columns", [150_001, 200_001, 220_723, 255_001, 262_144])
@pytest.mark.parametrize("size", [2, 4])
def test_an_h100_holds_the_widest_rows_on_chip(columns, size):
    for inputs, operands, sums in [(1, 2, 0), (2, 2, 0), (2, 1, 1), (3, 1, 2)]:
        each = RowProblem(300, columns, 1, 16 // size, size * inputs, operands, sums)
        plan = row_plans.plan_rows(H100, each)
        assert plan.stages
        assert not plan.measuring


def test_few_wide_rows_give_few_parts():
    """Each part of the scales' gradients is as large as four rows of 16 bits."""
    each = RowProblem(522, 8657, 1, 8, 4, 1, 2, is_backward=True)
    plan = row_plans.plan_rows(H100, each)
    assert plan.all_strips == plan.cluster > 1
    assert plan.parts <= H100.multiprocessors // 4
    assert row_plans.plan_rows(H100, each._replace(has_scalings=True)).parts == 1


@pytest.mark.parametrize(("columns", "threads"), [(156_781, 640), (600_001, 512), (2_000_001, 512)])
def test_a_loss_with_one_block_on_each_multiprocessor_stays_so_at_any_width(columns, threads):
    plan = row_plans.plan_rows(
        H100, RowProblem(29, columns, 1, 8, 2, is_loss=True, only_reads=True)
    )
    assert (plan.cluster, plan.stages, plan.threads) == (4, 0, threads)


def test_the_strips_of_all_members_run_at_once():
    for groups, has_strips in [(1, True), (3, True), (40, False)]:
        plan = row_plans.plan_rows(H100, RowProblem(64, 200_001, groups, 8, 4, 1, 2))
        assert (plan.strips > 1) == has_strips
        assert not has_strips or groups * plan.launch.blocks <= H100.multiprocessors


def test_a_norm_asks_for_as_many_rows_at_once_as_the_memory_keeps_busy():
    def rows_at_once(device):
        plan = row_plans.plan_rows(device, RowProblem(8862, 7229, 1, 8, 4, 1, 2))
        clusters = min(plan.clusters, plan.blocks_at_once * device.clusters_of(plan.cluster))
        return clusters * plan.teams

    assert 100 < rows_at_once(H100) <= 132  # twice as many would fit
    assert rows_at_once(H100._replace(bandwidth=2 * H100.bandwidth)) > 180


@pytest.mark.hardware
def test_the_memory_speed_is_read_in_bytes_per_microsecond():
    *_, peak = modules.cuda.device_sizes(0)
    assert 1e5 < peak < 3e7  # 100 GB/s to 30 TB/s


@pytest.mark.extended
def test_a_norm_that_outgrows_the_gpu_stays_on_our_kernels():
    columns = 4_000_001 if jax.default_backend() == "gpu" else 400_001
    run, *args = problem("layer_norm", (2, columns), "float32")
    with as_on_a_gpu():
        actual, kernels = fused(run, *args)
    assert kernels.count("rows_normalize_backward") == 2
    assert_close(actual, reference(run, *args))


@pytest.mark.parametrize(
    ("name", "shape", "dtype"),
    [
        emulated_if(True, "add_layer_norm", (19, 4501), "bfloat16"),
        emulated_if(True, "hidden_layer", (9, 2302), "float32"),
        emulated_if(True, "add_rms_norm", (5, 8200), "float16"),  # whose sums have a single part
    ],
)
def test_a_norm_in_two_launches(monkeypatch, name, shape, dtype):
    few = H100._replace(multiprocessors=1)  # so that teams take several rows
    monkeypatch.setattr(row_plans, "plan_rows", lambda _, p: row_plans.in_two_launches(few, p))
    check(*problem(name, shape, dtype), dtype=dtype)


@pytest.mark.parametrize("device", [H100, A100, RTX_5090], ids=["H100", "A100", "RTX 5090"])
def test_every_sheet_starts_on_a_vector_and_fits_its_device(device):
    sheets = 0
    kinds = itertools.product((1 << 12, 1 << 20), (2, 4), (1, 2, 3), [(0, 0), (2, 0), (3, 3)])
    for columns, (count, size, inputs, vectors) in itertools.product(range(1, 600), kinds):
        each = RowProblem(count, columns, 1, 16 // size, size * inputs, *vectors)
        if plan := row_plans._in_sheets(device, each):
            sheets += 1
            assert plan.teams * columns * size % 16 == 0
            assert plan.slots * plan.team * plan.problem.width >= columns
            assert plan.launch.shared_bytes <= device.shared_bytes
    assert sheets > 1000


def cases_of_every_kind():
    """Small where possible. Some of a norm's plans are chosen only for large inputs."""
    cases = {}
    for case, problems in itertools.chain(drawn_problems(1 << 21), drawn_problems(1 << 24)):
        for position, each in enumerate(problems):
            cases.setdefault((case[0], position, kind_of(row_plans.plan_rows(H100, each))), case)
    return list(dict.fromkeys(cases.values()))


@pytest.mark.hardware
@pytest.mark.parametrize("part", range(12))
def test_every_kind_of_plan_repeats_to_the_bit(monkeypatch, part):
    save_for_backward(monkeypatch, "nothing")
    for name, shape, dtype in cases_of_every_kind()[part::12]:
        programs = [problem(name, shape, dtype)]
        if name == "cross_entropy":
            programs.append(
                (jax.value_and_grad(total_entropy), normal(*shape, dtype=jnp.dtype(dtype)))
            )
        for run, *args in programs:
            first = check(run, *args, dtype=dtype)
            assert_same(fused(run, *args)[0], first)


@pytest.mark.hardware
@pytest.mark.parametrize("name", ["rms_norm", "softmax", "cross_entropy", "with_statistics"])
def test_more_than_2_to_the_31_elements(monkeypatch, name):
    """The rows repeat, so the last ones must give what the first ones do. Some pass 2**32."""
    if name == "with_statistics":
        save_for_backward(monkeypatch, "statistics")
        name = "cross_entropy"
    _, (x,), cotangents = problem(name, (7, 50257), "bfloat16")
    labels, copies = np.arange(7) * 7001, 12300 if name == "cross_entropy" else 6200

    def of_copies(count, x, cotangents):
        tiled = (jnp.tile(a, (count, 1)[: a.ndim]) for a in (x, cotangents, labels))
        x, cotangents, own = jax.lax.optimization_barrier(tuple(tiled))
        loss = functools.partial(jd.loss, targets=own, kind=name, reduction="none")
        results = both_passes(loss if name == "cross_entropy" else OPS[name][0])([x], cotangents)
        return jax.tree.map(lambda array: array[-7:], results)

    actual, _ = fused(functools.partial(of_copies, copies), x, cotangents)
    assert_close(actual, reference(functools.partial(of_copies, 1), x, cotangents), "bfloat16")
