"""Jobs that train a DistributedDataParallel module, are killed, and resume."""

import os
import signal

import pytest
import torch
from torch import nn

from tests.torch.jobs import results_of, run_job
from trajkit import Collector, evaluate, load_checkpoint, log_performance, save_checkpoint
from trajkit.envs import spec_of
from trajkit.performance import log_to, read_log
from trajkit.policies import NormalizeObservations
from trajkit.torch import TorchPolicy, gather_episodes, to_torch, update_across_ranks

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def imports():
    """Once, and not in every rank."""
    import torch._dynamo  # noqa: F401


def start():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Linear(64, 2))
    module, spec = (
        nn.parallel.DistributedDataParallel(net, bucket_cap_mb=0.01),
        spec_of("CartPole-v1"),
    )
    policy = NormalizeObservations(TorchPolicy(module, spec), spec)
    collector = Collector("CartPole-v1", policy, steps=32, n_envs=2, seed=0)
    return {"collector": collector, "optimizer": torch.optim.SGD(module.parameters(), 0.1, 0.9)}


def train(folder, name, *, resume=False, killed_at=None):
    def job(rank):
        path = folder / name.format(rank)
        run = load_checkpoint(path) if resume else start()
        normalizer, first = run["collector"].policy, run.pop("itr", 0)
        with log_to(folder, console=False, resume=run.pop("log", None)) as write_row:
            for itr in range(first, 4):
                if (rank, itr) == killed_at:
                    os.kill(os.getpid(), signal.SIGKILL)
                save_checkpoint(path, itr=itr, log=write_row, **run)
                batch = run["collector"].collect()
                log_performance(itr, gather_episodes(batch, 1), 1)
                for inputs in normalizer.normalize(to_torch(batch).observations).split(16):
                    run["optimizer"].zero_grad()
                    normalizer.policy.module(inputs).square().mean().backward()
                    run["optimizer"].step()
                update_across_ranks(normalizer, batch)
                write_row()
        weights = nn.utils.parameters_to_vector(normalizer.policy.module.parameters())
        return first, weights.tolist(), batch.observations.tolist()

    return job


@pytest.mark.parametrize(
    ("size", "name", "victim"),
    [(2, "checkpoint", 1), (2, "checkpoint-{}", 0), (3, "checkpoint", 2)],
)
def test_a_kill_between_two_ranks_saves(tmp_path, size, name, victim):
    whole = results_of(train(tmp_path / "whole", name), size)
    assert run_job(train(tmp_path / "broken", name, killed_at=(victim, 3)), size)[victim] is None
    resumed = results_of(train(tmp_path / "broken", name, resume=True), size)
    assert resumed == [(2, *rest) for _, *rest in whole]
    assert whole[0][1] == whole[1][1] and whole[0][2] != whole[1][2]
    logs = [(tmp_path / run / "progress.csv").read_text() for run in ("whole", "broken")]
    assert logs[0] == logs[1] and len(read_log(tmp_path / "whole")["Evaluation/Iteration"]) == 4


@pytest.mark.parametrize(("size", "name"), [(2, "checkpoint"), (3, "checkpoint-{}")])
def test_a_rank_that_the_last_run_lacked_may_save_first(tmp_path, size, name):
    def save(run, order):
        def job(rank):
            for turn in order:
                if turn == rank:
                    save_checkpoint(tmp_path / name.format(rank), saved=(run, rank))
                torch.distributed.barrier()

        return job

    results_of(save("old", range(size - 1)))
    results_of(save("new", range(size)[::-1]), size)
    loaded = results_of(lambda rank: load_checkpoint(tmp_path / name.format(rank))["saved"], size)
    assert loaded == [("new", rank) for rank in range(size)]


def test_a_job_s_checkpoint_opens_in_one_process(tmp_path, monkeypatch):
    (_, _, observations), _ = results_of(train(tmp_path, "checkpoint"))
    collector = load_checkpoint(tmp_path / "checkpoint")["collector"]
    assert collector.collect().observations.tolist() == observations
    assert len(evaluate(collector.policy, "CartPole-v1", 1, seed=0)) == 1
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(RuntimeError, match=r"init_process_group\(\) before loading"):
        load_checkpoint(tmp_path / "checkpoint")
