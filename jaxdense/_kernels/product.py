"""The matrix product with bias and activation, and its gradients."""

import dataclasses
import math
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .._base.arguments import arithmetic_type
from .._primitive import Arrays, Op, Shaped, Site, Spec, Substitute
from .activations import activate
from .normalize import Normalize, rounded
from .parts import matrix_shape, parts_of

# On a GPU, a product with more multiply-adds than this for each element moved goes to XLA.
_FUSED_INTENSITY_LIMIT = 256


def fusion_pays(site: Site, m: int, n: int, k: int) -> bool:
    """Whether our kernel runs an ``[m, k] x [k, n]`` product, or XLA's ``dot`` does.

    Fusion saves passes over memory, so it pays while memory traffic is a fair share of the time.
    The product does ``m n k`` multiply-adds and moves ``m k + k n + m n`` elements. An A100 does
    about 200 TF32 multiply-adds in the time it moves one float32 (78e12 against 0.39e12 a second),
    and the same in 16 bits. Well past that ratio only the tensor cores' rate matters, and there
    cuBLAS is ahead. On the CPU our kernel is the faster one at every size.
    """
    return site.kernels == "cpu" or m * n * k <= _FUSED_INTENSITY_LIMIT * (m * k + k * n + m * n)


def split_scratch(site: Site, m: int, n: int, k: int, shape: Any, dtype: Any) -> Spec | None:
    """Partial products, for a result too small to keep the machine busy unless k is cut too."""
    tiles = math.ceil(m / 64) * math.ceil(n / 64)
    depth = 1024 if site.kernels == "cpu" else 128  # the least that repays a pass over the result
    splits = parts_of(site, k * 64 * 64, at_most=k // depth, beside=2 * tiles)
    return Spec((splits, *shape), arithmetic_type(dtype)) if splits > 1 else None


def wants_exact_products() -> bool:
    """Whether ``jax.default_matmul_precision`` forbids rounding float32 factors to TF32."""
    allows_tf32 = (None, "default", "fastest", "bfloat16", "high", "tensorfloat32", "bfloat16_3x")
    precision = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
    return precision not in (*allows_tf32, "TF32_TF32_F32")


def suits_tensor_cores(dtype: Any, exact: bool) -> bool:
    return dtype.itemsize == 2 or (dtype == jnp.float32 and not exact)


def dot(a: Array, b: Array, axes: Any, exact: bool, dtype: Any = None) -> Array:
    """XLA's product over the pair of `axes`. It sums in the arithmetic type whatever `dtype` is."""
    return jax.lax.dot_general(
        a,
        b,
        (axes, ((), ())),
        precision="highest" if exact else "default",
        preferred_element_type=dtype or arithmetic_type(a.dtype),
    )


def as_factor(w: Array, dtype: Any) -> Array:
    """Kernels take weights in the activations' type, or float32 beside a 16-bit one."""
    return w if w.dtype in (dtype, arithmetic_type(dtype)) else w.astype(dtype)


def rounded_factor(w: Array, dtype: Any) -> Array:
    """Float32 weights with the values of `dtype`. Their gradient is not rounded."""
    if w.dtype == dtype:
        return w.astype(arithmetic_type(dtype))
    return w + jax.lax.stop_gradient(rounded(w, dtype).astype(w.dtype) - w)


def _biased(sums: Array, bias: Array | None) -> Array:
    return sums if bias is None else sums + jnp.expand_dims(bias, range(sums.ndim - 1))


@dataclasses.dataclass(frozen=True)
class Epilogue(Op):
    """What products and convolutions share: ``z = sums + bias`` and ``y = activation(z)``."""

    activation: str = "identity"
    coefficient: float = 0.0
    exact: bool = dataclasses.field(default_factory=wants_exact_products)
    returns_z: bool = False

    holds_products = True

    @property
    def keeps(self) -> tuple[str, ...]:
        return {"identity": (), "relu": ("y",)}.get(self.activation, ("z",))

    def for_gradient(self) -> Op:
        return dataclasses.replace(self, returns_z=True) if "z" in self.keeps else self

    def finished_specs(self, y: Spec) -> dict[str, Spec]:
        return {"y": y, "z": y} if self.returns_z else {"y": y}

    def finish(self, sums: Array, bias: Array | None, dtype: Any) -> Arrays:
        z = _biased(sums, bias)
        y = activate(z, self.activation, self.coefficient)
        return {"y": y.astype(dtype), "z": z.astype(dtype)}

    def finish_natively(self, sums: Array, bias: Array | None, dtype: Any) -> Arrays:
        """The same after a product that XLA has formed."""
        z = _biased(sums, bias).astype(dtype)
        if self.activation == "identity":
            return {"y": z}
        op = Normalize(activation=self.activation, coefficient=self.coefficient)
        return {"y": op(x=z)["y"], "z": z}

    def back_to_sums(self, saved: Arrays, dy: Array, wanted: Collection[str]) -> Arrays:
        """The gradients of the sums, under "x", and of the bias if it is wanted."""
        # Without a norm, `norm_b` is added just where the bias is, and its gradient costs less.
        names = ["x"] * (self.activation != "identity") + ["norm_b"] * ("bias" in wanted)
        if not names:
            return {"x": dy}
        op = Normalize(activation=self.activation, coefficient=self.coefficient)
        z = saved[self.keeps[0]] if self.keeps else dy  # a ReLU's result has its input's sign
        gradients = op.gradients({"x": z}, dy, None, names)
        return {"x": gradients.get("x", dy), "bias": gradients.get("norm_b")}


def dots_saveable(primitive: Any, *args: Any, **params: Any) -> bool:
    """A policy for ``jax.checkpoint`` that saves JAX's products and convolutions, and ours.

    JAX's policy of this name sees only its own. A narrow network keeps just its input under either.
    On a GPU, a wider chain is one op, which keeps all of its layers' results under this one.
    """
    is_ours = getattr(params.get("op"), "holds_products", False)
    return is_ours or jax.checkpoint_policies.dots_saveable(primitive, *args, **params)


@dataclasses.dataclass(frozen=True)
class Product(Epilogue):
    """``y = activation(a @ b + bias)`` for rows `a` and a matrix `b`, rounded to a's type."""

    transpose_b: bool = False

    target = "product"
    rows = ("a", "y", "z")

    def attributes(self) -> dict[str, Any]:
        return super().attributes() | {"transpose_a": False}

    def results(self, a: Spec, b: Spec, **_: Spec) -> dict[str, Spec]:
        return self.finished_specs(Spec((*a.shape[:-1], b.shape[not self.transpose_b]), a.dtype))

    def _axes(self, a: Array) -> Any:
        return (a.ndim - 1,), (int(self.transpose_b),)

    def _sizes(self, a: Shaped, b: Shaped) -> tuple[int, int, int]:
        m, k = matrix_shape(a)
        return m, matrix_shape(b)[not self.transpose_b], k

    def reference(self, a: Array, b: Array, bias: Array | None = None) -> Arrays:
        wide = a.astype(arithmetic_type(a.dtype)), rounded_factor(b, a.dtype)
        return self.finish(dot(*wide, self._axes(a), self.exact), bias, a.dtype)

    def _by_xla(self, a: Array, b: Array, bias: Array | None = None) -> Arrays:
        dtype = a.dtype if bias is None else None  # a bias is added before the rounding
        sums = dot(a, b.astype(a.dtype), self._axes(a), self.exact, dtype)
        return self.finish_natively(sums, bias, a.dtype)

    def plain(self, site: Site, a: Spec, b: Spec, **_: Spec) -> Substitute:
        return self._by_xla

    def expansion(self, site: Site, a: Spec, b: Spec, **_: Spec) -> Substitute:
        if not fusion_pays(site, *self._sizes(a, b)):
            return self._by_xla
        if site.kernels == "cuda" and a.dtype != b.dtype:  # async copies cannot convert
            return lambda a, b, bias=None: self(a=a, b=b.astype(a.dtype), bias=bias)
        return None

    def scratch(self, site: Site, a: Spec, b: Spec, **_: Spec) -> Spec | None:
        return split_scratch(site, *self._sizes(a, b), self.results(a, b)["y"].shape, a.dtype)

    def backward(self, saved: Arrays, cotangents: Arrays, wanted: Collection[str]) -> Arrays | None:
        if "z" in cotangents:
            return None
        a, b = saved["a"], saved["b"]
        gradients = self.back_to_sums(saved, cotangents["y"], wanted)
        dz = gradients.pop("x")
        if "a" in wanted:
            transposed = Product(exact=self.exact, transpose_b=not self.transpose_b)
            gradients["a"] = transposed(a=dz, b=b)["y"]
        if "b" in wanted:
            left, right = (dz, a) if self.transpose_b else (a, dz)
            gradients["b"] = WeightGradient(b.dtype, self.exact)(a=left, b=right)["y"]
        return gradients


@dataclasses.dataclass(frozen=True)
class WeightGradient(Op):
    """``y = a.T @ b``, summed over all rows."""

    dtype: Any
    exact: bool

    target = "product"
    rows = ("a", "b")

    def attributes(self) -> dict[str, Any]:
        return Epilogue(exact=self.exact).attributes() | {"transpose_a": True, "transpose_b": False}

    def results(self, a: Spec, b: Spec) -> dict[str, Spec]:
        return {"y": Spec((a.shape[-1], b.shape[-1]), self.dtype)}

    def reference(self, a: Array, b: Array) -> Arrays:
        rows = tuple(range(a.ndim - 1))
        return {"y": dot(a, b, (rows, rows), self.exact).astype(self.dtype)}

    @staticmethod
    def sizes(a: Shaped, b: Shaped) -> tuple[int, int, int]:
        (k, m), (_, n) = matrix_shape(a), matrix_shape(b)
        return m, n, k

    def plain(self, site: Site, a: Spec, b: Spec) -> Substitute:
        if site.devices > 1 or a.dtype != self.dtype:  # devices must not add rounded parts
            return self.reference
        rows = tuple(range(len(a.shape) - 1))
        return lambda a, b: {"y": dot(a, b, (rows, rows), self.exact, self.dtype)}

    def expansion(self, site: Site, a: Spec, b: Spec) -> Substitute:
        if not fusion_pays(site, *self.sizes(a, b)):
            return self.reference
        real = arithmetic_type(self.dtype)
        if site.devices > 1 and self.dtype != real:  # devices must not add rounded parts
            wide = WeightGradient(real, self.exact)
            return lambda a, b: {"y": wide(a=a, b=b)["y"].astype(self.dtype)}
        return None

    def scratch(self, site: Site, a: Spec, b: Spec) -> Spec | None:
        return split_scratch(site, *self.sizes(a, b), self.results(a, b)["y"].shape, a.dtype)

    def backward(self, saved: Arrays, cotangents: Arrays, wanted: Collection[str]) -> Arrays:
        dy, gradients = cotangents["y"], {}
        if "a" in wanted:
            gradients["a"] = Product(exact=self.exact, transpose_b=True)(a=saved["b"], b=dy)["y"]
        if "b" in wanted:
            gradients["b"] = Product(exact=self.exact)(a=saved["a"], b=dy)["y"]
        return gradients


@dataclasses.dataclass(frozen=True)
class Factors:
    """A weight gradient, with the operands of the `WeightGradient` that forms it."""

    gradient: Array
    a: Array
    b: Array
    exact: bool
