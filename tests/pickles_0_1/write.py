"""Writes the named pickles, and beside each what came of opening it and going on.

Run it with the source of version 0.1 (commit 805c3de) on the path, and never with a later one:

    PYTHONPATH=path/to/0.1/src python -m tests.pickles_0_1.write NAME...
"""

import json
import pickle
import sys
from pathlib import Path

from tests.pickles_0_1.cases import CASES
from tests.pickles_0_1.uses import flatten
from trajkit.sampler import Sampler

HERE = Path(__file__).parent


def write(name):
    make, use = CASES[name]
    data = pickle.dumps(value := make(), protocol=4)
    if isinstance(value, Sampler):
        value.close()
    results = dict(flatten(use(pickle.loads(data))))
    (HERE / f"{name}.pickle").write_bytes(data)
    (HERE / f"{name}.json").write_text(json.dumps(results, separators=(",", ":")) + "\n", "utf-8")


if __name__ == "__main__":
    for name in sys.argv[1:]:
        write(name)
