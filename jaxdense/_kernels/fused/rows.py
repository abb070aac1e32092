"""The row-wise ops on the kernels of ``ffi/fused/rows``."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jax import Array

from ..._primitive import Arrays, Shaped, Site, Spec, nominal
from . import row_plans
from .call import Caller, Launch, Operand, Result
from .row_plans import RowPlan, RowProblem
from .tiles import WARP, ceil_div, round_up

# Below this, a launch takes longer than the work, and no kernel repays its compilation.
LEAST_ELEMENTS = 1 << 15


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
        column_operands: int = 0,
        column_sums: int = 0,
    ) -> "RowKernel | None":
        """The matrices are in the order of the kernel's slots. None leaves the op to the general
        kernel."""
        if site.kernels != "cuda":
            return None
        read = [matrix for matrix in inputs if matrix is not None]
        types = {np.dtype(each.dtype) for each in (*read, *outputs.values()) if each}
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
        sizes = rows, columns, site.groups, width, input_bytes, column_operands, column_sums
        only_reads = len(read) == 1 and not any(outputs.values())
        problem = RowProblem(
            *sizes, is_loss=name == "loss", has_one_type=len(types) == 1, only_reads=only_reads
        )
        plan = row_plans.plan_rows(call.device.gpu, problem)
        return plan and cls(call, name, plan, outputs, widest == 4)

    def __call__(
        self,
        inputs: Sequence[Array | None],
        layer: dict[str, Any],
        results: Mapping[str, Result] = {},
        **options: Any,
    ) -> Arrays:
        """The `outputs`, and the further `results`, which have their names in `LayerSpec`."""
        outputs = {name: spec and Result(*spec) for name, spec in self.outputs.items()}
        matrices = {
            "inputs": [None if matrix is None else Operand(matrix) for matrix in inputs],
            "outputs": list(outputs.values()),
        }
        spec = self.plan.spec(layer | dict(results), matrices | options)
        made = self.call(f"rows/{self.name}", spec, self.plan.launch, self.is_precise)
        return {name: made[result] for name, result in {**outputs, **results}.items() if result}

    def totals(self, parts: Arrays) -> Arrays:
        """Adds up each of the sums ``[parts, columns]``, all in one launch."""
        if not parts:
            return {}
        rows, columns = self.plan.parts, self.plan.problem.columns
        across = 32 if columns * len(parts) >= 2048 else 8
        threads = min(1024, round_up(ceil_div(rows, 8) * across, WARP))
        blocks = len(parts) * ceil_div(columns, across)
        totals = {name: Result((columns,)) for name in parts}
        slots = {"inputs": list(parts.values()), "outputs": list(totals.values()), "team": across}
        spec = {"layer": {"rows": rows, "columns": columns}, "rows": slots}
        made = self.call("rows/totals", spec, Launch(blocks, threads, 4 * threads, 1))
        return {name: made[total] for name, total in totals.items()}
