"""Fused neural-network kernels for JAX."""

from . import ops
from ._block import DenseBlock, mlp
from ._checkpoint import CheckpointError, load, load_state, read_metadata, save
from ._ffi.backend import describe_backend, use_backend
from ._ffi.modules import ffi_targets
from ._fit import History, Plateau, fit
from ._forward import forward, forward_train
from ._optimizers import SGD, Adam
from ._parameters import trainable_mask
from ._recurrent import rnn
from ._rnn import RNN
from ._state import TrainState, init_state
from ._training import train_step, update, value_and_grad
from .ops._loss import loss

__version__ = "0.1.0"

__all__ = [
    "RNN",
    "SGD",
    "Adam",
    "CheckpointError",
    "DenseBlock",
    "History",
    "Plateau",
    "TrainState",
    "describe_backend",
    "ffi_targets",
    "fit",
    "forward",
    "forward_train",
    "init_state",
    "load",
    "load_state",
    "loss",
    "mlp",
    "ops",
    "read_metadata",
    "rnn",
    "save",
    "train_step",
    "trainable_mask",
    "update",
    "use_backend",
    "value_and_grad",
]
