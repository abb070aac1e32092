"""A released name or argument stays. tests/interface.txt may gain lines and optional arguments."""

import ast
import graphlib
import importlib.util

from docs import make_reference
from jaxdense._kernels.activations import ACTIVATIONS
from jaxdense._kernels.loss import LOSSES
from jaxdense._primitive import modules

from .support import ROOT

# From the top down.
FOLDERS = (
    "_selfcheck",
    "_checkpoint",
    "_train",
    "_optim",
    "_nn",
    "ops",
    "_kernels",
    "_primitive",
    "_base",
)


def test_the_public_signatures_are_pinned():
    found = [
        name + make_reference.signature(value) for name, value in make_reference.public_objects()
    ]
    assert found == (ROOT / "tests" / "interface.txt").read_text().splitlines()


def test_the_reference_is_current():
    assert make_reference.PAGE.read_text() == make_reference.page(), "run `make format`"


def test_imports_run_downward():
    imports = {}
    for path in (ROOT / "jaxdense").rglob("*.py"):
        package = ".".join(path.parent.relative_to(ROOT).parts)
        relative = [
            node
            for node in ast.parse(path.read_text()).body
            if isinstance(node, ast.ImportFrom) and node.level
        ]
        imports[f"{package}.{path.stem}".removesuffix(".__init__")] = {
            importlib.util.resolve_name("." * node.level + (node.module or alias.name), package)
            for node in relative
            for alias in node.names
        }
    graphlib.TopologicalSorter(imports).prepare()
    for name, used in imports.items():
        if (folder := f"{name}.".split(".")[1]) in FOLDERS:
            allowed = FOLDERS[FOLDERS.index(folder) :]
            assert {other.split(".")[1] for other in used if "." in other} <= set(allowed), name
    assert {path.parent.name for path in (ROOT / "jaxdense").glob("*/__init__.py")} == set(FOLDERS)


def test_public_classes_do_not_show_the_private_folders():
    classes = [value for _, value in make_reference.public_objects() if isinstance(value, type)]
    assert {each.__module__ for each in classes} == {"jaxdense", "jaxdense.nnx", "jaxdense.linen"}


def test_both_languages_have_the_same_activations_and_losses():
    assert modules.cpu.activations == list(ACTIVATIONS)
    assert modules.cpu.losses == list(LOSSES)
