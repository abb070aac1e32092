"""`conv`, and the queries that take its arguments."""

import dataclasses
import math
import time
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from ..._arguments import (
    arithmetic_type,
    as_floating,
    one_of,
    per_feature,
    static_integer,
    static_number,
)
from ..._ffi import Site, current_backend, like
from ..._ffi.backend import default_device
from .._activations import as_activation
from .._product import as_factor
from .._windows import as_images, in_layout, windows_over
from .passes import Conv, ConvData, ConvFilter
from .problem import ALGORITHMS, NATIVE, PASSES, Problem


def _algorithms(algorithm: Any, problem: Problem) -> tuple[str, ...]:
    names = tuple(algorithm) if isinstance(algorithm, list | tuple) else (algorithm,) * len(PASSES)
    if len(names) != len(PASSES):
        raise ValueError(
            f"algorithm is {algorithm!r}, expected one name, or one for each of {PASSES}."
        )
    for name in names:
        if reason := problem.why_not(one_of("algorithm", name, ("auto", *ALGORITHMS))):
            raise ValueError(f"the algorithm {name!r} does not fit: {reason}.")
    return names


def _checked(
    x: Any,
    w: Any,
    *,
    strides: Any = 1,
    padding: Any = "VALID",
    dilation: Any = 1,
    groups: int = 1,
    activation: str = "identity",
    negative_slope: float = 0.01,
    algorithm: Any = "auto",
    channels_first: bool = False,
) -> tuple[Conv, Array, Array]:
    """The op, and x and w with their channels last."""
    x, w, groups = (
        as_images(x, channels_first),
        as_floating("w", w),
        static_integer("groups", groups),
    )
    layout = "[out, in / groups, *kernel]" if channels_first else "[*kernel, in / groups, out]"
    given = f"w has shape {w.shape}, expected {layout}"
    if w.ndim != x.ndim or 0 in w.shape:
        raise ValueError(f"{given} with {x.ndim - 2} kernel axes.")
    if channels_first:
        w = jnp.moveaxis(w, (0, 1), (-1, -2))
    inputs, outputs = x.shape[-1], w.shape[-1]
    if inputs % groups or outputs % groups:
        raise ValueError(
            f"{inputs} input and {outputs} output channels do not divide into {groups} groups."
        )
    if w.shape[-2] * groups != inputs:
        raise ValueError(
            f"{given} with in / groups = {inputs // groups}, since x has {inputs} channels."
        )
    problem = Problem(
        windows_over(x.shape[1:-1], w.shape[:-2], strides, padding, dilation),
        inputs,
        outputs,
        groups,
    )
    op = Conv(
        as_activation("activation", activation),
        static_number("negative_slope", negative_slope),
        problem=problem,
        algorithms=_algorithms(algorithm, problem),
    )
    return op, x, as_factor(w, x.dtype)


def conv(
    x: ArrayLike,
    w: ArrayLike,
    b: ArrayLike | None = None,
    *,
    strides: int | Sequence[int] = 1,
    padding: str | int | Sequence[Any] = "VALID",
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    activation: str = "identity",
    negative_slope: float = 0.01,
    algorithm: str | Sequence[str] = "auto",
    channels_first: bool = False,
) -> Array:
    """Cross-correlation: ``y[p] = activation(sum_t x[p * strides + t * dilation] @ w[t] + b)``.

    Args:
        x: ``[batch, *spatial, channels]``, with one to three spatial axes.
        w: ``[*kernel, in / groups, out]``. It is rounded to ``x``'s type.
        b: ``[out]``; zeros if omitted.
        padding: ``"VALID"``, ``"SAME"``, ``"SAME_LOWER"``, an integer, or a ``(low, high)`` pair
            for each axis. Negative padding crops.
        algorithm: ``"auto"`` (by the shapes alone), ``"implicit_gemm"``, ``"gemm"``, ``"direct"``,
            ``"winograd"`` (3 x 3, stride 1), ``"fft"`` or ``"xla"``; or a triple of them, for the
            forward pass, the data gradient and the filter gradient.
        channels_first: ``x`` is ``[batch, channels, *spatial]`` and ``w`` is
            ``[out, in / groups, *kernel]``, as in PyTorch.
    """
    op, x, w = _checked(
        x,
        w,
        strides=strides,
        padding=padding,
        dilation=dilation,
        groups=groups,
        activation=activation,
        negative_slope=negative_slope,
        algorithm=algorithm,
        channels_first=channels_first,
    )
    return in_layout(
        op(x=x, w=w, bias=per_feature("b", b, w.shape[-1], x.dtype))["y"], channels_first
    )


@dataclasses.dataclass(frozen=True)
class _Trial:
    """One pass by one algorithm, apart from any arrays."""

    op: Any
    shapes: dict[str, jax.ShapeDtypeStruct]

    def by(self, algorithm: str) -> "_Trial":
        return _Trial(dataclasses.replace(self.op, algorithms=(algorithm,) * 3), self.shapes)

    def compile(self) -> Any:
        return jax.jit(lambda operands: self.op(**operands)).lower(self.shapes).compile()

    def workspace(self) -> int:
        problem, which, lead = self.op.problem, self.op.which, self.shapes[self.op.rows[0]]
        on_cuda = current_backend() == "cuda-emulated" or default_device().platform == "gpu"
        site, images = Site("cuda" if on_cuda else "cpu", 1, 1), lead.shape[0]
        algorithm = problem.resolve(self.op.algorithms[PASSES.index(which)], which, site, images)
        real = arithmetic_type(lead.dtype)
        if (
            algorithm in NATIVE
            and problem.runs_whole(algorithm)
            and lead.dtype == real
            and which != "data"
        ):
            return problem.plan(algorithm, which, site, images)[-1] * real.itemsize * (images > 0)
        # Elsewhere XLA adds copies in other layouts or types, and only it knows which share memory.
        return self.compile().memory_analysis().temp_size_in_bytes

    def seconds(self) -> float:
        run, best, spent = self.compile(), math.inf, 0.0
        operands = {name: jnp.ones(spec.shape, spec.dtype) for name, spec in self.shapes.items()}
        for _ in range(20):
            start = time.perf_counter()
            jax.block_until_ready(run(operands))
            elapsed = time.perf_counter() - start
            best, spent = min(best, elapsed), spent + elapsed
            if spent > 0.25 and spent > elapsed:
                break
        return best


def trials(x: Any, w: Any, options: dict[str, Any]) -> list[_Trial]:
    """One for each of `PASSES`. Only the shapes and types of x and w matter."""
    found: list[Conv] = []

    def check(x: Array, w: Array) -> tuple[Array, Array]:
        op, x, w = _checked(x, w, **options)
        found.append(op)
        return x, w

    x, w = jax.eval_shape(check, x, w)
    (op,) = found
    dy = jax.ShapeDtypeStruct(*op.results(like(x))["y"])
    shared: dict[str, Any] = {"problem": op.problem, "algorithms": op.algorithms}
    return [
        _Trial(op, {"x": x, "w": w}),
        _Trial(ConvData(**shared), {"dy": dy, "w": w}),
        _Trial(ConvFilter(**shared), {"x": x, "dy": dy}),
    ]


def conv_workspace_size(x: ArrayLike, w: ArrayLike, **conv_options: Any) -> int:
    """The bytes of scratch memory of ``conv(x, w, **conv_options)``: the most of its three passes.

    It holds for the default device. ``x`` and ``w`` may be ``jax.ShapeDtypeStruct``.
    """

    return max(trial.workspace() for trial in trials(x, w, conv_options))


def find_conv_algorithm(
    x: ArrayLike, w: ArrayLike, *, workspace_limit: int | None = None, **conv_options: Any
) -> tuple[str, str, str]:
    """Time every algorithm that fits on the default device, and name the fastest for each pass.

    Call it outside ``jit``, and give the result to `conv` as ``algorithm``.

    Args:
        workspace_limit: leave out what needs more bytes of scratch memory.
    """
    if isinstance(x, jax.core.Tracer) or isinstance(w, jax.core.Tracer):
        raise TypeError(
            "x or w is traced, but find_conv_algorithm runs and times. Call it outside jit."
        )
    limit = (
        math.inf
        if workspace_limit is None
        else static_integer("workspace_limit", workspace_limit, 0)
    )

    def fastest(trial: _Trial) -> str:
        names = [name for name in ALGORITHMS if not trial.op.problem.why_not(name)]
        needs = {name: trial.by(name).workspace() if limit < math.inf else 0 for name in names}
        if min(needs.values()) > limit:
            raise ValueError(
                f"workspace_limit is {limit}, but the {trial.op.which} pass needs "
                f"{min(needs.values())} bytes."
            )
        return min(
            (name for name in names if needs[name] <= limit),
            key=lambda name: trial.by(name).seconds(),
        )

    forward, data, of_filter = map(fastest, trials(x, w, conv_options))
    return forward, data, of_filter
