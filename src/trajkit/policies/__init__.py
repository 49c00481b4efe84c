"""Simple policies, and wrappers that compose with any policy.

A policy has `get_action(observation) -> (action, info)` or
`get_actions(observations) -> (actions, infos)`, or is a function from a batch of observations to
actions. It needs no base class. It may also have:

- `reset(do_resets=None)`: episodes start in these lanes (bool `[lanes]`). It is called for all
  lanes before a policy's first action. With one lane, it gets no argument.
- `get_param_values()` and `set_param_values(values)`.
- `observe(actions, rewards)`: called after each tick, with its `[lanes, ...]` actions and rewards.
- `set_total_steps(n)`: called before each sampler call with the steps so far, for schedules.
- `final_info(observations, mask)`: a dict of `[lanes, ...]` values, asked for when the
  trajectories in `mask` end or are cut. They go into `last_agent_infos`. It must not advance state.
- `get_state()` and `set_state(state)`: `[lanes, ...]`, carried over when the policy is replaced
  in mid-episode.
- `seed(seed)`: called with a new seed on each copy that a worker receives. Without it, the
  generators and spaces that the copy holds are reseeded.
- `frame_stack`: the number of observations that it looks at. Batches then carry the earlier ones
  in `history`.
- `get_tensor_actions(observations)`: `get_actions` for a sampler with `on_device=True`, with torch
  tensors in and out. `final_info` and `observe` then get tensors too. They are on the policy's
  `device`, if it has that attribute, and otherwise on the env's. A policy without this method is
  given arrays. So is a subclass that inherits it but overrides `get_actions`, `final_info`,
  `observe` or `reset`, and a policy on an Apple GPU.
- `check_actions()`: called at the end of such a sampler's call, to raise errors that could not be
  found earlier without waiting for the device.

Row i is always lane i, idle or not. A policy with only `get_action` is copied for each lane.
"""

from trajkit._state import publish
from trajkit.policies._custom import PolicyWrapper
from trajkit.policies._exploration import (
    EpsilonGreedy,
    GaussianNoise,
    LinearSchedule,
    OrnsteinUhlenbeckNoise,
)
from trajkit.policies._frames import FrameStack
from trajkit.policies._normalize import NormalizeObservations
from trajkit.policies._per_agent import PerAgentPolicy
from trajkit.policies._simple import FixedPolicy, RandomPolicy, ScriptedPolicy

__all__ = [
    "EpsilonGreedy",
    "FixedPolicy",
    "FrameStack",
    "GaussianNoise",
    "LinearSchedule",
    "NormalizeObservations",
    "OrnsteinUhlenbeckNoise",
    "PerAgentPolicy",
    "PolicyWrapper",
    "RandomPolicy",
    "ScriptedPolicy",
]

publish(__name__)
