"""Writes what the cases of one group give. Only the source of version 0.2 may run it:

    PYTHONPATH=/path/to/0.2/src python -m tests.stored.v0_2.batches.write GROUP

The group `ray` starts Ray, and `outside` needs the environment of `make test-outside`.
"""

import os
import sys
import tempfile

from tests.stored.archives import describe, require_commit, write_archive
from tests.stored.v0_2 import COMMIT, ray_if
from tests.stored.v0_2.batches.cases import CASES, archive_of


def main(group):
    require_commit(COMMIT)
    files = {}
    with tempfile.TemporaryDirectory() as directory, ray_if(group == "ray"):
        os.chdir(directory)
        for name, case in CASES.items():
            if case.group == group:
                print(name, flush=True)
                files[name] = describe(case.run())
    write_archive(archive_of(group), files)


if __name__ == "__main__":
    main(sys.argv[1])
