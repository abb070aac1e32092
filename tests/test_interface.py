"""A released name or argument stays. tests/interface.txt may gain lines and optional arguments."""

import ast
import graphlib
import importlib.util

from docs import make_reference

from .support import ROOT


def test_the_public_signatures_are_pinned():
    found = [
        name + make_reference.signature(value) for name, value in make_reference.public_objects()
    ]
    assert found == (ROOT / "tests" / "interface.txt").read_text().splitlines()


def test_the_reference_is_current():
    assert make_reference.PAGE.read_text() == make_reference.page(), "run `make format`"


def test_imports_run_one_way():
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
    layers = {"jaxdense._ffi": (), "jaxdense.ops": ("jaxdense._ffi",)}
    for name, used in imports.items():
        for layer, below in layers.items():
            if name.startswith(layer):
                assert all(
                    other.startswith((layer, "jaxdense._arguments", *below)) for other in used
                ), name
