"""Fused neural-network kernels for JAX."""

import importlib as _importlib

from . import ops
from ._checkpoint import CheckpointError, load, load_state, read_metadata, save
from ._kernels.product import dots_saveable
from ._nn.dense import DenseBlock, mlp
from ._nn.encodings import Frequencies, HashGrid
from ._nn.forward import forward, forward_train
from ._nn.from_torch import from_torch
from ._nn.gated import GatedBlock
from ._nn.norm import Norm
from ._nn.residual import Residual, residual_mlp
from ._nn.rnn import RNN
from ._nn.rnn_forward import rnn
from ._optim.optimizers import SGD, Adam
from ._optim.parameters import trainable_mask
from ._primitive.backend import describe_backend, use_backend
from ._primitive.modules import ffi_targets
from ._selfcheck.explain import explain
from ._train.fit import History, Plateau, fit, predict
from ._train.gradients import value_and_grad
from ._train.init import init_state
from ._train.state import TrainState
from ._train.step import train_step
from ._train.update import update
from .ops._loss import Loss, loss

__version__ = "0.1.0"

__all__ = [
    "RNN",
    "SGD",
    "Adam",
    "CheckpointError",
    "DenseBlock",
    "Frequencies",
    "GatedBlock",
    "HashGrid",
    "History",
    "Loss",
    "Norm",
    "Plateau",
    "Residual",
    "TrainState",
    "describe_backend",
    "dots_saveable",
    "explain",
    "ffi_targets",
    "fit",
    "forward",
    "forward_train",
    "from_torch",
    "init_state",
    "load",
    "load_state",
    "loss",
    "mlp",
    "ops",
    "predict",
    "read_metadata",
    "residual_mlp",
    "rnn",
    "save",
    "train_step",
    "trainable_mask",
    "update",
    "use_backend",
    "value_and_grad",
]

# So that no pickle or printed name depends on the private folders.
for _name in __all__:
    if isinstance(globals()[_name], type):
        globals()[_name].__module__ = __name__


def __getattr__(name: str) -> object:
    """`jd.nnx` and `jd.linen` import Flax, so they wait for their first use."""
    if name in ("linen", "nnx"):
        return _importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
