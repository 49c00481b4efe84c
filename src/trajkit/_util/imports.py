"""Getting by without importing a library that the program may import later."""

import importlib.util
import sys
import threading
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType


def import_dowel() -> ModuleType:
    """Without torch, unless that is loaded. tensorboardX would import it for an annotation."""
    if "dowel" in sys.modules or "torch" in sys.modules:
        return importlib.import_module("dowel")
    sys.meta_path.insert(0, hook := _WithoutTorch())
    try:
        return importlib.import_module("dowel")
    finally:
        sys.meta_path.remove(hook)


class _WithoutTorch:
    """An import hook that hides torch from the thread that made it."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if name == "torch" and threading.get_ident() == self._thread:
            raise ModuleNotFoundError("torch is not needed here", name=name)


def when_imported(name: str, act: Callable[[], None]) -> None:
    """Call `act` as soon as this top-level module has been imported, which may be now."""
    if sys.modules.get(name) is not None:
        importlib.import_module(name)  # waits, if another thread is importing it
        act()
    else:
        sys.meta_path.insert(0, _Watcher(name, act))


class _Watcher:
    """An import hook. It stays until the module has run, since a search need not load it."""

    def __init__(self, name: str, act: Callable[[], None]) -> None:
        self._name, self._act, self._is_searching = name, act, False

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name != self._name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec is None or (loader := spec.loader) is None:
            return spec
        load = loader.exec_module

        def load_and_act(module: ModuleType) -> None:
            load(module)
            if module.__name__ == name and self in sys.meta_path:  # loaders may be shared
                sys.meta_path.remove(self)
                self._act()

        vars(loader)["exec_module"] = load_and_act
        return spec
