"""Checkpoints as safetensors files. docs/checkpoints.md gives the format."""

from .api import load, load_state, read_metadata, save
from .files import CheckpointError

__all__ = ["CheckpointError", "load", "load_state", "read_metadata", "save"]
