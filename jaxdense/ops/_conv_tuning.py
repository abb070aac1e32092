"""What each algorithm would cost: its scratch memory, and its time."""

import dataclasses
import functools
import math
import time
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from .._base.arguments import arithmetic_type, is_traced, static_integer
from .._kernels.conv.passes import Conv, ConvData, ConvFilter
from .._kernels.conv.problem import ALGORITHMS, NATIVE, PASSES
from .._primitive import Site, expects_gpu, like, use_backend
from ._conv import conv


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
        site, images = Site("cuda" if expects_gpu() else "cpu", 1, 1), lead.shape[0]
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


def _trials(x: Any, w: Any, options: dict[str, Any]) -> list[_Trial]:
    """One for each of `PASSES`. Only the shapes and types of x and w matter."""
    with use_backend("native"):  # under the reference, the trace would hold no op
        equations = jax.make_jaxpr(functools.partial(conv, **options))(x, w).eqns
    (call,) = (each for each in equations if isinstance(each.params.get("op"), Conv))
    op, operands = call.params["op"], call.params["tree"].unflatten(call.invars)
    x, w = (jax.ShapeDtypeStruct(*like(operands[name].aval)) for name in ("x", "w"))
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
    return max(trial.workspace() for trial in _trials(x, w, conv_options))


def find_conv_algorithm(
    x: ArrayLike, w: ArrayLike, *, workspace_limit: int | None = None, **conv_options: Any
) -> tuple[str, str, str]:
    """Time every algorithm that fits on the default device, and name the fastest for each pass.

    Call it outside ``jit``, and give the result to `conv` as ``algorithm``.

    Args:
        workspace_limit: leave out what needs more bytes of scratch memory.
    """
    if is_traced((x, w)):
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

    forward, data, of_filter = map(fastest, _trials(x, w, conv_options))
    return forward, data, of_filter
