"""A sample call of every op, for ``python -m jaxdense check`` and for the test suites."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .. import ops
from .._base.arguments import arithmetic_type
from .._nn.encodings import Frequencies, HashGrid
from .._nn.rnn import RNN, Weights
from .._nn.rnn_forward import rnn
from ..ops._loss import loss

# The largest error, as a share of the largest exact value. Each is a few roundings of its type.
TOLERANCES = {"float64": 1e-11, "float32": 2e-5, "float16": 4e-3, "bfloat16": 3e-2}


@dataclasses.dataclass(frozen=True)
class Sample:
    """``function(*arrays)``, where a shape may hold "rows" and "width" in place of numbers.

    Arrays that begin with "rows" have the type under test, and the others its arithmetic type.
    """

    name: str
    function: Callable[..., Any]
    shapes: tuple[tuple[int | str, ...], ...]
    kernels: tuple[str, ...]  # the targets that its two passes must call
    independent_rows: bool = True

    def arrays(self, dtype: Any, rows: int = 12, width: int = 5, seed: int = 0) -> list[np.ndarray]:
        rng, sizes = np.random.default_rng(seed), {"rows": rows, "width": width}

        def draw(shape: tuple[int | str, ...]) -> np.ndarray:
            values = rng.standard_normal([sizes[n] if isinstance(n, str) else n for n in shape])
            if shape[:1] == ("rows",):
                return values.astype(dtype)
            fan_in = np.prod(values.shape[:-1])
            return (values / np.sqrt(fan_in)).astype(dtype).astype(arithmetic_type(dtype))

        return [draw(shape) for shape in self.shapes]

    def both_passes(self, *arrays: Any) -> Any:
        """The results, and the gradients for cotangents that every type holds exactly."""
        results, pull_back = jax.vjp(self.function, *arrays)

        def cotangent(result: Any) -> Any:
            steps = np.random.default_rng(1).integers(-8, 9, result.shape)
            return jnp.asarray(steps / 8, result.dtype)

        return results, pull_back(jax.tree.map(cotangent, results))


def largest_error(actual: Any, exact: Any) -> float:
    """Over two trees, in the measure of `TOLERANCES`. Infinite if only one has a NaN."""
    errors = [0.0]
    for got, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(exact), strict=True):
        got, wanted = np.asarray(got).astype(np.float64), np.asarray(wanted).astype(np.float64)
        if got.shape != wanted.shape:
            return np.inf
        differs = (got != wanted) & ~(np.isnan(got) & np.isnan(wanted))
        scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0) or 1
        errors.append(np.abs(got[differs] - wanted[differs]).max(initial=0) / scale)
    return float(np.nan_to_num(np.max(errors), nan=np.inf, posinf=np.inf))


def _labels(z: Any) -> Any:
    return jnp.argmin(jnp.abs(z), -1)


def _summed_loss(kind: str, **options: Any) -> Sample:
    def run(z: Any) -> Any:
        ramp = np.broadcast_to(np.arange(z.shape[-1]) % 5 / 4, z.shape)
        return loss(z, ramp, kind, reduction="sum", **options)

    return Sample(kind, run, (_X,), ("loss",), False)


def _batch_norm(training: bool) -> Callable[..., Any]:
    return lambda x, scale, bias, mean, root: ops.batch_norm(
        x, scale, bias, mean, 1 + root**2, training=training
    )


def _frequencies(x: Any) -> Any:
    return Frequencies.create(x.shape[-1], 3, dtype=x.dtype)(x)


def _hash_grid(x: Any, table: Any) -> Any:
    """A dense level and two hashed ones. Its weights are smooth, so that it has derivatives."""
    options = HashGrid._Options(2, 3, 2, 5, 3, 2.0, "smoothstep", x.dtype, table.dtype)
    return HashGrid(table=table, _options=options)(x)


def _conv(algorithm: str, **options: Any) -> Callable[..., Any]:
    return lambda x, w, b: ops.conv(
        x,
        w,
        b,
        activation="silu",
        algorithm=algorithm,
        groups=x.shape[-1] // w.shape[-2],
        **options,
    )


def _rnn(cell: str, algorithm: str, resets: bool) -> Callable[..., Any]:
    def run(x: Any, h: Any, w_ih: Any, w_hh: Any, b: Any) -> Any:
        options: Any = {"bidirectional": not resets, "dtype": x.dtype}
        key, sizes = jax.random.key(0), (len(w_ih), len(w_hh))
        form = jax.eval_shape(lambda: RNN.create(key, cell, *sizes, **options))
        weights = ((Weights(w_ih, w_hh, b, -2 * b),) * (2 - resets),)
        h = jnp.stack([h] if resets else [h, h / 2])
        net = dataclasses.replace(form, weights=weights)
        initial, flags = (h, -h) if cell == "lstm" else h, x[..., 0] > 0.5 if resets else None
        y, final = rnn(net, x, initial=initial, algorithm=algorithm, resets=flags)
        return y, [state.swapaxes(0, 1) for state in jax.tree.leaves(final)]

    return run


def _recurrent(cell: str, algorithm: str, gates: int, resets: bool = False) -> Sample:
    shapes = ("rows", 3, "width"), ("rows", 9), ("width", 9 * gates), (9, 9 * gates), (9 * gates,)
    kernels = ("product", "normalize_backward", "recurrence", "recurrence_backward")
    return Sample(f"rnn-{cell}", _rnn(cell, algorithm, resets), shapes, kernels)


_IMAGE = ("rows", 5, 4, "width")
_CONV_SHAPES = _IMAGE, (3, 3, "width", 8), (8,)
_CONV = ("conv", "conv_data", "conv_filter", "normalize_backward")
_POOL = ("pool", "pool_backward")
_X, _V, _W = ("rows", "width"), ("width",), ("width", 21)
_NORMALIZE = ("normalize", "normalize_backward")
_SOFTMAX = ("softmax", "softmax_backward")

SAMPLES = (
    Sample("matmul", ops.matmul, (_X, _W), ("product",)),
    Sample(
        "matmul-nt",
        lambda a, b: ops.matmul(a, b, transpose_b=True),
        (_X, (70, "width")),
        ("product",),
    ),
    Sample(
        "matmul-tn",
        lambda a, b: ops.matmul(a, b, transpose_a=True),
        (_X, ("rows", 8)),
        ("product",),
        False,
    ),
    Sample(
        "dense",
        lambda x, w, b: ops.dense(x, w, b, activation="gelu"),
        (_X, _W, (21,)),
        ("product", "normalize_backward"),
    ),
    Sample(
        "add", lambda a, b, alpha: ops.add(a, b, alpha=alpha, beta=-2), (_X, _X, ()), ("combine",)
    ),
    Sample("cast", lambda x: ops.cast(x, arithmetic_type(x.dtype)), (_X,), ("combine",)),
    Sample("fill", lambda value: ops.fill((3, 7), value, value.dtype), ((),), ("combine",), False),
    Sample("activation", lambda x: ops.activation(x, "mish"), (_X,), _NORMALIZE),
    Sample("dropout", lambda x: ops.dropout(x, 0.25, jax.random.key(0)), (_X,), _NORMALIZE, False),
    # Scaled, or a smooth function's sum over a row is almost constant, and its derivatives cancel.
    Sample("softmax", lambda x: 4 * ops.softmax(x), (_X,), _SOFTMAX),
    Sample("log_softmax", ops.log_softmax, (_X,), _SOFTMAX),
    Sample("rms_norm", ops.rms_norm, (_X, _V), _NORMALIZE),
    Sample("layer_norm", ops.layer_norm, (_X, _V, _V), _NORMALIZE),
    Sample("add_rms_norm", ops.add_rms_norm, (_X, _X, _V), _NORMALIZE),
    Sample("add_layer_norm", ops.add_layer_norm, (_X, _X, _V, _V), _NORMALIZE),
    Sample(
        "batch_norm",
        _batch_norm(True),
        (_X, _V, _V, _V, _V),
        (*_NORMALIZE, "statistics", "statistics_backward"),
        False,
    ),
    Sample("batch_norm-running", _batch_norm(False), (_X, _V, _V, _V, _V), _NORMALIZE),
    Sample(
        "cross_entropy",
        lambda z: loss(z, _labels(z), "cross_entropy", label_smoothing=0.125, reduction="none"),
        (_X,),
        ("loss",),
    ),
    _summed_loss("binary_cross_entropy"),
    _summed_loss("mse"),
    _summed_loss("huber", delta=0.7),
    Sample("frequencies", _frequencies, (_X,), ("frequencies",)),
    Sample("hash_grid", _hash_grid, (("rows", 2), (80, 2)), ("hash_grid", "hash_grid_backward")),
    Sample(
        "conv_transpose",
        lambda x, w, b: ops.conv_transpose(
            x, w, b, strides=(2, 1), padding="SAME", algorithm="implicit_gemm"
        ),
        _CONV_SHAPES,
        (*_CONV, "normalize"),
    ),
    Sample(
        "conv-implicit_gemm",
        _conv("implicit_gemm", strides=(2, 1), padding="SAME"),
        _CONV_SHAPES,
        _CONV,
    ),
    Sample("conv-gemm", _conv("gemm", padding=((2, 0), (-1, 1))), _CONV_SHAPES, _CONV),
    Sample("conv-winograd", _conv("winograd"), _CONV_SHAPES, _CONV),
    Sample("conv-direct", _conv("direct", padding=1), (_IMAGE, (2, 3, 1, "width"), _V), _CONV),
    Sample(
        "max_pool", lambda x: ops.max_pool(x, 2, strides=(2, 1), ceil_mode=True), (_IMAGE,), _POOL
    ),
    Sample("avg_pool", lambda x: ops.avg_pool(x, 3, strides=2, padding=1), (_IMAGE,), _POOL),
    Sample("lrn", lambda x: ops.lrn(x, 4, alpha=0.5), (_X,), ("lrn", "lrn_backward")),
    _recurrent("lstm", "persistent", 4, resets=True),
    _recurrent("gru", "standard", 3),
)
