"""`loss`."""

from jax import Array
from jax.typing import ArrayLike

from .._base.arguments import as_rows, one_of, static_number
from .._kernels.loss import LOSSES, Loss, as_mean, checked_targets


def loss(
    outputs: ArrayLike,
    targets: ArrayLike,
    kind: str,
    *,
    weights: ArrayLike | None = None,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
) -> Array:
    """A loss over rows, in float32 (float64 for float64).

    - ``"cross_entropy"``: ``-sum(t * log_softmax(z))``, where ``0 * -inf`` is 0. A label outside
      ``[0, classes)`` gives its row a NaN loss and gradient.
    - ``"binary_cross_entropy"``: ``-mean(t * log(sigmoid(z)) + (1 - t) * log(sigmoid(-z)))``.
    - ``"mse"``: ``mean((z - t)**2)``.

    Args:
        outputs: ``[..., features]``; logits for the two cross-entropies.
        targets: the same shape, or integer labels ``[...]`` for ``"cross_entropy"``.
        kind: one of the three above.
        weights: ``[...]``, one a row. A row of weight 0 counts for nothing, whatever it holds.
        label_smoothing: ``s`` makes the targets ``(1 - s) * t + s / classes``, with two classes
            for the binary loss.
        reduction: ``"mean"`` (divided by the sum of any weights; 0 if that is 0), ``"sum"`` or
            ``"none"``.
    """
    outputs = as_rows("outputs", outputs)
    one_of("kind", kind, LOSSES)
    one_of("reduction", reduction, ("mean", "sum", "none"))
    smoothing = static_number("label_smoothing", label_smoothing, 0, 1)
    if smoothing and kind == "mse":
        raise ValueError(f"label_smoothing is {smoothing}, but 'mse' has no labels to smooth.")
    factor, operands = 1.0, checked_targets(kind, outputs, targets, weights)
    if reduction == "mean":
        factor, operands = as_mean(operands, outputs.shape[:-1])
    losses = Loss(kind, smoothing, factor).of_rows(outputs, **operands)
    return losses if reduction == "none" else losses.sum()
