"""Hypothesis strategies for spaces, specs, infos and batches.

Each shrinks toward the plainest case: one terminal step of Discrete spaces, with a reward of 0 and
no infos. Structure and rewards are drawn by Hypothesis. Observations and actions come from one
drawn seed, so that they differ from row to row in even the smallest failing example.
"""

from collections import OrderedDict
from collections.abc import Sequence
from functools import cache
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces as gymnasium_spaces

from trajkit._util.arguments import check_count
from trajkit._util.extras import require
from trajkit.data import EnvSpec, TimeStepBatch, TrajectoryBatch
from trajkit.data._shared import InfoColumns, Space, stack_infos
from trajkit.testing._builders import Ending, make_env_spec, make_trajectory_batch

if TYPE_CHECKING:
    from hypothesis import strategies as st
else:
    st = require("hypothesis.strategies", "testing")

__all__ = ["env_specs", "infos", "spaces", "time_step_batches", "trajectory_batches"]

_SHAPES = [(1,), (3,), (), (2, 3)]
_FLOATS: list[type[np.floating]] = [np.float32, np.float64]
_KEYS = st.sampled_from(["a", "b", "c"])
_REWARDS = st.floats(-100, 100, width=32, allow_subnormal=False)
# Each takes two choices, of kind and of variant. Hypothesis prefers whichever takes fewest.
_LEAF_SPACES = st.one_of(
    st.sampled_from(list(product(range(2, 7), [0, 1, -2]))).map(
        lambda pair: gymnasium_spaces.Discrete(pair[0], start=pair[1])
    ),
    st.sampled_from(list(product([1, -np.inf], [3, np.inf], _SHAPES, _FLOATS))).map(
        lambda arguments: gymnasium_spaces.Box(*arguments)
    ),
    st.sampled_from(_SHAPES).map(lambda shape: gymnasium_spaces.Box(0, 255, shape, np.uint8)),
    st.sampled_from([[2], [3, 2], [2, 4, 3]]).map(gymnasium_spaces.MultiDiscrete),
    st.integers(1, 3).map(gymnasium_spaces.MultiBinary),
)
_INFO_VALUES = (
    st.integers(-9, 9),
    st.integers(-9, 9) | _REWARDS,
    st.booleans(),
    st.text("ab", max_size=4),
    st.lists(_REWARDS, min_size=2, max_size=2).map(np.array),
    st.dictionaries(_KEYS, st.integers(-9, 9), min_size=1, max_size=2),
)


@cache
def spaces(max_depth: int = 2) -> st.SearchStrategy[gymnasium_spaces.Space]:
    """Gymnasium's Discrete, Box, MultiDiscrete and MultiBinary, alone or in Dicts and Tuples.

    Args:
        max_depth: The most levels of Dict and Tuple; 0 for none.
    """
    if not check_count("max_depth", max_depth, 0):
        return _LEAF_SPACES
    children = spaces(max_depth - 1)
    pairs = st.lists(st.tuples(_KEYS, children), min_size=1, max_size=2, unique_by=lambda p: p[0])
    return st.one_of(
        _LEAF_SPACES,
        pairs.map(lambda items: gymnasium_spaces.Dict(OrderedDict(items))),
        st.lists(children, min_size=1, max_size=2).map(gymnasium_spaces.Tuple),
    )


def env_specs(
    observation_space: Space | st.SearchStrategy[Space] | None = None,
    action_space: Space | st.SearchStrategy[Space] | None = None,
    max_episode_length: int | st.SearchStrategy[int | None] | None = None,
) -> st.SearchStrategy[EnvSpec]:
    """Specs of akro spaces. Each argument is a value or a strategy; any space by default."""
    return st.builds(
        make_env_spec,
        _strategy(spaces() if observation_space is None else observation_space),
        _strategy(spaces(1) if action_space is None else action_space),
        _strategy(max_episode_length),
    )


@st.composite
def infos(draw: st.DrawFn, n_rows: int) -> InfoColumns:
    """Info columns with `n_rows` rows: numbers, flags, text, arrays and dicts, some with masks."""
    rows: list[dict[str, object]] = [{} for _ in range(n_rows)]
    for key in draw(st.lists(_KEYS, max_size=2, unique=True)):
        values = draw(st.sampled_from(_INFO_VALUES))
        is_sparse = draw(st.booleans())
        for row in rows:
            if not (is_sparse and draw(st.booleans())):
                row[key] = draw(values)
    return stack_infos(rows)


@st.composite
def trajectory_batches(
    draw: st.DrawFn,
    env_spec: EnvSpec | st.SearchStrategy[EnvSpec] | None = None,
    *,
    max_trajectories: int = 4,
    max_length: int = 6,
    endings: Sequence[Ending] = ("terminal", "timeout", "fragment"),
    rewards: st.SearchStrategy[float] = _REWARDS,
    with_infos: bool = True,
) -> TrajectoryBatch:
    """Valid batches, with or without provenance. Each trajectory is of a different episode.

    For fragments that continue one another, `chunk` a batch that has provenance.

    Args:
        env_spec: A spec or a strategy; by default `env_specs()`. Its limit is kept to.
        max_trajectories: The most trajectories.
        max_length: The most steps in each.
        endings: Those to choose from. With "fragment" among them, trajectories may also start in
            mid-episode, and the batch then has a history. Without it, all are whole episodes.
        rewards: A strategy for one step's reward.
        with_infos: Whether to draw env, agent and episode infos.
    """
    spec = draw(_strategy(env_specs() if env_spec is None else env_spec))
    limit = spec.max_episode_length or np.inf
    longest = int(min(check_count("max_length", max_length), limit))
    endings = [endings] if isinstance(endings, str) else list(endings)
    # One list of trajectories, so that shrinking can drop any of them whole.
    trajectories = st.tuples(
        st.lists(rewards, min_size=1, max_size=longest),
        st.sampled_from(endings),
        st.sampled_from([0, 0, 1, 5] if "fragment" in endings else [0]),
        st.integers(0, 2),
    )
    most = check_count("max_trajectories", max_trajectories)
    paid, ends, start_steps, lanes = zip(*draw(st.lists(trajectories, min_size=1, max_size=most)))
    lengths = list(map(len, paid))
    start_steps = tuple(int(min(step, limit - size)) for step, size in zip(start_steps, lengths))
    rows = {"env_infos": sum(lengths), "agent_infos": sum(lengths), "episode_infos": len(lengths)}
    drawn: dict[str, Any] = {
        name: draw(infos(count)) if with_infos else {} for name, count in rows.items()
    }
    return make_trajectory_batch(
        lengths,
        ends,
        spec,
        np.concatenate(paid, dtype=float),
        seed=draw(st.integers(0, 255)),
        start_steps=start_steps,
        lanes=lanes if draw(st.booleans()) else None,
        history=any(start_steps),
        **drawn,
    )


def time_step_batches(*args: Any, **options: Any) -> st.SearchStrategy[TimeStepBatch]:
    """The steps of `trajectory_batches(*args, **options)`."""
    return trajectory_batches(*args, **options).map(TimeStepBatch.from_trajectory_batch)


def _strategy(value: object) -> st.SearchStrategy[Any]:
    return value if isinstance(value, st.SearchStrategy) else st.just(value)
