"""Replay buffers in which priorities, n-step returns, frame stacks and nested observations combine.

One store keeps the steps and their observations (`_store`, `_pool`, `_links`), in memory, on a
device or in files. The buffers only choose which steps to read.
"""

from trajkit.replay._buffer import ReplayBuffer
from trajkit.replay._hindsight import Hindsight
from trajkit.replay._prioritized import PrioritizedReplayBuffer
from trajkit.replay._samples import ReplaySample, SequenceSample

__all__ = ["Hindsight", "PrioritizedReplayBuffer", "ReplayBuffer", "ReplaySample", "SequenceSample"]
