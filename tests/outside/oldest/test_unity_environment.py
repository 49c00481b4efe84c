"""The real UnityEnvironment, installed as docs/multi-agent.md says. It needs protobuf 3.20.

ML-Agents' own mock stands for the Unity build, and answers in its protobuf messages.
"""

import numpy as np
import pytest

from trajkit import Collector
from trajkit.envs import from_unity
from trajkit.policies import PerAgentPolicy

pytestmark = pytest.mark.outside


def test_its_messages_become_a_batch(monkeypatch):
    from mlagents_envs import env_utils
    from mlagents_envs.environment import UnityEnvironment
    from mlagents_envs.mock_communicator import MockCommunicator

    monkeypatch.setattr(env_utils, "launch_executable", lambda *arguments: None)
    monkeypatch.setattr(UnityEnvironment, "_get_communicator", lambda *_: MockCommunicator())
    policy = PerAgentPolicy({"RealFakeBrain": lambda seen: np.zeros((len(seen), 2), np.float32)})
    scene = lambda: from_unity(UnityEnvironment("build"))  # noqa: E731
    with Collector(scene, policy, steps=6, n_envs=1) as collector:
        batch = collector.collect()["RealFakeBrain"]
    assert batch.observations.tolist() == [[1, 2, 3]] * 12
    assert batch.rewards.tolist() == [1] * 12
