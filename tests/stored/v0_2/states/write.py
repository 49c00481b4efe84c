"""Writes the files of one group, each with how it goes on. Only version 0.2's source may run it:

    PYTHONPATH=/path/to/0.2/src python -m tests.stored.v0_2.states.write GROUP

The group `ray` starts Ray, and `outside` needs the environment of `make test-outside`. The files
hold no bytecode, so that any version of Python opens them.
"""

import os
import pickle
import sys
import tempfile
import warnings
from pathlib import Path

from tests.stored.archives import assert_described, describe, require_commit, write_archive
from tests.stored.setups import seed_globals
from tests.stored.v0_2 import COMMIT, ray_if
from tests.stored.v0_2.states.cases import CASES, archive_of
from trajkit import save_checkpoint


def write(path, case):
    """Returns the results of going on."""
    seed_globals()
    value = case.make()
    if path.suffix == ".pickle":
        path.write_bytes(pickle.dumps(value, protocol=4))
    else:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Cannot capture")
            save_checkpoint(path, exact=case.is_exact, value=value)
    unbroken = describe(case.use(value))
    opened = case.go_on(path)
    if path.suffix == ".ckpt" and case.is_exact:
        assert_described(opened, unbroken)
    return describe(opened)


def main(group):
    require_commit(COMMIT)
    os.environ["SDL_VIDEODRIVER"] = "dummy"
    files = {}
    with tempfile.TemporaryDirectory() as directory, ray_if(group == "ray"):
        os.chdir(directory)
        for name, case in CASES.items():
            if case.group == group:
                print(name, flush=True)
                files[f"{name}.json"] = write(Path(name), case)
                files[name] = Path(name).read_bytes()
    write_archive(archive_of(group), files)


if __name__ == "__main__":
    main(sys.argv[1])
