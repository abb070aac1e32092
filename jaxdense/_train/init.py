"""`init_state`."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .._base.arguments import own_copy, static_integer
from .._nn.layer import layers_in
from .._optim.accumulator import Accumulator
from .._optim.moments import Moments
from .._optim.optimizers import as_setting
from .._optim.parameters import (
    as_rules,
    by_rule,
    layout_for,
    parameters_of,
    with_average,
    zero_moments,
)
from .._optim.protocol import Parameter
from .state import NO_BEST, TrainState, check_trainable, key_fields, scale_fields, with_rules


def state_around(
    params: Any,
    optimizer: Any,
    moments_for: Callable[[int, Parameter], Array | None],
    key: Array | None = None,
    norm_optimizer: Any = None,
    clip_norm: Any = None,
    loss_scale: Any = None,
    accumulate: int = 1,
    ema: Any = None,
) -> TrainState:
    """A state at step 0 that owns `params`."""
    rules, norm_rules = as_rules("optimizer", optimizer), as_rules("norm_optimizer", norm_optimizer)
    if key is None and not any(getattr(layer, "dropout", 0) for layer in layers_in(params)):
        key = jax.random.key(0)
    leaves = parameters_of(params, rules, norm_rules)
    for leaf in leaves:
        if leaf.is_trained:
            check_trainable(leaf)
    by_leaf = list(itertools.starmap(moments_for, enumerate(leaves)))
    if ema is not None:
        ema, by_leaf = jnp.array(as_setting("ema", ema)), list(map(with_average, leaves, by_leaf))
    moments, every = (
        Moments.of(by_leaf, layout_for(leaves)),
        static_integer("accumulate", accumulate),
    )
    state = TrainState(
        params=params,
        clip_norm=None if clip_norm is None else jnp.array(as_setting("clip_norm", clip_norm)),
        step=jnp.zeros((), jnp.int32),
        skipped=jnp.zeros((), jnp.int32),
        lr_scale=jnp.ones((), jnp.float32),
        _rules=rules,
        _norm_rules=norm_rules,
        _moments=moments.arrays,
        _layout=moments.layout,
        _ema=ema,
        _accumulator=Accumulator.of(leaves, every) if every > 1 else None,
        _progress=jnp.array([0, NO_BEST, 0, 0], jnp.float32),
        **key_fields(key),
        **scale_fields(loss_scale, params),
    )
    return with_rules(state, {rule: rule.init(own) for rule, own in by_rule(leaves).items()})


def init_state(
    params: Any,
    optimizer: Any,
    key: Array | None = None,
    *,
    norm_optimizer: Any = None,
    clip_norm: float | None = None,
    loss_scale: float | str | None = None,
    accumulate: int = 1,
    ema: float | None = None,
) -> TrainState:
    """The state before the first step. It holds copies, so donating it leaves ``params`` usable.

    Args:
        params: any pytree of blocks, RNNs and arrays, with float32 or float64 leaves.
        optimizer: one optimiser, or a prefix tree of ``params``, such as a list with one entry a
            block. None freezes that part, its running statistics included. An Optax transformation
            sees its part with None in place of running statistics, and gets no extra arguments.
        key: for dropout and shuffling. A model without dropout gets a fixed one by default.
        norm_optimizer: in the same form; takes over ``norm_w`` and ``norm_b`` of the blocks that
            are not frozen. None there means the block's own optimiser.
        clip_norm: scales all gradients together down to this L2 norm.
        loss_scale: a number fixes it. ``"dynamic"`` starts at 2**15, halves on a skipped step (down
            to 1) and doubles after 2,000 good ones. The default is dynamic with float16, else 1.
        accumulate: every so many finite steps, their mean gradient is applied, as by
            ``optax.MultiSteps``. Schedules count those updates.
        ema: after each update, ``ema_params`` becomes ``ema * ema_params + (1 - ema) * params``. It
            starts as ``params``, and has their running statistics.
    """
    if isinstance(params, TrainState):
        raise TypeError("params is a TrainState, expected a model. Pass state.params.")
    if not jax.tree.leaves(params):
        raise ValueError(f"params is {params!r}, expected a pytree with at least one array.")
    options = key, norm_optimizer, clip_norm, loss_scale, accumulate, ema
    return state_around(own_copy(params), optimizer, lambda _, leaf: zero_moments(leaf), *options)
