"""Archives of stored files and results, and the comparison of results with today's."""

import functools
import hashlib
import io
import json
import re
import subprocess
import tarfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

import trajkit
from tests.stored.uses import flatten

_MOST_VALUES = 2000


def require_commit(commit):
    """Exit unless trajkit is imported from an unchanged checkout of that commit."""

    def git(*arguments):
        return subprocess.check_output(["git", *arguments], cwd=source, text=True)

    source = Path(trajkit.__file__).parent
    if not git("rev-parse", "HEAD").startswith(commit) or git("status", "--porcelain", "."):
        raise SystemExit(f"{source} is not the source of commit {commit}. Put that on PYTHONPATH.")


def write_archive(path, files):
    """All files are compressed together, since they repeat much. It never overwrites."""
    with tarfile.open(path, "x:xz") as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))


@functools.cache
def read_archive(path):
    with tarfile.open(path) as archive:
        return {member.name: archive.extractfile(member).read() for member in archive}


def describe(value):
    """JSON of `[dtype, shape, values]` by path. Of a large array it has only a digest."""
    results = dict(flatten(_with_known_finals(value)))
    for result in results.values():
        if len(result[2]) > _MOST_VALUES:
            result[2] = hashlib.sha256(np.array(result[2], result[0]).tobytes()).hexdigest()
    return json.dumps(results, separators=(",", ":")).encode()


def _with_known_finals(value):
    if isinstance(value, trajkit.TrajectoryBatch):
        return {"batch": value, "last_observation_known": value.last_observation_known}
    if isinstance(value, Mapping):
        return {key: _with_known_finals(child) for key, child in value.items()}
    if isinstance(value, list | tuple):
        return [_with_known_finals(child) for child in value]
    return value


def assert_described(value, stored, tolerance=0, added=(), corrected=None):
    """`describe(value)` must be `stored`, bit for bit unless there is a tolerance.

    `value` may also have paths with the endings in `added`, where `stored` has none. Paths in which
    the pattern `corrected` is found are left out.
    """
    found, expected = (
        {path: each for path, each in own.items() if not (corrected and re.search(corrected, path))}
        for own in map(json.loads, (describe(value), stored))
    )
    assert expected
    paths = [path for path in found if path in expected or not path.endswith(added)]
    assert paths == list(expected), f"{sorted(set(paths) ^ set(expected))[:8]}, or their order"
    for path, result in expected.items():
        dtype, shape, values = result
        if tolerance and dtype.startswith("float") and found[path][:2] == [dtype, shape]:
            np.testing.assert_allclose(found[path][2], values, tolerance, tolerance, err_msg=path)
        else:  # As text, NaN equals NaN, and 0.0 differs from -0.0.
            assert repr(found[path]) == repr(result), f"{path} is {found[path]}, not {result}"
