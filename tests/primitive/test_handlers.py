"""A handler that is called directly, and wrongly, returns an error."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

from jaxdense._primitive import modules

from ..recording import calls_of
from ..subjects import SUBJECTS

pytestmark = pytest.mark.usefixtures("on_cpu")


@functools.cache
def valid_calls():
    programs = [
        (
            s.function if "update" in s.kernels[0] or s.name == "forward" else s.both_passes,
            s.arrays(np.float32, rows=11),
        )
        for s in SUBJECTS
    ]
    return {call["target"].removeprefix("jaxdense_"): call for call in reversed(calls_of(programs))}


def run(call):
    return call.run([np.zeros(shape, dtype) for shape, dtype in call.shapes])


def mistakes(call):
    attributes = dict(call["attributes"])
    (first, *others) = call.shapes
    plain = call.replace(aliases=())

    def with_attributes(changed):
        return call.replace(attributes=tuple(changed.items()))

    yield plain.replace(((first[0], np.int8), *others))
    yield plain.replace((((0,), first[1]), *others))
    yield plain.replace((first, *call.shapes))
    result, *rest = call["results"]
    yield plain.replace(results=(dataclasses.replace(result, shape=(101, *result.shape)), *rest))
    yield with_attributes(attributes | {"group_axes": 9})
    yield with_attributes(attributes | {"names": attributes["names"] + "x"})
    yield with_attributes({"names": 1.5, "group_axes": 0})
    has_options = attributes.keys() > {"names", "group_axes"}
    if has_options and call["target"] != "jaxdense_statistics":  # its handler reads none
        yield with_attributes(
            {n: v if n in ("names", "group_axes") else "?" for n, v in attributes.items()}
        )


@pytest.mark.parametrize("kernel", sorted(modules.cpu.handlers))
def test_wrong_shapes_types_and_attributes(kernel):
    run(valid_calls()[kernel])
    for wrong in mistakes(valid_calls()[kernel]):
        with pytest.raises(
            (jax.errors.JaxRuntimeError, ValueError), match="INVALID_ARGUMENT: jaxdense: "
        ):
            run(wrong)


def test_an_update_that_is_not_in_place_is_refused():
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="must be aliased"):
        run(valid_calls()["update"].replace(aliases=()))
