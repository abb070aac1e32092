"""Every op, in every type, on every kernel, against the float64 reference."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.test_util import check_grads

import jaxdense as jd
from jaxdense._selfcheck.samples import SAMPLES

from ..support import (
    DTYPES,
    assert_close,
    compiled_text,
    every_sample,
    has_xla_product,
    kernels_in,
    on_every_kernel,
    reference,
)

pytestmark = pytest.mark.usefixtures("x64")


def compare(sample, dtype, rows, width):
    arrays = sample.arrays(dtype, rows, width)
    exact = reference(sample.both_passes, *(array.astype(np.float64) for array in arrays))
    for name, (results, gradients) in on_every_kernel(sample.both_passes, *arrays).items():
        assert_close((results, gradients), exact, dtype, name)
        assert [g.dtype for g in gradients] == [array.dtype for array in arrays]


@every_sample
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.sampled(3, "extended")
def test_ragged_sizes(sample, dtype):
    compare(sample, dtype, rows=19, width=37)


@pytest.mark.extended
@every_sample
@pytest.mark.parametrize(("rows", "width", "dtype"), [(1100, 8, "float32"), (7, 72, "bfloat16")])
@pytest.mark.sampled(3, "slow")
def test_aligned_sizes_and_tall_batches(sample, rows, width, dtype):
    compare(
        sample, jax.numpy.dtype(dtype), rows if len(sample.shapes[0]) < 3 else min(rows, 70), width
    )


@pytest.mark.parametrize(
    "sample", [s for s in SAMPLES if s.shapes[0] == ("rows", "width")], ids=lambda s: s.name
)
@pytest.mark.sampled(3, "extended")
def test_rows_wider_than_registers_and_cache_blocks(sample):
    compare(sample, np.dtype("float32"), rows=5, width=4203)


@pytest.mark.parametrize(
    ("name", "rows", "width"), [("batch_norm", 700, 100), ("layer_norm", 600, 2100)]
)
def test_sums_over_many_parts_of_many_rows(name, rows, width):
    (sample,) = (sample for sample in SAMPLES if sample.name == name)
    compare(sample, np.dtype("float32"), rows, width)


@every_sample
@pytest.mark.parametrize(
    "examples",
    [pytest.param(2, marks=pytest.mark.extended), pytest.param(12, marks=pytest.mark.slow)],
)
@pytest.mark.sampled(2, "slow")
def test_drawn_shapes_and_types(sample, examples):
    @settings(max_examples=examples)
    @given(st.integers(3, 150), st.integers(3, 150), st.sampled_from(DTYPES))
    def check(rows, width, dtype):
        compare(sample, dtype, rows if len(sample.shapes[0]) < 3 else rows // 8 + 1, width)

    check()


@pytest.mark.extended
@every_sample
def test_gradients_match_finite_differences(sample):
    arrays = sample.arrays(np.float64, rows=3)
    check_grads(
        jax.jit(sample.function), arrays, order=1, modes=["rev"], eps=1e-6, atol=1e-6, rtol=1e-6
    )


@pytest.mark.usefixtures("on_kernels")
@every_sample
def test_both_passes_run_native_kernels(sample):
    hlo = compiled_text(sample.both_passes, *sample.arrays(np.float32))
    assert set(kernels_in(hlo)) == set(sample.kernels)
    assert not has_xla_product(hlo)


@every_sample
def test_an_empty_batch_gives_empty_results_and_zero_gradients(sample):
    arrays = sample.arrays(np.float32, rows=0)
    results, gradients = jax.jit(sample.both_passes)(*arrays)
    assert_close((results, gradients), reference(sample.both_passes, *arrays))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((results, gradients)))
    if sample.independent_rows:
        assert len(jax.tree.leaves(results)[0]) == 0
        assert not any(np.any(gradient) for gradient in gradients[:3])


def test_every_public_op_has_a_sample():
    queries = {"conv_workspace_size", "find_conv_algorithm"}
    assert set(jd.ops.__all__) - queries <= {sample.name.split("-")[0] for sample in SAMPLES}


@pytest.mark.usefixtures("on_kernels")
@pytest.mark.slow
def test_more_than_two_billion_elements():
    @jax.jit
    def last_rows(row):
        x = jd.ops.fill((2**21 + 8, 1024), 1.0, np.float16).at[-1].set(row)
        return jd.ops.rms_norm(x)[-2:], jd.ops.matmul(x, np.ones((1024, 2), np.float16))[-2:]

    row = np.linspace(0, 2, 1024).astype(np.float16)
    x = np.stack([np.ones(1024), row])
    expected = x / np.sqrt((x**2).mean(-1, keepdims=True)), x @ np.ones((1024, 2))
    assert_close(last_rows(row), expected, "float16")
