"""A pytest plugin that expects the tests in left_out.txt to fail.

A listed test that passes is a failure, and a line that names no test is an error.
"""

from pathlib import Path

import pytest


def read_list():
    """The reason for each listed test: the comment above its group of lines."""
    reasons = {}
    for group in Path(__file__).with_suffix(".txt").read_text(encoding="utf-8").split("\n\n"):
        lines = group.splitlines()
        reason = " ".join(line[2:] for line in lines if line.startswith("# "))
        assert reason, f"left_out.txt gives no reason for {lines}"
        reasons |= {line: reason for line in lines if not line.startswith("# ")}
    return reasons


@pytest.hookimpl(tryfirst=True)  # before -k and -m take tests away
def pytest_collection_modifyitems(config, items):
    reasons, found = read_list(), set()
    for item in items:
        file = item.nodeid.partition("::")[0]
        for name in reasons.keys() & {file, item.nodeid.partition("[")[0], item.nodeid}:
            found.add(name)
            item.add_marker(pytest.mark.xfail(reason=reasons[name], strict=True))
    if any("::" in argument for argument in config.args):
        return
    collected = {item.path for item in items}
    for name in reasons.keys() - found:
        path = config.rootpath / name.partition("::")[0]
        if path in collected or not path.is_file():
            raise pytest.UsageError(f"left_out.txt lists {name}, which 0.1 does not have")
