"""The examples, the notebooks and the docs' code, as a user runs them."""

import contextlib
import gzip
import importlib
import os
import re
import socket
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import jaxdense as jd

from .support import ROOT, assert_close, optional, python, require

# The default is where Debian's dataset-fashion-mnist puts it.
FASHION = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))


def fashion(example, *arguments):
    require(FASHION.is_dir(), "Fashion-MNIST, in the folder that FASHION_MNIST names")
    output = python(f"examples/{example}.py", "--data", FASHION, *arguments).stdout
    print(output)
    return float(re.search(r"test accuracy ([\d.]+)", output)[1])


@pytest.mark.extended
@pytest.mark.parametrize("example", ["demo", "convnet", "gru"])
def test_on_digits(example):
    python(f"examples/{example}.py", "--at-least", 0.95)


@pytest.mark.extended
@pytest.mark.parametrize("example", ["physics", "sweep"])
def test_transformations(example):
    python(f"examples/{example}.py")


@pytest.mark.extended
def test_ppo_solves_the_cart_pole():
    python("examples/ppo.py", "--seeds", 2)


@pytest.mark.slow
def test_16_bit_training_ends_within_half_a_point():
    wide, *narrow = (
        fashion("demo", "--dtype", dtype) for dtype in ("float32", "float16", "bfloat16")
    )
    assert all(abs(accuracy - wide) < 0.005 for accuracy in narrow)


@pytest.mark.slow
@pytest.mark.parametrize(("example", "published"), [("convnet", 0.916), ("gru", 0.888)])
def test_the_figures_in_fashion_mnists_table(example, published):
    assert fashion(example) > published


@pytest.mark.slow
@pytest.mark.parametrize("example", ["gpt2", "resnet", "smollm"])
def test_pretrained_models(example):
    print(python(f"examples/{example}.py").stdout)


@contextlib.contextmanager
def job(checkpoint, processes):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [
        sys.executable,
        "examples/processes.py",
        checkpoint,
        "--coordinator",
        address,
        "--processes",
        str(processes),
    ]
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": str(ROOT)}
    started = [
        subprocess.Popen(
            [*command, "--index", str(i)],
            cwd=ROOT,
            env=environment,
            stdout=subprocess.PIPE,
            text=True,
        )
        for i in range(processes)
    ]
    try:
        yield started
    finally:
        for process in started:
            process.kill()
            process.communicate()


@pytest.mark.extended
def test_two_processes_survive_a_kill_and_give_one_devices_run(tmp_path):
    with job(tmp_path / "two", 2) as (_, second):
        assert any(line.startswith("step 12:") for line in second.stdout)
        second.kill()
    assert 0 < jd.load_state(tmp_path / "two", jd.SGD(0, momentum=0.9)).step < 240
    for name, processes in (("two", 2), ("one", 1)):
        with job(tmp_path / name, processes) as started:
            assert [process.wait(300) for process in started] == [0] * processes
    assert_close(jd.load(tmp_path / "two"), jd.load(tmp_path / "one"), 1e-4)


@pytest.mark.extended
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_notebook(path, tmp_path):
    notebook = optional("nbformat").read(path, 4)
    optional("nbclient").execute(notebook, cwd=tmp_path, timeout=600)
    assert any(
        "image/png" in out.get("data", {})
        for cell in notebook.cells
        for out in cell.get("outputs", [])
    )


def samples_in(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.extended
@pytest.mark.parametrize(
    "page",
    list(filter(samples_in, [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))])),
    ids=lambda page: page.stem,
)
def test_the_docs_samples_run(page, tmp_path):
    source = "\n".join([f"import os; os.chdir({str(tmp_path)!r})", *samples_in(page)])
    (tmp_path / "page.py").write_text(source)
    python(tmp_path / "page.py", JAX_NUM_CPU_DEVICES="4")


def test_the_demo_reads_idx_files_gzipped_or_not(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    load = importlib.import_module("digits").load
    images = struct.pack(">4I", 0x803, 2, 1, 2) + bytes([0, 51, 102, 255])
    labels = struct.pack(">2I", 0x801, 2) + bytes([7, 1])
    files = {
        "train-images-idx3-ubyte.gz": gzip.compress(images),
        "train-labels-idx1-ubyte": labels,
        "t10k-images.idx3-ubyte": images,
        "t10k-labels-idx1-ubyte.gz": labels,
    }
    for name, contents in files.items():
        (tmp_path / name).write_bytes(contents)
    for split in load(tmp_path):
        assert_close((split.rows, split.labels), (np.array([[0, 0.2], [0.4, 1]]), np.array([7, 1])))
    (tmp_path / "t10k-images.idx3-ubyte").write_bytes(images[:-1])
    with pytest.raises(SystemExit, match="holds 3 values"):
        load(tmp_path)
