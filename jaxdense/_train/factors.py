"""Finds the weight gradients that are bare products, so that an optimiser can form them itself."""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Var

from .._base.arguments import arithmetic_type
from .._kernels.product import Factors, WeightGradient
from .._optim.protocol import Gradients
from .._primitive.op import primitive


def with_factors(backward: Callable[[], Gradients]) -> Gradients:
    """The gradients of a backward pass, with `Factors` for each that a `WeightGradient` returns.

    The pass is traced to a jaxpr, and run with those ops' operands as further outputs. Where an
    optimiser then takes the factors, the product itself is dead code.
    """
    closed, shapes = jax.make_jaxpr(backward, return_shape=True)()
    jaxpr: Any = closed.jaxpr
    positions = sorted(shapes)
    producers = {
        equation.outvars[0]: equation
        for equation in jaxpr.eqns
        if equation.primitive is primitive
        and isinstance(op := equation.params["op"], WeightGradient)
        and not equation.params["groups"]
        and op.dtype == arithmetic_type(equation.invars[0].aval.dtype)
    }
    products = {
        position: producers[output]
        for position, output in zip(positions, jaxpr.outvars, strict=True)
        if isinstance(output, Var) and output in producers
    }
    outputs = [*jaxpr.outvars, *(factor for each in products.values() for factor in each.invars)]
    info = jaxpr.debug_info._replace(result_paths=("",) * len(outputs))
    values = iter(
        jax.core.eval_jaxpr(jaxpr.replace(outvars=outputs, debug_info=info), closed.consts)
    )
    gradients = {position: next(values) for position in positions}
    return gradients | {
        p: Factors(gradients[p], next(values), next(values), equation.params["op"].exact)
        for p, equation in products.items()
    }
