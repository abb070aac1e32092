"""The mechanism that makes a JAX op of a reference and a native kernel."""

from . import batching, derivatives, lowering  # noqa: F401  (they register the primitive's rules)
from .backend import current_backend, expects_gpu, use_backend
from .op import Arrays, CpuOp, Keeping, Op, Shaped, Site, Spec, Substitute, like, nominal
from .pruning import hides_cotangents, is_known_one
from .trees import Path, by_path
from .varying import varying_axes

__all__ = [
    "Arrays",
    "CpuOp",
    "Keeping",
    "Op",
    "Path",
    "Shaped",
    "Site",
    "Spec",
    "Substitute",
    "by_path",
    "current_backend",
    "expects_gpu",
    "hides_cotangents",
    "is_known_one",
    "like",
    "nominal",
    "use_backend",
    "varying_axes",
]
