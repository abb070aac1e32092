"""`explain`, which reads a compiled program."""

import re
import textwrap
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax

from .._base.misses import MISSES, SCOPE, Miss

_COMPUTATION = re.compile(r"^(?:ENTRY )?%(\S+) \(.*?^}", re.MULTILINE | re.DOTALL)
_OURS = re.compile(r'= (.*?) custom-call\(.*custom_call_target="jaxdense_(?:emulated_)?(\w+)"')
_PRODUCT = re.compile(r'= (.*?) (?:(dot|convolution)\(|custom-call\(.*_target="__(cublas|cudnn))')


def _described(name: str, results: str) -> str:
    shapes = re.findall(r"\w+\[[\d,]*\]", results)
    return f"{name} -> {', '.join(shapes[:3])}{', ...' * (len(shapes) > 3)}"


def _kernels(computations: Mapping[str, str], name: str) -> Iterator[str]:
    for line in computations[name].splitlines()[1:]:
        if (ours := _OURS.search(line)) and ours[2] != "idle":
            entry = re.search(r'entry = "jaxdense_(\w+)"', line)
            yield _described(f"fused {entry[1]}" if entry else ours[2], ours[1])
        elif product := _PRODUCT.search(line):
            yield _described(f"XLA's {product[2] or product[3]}", product[1])
        called = (callee for callee in re.findall(r"%([\w.-]+)", line) if callee in computations)
        inner = [kernel for callee in called for kernel in _kernels(computations, callee)]
        if inner and (flow := re.search(r" (while|conditional)\(", line)):
            yield "in a loop:" if flow[1] == "while" else "in branches:"
            inner = [f"  {kernel}" for kernel in inner]
        yield from inner


def _misses(program: str, kernels: str) -> list[Miss]:
    found: dict[Miss, None] = {}
    for scopes in re.findall(r'op_name="([^"]*)"', program):
        misses = [MISSES[reason] for reason in re.findall(SCOPE + r"(\w+)", scopes)]
        # The outermost reason of each kind is the cause of those within.
        causes = {miss.runs_reference: miss for miss in misses[::-1] if kernels in miss.where}
        found |= dict.fromkeys([causes[True]] if True in causes else causes.values())
    return list(found)


def explain(function: Callable[..., Any], *args: Any) -> str:
    """The kernels that ``jax.jit(function)(*args)`` would run, and what keeps it from faster ones.

    It compiles the function for the device that would run it, and runs nothing. The list has our
    kernels and XLA's products, in order, each with its results. The text is for people, and its
    wording may change.

    Args:
        args: arrays or ``jax.ShapeDtypeStruct``, in any pytrees.
    """
    if not callable(function):
        raise TypeError(f"function is a {type(function).__name__}, expected one to call on args.")
    compiled = jax.jit(function).lower(*args).compile()
    program = compiled.as_text() or ""
    computations = {match[1]: match[0] for match in _COMPUTATION.finditer(program)}
    entry = next(name for name, text in computations.items() if text.startswith("ENTRY"))
    shardings = jax.tree.leaves(compiled.output_shardings)
    devices = next((sharding.device_set for sharding in shardings), jax.devices()[:1])
    device = next(iter(devices))
    is_cuda = device.platform == "gpu" or "jaxdense_emulated_" in program
    lines = [f"On {len(devices)} x {device.device_kind}:"]
    lines += [f"  {line}" for line in list(_kernels(computations, entry)) or ["no kernel of ours"]]
    misses = _misses(program, "cuda" if is_cuda else "cpu")
    return "\n\n".join(["\n".join(lines), *(textwrap.fill(miss.text, 100) for miss in misses)])
