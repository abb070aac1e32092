"""The workloads in PyTorch, eager and compiled."""

import contextlib
import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .harness import Runner
from .workloads import EPS, EXPANSION, LEARNING_RATE, WEIGHT_DECAY, Workload

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
torch.backends.cuda.matmul.allow_tf32 = True  # as JAX does by default

_NORMS = {"rms": nn.RMSNorm, "layer": nn.LayerNorm, "batch": nn.BatchNorm1d}
_ACTIVATIONS = {
    "relu": nn.ReLU,
    "leaky_relu": nn.LeakyReLU,
    "tanh": nn.Tanh,
    "mish": nn.Mish,
    "silu": nn.SiLU,
    "gelu": functools.partial(nn.GELU, "tanh"),
}
_LOSSES = {
    "cross_entropy": nn.functional.cross_entropy,
    "binary_cross_entropy": nn.functional.binary_cross_entropy_with_logits,
    "mse": nn.functional.mse_loss,
}


def wait(_: Any) -> None:
    if DEVICE == "cuda":
        torch.cuda.synchronize()


class _Residual(nn.Module):
    def __init__(self, workload: Workload) -> None:
        super().__init__()
        width, self.gated = workload.sizes[1], workload.gated
        self.norm = _NORMS[workload.norm](width, eps=EPS)
        # A gate's two products are one, which is PyTorch's faster form.
        self.up = nn.Linear(width, (1 + self.gated) * EXPANSION * width, bias=not self.gated)
        self.activate = _ACTIVATIONS[workload.activation]()
        self.down = nn.Linear(EXPANSION * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        gate, *up = self.up(self.norm(x)).chunk(1 + self.gated, -1)
        return x + self.down(self.activate(gate) * up[0] if up else self.activate(gate))


def _model(workload: Workload) -> nn.Module:
    *hidden, last = itertools.pairwise(workload.sizes)
    layers: list[nn.Module] = []
    for inputs, outputs in hidden:
        layers.append(nn.Linear(inputs, outputs, bias=workload.norm != "batch"))
        layers += [_Residual(workload) for _ in range(workload.residuals)]
        if workload.norm:
            layers.append(_NORMS[workload.norm](outputs, eps=EPS))
        if not workload.residuals:
            layers.append(_ACTIVATIONS[workload.activation]())
        if workload.dropout:
            layers.append(nn.Dropout(workload.dropout))
    return nn.Sequential(*layers, nn.Linear(*last)).to(DEVICE)


def _in_one_graph(step: Callable[[], None]) -> Callable[[], None]:
    side = torch.cuda.Stream()  # PyTorch warms up and captures apart from the default stream
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    # The graph holds only addresses, so this keeps `step`, and with it the tensors, alive.
    return lambda step=step: graph.replay()


def torch_step(workload: Workload, compiled: bool = False) -> Runner:
    torch.set_flush_denormal(True)  # as XLA does; decayed moments would slow it down
    model = _model(workload)
    matrices = [p for p in model.parameters() if p.ndim == 2]
    vectors = [p for p in model.parameters() if p.ndim == 1]
    groups = [{"params": matrices}, {"params": vectors, "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW(
        groups, LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True, capturable=DEVICE == "cuda"
    )
    x, targets = (torch.from_numpy(array).to(DEVICE) for array in workload.batch())
    if workload.loss == "cross_entropy":
        targets = targets.long()

    def objective(x: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        with (
            torch.autocast(DEVICE, getattr(torch, workload.dtype), cache_enabled=False)
            if workload.dtype != "float32"
            else contextlib.nullcontext()
        ):
            return _LOSSES[workload.loss](model(x), targets)

    if compiled:
        objective = torch.compile(objective, dynamic=False)

    def step() -> None:
        optimizer.zero_grad()
        objective(x, targets).backward()
        optimizer.step()

    return Runner(_in_one_graph(step) if DEVICE == "cuda" else step, wait)
