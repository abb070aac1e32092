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
    Row("add_layer_norm 4096 x 1024", "add_layer_norm", (_TOKENS, _TOKENS, (1024,), (1024,)), passes=8),
    Row("add_rms_norm 4096 x 1024", "add_rms_norm", (_TOKENS, _TOKENS, (1024,)), passes=8),
    Row("softmax 4096 x 1000", "softmax", ((4096, 1000),), passes=5),
    Row("matmul 1024^3", "matmul", ((1024, 1024), (1024, 1024))),
)


def _plain_jax(op: str) -> Callable[..., Any]:
    import jax
    import jax.numpy as jnp

    def add_layer_norm(x: Any, residual: Any, scale: Any, bias: Any) -> Any:
        total = x + residual
        return jax.nn.standardize(total, epsilon=1e-6) * scale + bias, total

    def add_rms_norm(x: Any, residual: Any, scale: Any) -> Any:
        total = x + residual
        return total * jax.lax.rsqrt(jnp.square(total).mean(-1, keepdims=True) + 1e-6) * scale, total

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
        return results, pull_back(cotangents)

    return runner_of(both_passes, arguments, cotangents)


def torch_runner(row: Row, function: Callable[[], Any], leaves: list[Any]) -> Runner:
    import torch

    from .with_torch import wait

    if not row.backward:
        return Runner(torch.inference_mode()(function), wait)
    results = function()
    cotangents = [torch.randn_like(r) for r in (results if isinstance(results, tuple) else [results])]
    return Runner(lambda: torch.autograd.grad(function(), leaves, cotangents), wait)


def in_jaxdense(row: Row) -> Runner:
    import jaxdense as jd

    return jax_runner(row, lambda *a: getattr(jd.ops, row.op)(*a, **dict(row.options)), row.arrays())


def in_jax(row: Row) -> Runner:
    return jax_runner(row, lambda *a: _plain_jax(row.op)(*a, **dict(row.options)), row.arrays())


def in_torch(row: Row) -> Runner:
    import torch

    from .with_torch import DEVICE

    leaves = [torch.from_numpy(array).to(DEVICE).requires_grad_() for array in row.arrays()]
    function = _plain_torch(row.op)
    return torch_runner(row, lambda: function(*leaves, **dict(row.options)), leaves)
