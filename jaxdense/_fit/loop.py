"""`fit`: epochs, validation and what happens between them."""

import contextlib
import dataclasses
import functools
import math
import signal
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from tqdm.auto import tqdm

from .._arguments import static_integer
from .._layer import layers_in
from .._optimizers import Rule
from .._state import TrainState, as_state, is_dynamic
from .._training import Apply, LossFunction, check_loss
from . import steps
from .data import PIECE_BYTES, Dataset
from .history import History
from .placement import Placement
from .plateau import Plateau, after_epoch

# Enough to hide the cost of a call, and few enough for a lively bar and a quick Ctrl-C.
_STEPS_PER_CALL = 16


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """Hold Ctrl-C back while the only copy of the state is in the hands of a donating call."""
    in_main = threading.current_thread() is threading.main_thread()
    if not in_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    received = []
    signal.signal(signal.SIGINT, lambda *_: received.append(True))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if received:
        raise KeyboardInterrupt


def _copy(state: TrainState) -> TrainState:
    return jax.tree.map(jnp.copy, state)


def _learning_rate(state: TrainState) -> float:
    """The largest of the optimisers' rates for the next step."""
    rules, step, skipped, scale = jax.device_get(
        (state._rules, state.step, state.skipped, state.lr_scale)
    )
    rates = [
        rule.optimizer.learning_rate
        if (rate := rule.scheduled_rate(step, skipped)) is None
        else rate
        for rule in jax.tree.leaves(rules, is_leaf=lambda node: isinstance(node, Rule))
    ]
    return float(max(rates, default=0) * scale)


@dataclasses.dataclass
class _Run:
    state: TrainState  # its own copy, which every call donates
    placement: Placement
    batch_size: int
    loss: Any
    apply: Apply | None

    def prepare(self, data: Dataset) -> bool:
        """Check the data against the model, and say whether it has an accuracy."""
        data.converts_int64 = self.apply is None
        x, targets, _ = data.take(np.zeros(2, int))
        outputs = jax.eval_shape(functools.partial(steps.predict, apply=self.apply), self.state, x)
        classes = None
        if self.loss == "cross_entropy" and isinstance(targets, np.ndarray):
            if targets.shape == (*outputs.shape[:-1], 1):  # a frame of one column
                targets = data.arrays["targets"] = data.arrays["targets"][..., 0]
            is_labels = targets.ndim < outputs.ndim and jnp.issubdtype(targets.dtype, jnp.integer)
            classes = outputs.shape[-1] if is_labels else None
        data.check_values(classes)
        self.placement.check_same_everywhere(data)
        is_binary = self.loss == "binary_cross_entropy" and data.has_binary_targets()
        return is_binary or self.loss == "cross_entropy"

    def full_batches(self, rows: int) -> int:
        """The rest is one more batch. BatchNorm cannot train on one row, so that joins the last."""
        may_normalize = self.apply is not None or any(
            getattr(layer, "norm", None) == "batch" for layer in layers_in(self.state.params)
        )
        count, rest = divmod(rows, self.batch_size)
        return count - (rest == 1 and count > 0 and may_normalize)

    def _calls(self, data: Dataset, order: np.ndarray) -> Iterator[tuple[np.ndarray, int]]:
        """Stacked batches of row numbers, and how many of them count. They have two shapes."""
        count = self.full_batches(data.rows)
        full, rest = np.split(order, [count * self.batch_size])
        per_call = max(
            1, min(count, _STEPS_PER_CALL, PIECE_BYTES // (data.row_bytes * self.batch_size))
        )
        for first in range(0, count, per_call):
            rows = full[first * self.batch_size :][: per_call * self.batch_size]
            yield np.resize(rows, (per_call, self.batch_size)), len(rows) // self.batch_size
        if len(rest):
            yield rest[None], 1

    def train(self, data: Dataset, shuffle: bool, bar: tqdm) -> float:
        order = np.arange(data.rows)
        key, step, skipped, scale = jax.device_get(
            (self.state._key_data, self.state.step, self.state.skipped, self.state.loss_scale)
        )
        if shuffle:
            np.random.default_rng([int(step), *([] if key is None else key.tolist())]).shuffle(
                order
            )
        sums: list[jax.Array] = []
        for rows, count in self._calls(data, order):
            batches = self.placement.batches(data.take(rows), axis=1)
            jax.block_until_ready(sums[-1:])  # read one call ahead, and no further
            with _uninterrupted():
                self.state, terms = steps.train_batches(
                    self.state, batches, count, loss=self.loss, apply=self.apply
                )
            sums.append(terms)
            bar.update(count)
        all_skipped = int(self.state.skipped) - skipped == int(self.state.step) - step
        if all_skipped and not (is_dynamic(self.state) and float(self.state.loss_scale) < scale):
            raise FloatingPointError(
                "every step of an epoch was skipped, because its gradients were not finite. "
                "Look for infinite or huge inputs, and try a lower learning rate."
            )
        total, weight = np.array(jax.device_get(sums), np.float64).sum(0).tolist()
        return float(total / weight) if weight else math.nan

    def validate(self, data: Dataset, classifies: bool) -> dict[str, float]:
        batches = np.split(np.arange(data.rows), range(self.batch_size, data.rows, self.batch_size))
        results: list[Any] = []
        for rows in batches:
            x, targets, _ = self.placement.batches(data.take(rows), axis=0)
            jax.block_until_ready(results[-2:-1])
            results.append(
                steps.evaluate(
                    self.state, x, targets, loss=self.loss, apply=self.apply, classifies=classifies
                )
            )
        results, sizes = jax.device_get(results), list(map(len, batches))
        return {
            name: float(np.average([r[name] for r in results], weights=sizes))
            for name in sorted(results[0], reverse=True)
        }


def _check_options(validation: Any, plateau: Any, keep_best: bool) -> None:
    if validation is not None and not (
        isinstance(validation, tuple | list) and len(validation) == 2
    ):
        raise TypeError(f"validation is a {type(validation).__name__}, expected (x, targets).")
    if not isinstance(plateau, Plateau | None):
        raise TypeError(f"plateau is a {type(plateau).__name__}, expected a jd.Plateau.")
    if validation is None and keep_best:
        raise ValueError("keep_best needs validation=(x, targets).")
    if validation is None and plateau and plateau.monitor != "loss":
        raise ValueError(
            f"plateau monitors {plateau.monitor!r}, which needs validation. Or monitor 'loss'."
        )


def fit(
    state: TrainState,
    x: Any,
    targets: Any,
    *,
    loss: str | LossFunction,
    epochs: int,
    batch_size: int,
    weights: Any = None,
    apply: Apply | None = None,
    validation: tuple[Any, Any] | None = None,
    shuffle: bool = True,
    plateau: Plateau | None = None,
    keep_best: bool = False,
    on_epoch: Callable[[TrainState, History], Any] | None = None,
    progress: bool = True,
) -> tuple[TrainState, History]:
    """Run `train_step` over every row, ``epochs`` times. ``state`` stays usable.

    Ctrl-C returns what has been trained so far, with a warning.

    Args:
        x: ``[rows, ...]``, as a NumPy or JAX array, a memory map or a pandas frame. For blocks,
            int64 is converted; narrower integers, such as raw pixels, are refused.
        targets: one entry a row, like ``weights``. ``loss`` and ``apply`` are `train_step`'s.
        validation: ``(x, targets)``, measured after each epoch.
        shuffle: in an order drawn from ``state.key`` and ``state.step``.
        plateau: lowers the learning rate when progress stops.
        keep_best: return the state of the epoch with the lowest validation loss.
        on_epoch: called with ``(state, history)``. It may save, or return true to stop.
        progress: show a bar.

    Raises:
        ValueError: before training, for the first row with a NaN or a label out of range.
        FloatingPointError: if a whole epoch was skipped, unless a loss scale is still falling.
    """
    check_loss(as_state(state).params, loss, weights, apply)
    _check_options(validation, plateau, keep_best)
    epochs = static_integer("epochs", epochs, 0)
    batch_size = static_integer("batch_size", batch_size)
    data, placement = Dataset("", x, targets, weights), Placement(state, x)
    held_out = None if validation is None else Dataset("validation ", *validation)
    run = _Run(_copy(placement.state(state)), placement, batch_size, loss, apply)
    run.prepare(data)
    classifies = held_out is not None and run.prepare(held_out)
    if plateau and plateau.monitor == "val_accuracy" and not classifies:
        raise ValueError(
            f"plateau monitors 'val_accuracy', but the loss {loss!r} has no classes here."
        )

    names = [
        "loss",
        *["val_loss"] * bool(held_out),
        *["val_accuracy"] * classifies,
        "learning_rate",
    ]
    history, best = History({name: [] for name in names}), None
    per_epoch = run.full_batches(data.rows)
    per_epoch += per_epoch * batch_size < data.rows
    bar = tqdm(
        total=epochs * per_epoch, unit="step", disable=not progress or jax.process_index() > 0
    )
    try:
        for epoch in range(1, epochs + 1):
            bar.set_description(f"epoch {epoch}/{epochs}", refresh=False)
            with placement.context():
                measured = {"loss": run.train(data, shuffle, bar)}
                measured |= run.validate(held_out, classifies) if held_out else {}
            bar.set_postfix(measured, refresh=False)
            measured["learning_rate"] = _learning_rate(run.state)
            is_best = keep_best and measured["val_loss"] < np.nanmin(
                [math.inf, *history["val_loss"]]
            )
            for name, value in measured.items():
                history[name].append(value)
            if plateau:
                run.state = placement.state(after_epoch(plateau, run.state, measured))
            if is_best:
                best = _copy(run.state)
            if on_epoch and on_epoch(_copy(run.state), history):
                break
    except KeyboardInterrupt:
        warnings.warn(
            f"jaxdense: fit was interrupted at step {int(run.state.step)}, and returns early.",
            stacklevel=2,
        )
    finally:
        bar.close()
    return best or run.state, history
