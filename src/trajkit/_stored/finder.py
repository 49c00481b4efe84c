"""Importing the modules that old pickles name, and that are gone."""

import functools
import importlib
import pkgutil
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

from trajkit._stored.names import MODULES, MOVED

_PACKAGES = {name.rpartition(".")[0] for name in MODULES}


class _Finder:
    """An import hook, which does nothing until one of `MODULES` is asked for."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name not in MODULES:
            return None
        return ModuleSpec(name, self, is_package=name in _PACKAGES)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = functools.partial(_find, module.__name__)


def install() -> None:
    """Make the old modules importable."""
    sys.meta_path.insert(0, _Finder())


def _find(module: str, name: str) -> object:
    if f"{module}:{name}" in MOVED:
        return pkgutil.resolve_name(MOVED[f"{module}:{name}"])
    package = importlib.import_module(module.partition("._")[0])
    if name in package.__all__:
        return getattr(package, name)
    if not name.lstrip("_")[:1].isupper():
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return pkgutil.resolve_name("trajkit._stored.shell:shell_class")(name)
