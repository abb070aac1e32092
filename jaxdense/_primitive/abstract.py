"""The types of an op's results: shapes from the op, and on an explicit mesh their shardings."""

from typing import Any

import jax
from jax.sharding import PartitionSpec

from .op import Op, one_group, primitive, result_specs, row_axes, row_paths
from .trees import Path, by_path


def _partitions(aval: Any) -> tuple[Any, ...]:
    given = tuple(aval.sharding.spec)
    return given + (None,) * (len(aval.shape) - len(given))


def _common(avals: list[Any], axes: int) -> list[Any]:
    """The partitions of the first `axes` axes. The first operand to use a mesh axis decides."""
    chosen: list[Any] = [None] * axes
    used: set[Any] = set()
    for aval in avals:
        for axis, partition in enumerate(_partitions(aval)[:axes]):
            names = set(partition) if isinstance(partition, tuple) else {partition}
            if partition is not None and chosen[axis] is None and not names & used:
                chosen[axis] = partition
                used |= names
    return chosen


@primitive.def_abstract_eval
def _abstract_eval(*avals: Any, op: Op, tree: Any, groups: int, backend: str) -> list[Any]:
    operands, rows = tree.unflatten(avals), row_paths(op)
    leaves, specs = by_path(operands), by_path(result_specs(op, operands, groups))
    # Every operand varies along the same manual axes, so any one passes that on.
    anchor = next((aval for aval in avals if not aval.sharding.mesh.empty), avals[0])
    with_rows = [leaves[path] for path in rows if path in leaves]
    of_groups = _common([*with_rows, *avals], groups)
    of_rows = _common(with_rows, groups + row_axes(op, one_group(operands, groups)))
    if any(of_groups) and not any(of_rows):
        of_rows[:groups] = of_groups
    overwritten = {result: leaves[path] for result, path in op.in_place(operands).items()}

    def result(path: Path) -> Any:
        shape, dtype = specs[path]
        leading = of_rows if path in rows else of_groups
        twin = overwritten.get(path, with_rows[0] if path in rows and with_rows else None)
        if twin is not None and twin.shape == shape and any(_partitions(twin)):
            leading = list(_partitions(twin))
        spec = PartitionSpec(*leading, *[None] * (len(shape) - len(leading)))
        sharding = anchor.sharding.update(spec=spec)
        return anchor.update(shape=shape, dtype=dtype, weak_type=False, sharding=sharding)

    return [result(path) for path in specs]


def sharded_like(array: jax.Array, aval: Any) -> jax.Array:
    """On an explicit mesh, a gradient must be sharded as its operand is."""
    if _partitions(jax.typeof(array)) == _partitions(aval):
        return array
    sharding = aval.sharding if not aval.sharding.mesh.empty else PartitionSpec()
    return jax.sharding.reshard(array, sharding)
