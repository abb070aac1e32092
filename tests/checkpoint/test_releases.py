"""Training goes on from the files of every released format, as that release would have gone on."""

from pathlib import Path

import numpy as np
import pytest

import jaxdense as jd

from ..support import assert_close, assert_same
from .runs import RUNS, outcome

FILES = Path(__file__).with_name("files")
EVERYDAY = ("adam", "ensemble")


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n in EVERYDAY else pytest.mark.extended) for n in RUNS]
)
def test_a_run_resumes(name, request, tmp_path):
    if name == "float64":
        request.getfixturevalue("x64")
    run, tolerance = RUNS[name], name if name.endswith("16") or name == "float64" else "float32"
    for version in ("1", "2"):
        expected = list(np.load(FILES / version / f"{name}-next.npz").values())
        loaded = run.load(FILES / version / f"{name}.safetensors")
        assert_close(outcome(run.jitted(loaded)), expected, tolerance, f"format {version}")
        # From the same keys come the same initial weights and the same dropout masks.
        assert_close(outcome(run.jitted(run.saved())), expected, tolerance, "a new run")
    jd.save(tmp_path / "again", loaded)
    assert_same(run.load(tmp_path / "again"), loaded)
