"""torchrun listens on every interface and asks DNS for names, whatever address it is given."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from trajkit.performance import read_log

ROOT = Path(__file__).parents[2]
ISOLATE = ROOT.parent / "shared/tools/with-loopback-only"


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.skipif(not ISOLATE.exists(), reason="needs a network with only loopback")
def test_two_ranks_learn_and_resume_under_torchrun(tmp_path):
    pytest.importorskip("torch")

    def run(*options):
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
        addresses = ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1"]
        example = [ROOT / "examples/ppo_distributed.py", "--out", tmp_path, "--quiet"]
        subprocess.run(
            [ISOLATE, *torchrun, *addresses, *example, "--steps=10000", "--save-every=3", *options],
            env=os.environ
            | {"GLOO_SOCKET_IFNAME": "lo", "PATH": f"{os.environ['PATH']}:/usr/sbin"},
            check=True,
        )
        return (tmp_path / "progress.csv").read_text()

    assert run() == run("--resume")  # which repeats the last two iterations
    scores = read_log(tmp_path)["RecentReturn"]
    assert len(scores) == 5 and scores[-1] > 2 * scores[0]
    assert len(list(tmp_path.glob("progress.discarded-*"))) == 1
