"""What the transformation and sharding suites run: every op, and the functions on blocks."""

import functools

import jax
import pytest

import jaxdense as jd
from jaxdense._primitive import expects_gpu
from jaxdense._selfcheck.samples import SAMPLES, Sample

from .support import KEY


@functools.cache
def _blocks(norm):
    with jax.ensure_compile_time_eval():
        blocks = jd.mlp(KEY, [5, 6, 3], norm=norm, activation="silu", dropout=0.2)
    return jax.device_get(blocks)


def model(w, norm):
    first, last = _blocks(norm)
    return first.replace(w=w), last


def forward_train(x, w):
    y, blocks = jd.forward_train(model(w, "batch"), x, KEY)
    return y, blocks[0].running_var


@functools.cache
def _residuals(**options):
    with jax.ensure_compile_time_eval():
        layers = jd.residual_mlp(KEY, 5, 6, 3, depth=1, gated=True, activation="silu", **options)
    return jax.device_get(layers)


def linked(x, w, **options):
    first, *rest = _residuals(**options)
    return jd.forward_train([first.replace(w=w), *rest], x, KEY)[0]


def update(w, gradient):
    state = jd.init_state(w, jd.Adam(0.1, weight_decay=0.1, eps=0.1), clip_norm=1.0)
    return jd.update(jd.update(state, gradient), w).params


def squares(outputs, targets):
    """A loss of one's own, which keeps a step out of the network kernel."""
    return ((outputs - targets) ** 2).mean()


def train_step(norm, loss, x, w):
    state = jd.init_state(model(w, norm), jd.SGD(0.1, momentum=0.9), KEY)
    state, value = jd.train_step(state, x, x[..., :3], loss=loss)
    return state.params[0].w, value


_OF_NARROW = ("network_gradient",)
_SHAPES = (("rows", "width"), ("width", 6))
SUBJECTS = (
    *SAMPLES,
    Sample("forward", lambda x, w: jd.forward(model(w, "layer"), x), _SHAPES, _OF_NARROW),
    Sample("forward_train", forward_train, _SHAPES, ("product", "statistics_backward"), False),
    Sample(
        "forward_train-narrow",
        lambda x, w: jd.forward_train(model(w, "rms"), x, KEY)[0],
        _SHAPES,
        _OF_NARROW,
        False,
    ),
    Sample("update", update, (("width", 6),) * 2, ("update",), False),
    Sample(
        "train_step-narrow",
        functools.partial(train_step, "rms", "mse"),
        _SHAPES,
        ("update",),
        False,
    ),
    Sample(
        "train_step-measuring",
        functools.partial(train_step, "batch", "mse"),
        _SHAPES,
        ("update",),
        False,
    ),
    Sample(
        "train_step-fused",
        functools.partial(train_step, "batch", squares),
        _SHAPES,
        ("product_update",),
        False,
    ),
    Sample(
        "forward_train-linked", functools.partial(linked, dropout=0.2), _SHAPES, _OF_NARROW, False
    ),
    Sample("gate", functools.partial(linked, norm="batch"), _SHAPES, ("product",), False),
)
every_subject = pytest.mark.parametrize("subject", SUBJECTS, ids=lambda subject: subject.name)


def expected_kernels(subject):
    """On the default device. At the tests' precision, a GPU runs a narrow network by layers."""
    return {"product"} if subject.kernels == _OF_NARROW and expects_gpu() else set(subject.kernels)
