"""A handler that is called directly, and wrongly, returns an error."""

import functools

import jax
import numpy as np
import pytest

import jaxdense as jd
from jaxdense._ffi import launch, modules

from ..subjects import SUBJECTS

pytestmark = pytest.mark.usefixtures("on_cpu")


@functools.cache
def valid_calls():
    """For each target, the operands' shapes and the parameters of a call that the package makes."""
    calls, bind = {}, launch._custom_call.bind

    def record(*operands, **params):
        calls.setdefault(params["target"], ([(a.shape, a.dtype) for a in operands], params))
        return bind(*operands, **params)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(launch._custom_call, "bind", record)
        jax.clear_caches()
        for subject in SUBJECTS:
            for function in (subject.function, subject.both_passes)[: 1 if "update" in subject.kernels[0] else 2]:
                jax.jit(function).lower(*subject.arrays(np.float32))
    return calls


def call(shapes, params):
    operands = [np.zeros(shape, dtype) for shape, dtype in shapes]
    return jax.block_until_ready(jax.jit(lambda *xs: launch._custom_call.bind(*xs, **params))(*operands))


def mistakes(shapes, params):
    attributes = dict(params["attributes"])

    def with_attributes(changed):
        return shapes, params | {"attributes": tuple(changed.items())}

    plain = params | {"aliases": ()}
    yield [(shapes[0][0], np.int8), *shapes[1:]], plain
    yield [((0,), shapes[0][1]), *shapes[1:]], plain
    yield shapes[1:] or shapes * 2, plain
    first, *others = params["results"]
    if "combine" not in params["target"] or len(shapes) > 1:
        yield shapes, plain | {"results": (first._replace(shape=(101, *first.shape)), *others)}
    yield with_attributes(attributes | {"group_axes": 9})
    yield with_attributes(attributes | {"names": attributes["names"] + "x"})
    yield with_attributes({"names": 1.5, "group_axes": 0})
    spoiled = {name: "?" for name in attributes if name not in ("names", "group_axes")}
    if spoiled and "moments" not in params["target"]:
        yield with_attributes(attributes | spoiled)


@pytest.mark.parametrize("kernel", sorted(modules.cpu.handlers))
def test_wrong_shapes_types_and_attributes(kernel):
    shapes, params = valid_calls()[f"jaxdense_{kernel}"]
    call(shapes, params)
    for wrong in mistakes(shapes, params):
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="INVALID_ARGUMENT: jaxdense: "):
            call(*wrong)


def test_an_update_that_is_not_in_place_is_refused():
    shapes, params = valid_calls()["jaxdense_update"]
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="must be aliased"):
        call(shapes, params | {"aliases": ()})


def test_every_target_is_listed():
    assert set(valid_calls()) <= set(jd.ffi_targets())
