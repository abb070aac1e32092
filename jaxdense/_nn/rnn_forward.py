"""`rnn`: turns a recurrent network into ops."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from .._base.arguments import arithmetic_type, as_array, as_floating, is_traced, one_of, static_flag
from .._kernels import masks
from .._kernels.normalize import Normalize
from .._kernels.product import Product, as_factor
from .._kernels.recurrence import GATES, Recurrence
from .._primitive import Arrays
from .rnn import RNN, Weights


def _checked_initial(net: RNN, initial: Any, x: Array) -> Arrays:
    names = ("h", "c") if net.cell == "lstm" else ("h",)
    shape = (net.layers * (1 + net.bidirectional), len(x), net.hidden_size)
    if initial is None:
        return dict.fromkeys(names, jnp.zeros(shape, net.dtype))
    is_pair = isinstance(initial, tuple | list) and len(initial) == 2
    if len(names) == 2 and not is_pair:
        raise ValueError(f"initial must be a pair (h, c) for an lstm, each of shape {shape}.")
    states = [
        as_floating("initial", state) for state in (initial if len(names) == 2 else [initial])
    ]
    for state in states:
        if state.shape != shape:
            raise ValueError(
                f"initial has shape {state.shape}, expected {shape}: "
                "[layers * directions, batch, hidden]."
            )
    return {name: state.astype(net.dtype) for name, state in zip(names, states, strict=True)}


def _checked_lengths(lengths: Any, x: Array) -> Array:
    batch, time = x.shape[:2]
    is_known = not is_traced(lengths)
    given = np.asarray(lengths) if is_known else as_array("lengths", lengths)
    if not jnp.issubdtype(given.dtype, jnp.integer) and given.size:
        raise TypeError(f"lengths has type {given.dtype}, expected integers.")
    if given.shape != (batch,):
        raise ValueError(f"lengths has shape {given.shape}, expected ({batch},), one a row.")
    if is_known and (stray := np.flatnonzero((given < 0) | (given > time))).size:
        raise ValueError(f"lengths[{stray[0]}] is {given[stray[0]]}, outside [0, {time}].")
    longest = min(time, jnp.iinfo(given.dtype).max) if given.size else 0
    return jnp.minimum(given, longest).astype(jnp.int32)


def _checked_resets(net: RNN, resets: Any, x: Array) -> Array:
    if net.bidirectional:
        raise ValueError(
            "resets is given, but the network is bidirectional, so a later episode would reach an "
            "earlier one. Use a network with one direction."
        )
    resets = as_array("resets", resets)
    if resets.dtype != bool:
        raise TypeError(f"resets has type {resets.dtype}, expected bool. Convert it: resets != 0.")
    if resets.shape != x.shape[:2]:
        raise ValueError(f"resets has shape {resets.shape}, expected {x.shape[:2]}: [batch, time].")
    return resets


def _direction(op: Recurrence, weights: Weights, x: Array, **operands: Array | None) -> Arrays:
    b_ih, b_hh = (b.astype(arithmetic_type(x.dtype)) for b in (weights.b_ih, weights.b_hh))
    # Only the GRU's reset gate tells the two biases apart.
    first, second = (b_ih, b_hh) if op.cell == "gru" else (b_ih + b_hh, None)
    if weights.w_ih is None:
        inputs = Normalize()(x=jnp.concatenate([x] * GATES[op.cell], -1), norm_b=first)["y"]
    else:
        inputs = Product()(a=x, b=as_factor(weights.w_ih, x.dtype), bias=first)["y"]
    return op(inputs=inputs, w=as_factor(weights.w_hh, x.dtype), bias=second, **operands)


def rnn(
    net: RNN,
    x: ArrayLike,
    *,
    initial: Any = None,
    lengths: ArrayLike | None = None,
    training: bool = False,
    key: Array | None = None,
    algorithm: str = "auto",
    resets: ArrayLike | None = None,
) -> tuple[Array, Any]:
    """Run a recurrent network over a batch of sequences: ``h[t] = cell(x[t], h[t - 1])``.

    Args:
        x: ``[batch, time, in]``.
        initial: ``[layers * directions, batch, hidden]``, a pair ``(h, c)`` for an LSTM; zeros if
            omitted.
        lengths: ``[batch]``. Past its length a row's output is zero and its state stands still,
            whatever the padding holds. Traced lengths are clamped to ``[0, time]``.
        training: apply dropout between layers, which needs ``key``.
        algorithm: ``"standard"`` shares each step among all cores. ``"persistent"`` gives each its
            own rows for the whole sequence, and needs the recurrent weights to fit on chip.
        resets: bool ``[batch, time]``. Where it is true, every layer's state is zeroed before that
            step, as at the start of an episode. Not for a bidirectional network.

    Returns:
        ``y``, ``[batch, time, directions * hidden]``, and the final state, like ``initial``.
    """
    if not isinstance(net, RNN):
        raise TypeError(f"net is a {type(net).__name__}, expected a jd.RNN.")
    x = as_floating("x", x).astype(net.dtype)
    if x.ndim != 3 or x.shape[-1] != net.in_features:
        raise ValueError(f"x has shape {x.shape}, expected [batch, time, {net.in_features}].")
    one_of("algorithm", algorithm, ("auto", "standard", "persistent"))
    states = _checked_initial(net, initial, x)
    drops = static_flag("training", training) and net.dropout > 0 and net.layers > 1
    if drops and key is None:
        raise ValueError("key is None, but the network has dropout and training is True.")
    if resets is not None:
        resets = _checked_resets(net, resets, x)
    if lengths is not None:
        lengths = _checked_lengths(lengths, x)
        # A NaN in the padding would reach w_ih's gradient, as NaN * 0.
        x = jnp.where(jnp.arange(x.shape[1])[:, None] < lengths[:, None, None], x, 0)

    finals: list[Arrays] = []
    for layer, directions in enumerate(net.weights):
        if drops and layer > 0:
            mask = masks.operands(x, key, directions[0].w_hh)
            x = Normalize(dropout=net.dropout, stream=layer)(x=x, **mask)["y"]
        for reverse, weights in enumerate(directions):
            state = {name: stacked[len(finals)] for name, stacked in states.items()}
            op = Recurrence(net.cell, bool(reverse), algorithm)
            finals.append(_direction(op, weights, x, lengths=lengths, resets=resets, **state))
        x = jnp.concatenate([results["y"] for results in finals[-len(directions) :]], -1)
    final = tuple(jnp.stack([results[f"final_{name}"] for results in finals]) for name in states)
    return x, final if net.cell == "lstm" else final[0]
