"""The mechanism that makes a JAX op of a reference and a native kernel."""

from . import batching, derivatives, lowering  # noqa: F401  (they register the primitive's rules)
from .backend import current_backend, use_backend
from .op import Arrays, Op, Shaped, Site, Spec, like, nominal, numbered
from .varying import varying_axes

__all__ = [
    "Arrays",
    "Op",
    "Shaped",
    "Site",
    "Spec",
    "current_backend",
    "like",
    "nominal",
    "numbered",
    "use_backend",
    "varying_axes",
]
