"""The row norms, with or without a residual; `activation` and `dropout`."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from .._base.arguments import arithmetic_type, as_floating, as_rows, per_feature, static_number
from .._kernels import masks
from .._kernels.activations import with_coefficient
from .._kernels.normalize import AddNormalize, Normalize
from .._primitive import Arrays


def as_eps(eps: Any) -> float:
    return static_number("eps", eps, 0)


def as_dropout_rate(name: str, rate: Any) -> float:
    return static_number(name, rate, 0, 1, ends="[)")


def _row_norm(norm: str, eps: float, x: Any, scale: Any, bias: Any, **residual: Any) -> Arrays:
    x = as_rows("x", x)
    residual = {name: as_floating(name, value) for name, value in residual.items()}
    if residual and residual["residual"].shape != x.shape:
        raise ValueError(
            f"residual has shape {residual['residual'].shape}, expected x's {x.shape}."
        )
    real = arithmetic_type(x.dtype, *(array.dtype for array in residual.values()))
    op = (AddNormalize if residual else Normalize)(norm, as_eps(eps))
    return (op if scale is None else op.for_shape(x))(
        x=x,
        **residual,
        norm_w=per_feature("scale", scale, x.shape[-1], real),
        norm_b=per_feature("bias", bias, x.shape[-1], real),
    )


def rms_norm(x: ArrayLike, scale: ArrayLike | None = None, *, eps: float = 1e-6) -> Array:
    """Scale each row to unit root mean square: ``x / sqrt(mean(x**2) + eps) * scale``.

    Args:
        x: ``[..., features]``.
        scale: ``[features]``; ones if omitted.
    """
    return _row_norm("rms", eps, x, scale, None)["y"]


def layer_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    eps: float = 1e-6,
) -> Array:
    """Standardise each row: ``(x - mean(x)) / sqrt(var(x) + eps) * scale + bias``.

    Args:
        x: ``[..., features]``.
        scale: ``[features]``; ones if omitted.
        bias: ``[features]``; zeros if omitted.
    """
    return _row_norm("layer", eps, x, scale, bias)["y"]


def add_rms_norm(
    x: ArrayLike, residual: ArrayLike, scale: ArrayLike | None = None, *, eps: float = 1e-6
) -> tuple[Array, Array]:
    """``pre_norm = x + residual`` and ``y = rms_norm(pre_norm, scale)``, in one pass.

    Args:
        x: ``[..., features]``.
        residual: the same shape, in any floating type.
        scale: ``[features]``; ones if omitted.

    Returns:
        ``(y, pre_norm)``. The sum is rounded to ``residual``'s type, and ``y`` is the norm of that
        rounded value in ``x``'s type. Gradients flow through both.
    """
    results = _row_norm("rms", eps, x, scale, None, residual=residual)
    return results["y"], results["pre_norm"]


def add_layer_norm(
    x: ArrayLike,
    residual: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    eps: float = 1e-6,
) -> tuple[Array, Array]:
    """``pre_norm = x + residual`` and ``y = layer_norm(pre_norm, scale, bias)``, in one pass.

    Shapes, types and results are those of `add_rms_norm`; ``bias`` is ``[features]``.
    """
    results = _row_norm("layer", eps, x, scale, bias, residual=residual)
    return results["y"], results["pre_norm"]


def activation(
    x: ArrayLike, kind: str, *, negative_slope: float = 0.01, frequency: float = 1.0
) -> Array:
    """Apply an activation to each element, in place if ``x`` is donated.

    Args:
        x: any shape.
        kind: ``"identity"``, ``"relu"``, ``"leaky_relu"``, ``"sigmoid"``, ``"tanh"``, ``"silu"``,
            ``"mish"``, ``"gelu"`` (the tanh form), ``"softplus"`` or ``"elu"``, each as in
            ``jax.nn``; or ``"gelu_exact"`` (with erf), ``"squared_relu"``, ``"exp"`` or ``"sine"``.
        negative_slope: for ``"leaky_relu"``.
        frequency: ``"sine"`` is ``sin(frequency * x)``.
    """
    x = as_floating("x", x)
    kind, coefficient = with_coefficient(kind, negative_slope, frequency, "kind")
    op = Normalize(activation=kind, coefficient=coefficient, overwrites_x=True)
    return op(x=jnp.atleast_1d(x))["y"].reshape(x.shape)


def dropout(x: ArrayLike, rate: float, key: Array) -> Array:
    """Zero each element with probability ``rate``, and scale the rest by ``1 / (1 - rate)``.

    The mask depends on the key and the element's index alone, so it is the same for every back
    end, type and sharding.

    Args:
        x: any shape.
        rate: in ``[0, 1)``.
        key: a PRNG key.
    """
    x, rate = as_floating("x", x), as_dropout_rate("rate", rate)
    rows = jnp.atleast_1d(x)
    mask = masks.operands(rows, key)
    return Normalize(dropout=rate)(x=rows, **mask)["y"].reshape(x.shape) if rate else x
