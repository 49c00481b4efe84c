"""Hypothesis profiles, and the rule that CI skips nothing that it could run.

The default profile is quick and repeatable; `HYPOTHESIS_PROFILE=deep` explores.
"""

import gc
import os
import signal
import sys

import pytest
from hypothesis import HealthCheck, settings

_UNTIMED = settings(deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow])
settings.register_profile("quick", _UNTIMED, max_examples=30, derandomize=True)
settings.register_profile("deep", _UNTIMED, max_examples=500)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))

# A shell's background job ignores Ctrl-C, as its children would, but some tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keeps the garbage collector from scanning every imported module, time and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def _refuse_skip(report):
    """CI has every package, so a skip there means that something is not being tested."""
    if not (os.environ.get("CI") and report.skipped) or hasattr(report, "wasxfail"):
        return report
    *_, reason = report.longrepr
    is_for_python = sys.version_info < (3, 11) and "minari" in reason
    if not (reason.endswith("needs CUDA") or is_for_python):
        report.outcome = "failed"
        report.longrepr = f"{reason}. With CI set, that is a failure."
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _refuse_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _refuse_skip((yield))
