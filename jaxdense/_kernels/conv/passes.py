"""The forward pass, the data gradient and the filter gradient as ops.

Each starts with the algorithm that the user named. At lowering it expands into a `plan`ned copy of
itself, with its operands in the form that the kernel takes, or into a JAX composition.
"""

import dataclasses
import functools
import math
from collections.abc import Collection
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from ..._base.arguments import arithmetic_type
from ..._primitive import Arrays, Site, Spec, Substitute, like, nominal
from ..product import Epilogue, rounded_factor
from .compositions import by_fft, by_xla
from .problem import NATIVE, PASSES, Problem


def _by_group(array: Array, groups: int) -> Array:
    """``[..., groups * n]`` as ``[groups, ..., n]``."""
    return jnp.moveaxis(array.reshape(*array.shape[:-1], groups, array.shape[-1] // groups), -2, 0)


def _joined(array: Array) -> Array:
    return jnp.moveaxis(array, 0, -2).reshape(*array.shape[1:-1], len(array) * array.shape[-1])


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Pass(Epilogue):
    problem: Problem
    algorithms: tuple[str, ...]  # for each of PASSES
    plan: tuple[str, int, int, int] | None = None  # the algorithm, chunk, splits and scratch size

    which: ClassVar[str]

    @property
    def feature_axes(self) -> int:
        return self.problem.windows.axes + 1

    def attributes(self) -> dict[str, Any]:
        planned = dict(zip(("algorithm", "chunk", "splits"), self.plan or (), strict=False))
        own = {"depthwise": self.problem.is_depthwise} | self.problem.windows.attributes()
        return super().attributes() | planned | own

    @property
    def _shared(self) -> dict[str, Any]:
        """What the other passes take over."""
        return {"problem": self.problem, "algorithms": self.algorithms, "exact": self.exact}

    def _filter_gradient(self, x: Array, dy: Array, w: Array) -> Array:
        return ConvFilter(**self._shared)(x=x, dy=dy)["dw"].astype(w.dtype)

    def _images(self, lead: Spec, spatial: tuple[int, ...], channels: int) -> Spec:
        return Spec((*self.problem.windows.rows_of(lead), *spatial, channels), lead.dtype)

    def _sums(self, x: Array, w: Array, algorithm: str = "reference") -> Array:
        """The convolution by one of JAX's functions. Only "xla" works in 16 bits."""
        if algorithm == "xla":
            w = w.astype(x.dtype)
        else:
            x, w = x.astype(arithmetic_type(x.dtype)), rounded_factor(w, x.dtype)
        windows = self.problem.windows
        y = (by_fft if algorithm == "fft" else by_xla)(
            self.problem, windows.flattened(x), w, self.exact
        )
        return y.reshape(*windows.rows_of(x), *y.shape[1:])

    def _composed(self, algorithm: str, **operands: Array) -> Arrays:
        raise NotImplementedError

    def _prepared(self, **operands: Array) -> Arrays:
        """Call this planned op's kernel, with operands in the types and layouts of the user."""
        return self(**operands)

    def reference(self, **operands: Array) -> Arrays:
        return self._composed("reference", **operands)

    def _in_groups(self, algorithm: str, **operands: Array) -> Arrays:
        op = dataclasses.replace(self, problem=self.problem.one_group, algorithms=(algorithm,) * 3)
        split = {name: _by_group(array, self.problem.groups) for name, array in operands.items()}
        return jax.tree.map(_joined, jax.vmap(lambda own: op(**own))(split))

    def expansion(self, site: Site, **operands: Spec) -> Substitute:
        if self.plan:
            return None
        images = math.prod(map(nominal, self.problem.windows.rows_of(operands[self.rows[0]])))
        algorithm = self.problem.resolve(
            self.algorithms[PASSES.index(self.which)], self.which, site, images
        )
        if algorithm not in NATIVE:
            return functools.partial(self._composed, algorithm)
        if not self.problem.runs_whole(algorithm):
            return functools.partial(self._in_groups, algorithm)
        plan = self.problem.plan(algorithm, self.which, site, max(1, images // site.devices))
        return dataclasses.replace(self, plan=(algorithm, *plan))._prepared

    def scratch(self, site: Site, **operands: Spec) -> Spec | None:
        size = self.plan[-1] if self.plan else 0
        return Spec((size,), arithmetic_type(operands[self.rows[0]].dtype)) if size else None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Conv(_Pass):
    which = "forward"
    target = "conv"
    rows = ("x", "y", "z")

    def results(self, x: Spec, **_: Spec) -> dict[str, Spec]:
        return self.finished_specs(
            self._images(x, self.problem.windows.output, self.problem.outputs)
        )

    def _composed(self, algorithm: str, **operands: Array) -> Arrays:
        finish = self.finish if algorithm == "reference" else self.finish_natively
        return finish(
            self._sums(operands["x"], operands["w"], algorithm),
            operands.get("bias"),
            operands["x"].dtype,
        )

    def _prepared(self, **operands: Array) -> Arrays:
        return self(**operands | {"w": operands["w"].astype(operands["x"].dtype)})

    def backward(self, saved: Arrays, cotangents: Arrays, wanted: Collection[str]) -> Arrays | None:
        if "z" in cotangents:
            return None
        gradients = self.back_to_sums(saved, cotangents["y"], wanted)
        dz = gradients.pop("x")
        if "x" in wanted:
            gradients["x"] = ConvData(**self._shared)(dy=dz, w=saved["w"])["dx"]
        if "w" in wanted:
            gradients["w"] = self._filter_gradient(saved["x"], dz, saved["w"])
        return gradients


@dataclasses.dataclass(frozen=True, kw_only=True)
class ConvData(_Pass):
    which = "data"
    target = "conv_data"
    rows = ("dy", "dx")

    @property
    def _folds(self) -> bool:
        return self.plan is not None and self.plan[0] == "gemm"

    def results(self, dy: Spec, w: Spec) -> dict[str, Spec]:
        shape, dtype = self._images(dy, self.problem.windows.input, self.problem.inputs)
        return {"dx": Spec(shape, arithmetic_type(dtype) if self._folds else dtype)}

    def _composed(self, algorithm: str, **operands: Array) -> Arrays:
        dy, w = operands["dy"], operands["w"]
        zeros = jnp.zeros(*self.results(like(dy), like(w))["dx"])
        y, pull_back = jax.vjp(lambda x: self._sums(x, w, algorithm), zeros)
        return {"dx": pull_back(dy.astype(y.dtype))[0]}

    def _prepared(self, **operands: Array) -> Arrays:
        dy, w = operands["dy"], operands["w"].astype(operands["dy"].dtype)
        w = w if self._folds or self.problem.is_depthwise else w.swapaxes(-1, -2)
        return {"dx": self(dy=dy, w=w)["dx"].astype(dy.dtype)}

    def backward(self, saved: Arrays, cotangents: Arrays, wanted: Collection[str]) -> Arrays:
        x, w, gradients = cotangents["dx"], saved["w"], {}
        if "dy" in wanted:
            gradients["dy"] = Conv(**self._shared)(x=x, w=w)["y"]
        if "w" in wanted:
            gradients["w"] = self._filter_gradient(x, saved["dy"], w)
        return gradients


@dataclasses.dataclass(frozen=True, kw_only=True)
class ConvFilter(_Pass):
    which = "filter"
    target = "conv_filter"
    rows = ("x", "dy")

    def results(self, x: Spec, dy: Spec) -> dict[str, Spec]:
        return {"dw": Spec(self.problem.filter_shape, arithmetic_type(x.dtype))}

    def _composed(self, algorithm: str, **operands: Array) -> Arrays:
        x, dy = operands["x"], operands["dy"]
        zeros = jnp.zeros(self.problem.filter_shape, arithmetic_type(x.dtype))
        y, pull_back = jax.vjp(lambda w: self._sums(x, w, algorithm), zeros)
        return {"dw": pull_back(dy.astype(y.dtype))[0]}
