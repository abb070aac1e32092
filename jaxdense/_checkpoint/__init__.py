"""Checkpoints as safetensors files. docs/checkpoints.md gives the format."""

from .._base.neighbours import when_imported
from . import for_flax
from .api import load, load_state, read_metadata, save
from .files import CheckpointError

__all__ = ["CheckpointError", "load", "load_state", "read_metadata", "save"]

when_imported("flax.serialization", for_flax.register)
