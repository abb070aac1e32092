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
from ...ops._loss import Loss
from ..objective import Apply, checked_loss
from ..state import TrainState, is_dynamic, updates_of
from . import steps
from .data import Dataset
from .feed import Feed, Seed, Source, device_of, most_batches
from .placement import Placement
from .stream import Stream


@jax.jit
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


class Epoch(NamedTuple):
    """What a trained epoch leaves. The device may still be at work on it."""

    results: list[Any]
    steps: int
    # Copies of the state's `step`, `skipped`, `loss_scale` and `lr_scale`, and the stored rates.
    counters: tuple[Any, ...]


@dataclasses.dataclass
class Run:
    state: TrainState  # its own copy, which every call donates
    placement: Placement
    loss: Any
    apply: Apply | None
    shuffles: bool

    def __post_init__(self) -> None:
        state = self.state
        key, step, self._skipped, self._loss_scale = jax.device_get(
            (state._key_data, state.step, state.skipped, state.loss_scale)
        )
        self._step, self._seed = int(step), () if key is None else tuple(key.tolist())
        # So many steps may be skipped without a warning, while a loss scale finds its level.
        self._spare_skips: float = 8 * is_dynamic(state)

    @property
    def rules(self) -> list[Rule]:
        return jax.tree.leaves(self.state._rules, is_leaf=lambda node: isinstance(node, Rule))

    def _suit(self, data: Dataset, batch_size: int) -> None:
        """Check the data's shapes and types against the model."""
        checked_loss(self.state.params, self.loss, data.shapes(1)[2], self.apply)
        if self.apply is None:
            data.suit_blocks(self.state.params)
        batch = data.shapes(max(2, min(data.rows, batch_size)))[0]
        outputs = steps.outputs_of.eval_shape(self.state.params, self.state.key, batch, self.apply)
        if isinstance(self.loss, Loss):
            data.suit_loss(self.loss, outputs)

    def _check_batches(self, data: Dataset, batch_size: int) -> None:
        self._suit(data, batch_size)
        data.check_values(is_whole=False)

    def feed(self, data: Dataset, batch_size: int, count: int | None, trains: bool) -> Source:
        if data.rows == 0:
            raise ValueError(f"{data.prefix}x has no rows, but fit needs at least one.")
        self._suit(data, batch_size)
        has_apply = self.apply is not None  # which may hold a BatchNorm
        joins = trains and data.rows % batch_size == 1 and (has_apply or self._has_batch_norm)
        feed = Feed(data, self.state, self.placement, batch_size, has_apply, count, joins)
        feed.send()
        if trains:
            feed.prepare(self._order_seed)  # while the data is on its way
        data.check_values(sound=feed.screen())
        self.placement.check_same_everywhere(data)
        return feed

    def stream(self, source: Any, count: int | None, training: Dataset | None = None) -> Source:
        """For training, or else for the validation that goes with that data."""

        def most(data: Dataset) -> int:
            return most_batches(self.state, data.rows, data.row_bytes, self.apply is not None)

        name, skips = ("validation", False) if training else ("x", self._has_batch_norm)
        where = self.placement, device_of(self.state)
        stream = Stream(name, source, count, *where, self._check_batches, most, skips)
        stream.sample.arrange_as(training or stream.sample)
        self._check_batches(stream.sample, stream.sample.rows)
        self.placement.check_same_everywhere(stream.sample)
        return stream

    def accuracy_for(self, data: Dataset) -> steps.Metrics:
        """The metric "accuracy", if the loss and the data have classes."""
        kind = self.loss.kind if isinstance(self.loss, Loss) else None
        if kind == "binary_cross_entropy" and data.has_binary_targets():
            return (("accuracy", steps.binary_accuracy),)
        return (("accuracy", steps.accuracy),) if kind == "cross_entropy" else ()

    @functools.cached_property
    def _has_batch_norm(self) -> bool:
        layers = [] if self.apply else Chain(self.state.params, True).numbered
        return any(layer.after.norm == "columns" for layer in layers)

    @property
    def _order_seed(self) -> Seed:
        return (self._step, *self._seed) if self.shuffles else None

    def train(
        self, source: Source, is_last: bool, bar: tqdm, meanwhile: Callable[[], Any]
    ) -> Epoch:
        """Calls `meanwhile` whenever the device has been given work."""
        first_step = self._step
        results: list[Any] = []
        for batches, count in source.calls(self._order_seed):
            jax.block_until_ready(results[-1:])  # read one call ahead, and no further
            with _uninterrupted():
                self.state, result, _ = steps.train_batches(
                    self.state, batches, loss=self.loss, apply=self.apply
                )
            if results:  # a small array that stayed would keep the allocator from reusing a piece
                results[-1] = results[-1].tolist()
            results.append(result)
            self._step += count
            bar.update(count)
            meanwhile()
        state, rates = self.state, [rule.stored_rate for rule in self.rules]
        counters = *copy_of((state.step, state.skipped, state.loss_scale, state.lr_scale)), rates
        if not is_last:
            source.prepare(self._order_seed)
        return Epoch(results, self._step - first_step, counters)

    def measure(self, epoch: Epoch) -> dict[str, float]:
        """Waits for the epoch. Its learning rate is the largest of those that are known."""
        last, counters = jax.device_get((epoch.results[-1], epoch.counters))
        step, skipped, loss_scale, lr_scale, stored = counters
        scheduled = (
            rule.scheduled_rate(updates_of(self.state, step, skipped)) for rule in self.rules
        )
        pairs = zip(scheduled, stored, strict=True)
        rates = [own if rate is None else rate for rate, own in pairs if own is not None]
        count = max(0, int(skipped - self._skipped))
        is_adapting = is_dynamic(self.state) and loss_scale < self._loss_scale
        self._skipped, self._loss_scale = skipped, loss_scale
        self._check_skips(count, epoch.steps, is_adapting, [float(r * lr_scale) for r in rates])
        table = np.concatenate([*epoch.results[:-1], last], dtype=np.float64)
        values, weights = table[np.isfinite(table[:, 0]) & (table[:, 1] != 0)].T
        return {
            "loss": float(values @ weights / weights.sum()) if weights.sum() else math.nan,
            "learning_rate": float(max(rates, default=math.nan if stored else 0) * lr_scale),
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

    def validate(self, source: Source, metrics: steps.Metrics) -> dict[str, float]:
        results: list[Array] = []
        for batches, _ in source.calls():
            jax.block_until_ready(results[-1:])
            results.append(
                steps.evaluate(
                    self.state, batches, loss=self.loss, apply=self.apply, metrics=metrics
                )
            )
        table = np.concatenate(jax.device_get(results), dtype=np.float64)
        of_loss, of_metrics, *columns = table.T
        if not (of_loss.sum() and of_metrics.sum()):
            raise ValueError("validation's weights add up to 0, so there is nothing to measure.")
        pairs = zip(columns, [of_loss, *[of_metrics] * len(metrics)], strict=True)
        means = (float(np.average(column[w != 0], weights=w[w != 0])) for column, w in pairs)
        return dict(zip(("val_loss", *(f"val_{name}" for name, _ in metrics)), means, strict=True))
