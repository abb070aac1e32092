"""`batch_norm`."""

from jax import Array
from jax.typing import ArrayLike

from .._base.arguments import as_floating, as_rows, per_feature, static_flag, static_number
from .._kernels.batch_norm import batch_statistics, running
from .._kernels.masks import batch_axes
from .._kernels.normalize import Normalize
from ._normalize import as_eps


def batch_norm(
    x: ArrayLike,
    scale: ArrayLike | None,
    bias: ArrayLike | None,
    mean: ArrayLike,
    var: ArrayLike,
    *,
    training: bool,
    momentum: float = 0.9,
    eps: float = 1e-6,
) -> tuple[Array, Array, Array]:
    """Standardise each feature over all rows: ``(x - m) / sqrt(v + eps) * scale + bias``.

    Args:
        x: ``[..., features]``.
        scale: ``[features]``, or None for ones.
        bias: ``[features]``, or None for zeros.
        mean: ``[features]``, the running mean.
        var: ``[features]``, the running variance.
        training: whether ``m`` and ``v`` are the batch's mean and biased variance, not the
            running ones.

    Returns:
        ``(y, mean, var)``. In training each statistic is ``momentum * old + (1 - momentum) *
        batch``; otherwise it is returned as given.
    """
    x, mean, var = as_rows("x", x), as_floating("mean", mean), as_floating("var", var)
    momentum = static_number("momentum", momentum, 0, 1)
    given = {"scale": scale, "bias": bias, "mean": mean, "var": var}
    columns = {name: per_feature(name, a, x.shape[-1], x.dtype) for name, a in given.items()}
    if static_flag("training", training):
        x, batch_mean, batch_var = batch_statistics(x, batch_axes(x, *columns.values()))
        columns |= {"mean": batch_mean, "var": batch_var}
        mean, var = running(mean, batch_mean, momentum, x), running(var, batch_var, momentum, x)
    op = Normalize("columns", as_eps(eps))
    y = op(x=x, norm_w=columns.pop("scale"), norm_b=columns.pop("bias"), **columns)["y"]
    return y, mean, var
