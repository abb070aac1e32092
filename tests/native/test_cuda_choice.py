"""The build's choice of a compiler and of architectures, on machines that scripts stand in for."""

import importlib
import sys

import pytest

from ..support import ROOT

KNOWN = {11: "80", 12: "80 86 90", 13: "80 90 100 120"}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def script(path, body):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"#!/bin/sh\n{body}\n")
        path.chmod(0o755)

    def compiler(path, major):
        script(path, f"echo release {major}.0,; printf 'compute_%s\\n' {KNOWN[major]}")

    def make(gpus="", nvcc=None, has_wheel=False):
        monkeypatch.syspath_prepend(ROOT / "cmake")
        module = importlib.import_module("cuda_choice")
        for name in ("CUDAARCHS", "CUDACXX"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("PATH", str(tmp_path))
        monkeypatch.setattr(sys, "path", [str(tmp_path)])
        if gpus:
            script(tmp_path / "nvidia-smi", f"echo '{gpus}'")
        if nvcc:
            compiler(tmp_path / "nvcc", nvcc)
        if has_wheel:
            compiler(tmp_path / "nvidia/cu13/bin/nvcc", 13)
        return module

    return make


@pytest.mark.parametrize(
    ("gpus", "nvcc", "architectures"),
    [
        ("8.9, 580.65.06\n8.6, 580.65.06", 13, "80-real"),
        ("9.0, 570.1\n7.5, 570.1", 12, "90-real"),
        ("12.0, 580.1", 12, "90-virtual"),
    ],
)
def test_it_builds_for_the_gpus_that_are_present(machine, gpus, nvcc, architectures):
    choice = machine(gpus, nvcc)
    assert choice.choose().architectures == architectures
    assert choice.requirements() == []


@pytest.mark.parametrize(
    ("gpus", "nvcc", "reason"),
    [
        ("", 13, "no NVIDIA GPU"),
        ("7.5, 580.1", 13, "no NVIDIA GPU from Ampere on"),
        ("Failed to initialize NVML", 13, "no NVIDIA GPU"),
        ("8.0, 535.1", 11, "only nvcc 11. Put that of CUDA 12,"),
        ("8.0, 535.1", 13, "only nvcc 13. Put that of CUDA 12,"),
        ("8.0, 535.1", None, "no nvcc"),
    ],
)
def test_it_says_why_it_builds_for_the_cpu_alone(machine, gpus, nvcc, reason):
    choice = machine(gpus, nvcc)
    assert not choice.choose().nvcc
    assert reason in choice.choose().why_none
    assert choice.requirements() == []


@pytest.mark.parametrize("nvcc", [None, 11])
def test_a_gpu_without_a_usable_nvcc_gets_that_of_pypi(machine, nvcc):
    assert "nvidia-cuda-nvcc==13.0.*" in machine("9.0, 580.1", nvcc).requirements()
    assert machine("9.0, 580.1", nvcc, has_wheel=True).choose().nvcc.endswith("cu13/bin/nvcc")


def test_a_build_for_other_machines_needs_no_gpu(machine, monkeypatch):
    choice = machine(nvcc=13)
    assert choice.choose(is_forced=True).architectures == "80-real;90;100-real;120-real"
    monkeypatch.setenv("CUDAARCHS", "89")
    assert choice.choose().architectures == "89"
