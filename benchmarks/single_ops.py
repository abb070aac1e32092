"""Single ops in jaxdense, JAX and PyTorch: the forward and the backward pass together."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from .harness import Runner

Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Row:
    name: str
    op: str
    shapes: tuple[Shape, ...]
    options: tuple[tuple[str, Any], ...] = ()
    # How often the first operand's bytes must cross the memory bus, where that is the limit.
    passes: int | None = None
    backward: bool = True

    def arrays(self) -> list[np.ndarray]:
        rng = np.random.default_rng(0)
        return [rng.standard_normal(shape, np.float32) * 0.1 for shape in self.shapes]


_TOKENS = (4096, 1024)
_IMAGES = (32, 32, 32, 64)
ROWS = (
    Row(
        "add_layer_norm 4096 x 1024",
        "add_layer_norm",
        (_TOKENS, _TOKENS, (1024,), (1024,)),
        passes=8,
    ),
    Row("add_rms_norm 4096 x 1024", "add_rms_norm", (_TOKENS, _TOKENS, (1024,)), passes=8),
    Row("softmax 4096 x 1000", "softmax", ((4096, 1000),), passes=5),
    Row("matmul 1024^3", "matmul", ((1024, 1024), (1024, 1024))),
    Row("conv 3 x 3", "conv", (_IMAGES, (3, 3, 64, 64)), (("padding", 1),)),
    Row(
        "conv 7 x 7, stride 2",
        "conv",
        ((8, 224, 224, 3), (7, 7, 3, 64)),
        (("padding", 3), ("strides", 2)),
    ),
    Row(
        "conv 3 x 3, depthwise",
        "conv",
        ((32, 32, 32, 128), (3, 3, 1, 128)),
        (("padding", 1), ("groups", 128)),
    ),
    Row("max_pool 2 x 2", "max_pool", (_IMAGES,), (("window", 2),)),
    Row("LSTM", "lstm", ((32, 100, 128),)),
    Row("GRU", "gru", ((32, 100, 128),)),
    Row("LSTM inference, one row", "lstm", ((1, 100, 128),), backward=False),
)


def _conv(side: int, inputs: int, outputs: int, window: int, strides: int = 1) -> Row:
    name = f"{side} x {side} x {inputs} -> {outputs}, window {window}, stride {strides}"
    shapes = (8, side, side, inputs), (window, window, inputs, outputs)
    return Row(name, "conv", shapes, (("padding", window // 2), ("strides", strides)))


CONVS_3X3 = [
    _conv(*sizes, 3)
    for sizes in ((56, 1, 32), (56, 16, 16), (28, 32, 64), (14, 128, 128), (7, 256, 256))
]
OTHER_CONVS = [
    _conv(28, 128, 64, 1),
    _conv(28, 64, 128, 3, 2),
    _conv(28, 24, 48, 5),
    _conv(64, 3, 32, 7, 2),
]
_HIDDEN = 256
_CELLS = ("lstm", "gru")


def _plain_jax(op: str) -> Callable[..., Any]:
    import jax
    import jax.numpy as jnp

    def add_layer_norm(x: Any, residual: Any, scale: Any, bias: Any) -> Any:
        total = x + residual
        return jax.nn.standardize(total, epsilon=1e-6) * scale + bias, total

    def add_rms_norm(x: Any, residual: Any, scale: Any) -> Any:
        total = x + residual
        inverse = jax.lax.rsqrt(jnp.square(total).mean(-1, keepdims=True) + 1e-6)
        return total * inverse * scale, total

    def conv(x: Any, w: Any, padding: int, strides: int = 1, groups: int = 1) -> Any:
        layouts = "NHWC", "HWIO", "NHWC"
        return jax.lax.conv_general_dilated(
            x, w, [strides] * 2, [(padding, padding)] * 2, None, None, layouts, groups
        )

    def max_pool(x: Any, window: int) -> Any:
        sizes = 1, window, window, 1
        return jax.lax.reduce_window(x, -np.inf, jax.lax.max, sizes, sizes, "VALID")

    def scan(cell: Any, x: Any, w: Any, state: Any) -> Any:
        inputs = x.swapaxes(0, 1) @ w.w_ih + w.b_ih  # one product for all steps
        return jax.lax.scan(cell, state, inputs)[1].swapaxes(0, 1)

    def lstm(x: Any, w: Any) -> Any:
        def cell(state: Any, inputs: Any) -> Any:
            i, f, g, o = jnp.split(inputs + state[0] @ w.w_hh + w.b_hh, 4, -1)
            c = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
            h = jax.nn.sigmoid(o) * jnp.tanh(c)
            return (h, c), h

        return scan(cell, x, w, (jnp.zeros((len(x), _HIDDEN)),) * 2)

    def gru(x: Any, w: Any) -> Any:
        def cell(h: Any, inputs: Any) -> Any:
            (xr, xz, xn) = jnp.split(inputs, 3, -1)
            (hr, hz, hn) = jnp.split(h @ w.w_hh + w.b_hh, 3, -1)
            fresh = jnp.tanh(xn + jax.nn.sigmoid(xr + hr) * hn)
            return (fresh + jax.nn.sigmoid(xz + hz) * (h - fresh),) * 2

        return scan(cell, x, w, jnp.zeros((len(x), _HIDDEN)))

    return {"softmax": jax.nn.softmax, "matmul": jnp.matmul, **locals()}[op]


def _plain_torch(op: str) -> Callable[..., Any]:
    import torch
    from torch.nn import functional

    def add_layer_norm(x: Any, residual: Any, scale: Any, bias: Any) -> Any:
        total = x + residual
        return functional.layer_norm(total, scale.shape, scale, bias, 1e-6), total

    def add_rms_norm(x: Any, residual: Any, scale: Any) -> Any:
        total = x + residual
        return functional.rms_norm(total, scale.shape, scale, 1e-6), total

    def conv(x: Any, w: Any, padding: int, strides: int = 1, groups: int = 1) -> Any:
        return functional.conv2d(x, w, None, strides, padding, 1, groups)

    def max_pool(x: Any, window: int) -> Any:
        return functional.max_pool2d(x, window)

    return {"softmax": lambda x: x.softmax(-1), "matmul": torch.matmul, **locals()}[op]


def jax_runner(row: Row, function: Callable[..., Any], arguments: list[Any]) -> Runner:
    import jax

    from .with_jax import runner_of

    if not row.backward:
        return runner_of(function, *arguments)
    rng = np.random.default_rng(1)
    shapes = jax.eval_shape(function, *arguments)
    cotangents = jax.tree.map(lambda s: rng.standard_normal(s.shape, np.float32), shapes)

    def both_passes(arguments: Any, cotangents: Any) -> Any:
        results, pull_back = jax.vjp(function, *arguments)
        gradients = pull_back(cotangents)
        # x and the residual share a gradient. PyTorch returns it once; jit would have to copy it.
        return results, gradients[1:] if row.op.startswith("add_") else gradients

    return runner_of(both_passes, arguments, cotangents)


def torch_runner(row: Row, function: Callable[[], Any], leaves: list[Any]) -> Runner:
    import torch

    from .with_torch import wait

    if not row.backward:
        return Runner(torch.inference_mode()(function), wait)
    results = function()
    cotangents = [
        torch.randn_like(r) for r in (results if isinstance(results, tuple) else [results])
    ]
    return Runner(lambda: torch.autograd.grad(function(), leaves, cotangents), wait)


def _net(row: Row) -> Any:
    import jax

    import jaxdense as jd

    return jd.RNN.create(jax.random.key(0), row.op, row.shapes[0][-1], _HIDDEN)


def in_jaxdense(row: Row) -> Runner:
    import jaxdense as jd

    if row.op in _CELLS:
        return jax_runner(row, lambda x, net: jd.rnn(net, x)[0], [*row.arrays(), _net(row)])
    return jax_runner(
        row, lambda *a: getattr(jd.ops, row.op)(*a, **dict(row.options)), row.arrays()
    )


def in_jax(row: Row) -> Runner:
    arguments = row.arrays() + ([_net(row).weights[0][0]] if row.op in _CELLS else [])
    return jax_runner(row, lambda *a: _plain_jax(row.op)(*a, **dict(row.options)), arguments)


def in_torch(row: Row) -> Runner:
    import torch

    from .with_torch import DEVICE

    leaves = [torch.from_numpy(array).to(DEVICE) for array in row.arrays()]
    if leaves[0].ndim == 4:  # PyTorch's axes, with the channels last in memory, its faster layout
        orders = (0, 3, 1, 2), (3, 2, 0, 1)
        leaves = [
            t.permute(o).contiguous(memory_format=torch.channels_last)
            for t, o in zip(leaves, orders, strict=False)
        ]
    leaves = [leaf.requires_grad_() for leaf in leaves]
    if row.op in _CELLS:
        net = getattr(torch.nn, row.op.upper())(row.shapes[0][-1], _HIDDEN, batch_first=True).to(
            DEVICE
        )
        return torch_runner(row, lambda: net(leaves[0])[0], [*leaves, *net.parameters()])
    function = _plain_torch(row.op)
    return torch_runner(row, lambda: function(*leaves, **dict(row.options)), leaves)
