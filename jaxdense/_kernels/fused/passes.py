"""The two passes through a chain, layer by layer."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from jax import Array

from ..._primitive import Arrays
from ..layers import FusedLayer
from ..loss import RowLosses
from ..normalize import Normalize
from . import plans
from .call import Caller, Result
from .copies import with_copies
from .layers import (
    Sums,
    as_first_factor,
    backward_of,
    factors_of,
    forward_of,
    loss_of,
    problems_of,
    source_of,
)
from .tiles import Problem, pitch_of


class LayerGradients(NamedTuple):
    """What a layer leaves for the update."""

    # The "parts" of its weights' gradient, or the two factors: its input "a", and "dz". It is
    # empty if the layer has no product.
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
    layers: Sequence[FusedLayer], a: Array, saved: Sequence[Arrays], chain: Sequence[Arrays]
) -> list[LayerGradients]:
    inputs = [a, *(each["y"] for each in saved)]
    return [
        LayerGradients(
            {"a": inputs[source_of(layers, i) + 1], "dz": found["dz"]} if layer.shape[0] else {},
            {name: found[f"d{name}"] for name in layer.trained_vectors},
        )
        for i, (layer, found) in enumerate(zip(layers, chain, strict=False))
    ]


def _bounds(
    layers: Sequence[FusedLayer], saved: Sequence[Arrays], chain: Sequence[Arrays]
) -> list[Arrays]:
    """The largest magnitudes in each layer's factors. A gate's hold for its side too."""
    bounds = []
    for i, (layer, found) in enumerate(zip(layers, chain, strict=False)):
        if layer.link.is_side:
            continue
        bounds.append({"of_dz": found["largest"]})
        if (source := source_of(layers, i)) >= 0:
            bounds[-1]["of_a"] = saved[source]["largest"]
        elif layer.shape[0]:
            bounds[-1]["of_a"] = saved[i]["largest_a"]
    return bounds


def there(
    call: Caller,
    layers: Sequence[FusedLayer],
    count: int,
    a: Array,
    mask: Arrays,
    saves: bool = True,
) -> list[Arrays]:
    """What each of the first `count` layers gives. Unless it `saves`, the last y has no padding."""
    saved: list[Arrays] = []
    kept: list[Array] = []
    problems = problems_of(call, layers, len(a))
    for position, layer in enumerate(layers[:count]):
        link, columns, is_last = layer.link, layer.shape[1], position == len(layers) - 1
        is_joint = (link.is_side or link.gates) and plans.joins_twins(
            call.device.gpu, problems[position]
        )
        if link.is_side and is_joint:
            saved.append({})
            continue
        given = (mask if layer.after.dropout else {}) | ({"skip": kept.pop()} if link.adds else {})
        if link.gates and not is_joint:
            given["side"] = saved[-1]["y"]
        source = source_of(layers, position)
        own = forward_of(
            call,
            layer,
            saved[source]["y"] if source >= 0 else a,
            given,
            layers[position - 1] if is_joint else None,
            is_raw=source < 0,
            y_is_factor=not (is_last or link.is_side) and layers[position + 1].shape[0] > 0,
            y_pitch=columns if is_last and not saves else pitch_of(columns),
            saves=saves,
        )
        if is_joint:
            saved[-1]["y"] = own.get("side")
        kept += [own["z"]] if link.keeps else []
        saved.append(own)
    return saved


def _back(
    call: Caller,
    layers: Sequence[FusedLayer],
    saved: Sequence[Arrays],
    mask: Arrays,
    factors: Arrays,
) -> tuple[list[Arrays], Arrays]:
    """Through the layers that have `saved` something, from the factors of the last y's gradient.

    It also returns the factors of x's gradient.
    """
    chain: list[Arrays] = []
    direct: list[Array] = []
    for position, layer in reversed(list(enumerate(layers[: len(saved)]))):
        link = layer.link
        if link.is_side:
            gate = chain[0]
            chain.insert(0, {"dz": gate["dside"], "dbias": gate.get("dside_bias")})
            factors |= {"twin_a": gate["dside"], "twin_w": layer.w}
            continue
        given = (mask if layer.after.dropout else {}) | (
            {"direct": direct.pop()} if link.keeps else {}
        )
        given |= {"side": saved[position - 1]["y"]} if link.gates else {}
        side = layers[position - 1] if link.gates else None
        chain.insert(0, backward_of(call, layer, saved[position], factors, given, side))
        factors = factors_of(chain[0]["dz"], layer)
        direct += [chain[0]["dz"]] * link.adds
    return chain, factors


def has_plans(call: Caller, layers: Sequence[FusedLayer], rows: int) -> bool:
    """For both `forward` and `backward`, which must agree on whether they run."""
    problems = problems_of(call, layers, rows)

    def on_way_back(p: Problem, following: FusedLayer | None) -> Problem:
        depth = following.shape[1] if following and following.shape[0] else 0
        has_twin = following is not None and following.link.is_side
        return p._replace(depth=depth, is_backward=True, has_twin=has_twin)

    back = list(map(on_way_back, problems, [*layers[1:], None]))
    return all(plans.plan_layer(call.device.gpu, problem) for problem in problems + back)


def forward(
    call: Caller, layers: Sequence[FusedLayer], x: Array, mask: Arrays
) -> tuple[Array, list[Arrays]]:
    """The outputs, and what each layer saves."""
    saved = there(call, layers, len(layers), as_first_factor(x, layers[0].dtype), mask)
    return saved[-1]["y"][:, : layers[-1].shape[1]].reshape(*x.shape[:-1], -1), saved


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
    chain, factors = _back(call, layers, saved, mask, {"a": as_first_factor(dy, dy.dtype)})
    if wants_dx and "w" not in factors:
        dx = factors["a"][:, : x.shape[-1]].astype(x.dtype).reshape(x.shape)
    elif wants_dx:
        sums = Sums.of(call, factors, x.shape[-1], "none", transposes=True)
        result = Result((len(a), x.shape[-1]), x.dtype)
        options = Normalize().options | {"y_pitch": x.shape[-1]}
        dx = sums.finish("forward", options, {}, {"y": result})["y"].reshape(x.shape)
    return Passes(a, _gradients(layers, a, saved, chain), [], None, None), dx


def differentiate(
    call: Caller,
    layers: Sequence[FusedLayer],
    x: Array,
    mask: Arrays,
    loss: RowLosses,
    of_loss: Arrays,
) -> Passes:
    """Both passes. `of_loss` has the loss call's operands."""
    layers, x = with_copies(call, layers, x)
    last, a = layers[-1], as_first_factor(x, layers[0].dtype)
    # Only a bare product fits in front of the loss. Any other last layer gets calls of its own.
    is_bare = last.is_bare and not any(last.link.options.values())
    saved = there(call, layers, len(layers) - is_bare, a, mask)
    joined, y = last if is_bare else None, saved[-1]["y"] if saved else a
    head = loss_of(call, loss, y, joined, last.shape[1], of_loss, not saved)
    chain = [*_back(call, layers, saved, mask, factors_of(head["dz"], joined))[0], head]
    gradients = _gradients(layers, a, saved, chain)
    for layer, own, found in zip(layers, saved, gradients, strict=False):
        found.parts.update({name: own[name] for name in ("mean", "var") * layer.measures})
    bounds = _bounds(layers, [*saved, head], chain)
    if not is_bare:  # its `largest` also tells whether a last BatchNorm's statistics are finite
        bounds.append({"of_a": saved[-1]["largest"], "of_dz": head["largest"]})
    return Passes(a, gradients, bounds, head["losses"], head["counters"])
