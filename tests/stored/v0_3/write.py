"""Writes the archive: each item's files, and as JSON what came of going on with the original.

    python -m tests.stored.v0_3.write

Run it from the root of the repository, in the environment of `make test`. It replaces the archive.
Once 0.3.0 is released, never run it again.
"""

import os
import sys
import tempfile
from pathlib import Path

import mujoco

import trajkit
from tests.stored.archives import describe, write_archive
from tests.stored.names import names_lacking, private_names
from tests.stored.setups import seed_globals
from tests.stored.test_new_pickles import CLASSES
from tests.stored.v0_3.cases import ARCHIVE, CASES, SCRIPT, plain

# Base classes, and those that need Ray or ML-Agents.
LEFT_OUT = {"ProbeEnv", "Sampler", "TaskSampler", "Worker", "RaySampler", "unity game"}


def files_of(name, folder):
    case = CASES[name]
    seed_globals()
    value = case.write()
    found = [path for path in sorted(folder.rglob("*")) if path.is_file() and path.suffix != ".py"]
    files = {f"{name}/{path.relative_to(folder).as_posix()}": path.read_bytes() for path in found}
    for file, data in files.items():
        assert not (names := private_names(data)), f"{file} names {names}"
        if name != SCRIPT:
            assert b"CodeType" not in data, f"{file} holds bytecode"
            assert folder.name.encode() not in data, f"{file} holds a path of this machine"
    return files | {f"{name}.json": describe(plain(case.use(value)))}


def main():
    if trajkit.__version__ != "0.3.0":
        raise SystemExit(f"This is trajkit {trajkit.__version__}. Only 0.3.0 writes these files.")
    files = {
        "python.txt": b"%d.%d" % sys.version_info[:2],
        "mujoco.txt": mujoco.__version__.encode(),
    }
    os.environ["SDL_VIDEODRIVER"] = "dummy"
    for name in CASES:
        print(name, flush=True)
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            os.environ["MINARI_DATASETS_PATH"] = folder
            Path("steps").mkdir()
            files |= files_of(name, Path(folder))
            os.chdir(ARCHIVE.parent)
    data = b"".join(own for file, own in files.items() if not file.endswith(".json"))
    assert not (lacking := names_lacking(data, CLASSES) - LEFT_OUT), f"No case stores {lacking}"
    ARCHIVE.unlink(missing_ok=True)
    write_archive(ARCHIVE, files)


if __name__ == "__main__":
    main()
