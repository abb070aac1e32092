"""Prints the table of docs/cuda.md: the compiler's figures for an A100. Needs cuobjdump."""

import collections
import re
import subprocess

from jaxdense._ffi import modules

# The most threads and float32 shared memory that each is launched with; the rest use no more
# than 256 threads and 4 KiB.
LAUNCHES = {
    "MultiplyTiles": (128, 54),
    "OneStep": (128, 54),
    "AllSteps": (128, 99),
    "Normalize": (512, 0.25),
    "NormalizeBackward": (256, 24),
    "Loss": (512, 0.25),
    "Softmax": (512, 0.25),
    "SoftmaxGradient": (512, 0.25),
    "Decide": (1024, 0.25),
}


def occupancy(registers: int, threads: int, shared_kib: float) -> float:
    """An A100 multiprocessor has 2,048 threads, 65,536 registers and 164 KiB."""
    by_registers = 65536 // (-(-registers // 8) * 8 * threads)
    return min(2048 // threads, by_registers, 164 // (shared_kib + 1)) * threads / 2048


def main() -> None:
    assert modules.cuda is not None
    command = ["cuobjdump", "-res-usage", "-arch", "sm_80", str(modules.cuda.__file__)]
    listing = subprocess.check_output(["c++filt"], input=subprocess.check_output(command)).decode()
    registers = collections.defaultdict(list)
    for signature, count in re.findall(r"Function (.*):\n\s*REG:(\d+)", listing):
        if "double" not in signature.partition(">(")[0]:
            names = re.findall(
                r"::(\w+)<", re.sub("ForEachItem<|AtPoints<|PointByPoint<", "", signature)
            )
            registers[names[0]].append(int(count))
    print("| kernel | registers | threads | shared KiB | occupancy |\n|---|---|---|---|---|")
    for name, counts in sorted(registers.items()):
        launch = LAUNCHES.get(name, (256, 4))
        spread = "-".join(map(str, sorted({min(counts), max(counts)})))
        share = occupancy(max(counts), *launch)
        print(f"| {name} | {spread} | {launch[0]} | {launch[1]} | {share:.0%} |")


if __name__ == "__main__":
    main()
