"""One call of `fit`: its state, and the compiled calls that make up an epoch."""

import contextlib
import dataclasses
import functools
import math
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from tqdm.auto import tqdm

from ..._nn.chain import Chain
from ..._optim.protocol import Rule
from ..objective import Apply
from ..state import TrainState, is_dynamic
from . import steps
from .data import Dataset
from .feed import Feed
from .placement import Placement


def copy_of(tree: Any) -> Any:
    return jax.tree.map(jnp.copy, tree)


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


def _order(rows: int, seed: tuple[int, ...] | None) -> np.ndarray:
    return np.arange(rows) if seed is None else np.random.default_rng(seed).permutation(rows)


class Epoch(NamedTuple):
    """What a trained epoch leaves. The device may still be at work on it."""

    results: list[Array]
    steps: int
    counters: tuple[Array, ...]  # copies of the state's `skipped`, `loss_scale` and `lr_scale`
    last_step: int


@dataclasses.dataclass
class Run:
    state: TrainState  # its own copy, which every call donates
    placement: Placement
    batch_size: int
    loss: Any
    apply: Apply | None

    def __post_init__(self) -> None:
        state = self.state
        self._order = functools.lru_cache(maxsize=1)(_order)
        key, step, self._rules, self._skipped, self._loss_scale = jax.device_get(
            (state._key_data, state.step, state._rules, state.skipped, state.loss_scale)
        )
        self._step, self._seed = int(step), () if key is None else tuple(key.tolist())

    def feed(self, data: Dataset) -> tuple[Feed, bool]:
        """Check the data against the model, and also say whether it has an accuracy."""
        data.converts_int64 = self.apply is None
        x, targets, _ = data.take(np.zeros(2, int))
        outputs = jax.eval_shape(functools.partial(steps.predict, apply=self.apply), self.state, x)
        classes = None
        if self.loss == "cross_entropy" and isinstance(targets, np.ndarray):
            if targets.shape == (*outputs.shape[:-1], 1):  # a frame of one column
                targets = data.arrays["targets"] = data.arrays["targets"][..., 0]
            is_labels = targets.ndim < outputs.ndim and jnp.issubdtype(targets.dtype, jnp.integer)
            classes = outputs.shape[-1] if is_labels else None
        feed = Feed(data, self.state, self.placement, self.batch_size, self.apply is not None)
        feed.send()  # it travels while the values are checked
        data.check_values(classes)
        self.placement.check_same_everywhere(data)
        is_binary = self.loss == "binary_cross_entropy" and data.has_binary_targets()
        return feed, is_binary or self.loss == "cross_entropy"

    def full_batches(self, rows: int) -> int:
        """The rest is one more batch. BatchNorm cannot train on one row, so that joins the last."""
        may_normalize = self.apply is not None or any(
            layer.after.norm == "columns" for layer in Chain(self.state.params, True).numbered
        )
        count, rest = divmod(rows, self.batch_size)
        return count - (rest == 1 and count > 0 and may_normalize)

    def train(
        self, feed: Feed, shuffle: bool, is_last: bool, bar: tqdm, meanwhile: Callable[[], Any]
    ) -> Epoch:
        """Calls `meanwhile` whenever the device has been given work."""
        first_step = self._step
        order = self._order(feed.rows, (first_step, *self._seed) if shuffle else None)
        results: list[Array] = []
        for batches, count in feed.calls(order, self.full_batches(feed.rows)):
            jax.block_until_ready(results[-1:])  # read one call ahead, and no further
            with _uninterrupted():
                self.state, result = steps.train_batches(
                    self.state, batches, loss=self.loss, apply=self.apply
                )
            results.append(result)
            self._step += count
            bar.update(count)
            meanwhile()
        counters = copy_of((self.state.skipped, self.state.loss_scale, self.state.lr_scale))
        if shuffle and not is_last:  # the device is still busy, so the next epoch's order is free
            self._order(feed.rows, (self._step, *self._seed))
        return Epoch(results, self._step - first_step, counters, self._step)

    def measure(self, epoch: Epoch) -> dict[str, float]:
        """Waits for the epoch. Its learning rate is the largest of those for the next step."""
        results, (skipped, loss_scale, lr_scale) = jax.device_get((epoch.results, epoch.counters))
        is_adapting = is_dynamic(self.state) and loss_scale < self._loss_scale
        if skipped - self._skipped == epoch.steps and not is_adapting:
            raise FloatingPointError(
                "every step of an epoch was skipped, because its gradients were not finite. "
                "Look for infinite or huge inputs, and try a lower learning rate."
            )
        self._skipped, self._loss_scale = skipped, loss_scale
        rates = [
            rule.optimizer.learning_rate
            if (rate := rule.scheduled_rate(np.int32(epoch.last_step), skipped)) is None
            else rate
            for rule in jax.tree.leaves(self._rules, is_leaf=lambda node: isinstance(node, Rule))
        ]
        table = np.concatenate(results, dtype=np.float64)
        values, weights = table[np.isfinite(table[:, 0]) & (table[:, 1] != 0)].T
        return {
            "loss": float(values @ weights / weights.sum()) if weights.sum() else math.nan,
            "learning_rate": float(max(rates, default=0) * lr_scale),
        }

    def validate(self, feed: Feed, classifies: bool) -> dict[str, float]:
        results: list[Array] = []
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
