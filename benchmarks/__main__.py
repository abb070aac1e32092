"""Prints the tables of docs/performance.md."""

import argparse
import os
import shutil

from . import machine
from .on_gpu import GpuTables
from .tables import Tables


def main() -> None:
    usual = ["training", "chains", "composed", "objective", "forward", "latency", "ensemble", "ops"]
    extra = [
        "sweep",
        "narrow",
        "epoch",
        "growth",
        "conv",
        "conveniences",
        "loading",
        "flax",
        "streams",
        "widths",
        "odd",
    ]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("tables", nargs="*", help=f"by default {usual}; also {extra}")
    parser.add_argument("--rounds", type=int, default=11, help="bursts for each system")
    parser.add_argument("--only", default="", help="keep the rows whose name holds this")
    options = parser.parse_args()
    if unknown := set(options.tables) - {*usual, *extra}:
        parser.error(f"no such table: {', '.join(unknown)}")

    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the systems share one GPU
    on_gpu = shutil.which("nvidia-smi") and os.environ.get("JAX_PLATFORMS") != "cpu"
    print(machine.describe())
    tables = (GpuTables if on_gpu else Tables)(options.rounds, options.only)
    if absent := [name for name in options.tables if not hasattr(tables, name)]:
        parser.error(f"only a GPU has the table {absent[0]}")
    for name in options.tables or usual:
        getattr(tables, name)()


if __name__ == "__main__":
    main()
