"""Writes the named pickles, and beside each what came of opening it and going on.

Run it with the source of version 0.1 (commit 805c3de) on the path, and never with a later one:

    PYTHONPATH=/path/to/0.1/src python -m tests.stored.v0_1.pickles.write NAME...

The pickles named after the three samplers without Ray are older, and have a test of their own.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

from tests.stored.uses import flatten
from tests.stored.v0_1.pickles import paths
from tests.stored.v0_1.pickles.cases import CASES, FILES
from trajkit.sampler import Sampler

HERE = Path(__file__).parent


def write(name):
    make, use = CASES[name]
    data = paths.dumps(value := make())
    if isinstance(value, Sampler):
        value.close()
    if name in FILES:
        shutil.copy(FILES[name], HERE)
    # 0.1 went on with stale rows from a pickle made in mid-rollout, so there the original counts.
    results = dict(
        flatten(use(value if name.endswith("Worker_mid_rollout") else paths.loads(data)))
    )
    (HERE / f"{name}.pickle").write_bytes(data)
    (HERE / f"{name}.json").write_text(json.dumps(results, separators=(",", ":")) + "\n", "utf-8")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        for name in sys.argv[1:]:
            write(name)
