"""BatchNorm: the columns' statistics, then `Normalize`. Devices meet between the two."""

import dataclasses
import math
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .._base.arguments import arithmetic_type
from .._primitive import Arrays, Op, Site, Spec, Substitute, like
from .parts import row_parts


def _pooled(mean: Array, var: Any, average: Callable[[Array], Array]) -> tuple[Array, Array]:
    """The statistics of equal pieces together."""
    whole = average(mean)
    error = average(mean - whole)  # from rounding, which the norm would magnify
    spread = average(var + jnp.square(mean - whole)) - jnp.square(error)
    return whole + error, spread - jax.lax.stop_gradient(jnp.minimum(spread, 0))


@dataclasses.dataclass(frozen=True)
class Statistics(Op):
    """Each column's mean and biased variance.

    The result `same` is x itself. What reads it sends its gradient here, so that one kernel can add
    that to the gradient through the statistics.
    """

    passes_x: bool = True

    target = "statistics"
    prefers_reference = True
    rows = ("x", "same")
    keeps = ("mean",)

    def results(self, x: Spec) -> dict[str, Spec]:
        column = Spec(x.shape[-1:], arithmetic_type(x.dtype))
        return {"mean": column, "var": column} | ({"same": like(x)} if self.passes_x else {})

    def reference(self, x: Array) -> Arrays:
        if 0 in x.shape:
            zeros = jnp.zeros(*self.results(like(x))["mean"])
            return {"mean": zeros, "var": zeros, "same": x}
        h, axes = x.astype(arithmetic_type(x.dtype)), tuple(range(x.ndim - 1))
        return self.merge({"mean": h, "var": 0}, axes) | {"same": x}  # each row is a piece

    def expansion(self, site: Site, x: Spec) -> Substitute:
        return (lambda x: Statistics(passes_x=False)(x=x) | {"same": x}) if self.passes_x else None

    def scratch(self, site: Site, x: Spec) -> Spec:
        parts = row_parts(site, x, least_rows=256 if site.kernels == "cuda" else 32)
        return Spec((parts, 2, x.shape[-1]), arithmetic_type(x.dtype))

    def merge(self, partials: Arrays, axes: tuple[int, ...]) -> Arrays:
        mean, var = _pooled(
            partials["mean"], partials["var"], lambda a: a.mean(axes, keepdims=True)
        )
        return {"mean": mean.squeeze(axes), "var": var.squeeze(axes)}

    def backward(self, saved: Arrays, cotangents: Arrays, wanted: Collection[str]) -> Arrays | None:
        if len(cotangents) < 3:
            return None
        operands = {"direct": cotangents["same"], "dmean": cotangents["mean"]}
        return {"x": StatisticsBackward()(**saved, **operands, dvar=cotangents["var"])["dx"]}


@dataclasses.dataclass(frozen=True)
class StatisticsBackward(Op):
    """``dx = direct + (dmean + 2 * dvar * (x - mean)) / rows``."""

    pieces: int = 1

    target = "statistics_backward"
    prefers_reference = True
    rows = ("x", "direct", "dx")
    numbers_rows = True

    def results(self, x: Spec, **_: Spec) -> dict[str, Spec]:
        return {"dx": like(x)}

    def reference(self, x: Array, mean: Array, dmean: Array, dvar: Array, direct: Array) -> Arrays:
        mean, dmean, dvar = (jnp.broadcast_to(a, x.shape) for a in (mean, dmean, dvar))
        through = (dmean + 2 * dvar * (x.astype(mean.dtype) - mean)) / math.prod(x.shape[:-1])
        return {"dx": (direct.astype(mean.dtype) + through).astype(x.dtype)}

    def for_pieces(self, operands: Arrays, first_rows: Array) -> tuple[Op, Arrays]:
        return StatisticsBackward(first_rows.size), operands


def batch_statistics(x: Array, axes: tuple[Any, ...]) -> tuple[Array, Array, Array]:
    """``(x, mean, var)`` over the rows of x and the ``shard_map`` `axes`. Use this x from here."""
    if math.prod(x.shape[:-1]) * math.prod(map(jax.lax.axis_size, axes)) == 1:
        raise ValueError(
            f"x has shape {x.shape}, a single row, but BatchNorm needs at least two to train. "
            "Use a larger batch, or the running statistics."
        )
    results = Statistics()(x=x)
    mean, var = results["mean"], results["var"]
    if axes:
        mean, var = _pooled(mean, var, lambda a: jax.lax.pmean(a, axes))
    return results["same"], mean, var


def running(old: Array, batch: Array, momentum: float, x: Array) -> Array:
    """A running statistic after the batch x, which teaches nothing if it is empty."""
    return old if 0 in x.shape else (momentum * old + (1 - momentum) * batch).astype(old.dtype)
