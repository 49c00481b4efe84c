"""Replay buffers. Priorities, n-step returns, frame stacks and hindsight work in any combination.

Each observation is stored once: in memory, on a torch device or in memory-mapped files.
"""

from trajkit._state import publish
from trajkit.replay._buffer import ReplayBuffer
from trajkit.replay._hindsight import Hindsight
from trajkit.replay._prioritized import PrioritizedReplayBuffer
from trajkit.replay._samples import ReplaySample, SequenceSample

__all__ = ["Hindsight", "PrioritizedReplayBuffer", "ReplayBuffer", "ReplaySample", "SequenceSample"]

publish(__name__)
