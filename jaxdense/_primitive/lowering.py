"""Decides, once the platform is known, what a call becomes: a kernel, other ops or jax.numpy."""

import contextlib
import functools
import math
import warnings
from typing import Any

import jax
from jax import Array
from jax.interpreters import mlir

from .._base.misses import missing
from . import modules
from .backend import use_backend
from .batching import over_groups
from .launch import launch
from .op import Arrays, Op, Site, group_shape, nominal, one_group, primitive, result_specs
from .pieces import launch_in_pieces
from .trees import by_path, in_form_of


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(f"jaxdense runs its slower jax.numpy reference: {reason}.", stacklevel=2)


def native_module(backend: str, platform: str) -> str | None:
    """The module whose kernels serve that choice on that platform; None for the reference."""
    if backend == "cuda-emulated":
        if platform != "cpu":
            raise RuntimeError("the back end 'cuda-emulated' runs on CPU devices only")
        if modules.load("_cuda_emulated") is None:
            raise RuntimeError("this build has no CUDA emulator. `make test` builds one.")
        return "_cuda_emulated"
    reason = modules.why_not_native(platform)
    if reason is None:
        if platform == "cuda":
            modules.load_beside_other_gpus()
        return f"_{platform}"
    if backend == "native":
        raise RuntimeError(f"the back end is 'native', but {reason}.")
    _warn_once(reason)
    return None


def _automatic_devices(context: Any) -> int:
    """How many devices XLA may spread a call over. Inside ``shard_map`` it sees only one."""
    if hasattr(context, "num_devices"):
        return context.num_devices
    sizes = getattr(getattr(context, "mesh", None), "shape", {})
    return math.prod(size for axis, size in sizes.items() if axis not in context.manual_axes)


def _may_take_plain(backend: str, platform: str) -> bool:
    return backend == "auto" and platform == "cuda"


def _execute(
    op: Op,
    operands: Arrays,
    groups: int,
    backend: str,
    platform: str,
    devices: int,
    is_exported: bool,
) -> Arrays:
    shapes = jax.tree.leaves((operands, result_specs(op, operands, groups)))
    has_work = op.target is not None and not any(0 in array.shape for array in shapes)
    module = native_module(backend, platform) if has_work else None
    if module is None:
        with missing("device" if has_work else "derivative" if op.target is None else None):
            return over_groups(op.reference, operands, groups)
    count = math.prod(map(nominal, group_shape(operands, groups)))
    site = Site(
        "cpu" if module == "_cpu" else "cuda",
        devices,
        count,
        module == "_cuda_emulated",
        is_exported,
    )
    specs = one_group(operands, groups)
    with use_backend(backend):
        if _may_take_plain(backend, platform) and (plain := op.plain(site, **specs)):
            with missing("plain"):
                return over_groups(plain, operands, groups)
        if expansion := op.expansion(site, **specs):
            return over_groups(expansion, operands, groups)
        if op.overwrites and devices > 1 and (groups or op.rows):
            with missing("in_place"):
                return over_groups(op.reference, operands, groups)
        return (launch if devices == 1 else launch_in_pieces)(op, operands, groups, module, site)


def _lower(
    ctx: Any,
    *values: Any,
    op: Op,
    tree: Any,
    groups: int,
    backend: str,
    platform: str | None = None,
) -> Any:
    others = (name for name in ctx.module_context.platforms if name not in ("cpu", "cuda"))
    platform = platform or next(others)
    devices = _automatic_devices(ctx.module_context.axis_context)
    is_exported = ctx.module_context.lowering_parameters.for_export

    def execute(*arrays: Array) -> list[Array]:
        operands = tree.unflatten(arrays)
        results = _execute(op, operands, groups, backend, platform, devices, is_exported)
        return jax.tree.leaves(in_form_of(result_specs(op, operands, groups), by_path(results)))

    # Shardings have been checked by now, so the work below is traced without them.
    with contextlib.ExitStack() as stack:
        if not jax.sharding.get_abstract_mesh().empty:
            stack.enter_context(jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())))
        avals_in, avals_out = (
            [jax.core.ShapedArray(aval.shape, aval.dtype) for aval in avals]
            for avals in (ctx.avals_in, ctx.avals_out)
        )
        plain = ctx.replace(avals_in=avals_in, avals_out=avals_out)
        return mlir.lower_fun(execute, multiple_results=True)(plain, *values)


mlir.register_lowering(primitive, _lower)
for _platform in ("cpu", "cuda"):
    mlir.register_lowering(primitive, functools.partial(_lower, platform=_platform), _platform)
