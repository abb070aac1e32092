import collections
import os

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # test processes share a GPU
os.environ.setdefault(
    "JAXDENSE_CACHE_DIR", os.path.join(os.path.dirname(__file__), "../build/kernels")
)
# The suite's time goes to compiling references, not to running them.
# On a GPU, XLA would also choose its kernels by timing them, and so vary their last bits.
os.environ["XLA_FLAGS"] = (
    f"--xla_backend_optimization_level=0 --xla_gpu_autotune_level=0 {os.getenv('XLA_FLAGS', '')}"
)

import hypothesis
import jax
import pytest

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_default_matmul_precision", "highest")

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, phases=["generate"]
)
hypothesis.settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Thins out the tests that are marked `sampled`, before -m selects."""
    seen = collections.Counter()
    for item in items:
        if not (mark := item.get_closest_marker("sampled")):
            continue
        every, suite = mark.args
        if not any(map(item.get_closest_marker, {suite, "slow", "hardware"})):
            if seen[item.function] % every:
                item.add_marker(suite)
            seen[item.function] += 1


@pytest.fixture
def x64():
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", False)


@pytest.fixture
def on_kernels():
    """For tests that need our kernels on the default device: on a GPU, "auto" gives some to XLA."""
    import jaxdense as jd
    from jaxdense._primitive import current_backend

    with jd.use_backend("native" if current_backend() == "auto" else current_backend()):
        yield


@pytest.fixture
def on_cpu():
    """For tests of the CPU kernels themselves, whatever the default device and back end are."""
    import jaxdense as jd

    with jax.default_device(jax.devices("cpu")[0]), jd.use_backend("native"):
        yield
