import pytest


def pytest_configure(config):
    config.addinivalue_line("markers", "trackers: starts MLflow or W&B; ask with -m trackers")


def pytest_runtest_setup(item):
    if item.get_closest_marker("trackers") and "trackers" not in item.config.option.markexpr:
        pytest.skip("ask for it with -m trackers")
