"""Why some work misses a faster kernel.

The reason becomes a named scope, so it stays with the work through JAX's caches and transformations
and ends up in the compiled program, where `explain` reads it.
"""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import jax

SCOPE = "jaxdense_missed_"


class Miss(NamedTuple):
    text: str
    where: tuple[str, ...] = ("cuda",)  # the kernels that it matters to
    runs_reference: bool = False


_EVERYWHERE = ("cpu", "cuda")
_GENERAL = "The layers run on the general kernels, since"

MISSES = {
    "backend": Miss(
        "The reference runs, since it is the chosen back end. Leave use_backend, or unset "
        "JAXDENSE_BACKEND.",
        _EVERYWHERE,
        runs_reference=True,
    ),
    "device": Miss(
        "The reference runs, since this build has no kernels for the device. "
        "`python -m jaxdense info` has the remedy.",
        _EVERYWHERE,
        runs_reference=True,
    ),
    "derivative": Miss(
        "The reference runs for a derivative that has no kernel, as in forward mode or at second "
        "order. Use jax.grad or jax.vjp where one of them will do.",
        _EVERYWHERE,
        runs_reference=True,
    ),
    "plain": Miss(
        "XLA's own code runs an op, since it is faster there than our kernel. Nothing needs to "
        "change; use_backend('native') would run ours.",
        runs_reference=True,
    ),
    "in_place": Miss(
        "XLA's own code runs an op that works in place, since XLA would give our kernel separate "
        "results where it cuts the call across devices. Use jax.shard_map.",
        _EVERYWHERE,
        runs_reference=True,
    ),
    "stepped": Miss(
        "A recurrent layer takes a launch for each time step. One launch needs its w_hh to fit on "
        "the chip, NVRTC, and tensor cores. Use a smaller hidden size or a 16-bit dtype, at the "
        "default matmul precision."
    ),
    "precision": Miss(
        f"{_GENERAL} tensor cores cannot form exact products. Use float32 at the default matmul "
        "precision, or a 16-bit dtype."
    ),
    "types": Miss(
        f"{_GENERAL} their types differ or their parameters are not float32. Give all one dtype, "
        "and the default param_dtype."
    ),
    "layers": Miss(
        f"{_GENERAL} there are more than 40, or none has a product. Use fewer and wider ones."
    ),
    "function": Miss(
        "Some layers or the update run on the general kernels, since a HashGrid or a callable "
        "activation stands among them. Name the activation, if there is such a kind."
    ),
    "sharding": Miss(
        f"{_GENERAL} the fused ones need fixed sizes, whole arrays on one local GPU, and NVRTC. "
        "Run it on one device, without jax.export, and install 'jax[cuda12]' or 'jax[cuda13]'."
    ),
    "optimizer": Miss(
        "The loss and the update run on the general kernels, since the fused step must train every "
        "leaf with jd.Adam or jd.SGD, and not accumulate. Give frozen blocks a learning rate of 0."
    ),
    "plan": Miss(
        f"{_GENERAL} the fused ones have no room for a norm's row or column. Use narrower layers, "
        "or a smaller batch under BatchNorm."
    ),
    "tracing": Miss(
        f"{_GENERAL} the default device was not a GPU when they were traced. Trace them under "
        "jax.default_device."
    ),
    "update": Miss(
        "The update runs on the general kernels. Only train_step with blocks and a named loss "
        "takes it in one launch."
    ),
    "batch_norm": Miss(
        "A narrow network runs layer by layer, since BatchNorm needs all rows at once. Use "
        "norm='layer' or 'rms'.",
        _EVERYWHERE,
    ),
    "chip": Miss(
        "A narrow network runs layer by layer, since its weights leave too little room on the chip "
        "for rows. Use fewer or narrower layers, or a 16-bit dtype."
    ),
    "cpu_types": Miss(
        "A narrow network runs layer by layer, since a CPU computes in float32. Use that dtype.",
        ("cpu",),
    ),
}


@contextlib.contextmanager
def missing(reason: str | None) -> Iterator[None]:
    """Marks the work within with a key of `MISSES`. It also serves as a decorator."""
    assert reason is None or reason in MISSES
    with jax.named_scope(SCOPE + reason) if reason else contextlib.nullcontext():
        yield
