import os
import subprocess
import sys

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
