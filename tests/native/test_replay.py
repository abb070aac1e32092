"""The kernels under sanitizers, on NEON and in AVX-512's tile shapes give this build's results."""

import functools
import platform
import shutil
import struct
import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdense as jd
from jaxdense._primitive import modules
from jaxdense._selfcheck.samples import SAMPLES

from ..recording import calls_of
from ..support import KEY, ROOT, assert_close, require

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("on_cpu", "x64")]

# In the order of DType in ffi/common/buffer.h.
TYPES = [
    None,
    *map(jnp.dtype, ("bool", "int32", "uint32", "float16", "bfloat16", "float32", "float64")),
]


def programs():
    for dtype, rows, width in (
        ("float32", 1, 3),
        ("float32", 131, 67),
        ("float64", 13, 9),
        ("float16", 7, 21),
        ("bfloat16", 50, 16),
    ):
        for sample in SAMPLES:
            yield (
                sample.both_passes,
                sample.arrays(jnp.dtype(dtype), rows + (not sample.independent_rows), width),
            )
    for rows, sizes, norm, clip_norm in (
        (2, [3, 70, 1], None, None),
        (300, [9, 70, 5], "layer", 1.0),
        (2100, [33, 70, 3], "batch", None),
        (31, [16, 19, 3], "batch", None),
        (5, [600, 601, 3], "rms", None),
    ):
        state = jd.init_state(
            jd.mlp(KEY, sizes, norm=norm, dropout=0.1), jd.Adam(0.1), KEY, clip_norm=clip_norm
        )
        x = np.ones((rows, sizes[0]), np.float32)
        yield functools.partial(jd.train_step, loss="mse"), (state, x, x[:, : sizes[-1]])
        yield jd.forward, (state.params, x)
    layers, x = jd.residual_mlp(KEY, 9, 19, 3, depth=2, gated=True), np.ones((301, 9), np.float32)
    state = jd.init_state(layers, jd.SGD(0.1))
    yield functools.partial(jd.train_step, loss="huber"), (state, x, x[:, :3])
    for each in (layers, jd.residual_mlp(KEY, 9, 19, 3, depth=1, gated=True, dtype="bfloat16")):
        yield jax.value_and_grad(lambda *args: jd.forward(*args).sum(), (0, 1)), (each, x)


def listed(data, itemsize=1):
    return struct.pack("<q", len(data) // itemsize) + data


def encoded(call, operands):
    def attribute(name, value):
        kind = next(t for t in (str, float, tuple, int) if isinstance(value, t))
        numbers = np.float64 if kind is float else np.int64
        data = value.encode() if kind is str else numbers(value).tobytes()
        return listed(name.encode()) + kind.__name__[0].encode() + listed(data)

    def array(values, alias=-1):
        return (
            struct.pack("<iq", TYPES.index(values.dtype, 1), alias)
            + listed(np.int64(values.shape).tobytes(), 8)
            + listed(values.tobytes())
        )

    aliases = {result: operand for operand, result in call["aliases"]}
    results = [array(np.ones(*spec), aliases.get(i, -1)) for i, spec in enumerate(call["results"])]
    lists = (
        [attribute(*pair) for pair in sorted(call["attributes"])],
        list(map(array, operands)),
        results,
    )
    return listed(call["target"].encode()) + b"".join(
        struct.pack("<q", len(items)) + b"".join(items) for items in lists
    )


@functools.cache
def script():
    """The calls on random operands, and each one's results here."""
    rng, expected, text = np.random.default_rng(0), [], []
    for call in calls_of(programs()):
        named = zip(call.names, call.shapes, strict=False)
        operands = [
            np.asarray(
                rng.uniform(
                    0.1 if name in ("var", "settings", "moments") or "moments" in name else -0.4,
                    0.5,
                    shape,
                )
                if jnp.issubdtype(dtype, jnp.floating) and name != "chosen"
                else np.full(shape, name not in ("labels", "skipped"))
            ).astype(dtype)
            for name, (shape, dtype) in named
        ]
        text.append(encoded(call, operands))
        expected.append((call, call.run(operands)))
    return b"".join(text), expected


def build(name, *definitions):
    folder = ROOT / "build" / f"replay-{name}"
    configure = [
        "cmake",
        "-S",
        ROOT / "tests/native",
        "-B",
        folder,
        "-G",
        "Ninja",
        f"-DJAXDENSE_XLA_INCLUDE_DIR={jax.ffi.include_dir()}",
    ]
    subprocess.run([*configure, *(f"-D{definition}" for definition in definitions)], check=True)
    subprocess.run(["cmake", "--build", folder], check=True)
    return folder / "replay"


def replay(*command):
    text, expected = script()
    run = subprocess.run(list(map(str, command)), input=text, capture_output=True)
    assert (run.returncode, run.stderr.decode()) == (0, "")
    offset, kept = 0, []
    for call, results in expected:
        for name, result in zip(call.names[len(call.shapes) :], results, strict=True):
            got = np.frombuffer(run.stdout, result.dtype, result.size, offset).reshape(result.shape)
            offset += result.nbytes
            coarsest = min(
                (
                    t
                    for _, t in (*call.shapes, ((), result.dtype))
                    if jnp.issubdtype(t, jnp.floating)
                ),
                key=lambda t: jnp.finfo(t).nmant,
                default=0.0,  # integers must be exact
            )
            if name != "scratch":
                assert_close(got, result, coarsest, f"{name} of {call}")
                kept.append(got.tobytes())
    assert offset == len(run.stdout)
    assert {call["target"].removeprefix("jaxdense_") for call, _ in expected} == set(
        modules.cpu.handlers
    )
    return kept


def test_address_and_undefined_behaviour_sanitizers():
    program = build("address", "JAXDENSE_SANITIZE=address,undefined")
    for name in modules.cpu.available_instruction_sets():
        replay(program, name, 3)


def test_thread_sanitizer_and_any_thread_count():
    program = build("thread", "JAXDENSE_SANITIZE=thread")
    name = modules.cpu.selected_instruction_set()
    assert replay(program, name, 7) == replay(program, name, 1)


def test_neon():
    require(
        shutil.which("aarch64-linux-gnu-g++") and shutil.which("qemu-aarch64"),
        "g++-aarch64-linux-gnu and qemu-user",
    )
    cross = (
        "CMAKE_SYSTEM_NAME=Linux",
        "CMAKE_SYSTEM_PROCESSOR=aarch64",
        "CMAKE_CXX_COMPILER=aarch64-linux-gnu-g++",
    )
    replay("qemu-aarch64", build("neon", *cross, "CMAKE_EXE_LINKER_FLAGS=-static"), "neon", 2)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs AVX2")
def test_avx512s_tile_shapes_built_for_avx2():
    replay(build("wide", "JAXDENSE_AVX2_SHAPE=64;32"), "avx2", 2)
