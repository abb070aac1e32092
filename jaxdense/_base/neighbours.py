"""Optional packages. `import jaxdense` imports none of them."""

import importlib
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def optional(name: str, user: str) -> Any:
    """The module, which `user` needs."""
    package = name.partition(".")[0]
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name not in (package, name):
            raise
        raise ImportError(f"{user} needs {package}: pip install {package}") from error


class _Watcher:
    """A finder that leaves the finding to the others, and only extends the module's loading."""

    def __init__(self, name: str, act: Callable[[ModuleType], None]) -> None:
        self._name, self._act = name, act

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        others = (finder for finder in sys.meta_path if not isinstance(finder, _Watcher))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is None:
            return None
        loader: Any = spec.loader
        load = loader.exec_module

        def load_and_act(module: ModuleType) -> None:
            load(module)
            if module.__name__ == name:  # a loader may serve many
                self._act(module)

        loader.exec_module = load_and_act
        return spec


def when_imported(name: str, act: Callable[[ModuleType], None]) -> None:
    """Calls act(module) now if the program has imported it, and otherwise if it ever does."""
    if name in sys.modules:
        act(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Watcher(name, act))
