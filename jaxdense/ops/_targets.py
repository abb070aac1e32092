"""Checks a loss's targets and weights, and turns them into the operands of its kernel."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .._base.arguments import arithmetic_type, as_array
from .._primitive import Arrays, Shaped, nominal


def _checked_labels(labels: Array, shape: tuple[int, ...]) -> Array:
    if labels.shape != shape[:-1]:
        raise ValueError(
            f"targets has shape {labels.shape}, expected labels {shape[:-1]} "
            f"or probabilities {shape}."
        )
    if not jnp.issubdtype(labels.dtype, jnp.integer):
        raise TypeError(
            f"targets has one {labels.dtype} a row, expected integer labels. "
            "Convert them: targets.astype(jnp.int32)."
        )
    if labels.dtype.itemsize > 4:  # a huge label must not wrap into range
        labels = jnp.where(
            labels == labels.astype(jnp.int32).astype(labels.dtype), labels, shape[-1]
        )
    return labels.astype(jnp.int32)


def checked_targets(kind: str, outputs: Shaped, targets: Any, weights: Any) -> Arrays:
    """The operands that go with `outputs`: labels or targets, and any weights."""
    shape, rows, real = outputs.shape, outputs.shape[:-1], arithmetic_type(outputs.dtype)
    targets = as_array("targets", targets, real=getattr(targets, "shape", None) == shape)
    if jnp.issubdtype(targets.dtype, jnp.complexfloating):
        raise TypeError(f"targets has type {targets.dtype}, expected real numbers.")
    if kind == "cross_entropy" and shape[-1] < 2:
        raise ValueError(
            f"outputs has shape {shape}, but cross_entropy over one class is always 0. "
            "Use 'binary_cross_entropy' for a single logit."
        )
    if targets.shape == shape:
        operands = {"targets": as_array("targets", targets, real=True)}
    elif kind != "cross_entropy":
        raise ValueError(
            f"targets has shape {targets.shape}, expected the outputs' {shape}. "
            f"{kind} never broadcasts; reshape the targets."
        )
    else:
        operands = {"labels": _checked_labels(targets, shape)}
    if weights is not None:
        operands["weights"] = as_array("weights", weights, real=True).astype(real)
        if operands["weights"].shape != rows:
            came = operands["weights"].shape
            raise ValueError(f"weights has shape {came}, expected {rows}, one a row.")
    return operands


def without_label(operands: Arrays, label: int, dtype: Any) -> Arrays:
    """The rows that have this label get the weight 0."""
    if "labels" not in operands:
        raise ValueError("ignore_label needs integer labels, but targets holds probabilities.")
    weights = operands.get("weights", jnp.ones((), dtype))
    return operands | {"weights": jnp.where(operands["labels"] == label, 0, weights)}


def by_class(
    operands: Arrays, class_weights: Array, smoothing: float
) -> tuple[Arrays, Array | None]:
    """Operands that weigh each class's term and are smooth already, and each row's share in a mean.

    As in PyTorch, that share is the label's weight, but with probabilities it is the row's own.
    """
    classes, weights = len(class_weights), operands.get("weights")
    if "labels" in operands:
        labels = operands["labels"]
        is_known = (labels >= 0) & (labels < classes)
        own = jnp.where(is_known, class_weights[jnp.where(is_known, labels, 0)], 1)
        shares = own if weights is None else own * weights
        if not smoothing:
            return operands | {"weights": shares}, shares
        hot = jax.nn.one_hot(labels, classes, dtype=class_weights.dtype)
        targets = jnp.where(is_known[..., None], hot, jnp.nan)
    else:
        targets, shares = operands["targets"].astype(class_weights.dtype), weights
    smooth = (1 - smoothing) * targets + smoothing / classes
    given = {"targets": smooth * jnp.broadcast_to(class_weights, smooth.shape)}
    return given | ({} if weights is None else {"weights": weights}), shares


def as_mean(
    operands: Arrays, shares: Array | None, rows: tuple[int, ...], axes: tuple[Any, ...]
) -> tuple[float, Arrays]:
    """A factor and operands with which the rows' losses, on all `axes`, add up to their mean."""
    count = math.prod(rows) * math.prod(map(jax.lax.axis_size, axes))
    if count == 0:
        raise ValueError(f"the batch has shape {rows}, but a mean loss needs at least one row.")
    if shares is not None:
        total, weights = (
            jax.lax.psum(shares.sum(), axes),
            operands.get("weights", jnp.ones_like(shares)),
        )
        return 1.0, operands | {"weights": weights / jnp.where(total == 0, 1, total)}
    if nominal(count) is not count:
        real = jnp.result_type(float)
        return 1.0, operands | {"weights": jnp.full(rows, 1 / jnp.asarray(count, real))}
    return 1 / count, operands
