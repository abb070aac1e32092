"""Draws docs/training.svg from the first table for the CPU in docs/performance.md."""

import itertools
from pathlib import Path

import numpy as np
from matplotlib import pyplot

DOCS = Path(__file__).parent.parent / "docs"


def main() -> None:
    lines = (DOCS / "performance.md").read_text().split("## On a CPU")[1].splitlines()
    table = itertools.takewhile(
        lambda line: "mean" not in line, itertools.dropwhile(lambda line: line[:1] != "|", lines)
    )
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:6]] for line in table)
    times = np.array([row[1:] for row in rows], float)
    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "jaxdense"}
    figure, axes = pyplot.subplots(figsize=(7.5, 3), layout="constrained")
    for i, (system, color) in enumerate(zip(header[1:], ("C0", "0.35", "0.6", "0.8"), strict=True)):
        axes.bar(
            np.arange(len(rows)) + 0.2 * (i - 1.5),
            times[:, i] / times[:, 1],
            0.2,
            label=system,
            color=color,
        )
    axes.set_xticks(range(len(rows)), [row[0] for row in rows])
    axes.set_ylabel("time of a step (JAX+Optax = 1)")
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(DOCS / "training.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
