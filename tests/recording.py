"""The custom calls that the package makes, apart from the programs that hold them."""

import dataclasses

import jax
import pytest

from jaxdense._primitive import launch


@dataclasses.dataclass(frozen=True)
class Call:
    shapes: tuple  # (shape, dtype) for each operand
    params: tuple

    def __getitem__(self, name):
        return dict(self.params)[name]

    @property
    def names(self):
        return dict(self["attributes"])["names"].split()

    def replace(self, shapes=None, **params):
        return Call(
            self.shapes if shapes is None else shapes, tuple((dict(self.params) | params).items())
        )

    def run(self, operands):
        return jax.device_get(
            jax.jit(lambda *xs: launch._custom_call.bind(*xs, **dict(self.params)))(*operands)
        )


def calls_of(programs):
    """The distinct calls in some ``(function, arguments)`` pairs."""
    calls, bind = {}, launch._custom_call.bind

    def record(*operands, **params):
        calls[Call(tuple((a.shape, a.dtype) for a in operands), tuple(params.items()))] = None
        return bind(*operands, **params)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(launch._custom_call, "bind", record)
        for function, arguments in programs:
            jax.jit(lambda *xs, function=function: function(*xs)).lower(*arguments)
    return list(calls)
