import jax
import pytest

import jaxdense as jd
from jaxdense._kernels.fused import narrow_plans
from jaxdense._primitive import modules

from ..support import require


@pytest.fixture(autouse=True)
def _on_cuda_kernels():
    """On a GPU if there is one, and at the precision that users get."""
    on_gpu = jax.default_backend() == "gpu"
    require(on_gpu or modules.load("_cuda_emulated"), "a GPU or the emulator")
    backend = jd.use_backend("native" if on_gpu else "cuda-emulated")
    with backend, jax.default_matmul_precision("default"):
        yield


@pytest.fixture
def layer_by_layer(monkeypatch):
    """Also for networks that would stay on the chip."""
    monkeypatch.setattr(narrow_plans, "plan_narrow", lambda *_: None)
