import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdense as jd
from jaxdense._kernels.conv import problem

from ..support import (
    assert_close,
    assert_kernels_give,
    compiled_text,
    has_xla_product,
    kernels_in,
    normal,
    optional,
)


def with_gradients(function):
    def both(*arrays):
        y, pull_back = jax.vjp(function, *arrays)
        return y, pull_back(jnp.asarray(normal(*y.shape, seed=9)))

    return both


def by_lax(strides=1, padding="VALID", dilation=1, groups=1):
    def conv(x, w):
        names = "DHW"[2 - x.ndim :]
        steps, gaps = (np.broadcast_to(value, x.ndim - 2).tolist() for value in (strides, dilation))
        layouts = f"N{names}C", f"{names}IO", f"N{names}C"
        return jax.lax.conv_general_dilated(x, w, steps, padding, None, gaps, layouts, groups)

    return conv


def drawn(seed, algorithm):
    rng = np.random.default_rng(seed)
    axes = 2 if algorithm == "winograd" else seed % 3 + 1
    groups, inputs, outputs = [(1, 3, 70), (2, 4, 3), (75, 1, 1), (1, 16, 8), (3, 1, 2), (1, 1, 1)][
        seed % 6
    ]
    window, strides, dilation = rng.integers(1, [[5], [4], [3]], (3, axes)).tolist()
    if algorithm == "winograd":
        window, strides, dilation = [3, 3], 1, 1
    x = normal(2, *rng.integers(9, [40, 14, 11][axes - 1], axes), groups * inputs, seed=seed)
    padding = [tuple(pair) for pair in rng.integers(-1, 4, (axes, 2)).tolist()]
    options = {"strides": strides, "dilation": dilation, "groups": groups, "padding": padding}
    return x, normal(*window, inputs, groups * outputs, seed=seed + 1), options


@pytest.mark.parametrize("algorithm", [*problem.ALGORITHMS, "auto"])
@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=[pytest.mark.slow] * (n > 3)) for n in range(18)]
)
@pytest.mark.sampled(3, "extended")
def test_each_algorithm_matches_lax(algorithm, seed):
    x, w, options = drawn(seed, algorithm)
    ours = with_gradients(lambda x, w: jd.ops.conv(x, w, algorithm=algorithm, **options))
    assert_kernels_give(jax.jit(with_gradients(by_lax(**options)))(x, w), ours, x, w)


@pytest.mark.parametrize("algorithm", problem.ALGORITHMS)
def test_many_chunks_splits_and_tiles(algorithm, monkeypatch):
    monkeypatch.setattr(problem, "_CHUNK_ELEMENTS", {"cpu": 1, "cuda": 1})
    x, w = normal(2, 75, 9, 60 if algorithm == "implicit_gemm" else 4), normal(3, 3, 60, 5, seed=1)
    w = w[:, :, : x.shape[-1]]
    ours = with_gradients(lambda x, w: jd.ops.conv(x, w, padding="SAME", algorithm=algorithm))
    assert_kernels_give(with_gradients(by_lax(padding="SAME"))(x, w), ours, x, w)


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [("winograd", {}), ("winograd", {"groups": 2}), ("gemm", {"strides": 2})],
)
def test_images_that_threads_share(algorithm, options):
    x, w = normal(3, 51, 46, 6), normal(3, 3, 6 // options.get("groups", 1), 18, seed=1)
    ours = with_gradients(
        lambda *a: jd.ops.conv(*a, padding="SAME", algorithm=algorithm, **options)
    )
    assert_kernels_give(with_gradients(by_lax(padding="SAME", **options))(x, w), ours, x, w)


@pytest.mark.parametrize("padding", ["SAME", "SAME_LOWER", "VALID"])
def test_named_padding(padding):
    x, w = normal(1, 7, 8, 2), normal(2, 5, 2, 3)
    assert_close(jd.ops.conv(x, w, strides=2, padding=padding), by_lax(2, padding)(x, w))


@pytest.mark.extended
@pytest.mark.parametrize("algorithm", problem.ALGORITHMS)
def test_channels_first_matches_pytorch(algorithm):
    torch = optional("torch")
    arrays = normal(2, 6, 7, 9), normal(4, 3, 3, 3, seed=1), normal(4)
    tensors = [torch.tensor(array, requires_grad=True) for array in arrays]
    y = torch.nn.functional.conv2d(*tensors, padding=(1, 2), groups=2).relu()
    y.backward(torch.tensor(normal(*y.shape, seed=9)))
    options = {
        "padding": (1, 2),
        "groups": 2,
        "activation": "relu",
        "algorithm": algorithm,
        "channels_first": True,
    }
    expected = y.detach().numpy(), [tensor.grad.numpy() for tensor in tensors]
    assert_kernels_give(expected, with_gradients(lambda *a: jd.ops.conv(*a, **options)), *arrays)


@pytest.mark.usefixtures("on_cpu")
def test_a_triple_chooses_each_pass_and_auto_is_native_on_the_cpu():
    def program(algorithm):
        return compiled_text(
            with_gradients(lambda x, w: jd.ops.conv(x, w, algorithm=algorithm)),
            normal(1, 5, 2),
            normal(2, 2, 3),
        )

    assert kernels_in(program(("xla", "gemm", "fft"))) == ["conv_data"]
    assert not has_xla_product(program("auto"))


@pytest.mark.parametrize("algorithm", problem.NATIVE)
def test_workspace_size_is_the_compiled_programs(algorithm):
    x, w = normal(4, 30, 30, 8), normal(3, 3, 8, 16)

    def conv(x, w):
        return jd.ops.conv(x, w, algorithm=algorithm)

    def gradient(which):
        return lambda x, w, dy: jax.vjp(conv, x, w)[1](dy)[which]

    passes = (lambda x, w, dy: conv(x, w), gradient(0), gradient(1))
    largest = max(
        jax.jit(f).lower(x, w, conv(x, w)).compile().memory_analysis().temp_size_in_bytes
        for f in passes
    )
    assert 0 <= largest - jd.ops.conv_workspace_size(x, w, algorithm=algorithm) <= 1024  # alignment


def test_the_workspace_of_gemm_is_bounded():
    def size(batch):
        x = jax.ShapeDtypeStruct((batch, 64, 64, 64), np.float32)
        return jd.ops.conv_workspace_size(x, normal(3, 3, 64, 8), algorithm="gemm")

    assert size(16) == size(160)


def test_find_keeps_within_the_limit():
    x, w = normal(2, 12, 12, 4), normal(3, 3, 4, 4)
    found = jd.ops.find_conv_algorithm(x, w, workspace_limit=2048, padding=1)
    assert jd.ops.conv_workspace_size(x, w, padding=1, algorithm=found) <= 2048
    assert_close(jd.ops.conv(x, w, padding=1, algorithm=found), by_lax(padding="SAME")(x, w))


@pytest.mark.parametrize(
    ("w", "options", "message"),
    [
        ((7, 3, 4, 2), {}, "spans 7.*larger than the padded input's 6"),
        ((3, 3, 4, 2), {"strides": 0}, "strides is 0"),
        ((3, 3, 4, 2), {"strides": (1, 1, 1)}, "each of 2 axes"),
        ((3, 3, 4, 2), {"groups": 3}, "do not divide into 3 groups"),
        ((3, 3, 2, 2), {}, "in / groups = 4"),
        ((3, 4, 2), {}, "2 kernel axes"),
        ((3, 3, 4, 2), {"strides": 2, "algorithm": "winograd"}, "'winograd' does not fit.*strides"),
        ((3, 3, 4, 2), {"algorithm": "fast"}, "'implicit_gemm'"),
        ((3, 3, 4, 2), {"padding": "same"}, "'SAME'"),
        ((3, 3, 4, 2), {"padding": 2**20}, r"limits are 2\*\*29"),
    ],
)
def test_mistakes(w, options, message):
    with pytest.raises(ValueError, match=message):
        jd.ops.conv(normal(1, 6, 6, 4), normal(*w), **options)


@pytest.mark.parametrize(
    ("strides", "padding", "dilation", "transposes"),
    [
        ((2, 3), "SAME", (1, 1), False),
        pytest.param((3, 1), "VALID", (1, 2), True, marks=pytest.mark.extended),
        pytest.param((4, 2), "SAME", (2, 1), True, marks=pytest.mark.extended),
        pytest.param((1, 2), ((0, 3), (2, 0)), (1, 1), False, marks=pytest.mark.extended),
    ],
)
def test_conv_transpose_is_jaxs(strides, padding, dilation, transposes):
    def both(function, **options):
        def value(x, w):
            y = function(
                x, w, strides=strides, padding=padding, transpose_kernel=transposes, **options
            )
            return (y**2).sum(), y

        return jax.grad(value, (0, 1), has_aux=True)

    args = normal(2, 5, 4, 3), normal(3, 2, *((6, 3) if transposes else (3, 6)), seed=1)
    expected = both(jax.lax.conv_transpose, rhs_dilation=dilation)(*args)
    assert_kernels_give(expected, both(jd.ops.conv_transpose, dilation=dilation), *args)
