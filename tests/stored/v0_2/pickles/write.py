"""Writes every file in this folder, and beside each what came of going on with its objects.

    python -m tests.stored.v0_2.pickles.write

Never run it on a version later than 0.2.0. The files hold no code by value, so that any version of
Python opens them.
"""

import json
import os
import pickle
import tempfile
import zipfile
from pathlib import Path

import mujoco

from tests.stored.uses import flatten
from tests.stored.v0_1.pickles import cases as old
from tests.stored.v0_2.pickles.cases import CASES, CLASSES_OF_0_1
from trajkit import save_checkpoint

HERE = Path(__file__).parent


def write(path):
    make, use = CASES[path.name]
    value = make()
    if path.suffix == ".ckpt":  # it must go on as the unbroken run does
        save_checkpoint(path, exact=True, **value)
    else:  # a sampler's pickle starts new episodes, so there the opened one counts
        path.write_bytes(pickle.dumps(value, protocol=4))
        value = pickle.loads(path.read_bytes())
    results = json.dumps(dict(flatten(use(value))), separators=(",", ":"))
    path.with_suffix(".json").write_text(results + "\n", "utf-8")


def main():
    for name in CASES:
        with tempfile.TemporaryDirectory() as directory:
            os.chdir(directory)
            write(HERE / name)
            os.chdir(HERE)
    (HERE / "mujoco_version.txt").write_text(mujoco.__version__, "utf-8")
    with zipfile.ZipFile(HERE / "classes_of_0_1.zip", "w") as archive:
        for name in CLASSES_OF_0_1:
            data = pickle.dumps(old.CASES[name][0](), protocol=4)
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)


if __name__ == "__main__":
    main()
