"""One call of `fit`: its state, and the compiled calls that make up an epoch."""

import contextlib
import dataclasses
import functools
import math
import signal
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from tqdm.auto import tqdm

from ..._kernels.update import LARGEST_RATE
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
    counters: tuple[Array, ...]  # copies of the state's `step`, `skipped`, `loss_scale`, `lr_scale`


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
        # So many steps may be skipped without a warning, while a loss scale finds its level.
        self._spare_skips: float = 8 * is_dynamic(state)

    def feed(self, data: Dataset) -> tuple[Feed, bool]:
        """Check the data against the model, and also say whether it has an accuracy."""
        if data.rows == 0:
            raise ValueError(f"{data.prefix}x has no rows, but fit needs at least one.")
        if self.apply is None:
            data.suit_blocks(self.state.params)
        model = functools.partial(steps.outputs_of, apply=self.apply)
        batch = data.shapes(max(2, min(data.rows, self.batch_size)))[0]
        outputs = jax.eval_shape(model, self.state.params, self.state.key, batch)
        if isinstance(self.loss, str):
            data.suit_loss(self.loss, outputs)
        feed = Feed(data, self.state, self.placement, self.batch_size, self.apply is not None)
        feed.send()  # it travels while the values are checked
        data.check_values()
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
        state = self.state
        counters = copy_of((state.step, state.skipped, state.loss_scale, state.lr_scale))
        if shuffle and not is_last:  # the device is still busy, so the next epoch's order is free
            self._order(feed.rows, (self._step, *self._seed))
        return Epoch(results, self._step - first_step, counters)

    def measure(self, epoch: Epoch) -> dict[str, float]:
        """Waits for the epoch. Its learning rate is the largest of those for the next step."""
        results, counters = jax.device_get((epoch.results, epoch.counters))
        step, skipped, loss_scale, lr_scale = counters
        rates = [
            rule.optimizer.learning_rate
            if (rate := rule.scheduled_rate(step, skipped)) is None
            else rate
            for rule in jax.tree.leaves(self._rules, is_leaf=lambda node: isinstance(node, Rule))
        ]
        count = max(0, int(skipped - self._skipped))
        is_adapting = is_dynamic(self.state) and loss_scale < self._loss_scale
        self._skipped, self._loss_scale = skipped, loss_scale
        self._check_skips(count, epoch.steps, is_adapting, [float(r * lr_scale) for r in rates])
        table = np.concatenate(results, dtype=np.float64)
        values, weights = table[np.isfinite(table[:, 0]) & (table[:, 1] != 0)].T
        return {
            "loss": float(values @ weights / weights.sum()) if weights.sum() else math.nan,
            "learning_rate": float(max(rates, default=0) * lr_scale),
            "skipped": count,
        }

    def _check_skips(self, count: int, steps: int, is_adapting: bool, rates: list[float]) -> None:
        cause = "gradients were too large or not finite. Scale the data, or lower the learning rate"
        for rate in (rate for rate in rates if not abs(rate) < LARGEST_RATE):
            cause, is_adapting = f"the learning rate is {rate:g}. A schedule counts from 0", False
        if count == steps and not is_adapting:
            raise FloatingPointError(f"every step of an epoch was skipped, because {cause}.")
        self._spare_skips -= count if count > steps / 20 else 0
        if self._spare_skips < 0:
            self._spare_skips = math.inf
            message = (
                f"jaxdense: {count} of an epoch's {steps} steps were skipped, because {cause}."
            )
            warnings.warn(message, stacklevel=5)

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
