"""The training loop."""

from .history import History
from .loop import fit
from .plateau import Plateau

__all__ = ["History", "Plateau", "fit"]
