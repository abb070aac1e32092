"""Emits the custom call, in the convention that ``ffi/common/call.h`` reads."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import mlir

from . import modules
from .batching import over_groups
from .op import Arrays, Op, Site, Spec, group_shape, one_group, result_specs
from .trees import Path, by_path, in_form_of


def _is_one_run(shape: tuple[int, ...], full: tuple[int, ...]) -> bool:
    """Whether the group axes that an operand does not share lie side by side."""
    own = (size == whole for size, whole in zip(shape, full, strict=False) if whole != 1)
    return sum(is_own for is_own, _ in itertools.groupby(own)) <= 1


def _buffer_name(path: Path) -> str:
    """Its own name, and then its place in any list: ``("layers", 2, "w")`` is "w2"."""
    names = [key for key in path if isinstance(key, str)]
    return names[-1] + "".join(str(key) for key in path if isinstance(key, int))


def launch(op: Op, operands: Arrays, groups: int, module: str, site: Site) -> Arrays:
    assert op.target is not None
    if generated := op.generated(site, **one_group(operands, groups)):
        return over_groups(generated, operands, groups)
    lead = group_shape(operands, groups)
    in_place = op.in_place(operands)

    def placed(path: Path, array: Array) -> Array:
        # XLA can only partition operands that have every group axis in full.
        shareable = site.devices == 1 and path not in in_place.values()
        is_shared_by_all = set(array.shape[:groups]) <= {1}
        if shareable and (
            is_shared_by_all or (op.shares_in_part and _is_one_run(array.shape, lead))
        ):
            return array
        return jnp.broadcast_to(array, (*lead, *array.shape[groups:]))

    specs = result_specs(op, operands, groups)
    inputs, results = by_path(operands), by_path(specs)
    if scratch := op.scratch(site, **one_group(operands, groups)):
        results["scratch",] = Spec((*lead, *scratch.shape), np.dtype(scratch.dtype))
    names = " ".join(map(_buffer_name, [*inputs, *results]))
    attributes = op.attributes() | {"names": names, "group_axes": groups}
    outputs = _custom_call.bind(
        *itertools.starmap(placed, inputs.items()),
        target=modules.target_name(module, op.target),
        results=tuple(results.values()),
        aliases=tuple(
            (list(inputs).index(operand), list(results).index(result))
            for result, operand in in_place.items()
        ),
        attributes=tuple(attributes.items()),
        partitioned_axes=groups if site.devices > 1 else 0,
    )
    return in_form_of(specs, dict(zip(results, outputs, strict=True)))


def _sharding_rule(avals_in: list[Any], avals_out: list[Any], axes: int) -> str:
    """Tells Shardy that the first `axes` axes of all buffers go together, and no others do."""
    sizes = list(avals_out[0].shape[:axes])

    def factor(index: int) -> str:
        return chr(ord("i") + index) if index < 18 else f"z_{index - 17}"

    def factors(aval: Any) -> str:
        first = len(sizes)
        sizes.extend(aval.shape[axes:])
        return f"[{', '.join(map(factor, [*range(axes), *range(first, len(sizes))]))}]"

    operands, results = (", ".join(map(factors, avals)) for avals in (avals_in, avals_out))
    bounds = ", ".join(f"{factor(index)}={size}" for index, size in enumerate(sizes))
    return f"#sdy.op_sharding_rule<({operands})->({results}) {{{bounds}}}, custom>"


def _encode(value: Any) -> Any:
    if isinstance(value, str | bytes):
        return value
    if isinstance(value, tuple):
        return np.array(value, np.int64)
    return np.float64(value) if isinstance(value, float) else np.int64(value)


def _lower(
    ctx: Any,
    *values: Any,
    target: str,
    results: tuple[Spec, ...],
    aliases: tuple[tuple[int, int], ...],
    attributes: tuple[tuple[str, Any], ...],
    partitioned_axes: int,
) -> Any:
    partitioning = {}
    if partitioned_axes:
        rule = _sharding_rule(ctx.avals_in, ctx.avals_out, partitioned_axes)
        partitioning = {
            "sdy.sharding_rule": mlir.ir.Attribute.parse(rule),
            "mhlo.frontend_attributes": mlir.ir_attribute(
                {"num_batch_dims": str(partitioned_axes)}
            ),
        }
    lowering = jax.ffi.ffi_lowering(
        target, operand_output_aliases=dict(aliases), extra_attributes=partitioning
    )
    return lowering(ctx, *values, **{name: _encode(value) for name, value in attributes})


_custom_call = Primitive("jaxdense_custom_call")
_custom_call.multiple_results = True
_custom_call.def_abstract_eval(
    lambda *avals, results, **params: [jax.core.ShapedArray(*spec) for spec in results]
)
mlir.register_lowering(_custom_call, _lower)
