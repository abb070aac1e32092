"""Draws the README's charts from the tables of a training step in docs/performance.md."""

import itertools
from pathlib import Path

import numpy as np
from matplotlib import pyplot

DOCS = Path(__file__).parent.parent / "docs"
_COLORS = {"jaxdense": "C0", "JAX+Optax": "0.35", "PyTorch": "0.6", "torch.compile": "0.8"}


def _first_table(section: str) -> dict[str, list[str]]:
    """Its columns, each by the first word of its heading."""
    lines = (DOCS / "performance.md").read_text().split(f"## {section}")[1].splitlines()
    table = itertools.takewhile(
        lambda line: "mean" not in line, itertools.dropwhile(lambda line: line[:1] != "|", lines)
    )
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table)
    return {name.split()[0]: cells for name, *cells in zip(header, *rows, strict=True)}


def draw(section: str, title: str, file: str) -> None:
    columns = _first_table(section)
    times = {
        system: np.array([float((cell or "nan").split()[0].replace(",", "")) for cell in cells])
        for system, cells in columns.items()
        if system in _COLORS
    }
    figure, axes = pyplot.subplots(figsize=(8, 2.6), layout="constrained")
    places, width = np.arange(len(columns["workload"])), 0.8 / len(times)
    for i, (system, own) in enumerate(times.items()):
        left = places - 0.4 + i * width
        speeds = times["JAX+Optax"] / own
        axes.bar(left, speeds, width, align="edge", label=system, color=_COLORS[system])
    axes.set_xticks(places, columns["workload"])
    axes.set(title=title, ylabel="speed (JAX+Optax = 1)")
    axes.legend(frameon=False, loc="upper left", ncols=2)
    figure.savefig(DOCS / file, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "jaxdense"}
    draw("On a GPU", "A training step on an H100", "gpu.svg")
    draw("On a CPU", "A training step on two EPYC cores with AVX2", "cpu.svg")
