"""What the layers with leaves and options of their own have in common."""

import collections
import dataclasses
import inspect
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from .._base.arguments import arithmetic_type, as_floating
from .._base.record import Record
from .chain import ChainLayer
from .layer import Role, check_option_names, converted, layer_types

Shape = tuple[int, ...]
TYPES = ("dtype", "param_dtype")


def option(name: str) -> Any:
    return property(operator.attrgetter(f"_options.{name}"))


def options_type(module: str, name: str, fields: Sequence[str], **more: Any) -> Any:
    """A named tuple. Pickle finds it under that name in that module."""
    return collections.namedtuple(name, fields, module=module, **more)


class BasicLayer(Record, ChainLayer):
    """A subclass is a `layer_class` whose fields are its leaves, and `_options`.

    All options are that one static field, since every jitted call handles each field of each layer.
    """

    # Each leaf's role, and the value that a new one starts from. The first decides the sizes.
    _LEAVES: ClassVar[dict[str, tuple[Role, int]]] = {}
    _BIASES: ClassVar[tuple[str, ...]] = ()  # the leaves that go with `use_bias`
    _CHECKS: ClassVar[dict[str, Callable[[Any], Any]]]  # of the options, but for the types
    _Options: ClassVar[Any]  # a named tuple

    _options: Any
    dtype = option("dtype")
    param_dtype = option("param_dtype")

    @classmethod
    def _used(cls, options: Mapping[str, Any]) -> list[str]:
        """The leaves that are not None."""
        return [name for name in cls._LEAVES if name not in cls._BIASES or options["use_bias"]]

    @classmethod
    def _shapes(cls, first: Shape, options: Mapping[str, Any]) -> dict[str, Shape]:
        """Of all leaves, from that of the first, which it checks. Leading axes are a stack's."""
        raise NotImplementedError

    @classmethod
    def _types(cls, options: Mapping[str, Any], current: Any = jnp.float32) -> dict[str, Any]:
        return layer_types(options["dtype"], options["param_dtype"], current)

    @classmethod
    def _checked(cls, options: Mapping[str, Any]) -> dict[str, Any]:
        return {name: check(options[name]) for name, check in cls._CHECKS.items()} | cls._types(
            options
        )

    @classmethod
    def _defaults(cls) -> dict[str, Any]:
        parameters = inspect.signature(cls.create).parameters.values()  # type: ignore[attr-defined]
        return {p.name: p.default for p in parameters if p.default is not p.empty}

    @classmethod
    def _assemble(cls, leaves: Mapping[str, Any], options: Mapping[str, Any]) -> Self:
        """A checked layer. The vectors that `leaves` lacks start afresh."""
        options, arrays = cls._checked(options), dict.fromkeys(cls._LEAVES)
        for i, name in enumerate(cls._used(options)):
            role, start = cls._LEAVES[name]
            given: Any = None if i and leaves.get(name) is None else as_floating(name, leaves[name])
            if i == 0:
                shapes, beside = cls._shapes(given.shape, options), f"{name} {given.shape}"
            dtype = options["param_dtype"]
            dtype = arithmetic_type(dtype) if role is Role.STATISTIC else dtype
            leaf = jnp.full(shapes[name], start, dtype) if given is None else given
            if leaf.shape != shapes[name]:
                raise ValueError(
                    f"{name} has shape {leaf.shape}, expected {shapes[name]} beside {beside}."
                )
            arrays[name] = converted(name, leaf, dtype)
        return cls(**arrays, _options=cls._Options(**options))

    @classmethod
    def _check_are_used(cls, given: Mapping[str, Any], options: Mapping[str, Any]) -> None:
        used = cls._used(cls._checked(options))
        for name in cls._LEAVES:
            if name in given and (given[name] is not None) != (name in used):
                deciding = (
                    f"{o}={options[o]!r}" for o in ("norm", "kind", "use_bias") if o in options
                )
                which = "a block with " + " and ".join(deciding) if cls._BIASES else "this layer"
                raise ValueError(
                    f"{name} {'is needed' if name in used else 'is not used'} by {which}."
                )

    @property
    def _names(self) -> list[str]:
        return self._used(self._options._asdict())

    def replace(self, **changes: Any) -> Self:
        """A checked copy with other leaves or options. An option may add or drop leaves."""
        names = (*self._LEAVES, *self._options._fields)
        check_option_names(f"{type(self).__name__}.replace", changes, names)
        options = {name: changes.get(name, own) for name, own in self._options._asdict().items()}
        if "use_bias" not in changes and (biases := changes.keys() & self._BIASES):
            options["use_bias"] = changes[min(biases)] is not None
        if changes.keys() & TYPES:
            wanted = options | {"param_dtype": changes.get("param_dtype")}
            options |= self._types(wanted, self.param_dtype)
        self._check_are_used(changes, options)
        leaves = {name: changes.get(name, getattr(self, name)) for name in self._LEAVES}
        return self._assemble(leaves, options)

    def astype(self, dtype: DTypeLike, param_dtype: DTypeLike | None = None) -> Self:
        """A copy that computes in ``dtype``.

        By default the leaves are never narrowed, so changing ``dtype`` and back loses nothing.
        A narrower ``param_dtype`` is refused if a value would overflow.
        """
        return self.replace(dtype=dtype, param_dtype=param_dtype)

    def _role(self, leaf_name: str) -> Role:
        return self._LEAVES[leaf_name][0]

    def _usual(self) -> dict[str, Any]:
        """The options that `repr` leaves out."""
        return self._defaults()

    def __repr__(self) -> str:
        leaves: dict[str, Array] = {name: getattr(self, name) for name in self._names}
        stack: Shape = ()
        for name, first in list(leaves.items())[:1]:
            rank = 2 if self._role(name) in (Role.WEIGHT, Role.TABLE) else 1
            if len(getattr(first, "shape", ())) < rank:  # a mask, or another tree in this form
                return (
                    f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in leaves.items())})"
                )
            stack = first.shape[:-rank]
        sizes = " x ".join(map(str, (*stack, self.in_features))) + f" -> {self.out_features}"
        options = {name: getattr(self, name) for name in self._CHECKS}
        return self._describe(sizes, options, self._usual())


Kind = TypeVar("Kind", bound=type[BasicLayer])


def layer_class(cls: Kind) -> Kind:
    """Makes a frozen pytree of it."""
    cls.__annotations__["_options"] = Any
    dataclasses.dataclass(frozen=True, eq=False, repr=False, init=False)(cls)
    jax.tree_util.register_dataclass(cls, data_fields=list(cls._LEAVES), meta_fields=["_options"])
    cls._remedy = cls._remedy or f"Call {cls.__name__}.create, or replace on a layer."
    return cls
