"""`fit`: epochs, validation and what happens between them."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from tqdm.auto import tqdm

from ..._base.arguments import static_integer
from ..objective import Apply, LossFunction, check_loss
from ..state import TrainState, as_state
from .data import Dataset
from .history import History
from .placement import Placement
from .plateau import Plateau, after_epoch, before_run
from .run import Epoch, Run, copy_of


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
        x: ``[rows, ...]``, as a NumPy or JAX array, a memory map, a tensor or a pandas frame. For
            blocks, integers and booleans are converted, but an array of uint8 pixels is refused.
        targets: one entry a row, like ``weights``. ``loss`` and ``apply`` are `train_step`'s.
        validation: ``(x, targets)``, measured after each epoch. Frames are matched by column name.
        shuffle: in an order drawn from ``state.key`` and ``state.step``.
        plateau: lowers the learning rate when progress stops.
        keep_best: return the state of the epoch with the lowest validation loss.
        on_epoch: called with ``(state, history)``. It may save, or return true to stop. It may also
            change the data in place, so that is sent to the device again after each call.
        progress: show a bar.

    Raises:
        ValueError: before training, for the first value that the model or the loss cannot take.
        FloatingPointError: if a whole epoch was skipped, unless a loss scale is still falling.
            If over a twentieth of one was, there is a warning.
    """
    check_loss(as_state(state).params, loss, weights, apply)
    _check_options(validation, plateau, keep_best)
    epochs = static_integer("epochs", epochs, 0)
    batch_size = static_integer("batch_size", batch_size)
    data, placement = Dataset("", x, targets, weights), Placement(state, x)
    held_out = None if validation is None else Dataset("validation ", *validation)
    if held_out:
        held_out.arrange_as(data)
    run = Run(copy_of(placement.state(state)), placement, batch_size, loss, apply)
    training, _ = run.feed(data)
    checking, classifies = run.feed(held_out) if held_out else (None, False)
    if plateau and plateau.monitor == "val_accuracy" and not classifies:
        raise ValueError(
            f"plateau monitors 'val_accuracy', but the loss {loss!r} has no classes here."
        )
    if plateau:
        run.state = placement.state(before_run(plateau, run.state, loss, held_out))

    names = [
        "loss",
        *["val_loss"] * bool(held_out),
        *["val_accuracy"] * classifies,
        "learning_rate",
        "skipped",
    ]
    history, best = History({name: [] for name in names}), None
    per_epoch = run.full_batches(data.rows)
    per_epoch += per_epoch * batch_size < data.rows
    bar = tqdm(
        total=epochs * per_epoch, unit="step", disable=not progress or jax.process_index() > 0
    )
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
                unread.append(run.train(training, shuffle, epoch == epochs, bar, record))
                validated = run.validate(checking, classifies) if checking else {}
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
            for feed in filter(None, (training, checking)) if on_epoch else ():
                feed.forget()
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
