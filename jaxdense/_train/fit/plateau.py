"""Lowers the learning rate when progress stops."""

import dataclasses
import zlib
from typing import Any

import numpy as np

from ..._base.arguments import one_of, static_integer, static_number
from ...ops._loss import Loss
from ..state import NO_BEST, PLATEAU_BEST, PLATEAU_COUNT, PLATEAU_SUBJECT, TrainState
from .data import Dataset


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plateau:
    """Multiplies ``state.lr_scale`` by ``factor`` after ``patience`` epochs without a new best.

    The best value and the count live in the state, so they survive a checkpoint. They start anew
    with another ``monitor``, another kind of loss or, if that is monitored, other validation data.

    Args:
        min_learning_rate: the rate is never lowered past this.
        monitor: ``"val_loss"``, ``"val_accuracy"`` or ``"loss"``.
    """

    patience: int
    factor: float = 0.1
    min_learning_rate: float = 0.0
    monitor: str = "val_loss"

    def __post_init__(self) -> None:
        static_integer("patience", self.patience, 0)
        static_number("factor", self.factor, 0, 1, ends="()")
        static_number("min_learning_rate", self.min_learning_rate, 0)
        one_of("monitor", self.monitor, ("val_loss", "val_accuracy", "loss"))


def before_run(
    plateau: Plateau, state: TrainState, loss: Any, validation: Dataset | None
) -> TrainState:
    """The state without a record that is of something else."""
    data = validation.fingerprint().tolist() if validation and plateau.monitor != "loss" else None
    named = (loss if loss._given() else loss.kind) if isinstance(loss, Loss) else None
    about = plateau.monitor, named, data
    subject, progress = 1 + zlib.crc32(repr(about).encode()) % 2**23, np.array(state._progress)
    is_same = progress[PLATEAU_SUBJECT] == subject
    if not progress[PLATEAU_SUBJECT]:  # an older checkpoint, where only the sign can tell
        is_same = not named or (progress[PLATEAU_BEST] < 0) == (about[0] == "val_accuracy")
    if not is_same:
        progress[[PLATEAU_BEST, PLATEAU_COUNT]] = NO_BEST, 0
    progress[PLATEAU_SUBJECT] = subject
    return dataclasses.replace(state, _progress=progress)  # type: ignore[arg-type]


def after_epoch(plateau: Plateau, state: TrainState, measured: dict[str, float]) -> TrainState:
    progress, scale = np.array(state._progress), np.float32(state.lr_scale)
    cost = np.float32(measured[plateau.monitor]) * (-1 if plateau.monitor == "val_accuracy" else 1)
    if cost < progress[PLATEAU_BEST]:
        progress[[PLATEAU_BEST, PLATEAU_COUNT]] = cost, 0
    elif progress[PLATEAU_COUNT] + 1 < plateau.patience:
        progress[PLATEAU_COUNT] += 1
    else:
        progress[PLATEAU_COUNT] = 0
        if np.isnan(rate := measured["learning_rate"]):  # Optax does not tell it
            scale *= np.float32(plateau.factor)
        elif rate > plateau.min_learning_rate:
            scale *= np.float32(max(plateau.factor, plateau.min_learning_rate / rate))
    return dataclasses.replace(state, lr_scale=np.asarray(scale), _progress=progress)  # type: ignore[arg-type]
