"""`fit`: epochs, validation and what happens between them."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from tqdm.auto import tqdm

from ..._base.arguments import static_integer
from ...ops._loss import Loss
from ..objective import Apply, LossFunction, checked_loss
from ..state import TrainState, as_state
from .data import Dataset
from .feed import Feed, Source
from .history import History
from .placement import Placement
from .plateau import Plateau, after_epoch, before_run
from .run import Epoch, Run, copy_of
from .stream import is_stream


def _check_data(x: Any, is_streamed: bool, given: Mapping[str, Any], steps: int | None) -> None:
    if not is_streamed:
        if given["batch_size"] is None:
            raise TypeError("batch_size is None, but x holds rows. Give one, such as 128.")
        return
    for name in (name for name, value in given.items() if value is not None):
        raise ValueError(f"{name} was given, but x is an iterable of whole batches. Leave it out.")
    if isinstance(x, Iterator) and steps is None:
        raise ValueError("x can be read only once, as a generator. Give steps_per_epoch.")


def _check_options(validation: Any, plateau: Any, keep_best: bool, metrics: Any) -> None:
    is_arrays = isinstance(validation, tuple | list) and len(validation) in (2, 3)
    if not (validation is None or is_arrays or is_stream(validation)):
        raise TypeError(
            f"validation is a {type(validation).__name__}, expected (x, targets), "
            "(x, targets, weights) or an iterable of such batches."
        )
    if isinstance(validation, Iterator):
        raise TypeError("validation can be read only once, as a generator. Pass a list of it.")
    if not isinstance(metrics, Mapping) or not all(map(callable, metrics.values())):
        raise TypeError(f"metrics is {metrics!r}, expected a dict of functions.")
    if "loss" in metrics:
        raise ValueError("metrics has the name 'loss', which is taken. Choose another.")
    if validation is None and metrics:
        raise ValueError("metrics are measured on validation=(x, targets), which is missing.")
    if not isinstance(plateau, Plateau | None):
        raise TypeError(f"plateau is a {type(plateau).__name__}, expected a jd.Plateau.")
    if validation is None and keep_best:
        raise ValueError("keep_best needs validation=(x, targets).")
    if validation is None and plateau and plateau.monitor != "loss":
        raise ValueError(
            f"plateau monitors {plateau.monitor!r}, which needs validation. Or monitor 'loss'."
        )


def _validation(run: Run, given: Any, training: Dataset, batch_size: int | None) -> Source:
    if is_stream(given):
        return run.stream(given, None, training)
    data = Dataset("validation ", *given)
    data.arrange_as(training)
    return run.feed(data, batch_size or data.usual_batch_size, None, trains=False)


def _check_plateau(plateau: Plateau, run: Run, metrics: Mapping[str, Any]) -> None:
    if plateau.monitor == "val_accuracy" and "accuracy" not in metrics:
        kind = getattr(run.loss, "kind", run.loss)
        raise ValueError(
            f"plateau monitors 'val_accuracy', but the loss {kind!r} has no classes here."
        )
    if plateau.min_learning_rate and any(rule.stored_rate is None for rule in run.rules):
        raise ValueError(
            "plateau has a min_learning_rate, but Optax does not tell its rate. "
            "Make the optimiser with optax.inject_hyperparams."
        )


def fit(
    state: TrainState,
    x: Any,
    targets: Any = None,
    *,
    loss: str | Loss | LossFunction,
    epochs: int,
    batch_size: int | None = None,
    weights: Any = None,
    apply: Apply | None = None,
    validation: Any = None,
    shuffle: bool = True,
    plateau: Plateau | None = None,
    keep_best: bool = False,
    on_epoch: Callable[[TrainState, History], Any] | None = None,
    progress: bool = True,
    metrics: Mapping[str, Callable[[Any, Any], Any]] | None = None,
    steps_per_epoch: int | None = None,
) -> tuple[TrainState, History]:
    """Run `train_step` over every row, ``epochs`` times. ``state`` stays usable.

    Data that fits is copied to the device once, unless it is there, and shuffled there. Larger data
    is read in pieces, with the same result. Ctrl-C returns what has been trained so far, and warns.

    Args:
        x: ``[rows, ...]``, as a NumPy or JAX array, a memory map, an h5py data set, a tensor or a
            pandas frame. For blocks, integers and booleans are converted, but an array of uint8
            pixels is refused. Without ``targets`` and ``batch_size``, it is an iterable of batches
            ``(x, targets)`` or ``(x, targets, weights)``, which each epoch starts anew.
        targets: one entry a row, like ``weights``. ``loss`` and ``apply`` are `train_step`'s.
        validation: ``(x, targets)``, ``(x, targets, weights)`` or an iterable of such batches,
            measured after each epoch. Frames are matched by column name.
        shuffle: arrays' rows, in an order drawn from ``state.key`` and ``state.step``.
        plateau: lowers the learning rate when progress stops.
        keep_best: return the state of the epoch with the lowest validation loss.
        on_epoch: called with ``(state, history)``. It may save, or return true to stop. It may also
            change the data in place, so that is sent to the device again after each call.
        progress: show a bar.
        metrics: by name, ``(outputs, targets) -> one value a row``. Its mean on the validation
            data becomes ``history["val_" + name]``.
        steps_per_epoch: ends each epoch early. A generator needs it, and goes on where it was.

    Raises:
        ValueError: before training, for the first value that the model or the loss cannot take.
            An iterable's batches are checked as they come.
        FloatingPointError: if a whole epoch was skipped, unless a loss scale is still falling.
            If over a twentieth of one was, there is a warning.
    """
    loss = checked_loss(as_state(state).params, loss, weights, apply)
    _check_options(validation, plateau, keep_best, {} if metrics is None else metrics)
    epochs = static_integer("epochs", epochs, 0)
    batch_size = None if batch_size is None else static_integer("batch_size", batch_size)
    if steps_per_epoch is not None:
        steps_per_epoch = static_integer("steps_per_epoch", steps_per_epoch)
    is_streamed = targets is None and (isinstance(x, list) or is_stream(x))
    is_streamed &= batch_size is None or not isinstance(x, Sequence)
    if isinstance(x, tuple) and isinstance(validation, list) and len(validation) == 2:
        validation = tuple(validation)  # its x is a tuple too, and no batch
    given = {"weights": weights, "batch_size": batch_size}
    _check_data(x, is_streamed, given, steps_per_epoch)
    placement = Placement(state, None if is_streamed else x)
    run = Run(copy_of(placement.state(state)), placement, loss, apply, shuffle)
    if batch_size is None:
        training = run.stream(x, steps_per_epoch)
    else:
        data = Dataset("", x, targets, weights)
        training = run.feed(data, batch_size, steps_per_epoch, trains=True)
    checking, measures = None, {}
    if validation is not None:
        checking = _validation(run, validation, training.sample, batch_size)
        measures = {**dict(run.accuracy_for(checking.sample)), **(metrics or {})}
    if plateau:
        _check_plateau(plateau, run, measures)
        known = checking.sample if isinstance(checking, Feed) else None
        run.state = placement.state(before_run(plateau, run.state, loss, known))

    validated_names = [f"val_{name}" for name in ("loss", *measures) if checking]
    names = ["loss", *validated_names, "learning_rate", "skipped"]
    history, best = History({name: [] for name in names}), None
    total = None if training.steps is None else epochs * training.steps
    bar = tqdm(total=total, unit="step", disable=not progress or jax.process_index() > 0)
    unread: list[Epoch] = []

    def record(**validated: float) -> None:
        if unread:
            for name, value in (run.measure(unread.pop()) | validated).items():
                history[name].append(value)
            shown = {name: history[name][-1] for name in names[:-2]}
            bar.set_postfix(shown, refresh=False)

    try:
        for epoch in range(1, epochs + 1):
            bar.set_description(f"epoch {epoch}/{epochs}", refresh=False)
            with placement.context():
                trained = run.train(training, epoch == epochs, bar, record)
                if not trained.steps:
                    record()
                    message = f"jaxdense: x has no batches for epoch {epoch}, so fit returns early."
                    warnings.warn(message, stacklevel=2)
                    break
                unread.append(trained)
                validated = run.validate(checking, tuple(measures.items())) if checking else {}
            if not (checking or plateau or on_epoch or epoch == epochs):
                continue  # nothing waits for its results, so the next epoch starts first
            record(**validated)
            if plateau:
                measured = {name: values[-1] for name, values in history.items()}
                run.state = placement.state(after_epoch(plateau, run.state, measured))
            if keep_best and validated["val_loss"] < np.nanmin(
                [math.inf, *history["val_loss"][:-1]]
            ):
                best = copy_of(run.state)
            if on_epoch and on_epoch(copy_of(run.state), history):
                break
            for source in filter(None, (training, checking)) if on_epoch else ():
                source.forget()
    except KeyboardInterrupt:
        if not checking:
            record()
        warnings.warn(
            f"jaxdense: fit was interrupted at step {int(run.state.step)}, and returns early.",
            stacklevel=2,
        )
    finally:
        bar.close()
    return best or run.state, history
