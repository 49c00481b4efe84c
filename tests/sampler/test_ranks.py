"""The Collectors of a data-parallel job."""

import pickle

import pytest
import torch

from trajkit import Collector, load_checkpoint, save_checkpoint
from trajkit.envs import spec_of
from trajkit.policies import RandomPolicy


def collector(**options):
    policy = RandomPolicy(spec_of("CartPole-v1"))
    return Collector("CartPole-v1", policy, steps=4, n_envs=1, seed=0, **options)


def data(**options):
    return collector(**options).collect().observations.tobytes()


@pytest.fixture
def become(monkeypatch):
    def become(rank, size=3):
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setenv("WORLD_SIZE", str(size))

    return become


def test_ranks_with_one_seed_collect_different_data(become):
    alone, by_rank = data(), []
    for rank in range(3):
        become(rank)
        by_rank.append(data())
        assert data(rank=0) == alone
    assert by_rank[0] == alone and len(set(by_rank)) == 3
    assert data(rank=1) == by_rank[1]
    for outside_a_job in "-1", "":
        become(outside_a_job)
        assert data() == alone


def test_torch_s_rank_comes_before_the_environment_s(become):
    alone = data()
    become(2)
    store = torch.distributed.HashStore()
    from torch.testing._internal.distributed import fake_pg  # noqa: F401

    torch.distributed.init_process_group("fake", store=store, rank=1, world_size=2)
    try:
        assert data() == data(rank=1) != alone
    finally:
        torch.distributed.destroy_process_group()


def test_another_rank_s_collector_is_refused_in_a_job_of_several(become, tmp_path):
    become(0)
    save_checkpoint(tmp_path / "run", collector=collector())
    chosen = pickle.dumps(collector(rank=0))
    expected = load_checkpoint(tmp_path / "run")["collector"].collect()
    become(1)
    with pytest.raises(ValueError, match=r"Rank 1 cannot load the Collector of rank 0.*rank=0"):
        load_checkpoint(tmp_path / "run")
    assert pickle.loads(chosen).collect().n_steps == 4
    become(1, size=1)
    assert load_checkpoint(tmp_path / "run")["collector"].collect() == expected


def test_a_bad_rank():
    with pytest.raises(ValueError, match="rank must be an integer"):
        collector(rank=-1)
