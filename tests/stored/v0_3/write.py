"""Writes the archive: each item's files, and as JSON what came of going on with the original.

    python -m tests.stored.v0_3.write

It needs the environment of `make test`. Once 0.3.0 is released, never run it again.
"""

import os
import sys
import tempfile
from pathlib import Path

import trajkit
from tests.stored.archives import describe, write_archive
from tests.stored.names import private_names
from tests.stored.setups import seed_globals
from tests.stored.v0_3.cases import ARCHIVE, CASES, SCRIPT, plain


def files_of(name, folder):
    case = CASES[name]
    seed_globals()
    value = case.write()
    found = [path for path in sorted(folder.rglob("*")) if path.is_file() and path.suffix != ".py"]
    files = {f"{name}/{path.relative_to(folder).as_posix()}": path.read_bytes() for path in found}
    for file, data in files.items():
        assert private_names(data) == set(), file
        if name != SCRIPT:
            assert b"CodeType" not in data, f"{file} holds bytecode"
            assert folder.name.encode() not in data, f"{file} holds a path of this machine"
    return files | {f"{name}.json": describe(plain(case.use(value)))}


def main():
    if trajkit.__version__ != "0.3.0":
        raise SystemExit(f"This is trajkit {trajkit.__version__}. Only 0.3.0 writes these files.")
    files = {"python.txt": b"%d.%d" % sys.version_info[:2]}
    for name in CASES:
        print(name, flush=True)
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            os.environ["MINARI_DATASETS_PATH"] = folder
            Path("steps").mkdir()
            files |= files_of(name, Path(folder))
            os.chdir(ARCHIVE.parent)
    ARCHIVE.unlink(missing_ok=True)
    write_archive(ARCHIVE, files)


if __name__ == "__main__":
    main()
