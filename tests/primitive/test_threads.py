"""The CPU kernels give the same bits on any number of threads, and hold on to no memory."""

import concurrent.futures
import functools
import hashlib
import os
import resource
import time

import jax
import numpy as np
import pytest

import jaxdense as jd
from jaxdense._primitive.threads import MAX_THREADS, cores_of_quota
from jaxdense._selfcheck.samples import SAMPLES

from ..support import KEY, normal, python

pytestmark = pytest.mark.usefixtures("on_cpu")


@functools.cache
def program():
    """Work that is large enough for every kernel to use its threads."""
    states = [
        jd.init_state(
            jd.mlp(KEY, [90, width, 10], norm=norm, dropout=0.1), jd.Adam(0.1), KEY, clip_norm=clip
        )
        for width, norm, clip in ((700, "batch", None), (700, "batch", 1.0), (64, "layer", None))
    ]
    samples = [sample for sample in SAMPLES if sample.independent_rows and "fft" not in sample.name]
    arrays = [sample.arrays(np.float32, rows=130, width=40) for sample in samples]

    def everything(states, x, arrays):
        steps = [jd.train_step(state, x, x[:, :10], loss="mse")[0] for state in states]
        return steps, [s.both_passes(*a) for s, a in zip(samples, arrays, strict=True)]

    with jd.use_backend("native"):
        args = jax.device_put((states, normal(2100, 90), arrays), jax.devices("cpu")[0])
        return functools.partial(jax.jit(everything).lower(*args).compile(), *args)


def digest(_=None):
    return hashlib.sha256(
        b"".join(np.asarray(a).tobytes() for a in jax.tree.leaves(program()()))
    ).hexdigest()


@pytest.mark.extended
def test_eight_python_threads_change_no_bit():
    expected = digest()
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert set(pool.map(digest, range(16))) == {expected}


@pytest.mark.extended
@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
def test_one_core_changes_no_bit():
    source = (
        "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]);"
        "import tests.conftest, tests.primitive.test_threads as t; print(t.digest())"
    )
    assert python("-c", source, JAX_PLATFORMS="cpu").stdout.strip() == digest()


@pytest.mark.extended
def test_the_user_can_choose_the_number_of_threads():
    source = (
        "import os, numpy as np, jaxdense as jd\n"
        "for n in 1, 2048:\n"
        "    jd.ops.softmax(np.ones((n, n), 'float32')).block_until_ready()\n"
        "    print(len(os.listdir('/proc/self/task')))"
    )
    counts = python("-c", source, JAX_PLATFORMS="cpu", JAXDENSE_NUM_THREADS="9").stdout
    before, after = map(int, counts.split())
    assert after - before == 8


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, 2),
        ("0::/outside", {"cpu.max": "50000 100000"}, 1),
        ("3:cpu:/a", {"cpu/a/cpu.cfs_quota_us": "300", "cpu/a/cpu.cfs_period_us": "100"}, 3),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, MAX_THREADS),
    ],
)
def test_a_containers_quota(tmp_path, groups, files, cores):
    named = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (named | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cores_of_quota(tmp_path) == cores


def test_idle_helpers_fall_asleep():
    digest()
    time.sleep(0.2)
    before = time.process_time()
    time.sleep(0.5)
    assert time.process_time() - before < 0.1


@pytest.mark.slow
def test_100000_steps_do_not_grow_the_process():
    state = jd.init_state(
        jd.mlp(KEY, [32, 128, 128, 4], norm="batch", dropout=0.1), jd.Adam(1e-3), KEY
    )
    step = jax.jit(functools.partial(jd.train_step, loss="mse"), donate_argnums=0)
    x, targets, sizes = normal(128, 32), normal(128, 4), []
    for steps in (5_000, 100_000):
        for _ in range(steps):
            state, value = step(state, x, targets)
        value.block_until_ready()
        with open("/proc/self/statm") as file:
            sizes.append(int(file.read().split()[1]) * resource.getpagesize())
    assert sizes[1] - sizes[0] < 4 << 20
