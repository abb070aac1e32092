"""The two passes through a chain, layer by layer."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from jax import Array

from ..._primitive import Arrays
from ..layers import FusedLayer
from ..loss import Loss
from ..normalize import Normalize
from . import plans
from .call import Caller, Result
from .layers import Sums, as_first_factor, backward_of, forward_of, loss_of, problems_of


class LayerGradients(NamedTuple):
    """What a layer leaves for the update."""

    # The "parts" of its weights' gradient, or the two factors: its input "a", and "dz".
    of_w: Arrays
    parts: Arrays  # for each of its vectors, rows that add up to its gradient or its statistic


class Passes(NamedTuple):
    """What the two passes leave for the update."""

    x: Array  # [rows, inputs]
    layers: list[LayerGradients]
    bounds: list[Arrays]  # the largest magnitudes in pairs of factors
    losses: Any  # they add up to the loss
    counters: Any  # the step, the skipped steps and the loss scale, as they were
    # If their launch is to take the step too, it waits here for an `UpdateSpec`, and each of the
    # above is only a `Result`.
    launch: Callable[[Mapping[str, Any]], dict[Any, Array]] | None = None


def _gradients(
    layers: Sequence[FusedLayer],
    inputs: Sequence[Array],
    chain: Sequence[Arrays],
) -> list[LayerGradients]:
    return [
        LayerGradients(
            {"a": a, "dz": found["dz"]}, {n: found[f"d{n}"] for n in layer.trained_vectors}
        )
        for layer, a, found in zip(layers, inputs, chain, strict=False)
    ]


def _there(
    call: Caller, layers: Sequence[FusedLayer], count: int, a: Array, mask: Arrays
) -> list[Arrays]:
    """What each of the first `count` layers saves."""
    saved = []
    for position, layer in enumerate(layers[:count]):
        saved.append(forward_of(call, layer, a, mask, position == 0, position == len(layers) - 1))
        a = saved[-1]["y"]
    return saved


def _back(
    call: Caller, layers: Sequence[FusedLayer], saved: Sequence[Arrays], mask: Arrays, dz: Array
) -> list[Arrays]:
    """Through the layers that have `saved` something."""
    chain: list[Arrays] = []
    for position in reversed(range(len(saved))):
        w = layers[position + 1].w if position + 1 < len(layers) else None
        chain.insert(0, backward_of(call, layers[position], saved[position], mask, dz, w))
        dz = chain[0]["dz"]
    return chain


def has_plans(call: Caller, layers: Sequence[FusedLayer], rows: int) -> bool:
    """For both `forward` and `backward`, which must agree on whether they run."""
    there = problems_of(call, layers, rows)
    depths = [problem.columns for problem in there[1:]] + [0]
    back = [p._replace(depth=d, is_backward=True) for p, d in zip(there, depths, strict=True)]
    return all(plans.plan_layer(call.device.gpu, problem) for problem in there + back)


def forward(
    call: Caller, layers: Sequence[FusedLayer], x: Array, mask: Arrays
) -> tuple[Array, list[Arrays]]:
    """The outputs, and what each layer saves."""
    saved = _there(call, layers, len(layers), as_first_factor(x, layers[0].dtype), mask)
    return saved[-1]["y"][:, : layers[-1].w.shape[1]].reshape(*x.shape[:-1], -1), saved


def backward(
    call: Caller,
    layers: Sequence[FusedLayer],
    x: Array,
    mask: Arrays,
    saved: Sequence[Arrays],
    dy: Array,
    wants_dx: bool,
) -> tuple[Passes, Array | None]:
    """From any gradient of the outputs."""
    a, dx = as_first_factor(x, dy.dtype), None
    chain = _back(call, layers, saved, mask, as_first_factor(dy, dy.dtype))
    if wants_dx:
        sums = Sums.of(call, chain[0]["dz"], layers[0].w, x.shape[-1], "none", transposes=True)
        result = Result((len(a), x.shape[-1]), x.dtype)
        options = Normalize().options | {"y_pitch": x.shape[-1]}
        dx = sums.finish("forward", options, {}, {"y": result})["y"].reshape(x.shape)
    gradients = _gradients(layers, [a, *(each["y"] for each in saved)], chain)
    return Passes(a, gradients, [], None, None), dx


def differentiate(
    call: Caller, layers: Sequence[FusedLayer], x: Array, mask: Arrays, loss: Loss, of_loss: Arrays
) -> Passes:
    """Both passes. `of_loss` has the loss call's operands."""
    last, a = layers[-1], as_first_factor(x, layers[0].dtype)
    # Only a bare product fits in front of the loss. Any other last layer gets calls of its own.
    is_bare = (
        last.after.norm == "none" and last.after.activation == "identity" and not last.after.dropout
    )
    saved = _there(call, layers, len(layers) - is_bare, a, mask)
    inputs = [a, *(each["y"] for each in saved)]
    head = loss_of(
        call, loss, inputs[-1], last if is_bare else None, last.w.shape[1], of_loss, not saved
    )
    chain = [*_back(call, layers, saved, mask, head["dz"]), head]
    gradients = _gradients(layers, inputs, chain)
    for layer, own, found in zip(layers, saved, gradients, strict=False):
        found.parts.update({name: own[name] for name in ("mean", "var") * layer.measures})
    of_inputs = [(saved or chain)[0]["largest_a"], *(each["largest"] for each in saved)]
    bounds = [
        {"of_a": of_input, "of_dz": found["largest"]}
        for of_input, found in zip(of_inputs, chain, strict=True)
    ]
    return Passes(inputs[0], gradients, bounds, head["losses"], head["counters"])
