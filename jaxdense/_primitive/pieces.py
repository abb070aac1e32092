"""Lets XLA spread a kernel over devices.

XLA partitions a custom call along leading axes that all its buffers have. So the batch is cut into
pieces, which become groups. Results without rows are merged in ``jax.numpy``, and XLA makes an
all-reduce of that.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp

from .launch import launch
from .op import Arrays, Op, Site, group_shape, nominal, one_group, result_specs, row_axes
from .trees import by_path


def _cut(op: Op, specs: Arrays, batch: tuple[int, ...], devices: int) -> tuple[int, ...]:
    """The new group axes: some whole row axes, then the next one in up to `devices` pieces.

    Any row axis may be the sharded one, so it takes as many as it can. But each piece has its own
    copy of the buffers without rows, and those must not outgrow the batch.
    """
    sizes = [
        (path[0], math.prod(spec.shape))
        for tree in (specs, op.results(**specs))
        for path, spec in by_path(tree).items()
    ]
    of_rows = sum(size for name, size in sizes if name in op.rows)
    copied = sum(size for _, size in sizes) - of_rows
    cuts = [(*batch[:axis], math.gcd(size, devices)) for axis, size in enumerate(batch)]
    return [cut for cut in cuts if math.prod(cut) * copied <= max(of_rows, devices * copied)][-1]


def launch_in_pieces(op: Op, operands: Arrays, groups: int, module: str, site: Site) -> Arrays:
    specs = one_group(operands, groups)
    lead = next((specs[name] for name in op.rows if name in specs), None)
    batch = () if lead is None else lead.shape[: row_axes(op, specs)]
    if not batch or any(nominal(size) is not size for size in batch):
        return launch(op, operands, groups, module, site)
    cut = _cut(op, specs, batch, site.devices)
    pieces, new_axes = math.prod(cut), tuple(range(groups, groups + len(cut)))

    def in_pieces(name: str, array: Any) -> Any:
        if name not in op.rows:
            return jax.tree.map(lambda leaf: jnp.expand_dims(leaf, new_axes), array)
        size, *rest = array.shape[new_axes[-1] :]
        return array.reshape(*array.shape[:groups], *cut, size // cut[-1], *rest)

    first_rows = jnp.arange(pieces, dtype=jnp.uint32) * jnp.uint32(math.prod(batch) // pieces)
    piece_op, cut_operands = op.for_pieces(
        {name: in_pieces(name, array) for name, array in operands.items()},
        first_rows.reshape((1,) * groups + cut),
    )
    count = math.prod(group_shape(operands, groups)) * pieces
    site = site._replace(groups=max(1, count // site.devices))
    partials = launch(piece_op, cut_operands, groups + len(cut), module, site)
    shapes = result_specs(op, operands, groups)
    rows = {name: a.reshape(shapes[name].shape) for name, a in partials.items() if name in op.rows}
    return rows | op.merge({name: a for name, a in partials.items() if name not in rows}, new_axes)
