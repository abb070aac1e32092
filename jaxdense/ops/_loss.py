"""`Loss` and `loss`."""

import dataclasses
from typing import Any

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from .._base.arguments import (
    arithmetic_type,
    as_array,
    as_rows,
    is_traced,
    one_of,
    static_integer,
    static_number,
)
from .._base.foreign import host_numbers
from .._kernels.loss import LOSSES, OF_LOGITS, RowLosses
from .._primitive import Arrays, Shaped
from ._targets import as_mean, by_class, checked_targets, without_label


def _as_class_weights(value: Any) -> tuple[float, ...]:
    if is_traced(value):
        raise TypeError(
            "class_weights is traced, but a Loss is static. jd.loss takes such weights."
        )
    array = host_numbers("class_weights", value)
    if array.ndim != 1 or array.dtype.kind == "c" or not (np.isfinite(array) & (array >= 0)).all():
        raise ValueError(
            f"class_weights is {value!r}, expected a number of at least 0 for each class."
        )
    return tuple(map(float, array))


@dataclasses.dataclass(frozen=True, repr=False)
class Loss:
    """A kind of `loss` with its options. It goes wherever a kind does, and is as fast.

    It is hashable, so it can be a static argument. Calling it is `loss`.
    """

    kind: str
    _: dataclasses.KW_ONLY
    label_smoothing: float = 0.0
    delta: float = 1.0
    class_weights: Any = None
    ignore_label: int | None = None

    def __post_init__(self) -> None:
        kind, weights, label = (
            one_of("kind", self.kind, LOSSES),
            self.class_weights,
            self.ignore_label,
        )
        vars(self).update(
            label_smoothing=static_number("label_smoothing", self.label_smoothing, 0, 1),
            delta=static_number("delta", self.delta, 0, ends="()"),
            class_weights=None if weights is None else _as_class_weights(weights),
            ignore_label=label
            if label is None
            else static_integer("ignore_label", label, -(2**31), 2**31 - 1),
        )
        if self.label_smoothing and kind not in OF_LOGITS:
            raise ValueError(
                f"label_smoothing is {self.label_smoothing}, but {kind!r} has no labels to smooth."
            )
        owners = {
            "delta": "huber",
            "class_weights": "cross_entropy",
            "ignore_label": "cross_entropy",
        }
        for name in self._given().keys() & owners:
            if kind != owners[name]:
                raise ValueError(
                    f"{name} was given with {kind!r}, but only {owners[name]!r} has it."
                )

    def _given(self) -> dict[str, Any]:
        """The options that do not have their defaults."""
        fields = dataclasses.fields(self)[1:]
        return {f.name: getattr(self, f.name) for f in fields if getattr(self, f.name) != f.default}

    def __repr__(self) -> str:
        return f"Loss({self.kind!r}{''.join(f', {k}={v!r}' for k, v in self._given().items())})"

    def __call__(
        self,
        outputs: ArrayLike,
        targets: ArrayLike,
        *,
        weights: ArrayLike | None = None,
        reduction: str = "mean",
    ) -> Array:
        return loss(outputs, targets, self, weights=weights, reduction=reduction)


def as_loss(name: str, kind: Any) -> Loss:
    return kind if isinstance(kind, Loss) else Loss(one_of(name, kind, LOSSES))


def counted(loss: Loss, outputs: Shaped, targets: Any, weights: Any) -> Arrays:
    """The checked labels or targets, and any weights. An ignored row has the weight 0."""
    operands = checked_targets(loss.kind, outputs, targets, weights)
    if loss.ignore_label is None:
        return operands
    return without_label(operands, loss.ignore_label, arithmetic_type(outputs.dtype))


def weighed(
    loss: Loss, outputs: Shaped, operands: Arrays, class_weights: Any = None
) -> tuple[RowLosses, Arrays, Array | None]:
    """From `counted` operands: the op, its own, and the rows' shares in a mean unless all are 1."""
    class_weights = loss.class_weights if class_weights is None else class_weights
    if class_weights is None:
        return (
            RowLosses(loss.kind, loss.label_smoothing, loss.delta),
            operands,
            operands.get("weights"),
        )
    array = as_array("class_weights", class_weights, real=True).astype(
        arithmetic_type(outputs.dtype)
    )
    if array.shape != outputs.shape[-1:]:
        raise ValueError(
            f"class_weights has shape {array.shape}, expected {outputs.shape[-1:]}, one a class."
        )
    return RowLosses(loss.kind), *by_class(operands, array, loss.label_smoothing)


def averaging(
    loss: Loss,
    outputs: Shaped,
    operands: Arrays,
    axes: tuple[Any, ...] = (),
    class_weights: Any = None,
) -> tuple[RowLosses, Arrays]:
    """From `counted` operands: an op and its own, whose rows' losses add up to their mean."""
    op, operands, shares = weighed(loss, outputs, operands, class_weights)
    factor, operands = as_mean(operands, shares, outputs.shape[:-1], axes)
    return dataclasses.replace(op, factor=factor), operands


def loss(
    outputs: ArrayLike,
    targets: ArrayLike,
    kind: str | Loss,
    *,
    weights: ArrayLike | None = None,
    label_smoothing: float = 0.0,
    delta: float = 1.0,
    class_weights: ArrayLike | None = None,
    ignore_label: int | None = None,
    reduction: str = "mean",
) -> Array:
    """A loss over rows, in float32 (float64 for float64).

    - ``"cross_entropy"``: ``-sum(t * log_softmax(z))``, where ``0 * -inf`` is 0. A label outside
      ``[0, classes)`` gives its row a NaN loss and gradient.
    - ``"binary_cross_entropy"``: ``-mean(t * log(sigmoid(z)) + (1 - t) * log(sigmoid(-z)))``.
    - ``"mse"``: ``mean(d**2)``, with ``d = z - t``.
    - ``"mae"``: ``mean(abs(d))``, whose gradient at 0 is 0.
    - ``"huber"``: the mean of ``d**2 / 2`` up to ``delta``, and ``delta * (abs(d) - delta / 2)``
      beyond.
    - ``"relative_mse"``: ``mean(d**2 / (stop_gradient(z)**2 + 0.01))``.

    Args:
        outputs: ``[..., features]``; logits for the two cross-entropies.
        targets: the same shape, or integer labels ``[...]`` for ``"cross_entropy"``.
        kind: one of those above, or a `Loss`, which brings its own options.
        weights: ``[...]``, one a row. A row of weight 0 counts for nothing, whatever it holds.
        label_smoothing: ``s`` makes the targets ``(1 - s) * t + s / classes``, with two classes
            for the binary loss.
        class_weights: ``[classes]``, a factor on each class's term in ``"cross_entropy"``. As in
            PyTorch, a mean over labels is divided by the sum of their weights.
        ignore_label: rows with this label get the weight 0.
        reduction: ``"mean"`` (divided by the sum of any weights; 0 if that is 0), ``"sum"`` or
            ``"none"``.
    """
    outputs = as_rows("outputs", outputs)
    one_of("reduction", reduction, ("mean", "sum", "none"))
    # Traced class weights cannot be part of a Loss, so an empty tuple stands for them there.
    traced = class_weights if is_traced(class_weights) else None
    own = Loss(
        kind.kind if isinstance(kind, Loss) else kind,
        label_smoothing=label_smoothing,
        delta=delta,
        class_weights=class_weights if traced is None else (),
        ignore_label=ignore_label,
    )
    if isinstance(kind, Loss) and (twice := own._given()):
        raise ValueError(f"{min(twice)} was given beside {kind!r}. Make it an option of that.")
    own = kind if isinstance(kind, Loss) else own
    operands = counted(own, outputs, targets, weights)
    if reduction == "mean":
        op, operands = averaging(own, outputs, operands, class_weights=traced)
    else:
        op, operands, _ = weighed(own, outputs, operands, traced)
    return (op.of_rows if reduction == "none" else op.total)(outputs, **operands)
