"""What an op declares, and the one primitive that carries every op."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple, Protocol

import jax
import jax.export
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import xla

from .._base.misses import missing
from .backend import current_backend, use_backend
from .trees import Path, by_path
from .varying import vary_together

# Operands or results by name. Each may be a pytree, such as a list with a dict for each layer.
Arrays = dict[str, Any]
# Another function from an op's operands to its results, if there is one.
Substitute = Callable[..., Arrays] | None


class Shaped(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> Any: ...


@dataclasses.dataclass(frozen=True)
class Spec:
    shape: tuple[int, ...]
    dtype: Any

    def __iter__(self) -> Iterator[Any]:
        return iter((self.shape, self.dtype))


def like(array: Shaped, dtype: Any = None) -> Spec:
    return Spec(array.shape, array.dtype if dtype is None else dtype)


def nominal(size: int) -> int:
    """A size to tune by, also where ``jax.export`` has left it symbolic."""
    return 1024 if jax.export.is_symbolic_dim(size) else size


class Site(NamedTuple):
    """Where a call is being lowered to."""

    kernels: str  # "cpu" or "cuda"
    devices: int  # that XLA may spread the call over
    groups: int
    is_emulated: bool = False
    is_exported: bool = False  # so that another machine may run it


@dataclasses.dataclass(frozen=True)
class Op:
    """A function from named arrays to named arrays, with its static options as fields.

    Every method speaks of one *group*: one ensemble member, or one device's piece of the batch.
    The mechanism adds the group axes. An op must define `target`, `results`, and `reference` or
    `in_turn`. The other members have defaults.
    """

    @property
    def target(self) -> str | None:
        """The kernel's name in ``ffi/ops/table.h``. None lowers the reference."""
        return None

    @property
    def rows(self) -> tuple[Any, ...]:
        """The names or paths of operands and results that begin with row axes. The first leads."""
        return ()

    @property
    def feature_axes(self) -> int:
        """How many axes of the leading operand follow its row axes."""
        return 1

    @property
    def numbers_rows(self) -> bool:
        """Whether a row's result depends on the row's position, or on the number of rows."""
        return False

    @property
    def shares_in_part(self) -> bool:
        """Whether the kernel can read an operand that some groups share, but not all."""
        return True

    @property
    def prefers_reference(self) -> bool:
        """Whether XLA makes faster code for a GPU of the reference than the kernel is."""
        return False

    @property
    def overwrites(self) -> tuple[str, ...]:
        """The operands, at any depth, that a result ``new_<name>`` beside them replaces."""
        return ()

    @property
    def keeps(self) -> tuple[str, ...]:
        """The results of `for_gradient` that `backward` reads."""
        return ()

    def results(self, *args: Any, **operands: Any) -> Arrays:
        """The results' shapes and types, from those of the operands."""
        return {f"new_{n}": like(operands[n]) for n in self.overwrites if operands.get(n)}

    def reference(self, *args: Any, **operands: Any) -> Arrays:
        """The definition, in ``jax.numpy``."""
        with use_backend("reference"):
            return self.in_turn(**operands)

    def in_turn(self, *args: Any, **operands: Any) -> Arrays:
        """The definition by other ops, for one that fuses them."""
        raise NotImplementedError

    def attributes(self) -> dict[str, Any]:
        """The options that the handler reads, with those of a field such as the forward op."""
        found = {}
        for name, value in vars(self).items():
            if isinstance(value, int | float | str):
                found[name] = value
            elif hasattr(value, "attributes"):
                found |= value.attributes()
        return found

    def in_place(self, operands: Arrays) -> dict[Path, Path]:
        """The results that overwrite an operand, each with that operand."""
        paths = (path for path in by_path(operands) if path[-1] in self.overwrites)
        return {(*path[:-1], f"new_{path[-1]}"): path for path in paths}

    def scratch(self, site: Site, *args: Any, **operands: Any) -> Spec | None:
        """The kernel's working memory. It depends on shapes alone, and so does every sum."""
        return None

    def expansion(self, site: Site, *args: Any, **operands: Any) -> Substitute:
        """A composition of other ops to lower at this site in place of the kernel."""
        return None

    def generated(self, site: Site, *args: Any, **operands: Any) -> Substitute:
        """Kernels compiled for these shapes, to launch in place of the general one."""
        return None

    def plain(self, site: Site, *args: Any, **operands: Any) -> Substitute:
        """Plain JAX that is faster on a GPU than the kernel. Only the back end "auto" takes it."""
        return self.reference if self.prefers_reference else None

    def for_pieces(self, operands: Arrays, first_rows: Array) -> tuple["Op", Arrays]:
        """Adapt to a batch cut across devices. Here the arrays do have their group axes."""
        if "seed" not in operands:  # only dropout asks where a piece begins
            return self, operands
        return self, operands | {"first_row": operands.get("first_row", 0) + first_rows}

    def merge(self, partials: Arrays, axes: tuple[int, ...]) -> Arrays:
        """Combine the pieces' results that have no rows, along the group axes `axes`."""
        return jax.tree.map(lambda partial: partial.sum(axes), partials)

    @property
    def composition(self) -> Substitute:
        """Other ops that give the same results, to differentiate in this one's place."""
        return None

    def for_gradient(self) -> "Op":
        """The forward pass to run under differentiation, which may have more results."""
        return self

    def keeping_only(self, read: Collection[str]) -> "Op":
        """The op for a program that reads only those results. It may leave out what it `keeps`."""
        return self

    def backward(self, saved: Arrays, cotangents: Arrays, wanted: Collection[str]) -> Arrays | None:
        """The `wanted` operands' gradients from other ops, or None to use the reference.

        `saved` has the operands and what the op `keeps`. `cotangents` leaves out the zeros.
        """
        return None

    def __call__(self, **given: Any) -> Arrays:
        operands = {name: array for name, array in given.items() if array is not None}
        backend = current_backend()
        if backend == "reference":
            with missing("backend"):
                return self.reference(**jax.tree.map(jax.numpy.asarray, operands))
        return bind(self, vary_together(operands), groups=0, backend=backend)


@dataclasses.dataclass(frozen=True)
class Keeping(Op):
    """An op that returns what it `keeps` only under differentiation."""

    returns_kept: bool = dataclasses.field(default=False, kw_only=True)

    def for_gradient(self) -> Op:
        return dataclasses.replace(self, returns_kept=bool(self.keeps))


class CpuOp(Op):
    """Elementwise work with a kernel for one CPU. Elsewhere XLA joins it to the work around it."""

    def expansion(self, site: Site, *args: Any, **operands: Any) -> Substitute:
        return None if site.kernels == "cpu" and site.devices == 1 else self.reference


def row_paths(op: Op) -> list[Path]:
    return [(name,) if isinstance(name, str) else name for name in op.rows]


def row_axes(op: Op, specs: Arrays) -> int:
    """How many row axes one group's row operands have."""
    leaves = by_path(specs)
    lead = next((leaves[path] for path in row_paths(op) if path in leaves), None)
    return 0 if lead is None else len(lead.shape) - op.feature_axes


def one_group(operands: Arrays, groups: int) -> Arrays:
    return jax.tree.map(lambda array: Spec(array.shape[groups:], array.dtype), operands)


def group_shape(operands: Arrays, groups: int) -> tuple[int, ...]:
    """The group axes in full. An operand that the groups share has size 1 there."""
    sizes = zip(*(array.shape[:groups] for array in jax.tree.leaves(operands)), strict=True)
    return tuple(next((size for size in axis if size != 1), 1) for axis in sizes)


def result_specs(op: Op, operands: Arrays, groups: int) -> Arrays:
    """The results with their group axes."""
    lead = group_shape(operands, groups)
    results = op.results(**one_group(operands, groups))
    return jax.tree.map(lambda spec: Spec((*lead, *spec.shape), np.dtype(spec.dtype)), results)


primitive = Primitive("jaxdense")
primitive.multiple_results = True
primitive.def_impl(functools.partial(xla.apply_primitive, primitive))


def bind(op: Op, operands: Arrays, *, groups: int, backend: str) -> Arrays:
    """Apply the op to operands that all begin with `groups` group axes."""
    arrays, tree = jax.tree.flatten(operands)
    outputs = primitive.bind(*arrays, op=op, tree=tree, groups=groups, backend=backend)
    return jax.tree.unflatten(
        jax.tree.structure(op.results(**one_group(operands, groups))), outputs
    )
