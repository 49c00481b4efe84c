import os
import subprocess
import sys

import numpy as np
import pytest

MODULE = """
from trajkit._util.jit import kernel

@kernel
def double(x):
    return 2 * x
"""

SCRIPT = """
import os, pathlib, resource, signal, sys

import cached, full, read_only
assert "numba" not in sys.modules

def saved(name):
    return list(pathlib.Path(name).rglob("*.nbc"))

assert cached.double(2) == 4 and saved("cached")
assert read_only.double(3) == 6 and not saved("read_only")

signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
assert full.double(4) == 8 and not saved("full")
"""


def test_kernels_compile_late_and_run_with_a_cache_without_one_and_on_a_full_disk(tmp_path):
    for name in ("cached", "read_only", "full"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").write_text(MODULE)
    # A file where a directory is wanted stops even root, which permissions do not.
    blocked = tmp_path / "read_only" / "__pycache__"
    blocked.touch()
    env = {**os.environ, "HOME": str(blocked), "XDG_CACHE_HOME": str(blocked)}
    env.pop("NUMBA_CACHE_DIR", None)
    result = subprocess.run(
        [sys.executable, "-c", SCRIPT], cwd=tmp_path, env=env, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr


COUNTER = """
from trajkit._util.jit import kernel

@kernel
def count(calls, fails):
    calls[0] += 1
    if fails:
        raise ValueError("its own error")
"""


@pytest.fixture
def import_kernel(tmp_path, monkeypatch):
    """Each import gives a kernel that knows only what the cache holds, as in a new process."""
    numba = pytest.importorskip("numba")
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "counter.py").write_text(COUNTER)

    def import_kernel():
        sys.modules.pop("counter", None)
        return __import__("counter").count

    yield import_kernel
    del sys.modules["counter"]


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize("damage", ["emptied", "cut", "zeroed"])
def test_a_damaged_cache_is_written_anew(tmp_path, import_kernel, suffix, damage):
    calls = np.zeros(1)
    import_kernel()(calls, False)
    (file,) = tmp_path.rglob(f"*.{suffix}")
    whole = file.read_bytes()
    damaged = {"emptied": b"", "cut": whole[: len(whole) // 2], "zeroed": bytes(len(whole))}[damage]
    file.write_bytes(damaged)
    import_kernel()(calls, False)
    assert calls[0] == 2
    assert file.read_bytes() != damaged


def test_a_kernel_that_raises_is_not_run_again(import_kernel):
    calls = np.zeros(1)
    with pytest.raises(ValueError, match="its own error"):
        import_kernel()(calls, True)
    assert calls[0] == 1
