"""The pytest plugin. It offers fixtures: no options, and nothing that is used automatically."""

import inspect
import types
from collections.abc import Iterator

import pytest

from trajkit.testing import _fixtures


def pytest_addoption(pluginmanager: pytest.PytestPluginManager) -> None:
    """Offer the fixtures whose names are free. pytest calls this as it loads the plugin.

    Of two fixtures with one name, the later wins. A project's conftest and tests load after
    trajkit, but its own plugins (`-p`, or an entry point) may load before.
    """
    taken = {name for plugin in pluginmanager.get_plugins() for name in _fixture_names(plugin)}
    offered = types.ModuleType(_fixtures.__name__)
    for name in set(_fixture_names(_fixtures)) - taken:
        setattr(offered, name, getattr(_fixtures, name))
    pluginmanager.register(offered, "trajkit-fixtures")


def _fixture_names(plugin: object) -> Iterator[str]:
    for attribute in dir(plugin):
        # Static look-ups run none of the plugin's code.
        value = inspect.getattr_static(plugin, attribute, None)
        if callable(value):
            for key in ("_fixture_function_marker", "_pytestfixturefunction"):  # pytest 8.4; older
                if marker := inspect.getattr_static(value, key, None):
                    yield marker.name or attribute
