"""Fused neural-network kernels for JAX."""

from . import ops
from ._block import DenseBlock, mlp
from ._ffi.backend import describe_backend, use_backend
from ._ffi.modules import ffi_targets
from ._checkpoint import CheckpointError, load, load_state, read_metadata, save
from ._fit import History, Plateau, fit
from ._recurrent import rnn
from ._rnn import RNN
from ._forward import forward, forward_train
from ._optimizers import SGD, Adam
from ._parameters import trainable_mask
from ._state import TrainState, init_state
from ._training import train_step, update, value_and_grad
from .ops._loss import loss

__version__ = "0.1.0"

__all__ = [
    "SGD", "RNN", "CheckpointError", "History", "Plateau", "fit", "load", "load_state", "read_metadata", "rnn", "save",
    "Adam",
    "DenseBlock",
    "TrainState",
    "describe_backend",
    "ffi_targets",
    "forward",
    "forward_train",
    "init_state",
    "loss",
    "mlp",
    "ops",
    "train_step",
    "trainable_mask",
    "update",
    "use_backend",
    "value_and_grad",
]
