"""Runs the tests of version 0.1, with its examples and its docs' code, on today's source.

    python -m tests.release_0_1 [PYTEST OPTIONS]     # `-m ray` runs those that start Ray

They are taken from git, so this needs a clone with its history. Paths in the options are those of
0.1. The tests in left_out.txt are expected to fail, and any other failure is a break.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

COMMIT = "805c3de"
HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]

# The tests build and compare columns with these private helpers, so they get 0.1's own.
HELPER_IMPORT = re.compile(r"(?m)^from trajkit\.data(?=\._| import _)")
PRIVATE_IMPORT = re.compile(r"(?m)^from trajkit\b.*\b_.*")


def extract(directory):
    """0.1's files, without its package. Only the tests' imports of private names are changed."""
    archive = subprocess.run(
        ["git", "archive", COMMIT], cwd=ROOT, stdout=subprocess.PIPE, check=True
    )
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=directory, check=True)
    helpers = (directory / "src/trajkit/data").rename(directory / "data_0_1")
    shutil.rmtree(directory / "src")
    for path in helpers.glob("*.py"):
        path.write_bytes(path.read_bytes().replace(b"from trajkit.data", b"from data_0_1"))
    for path in directory.glob("tests/**/*.py"):
        text = HELPER_IMPORT.sub("from data_0_1", path.read_text(encoding="utf-8"))
        # A private name that is gone then fails the tests that use it, and not its whole file.
        text = PRIVATE_IMPORT.sub(
            r'with __import__("contextlib").suppress(ImportError): \g<0>', text
        )
        path.write_text(text, encoding="utf-8")
    for name in ("left_out.py", "left_out.txt"):
        shutil.copy(HERE / name, directory)


def main():
    with tempfile.TemporaryDirectory() as directory:
        extract(Path(directory))
        # Worker processes and the tests' scripts inherit the path, and so import this checkout.
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT / "src"), directory])}
        command = [sys.executable, "-m", "pytest", "-p", "left_out", *sys.argv[1:]]
        return subprocess.run(command, cwd=directory, env=environment).returncode


if __name__ == "__main__":
    sys.exit(main())
