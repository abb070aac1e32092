"""A gate's activation and its product with the side, in one pass."""

import dataclasses
from collections.abc import Collection

import jax
from jax import Array

from .._base.arguments import arithmetic_type
from .._primitive import Arrays, CpuOp, Spec
from .activations import activate


@dataclasses.dataclass(frozen=True)
class Gate(CpuOp):
    """``y = activation(x) * side``."""

    activation: str = "identity"
    coefficient: float = 0.0

    target = "gate"
    rows = ("x", "side", "y")

    def results(self, x: Spec, side: Spec) -> Arrays:
        return {"y": x}

    def reference(self, x: Array, side: Array) -> Arrays:
        real = arithmetic_type(x.dtype)
        y = activate(x.astype(real), self.activation, self.coefficient) * side.astype(real)
        return {"y": y.astype(x.dtype)}

    def backward(self, saved: Arrays, cotangents: Arrays, wanted: Collection[str]) -> Arrays:
        gradients = GateBackward(self)(**saved, dy=cotangents["y"])
        return {name: gradients[f"new_{name}"] for name in wanted}


@dataclasses.dataclass(frozen=True)
class GateBackward(CpuOp):
    """The gradients of x and the side take their places, which keeps a step's memory small."""

    forward: Gate

    target = "gate_backward"
    rows = ("x", "side", "dy", "new_x", "new_side")
    overwrites = ("x", "side")

    def reference(self, x: Array, side: Array, dy: Array) -> Arrays:
        dx, dside = jax.vjp(self.forward.reference, x, side)[1]({"y": dy})
        return {"new_x": dx, "new_side": dside}
