"""16-bit copies of float32 weights, for the steps in which they save more time than they take."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from ..layers import FusedLayer
from . import estimates, plans
from .call import Caller, Launch, Result, type_code
from .layers import problems_of, source_of
from .plans import THREADS
from .tiles import MAX_MEMBERS, UNUSED_TILING, ceil_div, pitch_of

# A thread's, which it has in flight together.
_QUADS = 4


def _rounded(call: Caller, matrices: Sequence[Array], dtype: jnp.dtype) -> list[Array]:
    members, blocks = [], 0
    for matrix in matrices:
        shape = dict(zip(("rows", "columns"), matrix.shape, strict=True))
        copy = {"parts": matrix, "w": Result(matrix.shape, dtype)}
        members.append(shape | copy | {"first_block": blocks, "repeats": _QUADS})
        blocks += ceil_div(matrix.size, 4 * _QUADS * THREADS)
    update = {"member_count": len(members), "members": members}
    spec = {"type": type_code(dtype), "tiling": UNUSED_TILING._asdict(), "update": update}
    made = call("round_copies", spec, Launch(blocks, THREADS, 0, 4))
    return [made[member["w"]] for member in members]


def _gainers(call: Caller, layers: Sequence[FusedLayer], rows: int) -> dict[int, float]:
    """The microseconds that a copy saves, for each layer where it does."""
    problems = problems_of(call, layers, rows)
    gains: dict[int, float] = {}
    for position, layer in enumerate(layers):
        (depth, columns), link = layer.shape, layer.link
        if not depth or link.is_side or columns != pitch_of(columns):
            continue
        own = [problems[position]]
        if (source := source_of(layers, position)) >= 0:
            own.append(problems[source]._replace(depth=columns, is_backward=True))
        gain = plans.gain_by_copy(call.device.gpu, [p._replace(has_twin=link.gates) for p in own])
        if gain > 0:
            gains |= {position - 1: 0.0} if link.gates else {}
            gains[position] = gain
    return gains


def with_copies(
    call: Caller, layers: Sequence[FusedLayer], x: Array
) -> tuple[Sequence[FusedLayer], Array]:
    """The layers and x for both passes of a step. One launch rounds x too, if that needs it."""
    dtype, x = layers[0].dtype, x.reshape(-1, x.shape[-1])
    gains = _gainers(call, layers, len(x)) if dtype.itemsize == 2 else {}
    takes_x = x.dtype == jnp.float32 and x.shape[1] == pitch_of(x.shape[1])
    takes_x &= len(gains) < MAX_MEMBERS
    if sum(gains.values()) <= (0 if takes_x else estimates.LAUNCH):
        return layers, x
    # The first layers go last, and so are still in the cache.
    matrices = {i: layers[i].w for i in reversed(gains)} | ({-1: x} if takes_x else {})
    copies = dict(zip(matrices, _rounded(call, list(matrices.values()), dtype), strict=True))
    return [
        layer._replace(operands=layer.operands | {"w": copies[i]}) if i in copies else layer
        for i, layer in enumerate(layers)
    ], copies.get(-1, x)
