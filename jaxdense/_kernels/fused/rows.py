"""The row-wise ops on the kernels of ``ffi/fused/rows``."""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..._primitive import Arrays, Shaped, Site, Spec, Substitute, nominal
from . import row_plans
from .call import Caller, Launch, Operand, Result
from .row_layout import RowPlan, RowProblem
from .tiles import WARP, ceil_div, round_up

# Below this, a launch takes longer than the work, and no kernel repays its compilation.
LEAST_ELEMENTS = 1 << 15
# For each row: the numbers that ffi/fused/rows/norm.h keeps, and the size of `EntropySlopes`.
_NORM_STATISTICS, _SLOPES_BYTES = 5, 28


def _problem_at(
    site: Site, inputs: Sequence[Shaped | None], outputs: Iterable[Spec | None]
) -> tuple[Caller, RowProblem] | None:
    """None leaves the op to the general kernel."""
    if site.kernels != "cuda":
        return None
    read, written = [each for each in inputs if each is not None], list(filter(None, outputs))
    types = {np.dtype(each.dtype) for each in (*read, *written)}
    widest = max(dtype.itemsize for dtype in types)
    *lead, columns = shape = read[0].shape
    if widest > 4 or any(nominal(size) is not size for size in shape):
        return None
    rows = math.prod(lead)
    if site.groups * rows * columns < LEAST_ELEMENTS or max(rows, columns) > 1 << 30:
        return None
    if not (call := Caller.for_pieces(site)):
        return None
    width, input_bytes = 16 // widest, sum(matrix.dtype.itemsize for matrix in read)
    if call.groups > 1 and rows * columns % width:  # each group must start on a vector
        return None
    sizes = rows, columns, site.groups, width, input_bytes
    only_reads = len(read) == 1 and not written
    return call, RowProblem(*sizes, has_one_type=len(types) == 1, only_reads=only_reads)


def gains_from_scalings(x: Shaped) -> bool:
    """Whether a norm's forward pass should save them, as far as the shape alone can tell."""
    *lead, columns = map(nominal, x.shape)
    rows, itemsize = math.prod(lead), x.dtype.itemsize
    is_generated = rows * columns >= LEAST_ELEMENTS and itemsize <= 4
    return is_generated and row_plans.suits_column_blocks(rows, columns, itemsize)


def _operands(matrices: Sequence[Array | None]) -> list[Operand | None]:
    return [None if matrix is None else Operand(matrix) for matrix in matrices]


def _given(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: each for name, each in fields.items() if not isinstance(each, Result)}


def loss_gradient(
    site: Site, options: dict[str, Any], outputs: Spec, targets: Spec | None
) -> Substitute:
    """It takes the matrix as one run of vectors, so it needs no plan."""
    if not (found := _problem_at(site, [outputs, targets], [outputs])):
        return None
    call, p = found
    slots, threads = 2, 128
    piece = slots * threads * p.width
    blocks = ceil_div(p.rows * p.columns, piece)
    at_once = 16 if targets is None and p.columns >= 32 else 8  # the others need more registers

    def run(
        outputs: Array, targets: Array | None = None, statistics: Array | None = None, **rest: Array
    ) -> Arrays:
        gradient = Result(outputs.shape, outputs.dtype)
        matrices = {"inputs": _operands([outputs, targets]), "outputs": [gradient]}
        spec = {
            "layer": options | rest | {"rows": p.rows, "columns": p.columns},
            "rows": matrices | {"statistics": statistics, "slots": slots, "width": p.width},
        }
        rows = 0 if statistics is None else ceil_div(piece, p.columns) + 2
        launch = Launch(blocks, threads, _SLOPES_BYTES * rows, at_once)
        return {"gradient": call("rows/loss_backward", spec, launch, p.width == 4)[gradient]}

    return run


@dataclasses.dataclass(frozen=True)
class RowKernel:
    call: Caller
    name: str
    plan: RowPlan
    outputs: Mapping[str, Spec | None]
    is_precise: bool

    @classmethod
    def at(
        cls,
        site: Site,
        name: str,
        inputs: Sequence[Shaped | None],
        outputs: Mapping[str, Spec | None],
        **traits: Any,
    ) -> "RowKernel | None":
        """The matrices are in the order of the kernel's slots. The `traits` are `RowProblem`'s."""
        if not (found := _problem_at(site, inputs, outputs.values())):
            return None
        call, problem = found
        plan = row_plans.plan_rows(call.device.gpu, problem._replace(**traits))
        return cls(call, name, plan, outputs, problem.width == 4)

    def __call__(
        self, inputs: Sequence[Array | None], layer: dict[str, Any], **options: Any
    ) -> Arrays:
        """The `outputs`, and each `Result` in the fields of `LayerSpec` and of `RowsSpec`."""
        if first := self.plan.measuring:
            measure = dataclasses.replace(self, plan=first, outputs={})
            kept = Result((first.problem.rows, _NORM_STATISTICS))
            options |= measure(inputs, _given(layer), **_given(options), statistics=kept)
            options["is_measured"] = True
        if self.plan.strips > 1:
            empty = jnp.full((self.plan.problem.rows, 2, self.plan.strips, 4), ~np.uint32(0))
            options["mail"] = Operand(empty, is_overwritten=True)
        outputs = {name: spec and Result(*spec) for name, spec in self.outputs.items()}
        matrices = {
            "inputs": _operands(inputs),
            "outputs": list(outputs.values()),
        }
        spec = self.plan.spec(layer, matrices | options)
        made = self.call(f"rows/{self.name}", spec, self.plan.launch, self.is_precise)
        named = outputs | layer | options
        return {name: made[each] for name, each in named.items() if isinstance(each, Result)}

    def totals(self, parts: Arrays) -> Arrays:
        """Adds up each of the sums ``[parts, columns]``, all in one launch."""
        rows, columns = self.plan.parts, self.plan.problem.columns
        if rows == 1 or not parts:
            return {name: only[0] for name, only in parts.items()}
        numbers = columns * len(parts)
        across = 64 if numbers >= 8192 else 32 if numbers >= 2048 else 8
        threads = min(1024, round_up(ceil_div(rows, 8) * across, WARP))
        if rows <= 32 and numbers >= (1 << 14 if rows <= 16 else 1 << 16):
            across = threads = 256  # a thread for each column is enough
        blocks = len(parts) * ceil_div(columns, across)
        totals = {name: Result((columns,)) for name in parts}
        slots = {"inputs": list(parts.values()), "outputs": list(totals.values()), "team": across}
        spec = {"layer": {"rows": rows, "columns": columns}, "rows": slots}
        made = self.call("rows/totals", spec, Launch(blocks, threads, 4 * threads, 1))
        return {name: made[total] for name, total in totals.items()}
