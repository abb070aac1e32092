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
from .data import Dataset
from .feed import Feed
from .history import History
from .placement import Placement
from .plateau import Plateau, after_epoch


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


def _order(rows: int, seed: tuple[int, ...] | None) -> np.ndarray:
    return np.arange(rows) if seed is None else np.random.default_rng(seed).permutation(rows)


@dataclasses.dataclass
class _Run:
    state: TrainState  # its own copy, which every call donates
    placement: Placement
    batch_size: int
    loss: Any
    apply: Apply | None

    def __post_init__(self) -> None:
        self.order = functools.lru_cache(maxsize=1)(_order)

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

    def feed(self, data: Dataset) -> Feed:
        return Feed(data, self.state, self.placement, self.batch_size, self.apply is not None)

    def train(self, feed: Feed, shuffle: bool, is_last: bool, bar: tqdm) -> float:
        key, step, skipped, scale = jax.device_get(
            (self.state._key_data, self.state.step, self.state.skipped, self.state.loss_scale)
        )
        seed = () if key is None else tuple(key.tolist())
        order = self.order(feed.rows, (int(step), *seed) if shuffle else None)
        steps_taken = 0
        results: list[jax.Array] = []
        for batches, count in feed.calls(order, self.full_batches(feed.rows)):
            jax.block_until_ready(results[-1:])  # read one call ahead, and no further
            with _uninterrupted():
                self.state, result = steps.train_batches(
                    self.state, batches, loss=self.loss, apply=self.apply
                )
            results.append(result)
            steps_taken += count
            bar.update(count)
        if shuffle and not is_last:  # the device is still busy, so the next epoch's order is free
            self.order(feed.rows, (int(step) + steps_taken, *seed))
        # One wait for all that is read between two epochs: an array remembers its copy on the host.
        state = self.state
        on_host, new_step, new_skipped, new_scale, *_ = jax.device_get(
            (
                results,
                state.step,
                state.skipped,
                state.loss_scale,
                state.lr_scale,
                state._rules,
                state._key_data,
            )
        )
        all_skipped = new_skipped - skipped == new_step - step
        if all_skipped and not (is_dynamic(self.state) and new_scale < scale):
            raise FloatingPointError(
                "every step of an epoch was skipped, because its gradients were not finite. "
                "Look for infinite or huge inputs, and try a lower learning rate."
            )
        table = np.concatenate(on_host, dtype=np.float64)
        values, weights = table[np.isfinite(table[:, 0]) & (table[:, 1] != 0)].T
        return float(values @ weights / weights.sum()) if weights.sum() else math.nan

    def validate(self, feed: Feed, classifies: bool) -> dict[str, float]:
        results: list[jax.Array] = []
        for batches, _ in feed.calls(np.arange(feed.rows), feed.rows // self.batch_size):
            jax.block_until_ready(results[-1:])
            results.append(
                steps.evaluate(
                    self.state, batches, loss=self.loss, apply=self.apply, classifies=classifies
                )
            )
        table = np.concatenate(jax.device_get(results), dtype=np.float64)
        rows, *columns = table[table[:, 0] > 0].T
        means = (float(np.average(column, weights=rows)) for column in columns)
        return dict(zip(("val_loss", "val_accuracy"), means, strict=False))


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

    Data that fits is copied to the device once, and shuffled there. Larger data is read in pieces,
    with the same result. Ctrl-C returns what has been trained so far, with a warning.

    Args:
        x: ``[rows, ...]``, as a NumPy or JAX array, a memory map or a pandas frame. For blocks,
            int64 is converted; narrower integers, such as raw pixels, are refused.
        targets: one entry a row, like ``weights``. ``loss`` and ``apply`` are `train_step`'s.
        validation: ``(x, targets)``, measured after each epoch.
        shuffle: in an order drawn from ``state.key`` and ``state.step``.
        plateau: lowers the learning rate when progress stops.
        keep_best: return the state of the epoch with the lowest validation loss.
        on_epoch: called with ``(state, history)``. It may save, or return true to stop. It may also
            change the data in place, so that is sent to the device again after each call.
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

    training, checking = run.feed(data), run.feed(held_out) if held_out else None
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
                measured = {"loss": run.train(training, shuffle, epoch == epochs, bar)}
                measured |= run.validate(checking, classifies) if checking else {}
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
            for feed in filter(None, (training, checking)) if on_epoch else ():
                feed.forget()
    except KeyboardInterrupt:
        warnings.warn(
            f"jaxdense: fit was interrupted at step {int(run.state.step)}, and returns early.",
            stacklevel=2,
        )
    finally:
        bar.close()
    return best or run.state, history
