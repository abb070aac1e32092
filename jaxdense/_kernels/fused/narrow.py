"""A narrow network in one kernel, which keeps its weights and activations on the chip."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from ..._primitive import Arrays
from ..layers import FusedLayer
from ..loss import RowLosses
from . import narrow_plans, plans
from .call import Caller, Result, type_code
from .layers import problems_of
from .narrow_plans import NarrowLayer, NarrowPlan, NarrowProblem
from .passes import LayerGradients, Passes

# Where a step is as quick on the chip as layer by layer, the ratio of the two estimates. The former
# runs high where each block has a single tile.
_EVEN, _EVEN_WITH_ONE_TILE = 0.95, 1.3
_MAX_LAYERS = 16


def _effort(layer: FusedLayer) -> int:
    after = layer.after
    is_curved = after.activation not in ("identity", "relu", "leaky_relu")
    return (
        1
        + 2 * is_curved
        + 2 * (after.norm != "none")
        + 2 * bool(after.dropout)
        + 2 * layer.link.gates
    )


def fits_a_chain(layers: Sequence[FusedLayer]) -> bool:
    """Whether a `ChainSpec` can describe them."""
    return len(layers) <= _MAX_LAYERS and all("w" in layer.operands for layer in layers)


def may_take_rows(layers: Sequence[FusedLayer]) -> bool:
    """Whether ``whole_rows.h`` can run them. It knows of no residual and no gate."""
    return fits_a_chain(layers) and not any(any(each.link.options.values()) for each in layers)


def _shapes(layers: Sequence[FusedLayer]) -> Iterator[NarrowLayer]:
    waiting: list[int] = []
    for layer in layers:
        link, (depth, columns) = layer.link, layer.shape
        waiting += [columns] * link.keeps
        carried = sum(waiting) + (columns + depth) * link.gates
        yield NarrowLayer(depth, columns, tuple(layer.vectors), _effort(layer), link.gates, carried)
        if link.adds:
            del waiting[-1 - link.keeps]


def _plan(call: Caller, layers: Sequence[FusedLayer], x: Array, *how: bool) -> NarrowPlan | None:
    if not fits_a_chain(layers) or any(layer.measures for layer in layers):
        return None
    shapes = tuple(_shapes(layers))
    rows, itemsize = math.prod(x.shape[:-1]), layers[0].dtype.itemsize
    return narrow_plans.plan_narrow(
        call.device.gpu, NarrowProblem(rows, shapes, itemsize, call.groups, *how)
    )


def _spec(
    plan: NarrowPlan,
    layers: Sequence[FusedLayer],
    x: Array,
    mask: Arrays,
    y: Result | None = None,
    **slots: Any,
) -> dict[str, Any]:
    def of_layer(layer: FusedLayer) -> Arrays:
        trained = ["w", *layer.trained_vectors] * plan.problem.goes_back
        parts = {f"d{n}": Result((plan.blocks, *layer.operands[n].shape)) for n in trained}
        shape = {"depth": len(layer.w), "columns": layer.w.shape[1]}
        drawn = mask if layer.after.dropout else {}
        return layer.after.options | layer.link.options | shape | layer.operands | drawn | parts

    chain = {"x": x, "y": y, "layer_count": len(layers), "layers": list(map(of_layer, layers))}
    return plan.spec(**slots) | {"type": type_code(layers[0].dtype), "chain": chain}


def _gradients(spec: Mapping[str, Any], made: Mapping[Any, Array]) -> list[LayerGradients]:
    """A part that has not been `made` yet stays a `Result`."""
    parts = [
        {name[1:]: made.get(slot, slot) for name, slot in layer.items() if isinstance(slot, Result)}
        for layer in spec["chain"]["layers"]
    ]
    return [LayerGradients({"parts": own.pop("w")}, own) for own in parts]


def infers_sooner(call: Caller, layers: Sequence[FusedLayer], x: Array) -> bool:
    gpu, plan = call.device.gpu, _plan(call, layers, x, False)
    return plan is not None and narrow_plans.microseconds(gpu, plan) < plans.time_of_inference(
        gpu, problems_of(call, layers, plan.problem.rows), may_take_rows(layers)
    )


def forward(call: Caller, layers: Sequence[FusedLayer], x: Array, mask: Arrays) -> Array:
    """For a chain that `infers_sooner`."""
    plan = _plan(call, layers, x, False)
    assert plan is not None
    y = Result((*x.shape[:-1], layers[-1].w.shape[1]), layers[0].dtype)
    return call("narrow", _spec(plan, layers, x, mask, y), plan.launch)[y]


def backward(
    call: Caller, layers: Sequence[FusedLayer], x: Array, mask: Arrays, dy: Array, wants_dx: bool
) -> tuple[Passes, Array | None] | None:
    """Both passes from x, unless they are quicker layer by layer."""
    plan = _plan(call, layers, x, True)
    if plan is None or not steps_sooner(call, layers, plan):
        return None
    dx = Result(x.shape, x.dtype) if wants_dx else None
    spec = _spec(plan, layers, x, mask, dy=dy, dx=dx)
    made = call("narrow", spec, plan.launch)
    return Passes(x, _gradients(spec, made), [], None, None), made.get(dx)


def obstacle(layers: Sequence[FusedLayer]) -> str | None:
    """The key in `MISSES` for a step that `differentiate` has left, unless its layers are wide."""
    if not fits_a_chain(layers) or any(
        max(layer.shape) > narrow_plans.MAX_WIDTH for layer in layers
    ):
        return None
    return "batch_norm" if any(layer.measures for layer in layers) else "chip"


def steps_sooner(call: Caller, layers: Sequence[FusedLayer], plan: NarrowPlan) -> bool:
    gpu, problems = call.device.gpu, problems_of(call, layers, plan.problem.rows)
    layered = plans.time_of_step(gpu, problems, plan.problem.clips)
    even = _EVEN_WITH_ONE_TILE if plan.tiles == plan.blocks else _EVEN
    return narrow_plans.microseconds(gpu, plan) < even * layered


def differentiate(
    call: Caller,
    layers: Sequence[FusedLayer],
    x: Array,
    mask: Arrays,
    loss: RowLosses,
    of_loss: Arrays,
    may_step: bool,
    clips: bool,
) -> Passes | None:
    """Both passes, unless they are quicker layer by layer. `of_loss` has the loss's operands."""
    plan = _plan(call, layers, x, True, may_step, clips)
    if plan is None or not steps_sooner(call, layers, plan):
        return None
    x = x.reshape(-1, x.shape[-1])
    losses, counters = Result(() if plan.steps else (plan.blocks,)), Result((3,), jnp.int32)
    largest = None if plan.steps else Result((plan.blocks,))
    head = {"losses": losses, "counters": counters, "largest": largest}
    spec = _spec(plan, layers, x, mask) | {"layer": loss.options | of_loss | head}

    def launch(update: Mapping[str, Any]) -> dict[Any, Array]:
        return call("narrow", spec | {"update": update}, plan.launch)

    made = {} if plan.steps else launch({})
    gradients = _gradients(spec, made)
    if plan.steps:
        return Passes(x, gradients, [], losses, counters, launch)
    return Passes(x, gradients, [{"of_dz": made[largest]}], made[losses], made[counters])
