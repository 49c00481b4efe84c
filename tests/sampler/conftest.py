"""Scripts to run as programs, and a Ray for the tests that carry the marker `ray`."""

import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from tests.sampler.rays import NODE

PREAMBLE = """
import os, signal, sys, time
from pathlib import Path
from tests.sampler.faults import *
from trajkit.sampler import *

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
here = Path.cwd()
"""


@pytest.fixture
def launch(tmp_path):
    """Starts a script, which has no main guard, as the leader of a process group."""
    programs = []

    def launch(code, *prefix):
        (tmp_path / "script.py").write_text(PREAMBLE + textwrap.dedent(code))
        paths = [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")]
        programs.append(
            subprocess.Popen(
                [*prefix, sys.executable, "-u", "script.py"],
                cwd=tmp_path,
                env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, paths))},
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
                start_new_session=True,
            )
        )
        return programs[-1]

    yield launch
    for program in programs:
        with program:
            program.kill()


@pytest.fixture
def with_tiny_shm():
    """A prefix for a command, which then has a /dev/shm of one page, in a namespace of its own."""
    mount = 'mount -t tmpfs -o size=4k tmpfs /dev/shm && exec "$@"'
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "-"]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"]).returncode:
        pytest.skip("needs a mount namespace")
    return prefix


@pytest.fixture(scope="module")
def local_ray():
    """The `ray` module, initialised as a user would, with room for 16 workers."""
    ray = pytest.importorskip("ray")
    # Ray starts an idle process for each CPU that it is told of, unless it is told not to.
    config = {"enable_worker_prestart": False, "prestart_worker_first_driver": False}
    ray.init(address="local", num_cpus=16, logging_level="warning", _system_config=config, **NODE)
    yield ray
    ray.shutdown()
