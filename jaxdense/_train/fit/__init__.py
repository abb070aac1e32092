"""The training loop."""

from .history import History
from .loop import fit
from .plateau import Plateau
from .predict import predict

__all__ = ["History", "Plateau", "fit", "predict"]
