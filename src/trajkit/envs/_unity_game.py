"""A Unity ML-Agents scene as a parallel PettingZoo game. Nothing of ML-Agents is imported."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import gymnasium
import numpy as np
from gymnasium import spaces

from trajkit._state import State, Stateful
from trajkit._util.arguments import check_count

_METHODS = ("behavior_specs", "reset", "step", "get_steps", "set_actions", "close")

_Infos: TypeAlias = dict[str, dict[str, object]]


def from_unity(
    env: object, *, max_agents: int = 1024, add_group_reward: bool = False
) -> "UnityGame":
    """An ML-Agents `BaseEnv`, such as a `UnityEnvironment`, as a game for MultiAgentWorker.

    Each behaviour is a team, with its own spec and batch. The scene never ends: its agents come
    and go, so sample it with `timesteps_per_call`. An `interrupted` episode ends with TIMEOUT.
    The infos have Unity's `agent_id`, `group_id` and `group_reward`. Every behaviour must be in
    `behavior_specs` from the start. For several scenes, give the sampler a list of constructors,
    each with its own `worker_id`.

    One sensor gives a Box, and several give a Tuple. With discrete actions the observation is
    `{"observation": ..., "action_mask": ...}`, whose mask has the branches concatenated, and 1 if
    an action is allowed. Actions are a Box from -1 to 1, Discrete, MultiDiscrete, or
    `{"continuous": ..., "discrete": ...}`.

    Args:
        env: It is reset here if it has no `behavior_specs` yet, and closed with the game.
        max_agents: The most agents of one behaviour at a time. A generous limit costs very little.
        add_group_reward: Add the group's reward to each agent's own.
    """
    if missing := [name for name in _METHODS if not hasattr(env, name)]:
        raise TypeError(f"Expected an ML-Agents BaseEnv, but {env!r} has no {missing[0]}")
    return UnityGame(env, check_count("max_agents", max_agents), add_group_reward)


class _Results(NamedTuple):
    """What a parallel game's `step` gives. Each is by agent."""

    observations: dict[str, object]
    rewards: dict[str, float]
    terminations: dict[str, bool]
    truncations: dict[str, bool]
    infos: _Infos


class UnityGame(Stateful):
    """What `from_unity` gives. Only the agents that are shown an observation are to act.

    Unity's ids have no bound, so each agent is assigned a name, "behaviour/0" and so on, for an
    episode. An id may end and decide anew in one of Unity's steps, which one parallel step cannot
    say. So where there are endings, the decisions are held for the next `step`, which takes no
    actions and leaves the scene as it is.

    Attributes:
        agents_by_behavior: The names that each behaviour's agents may have.
        has_held_decisions: Whether the next `step` is such a one.
    """

    _KIND = "unity game"
    _STORED = (
        *("_scene", "_add_group_reward", "has_held_decisions"),
        *("metadata", "agents_by_behavior", "possible_agents"),
    )
    _NOT_STORED = ("_behaviors",)
    goes_on_without_agents = True
    render_mode = None

    def __init__(self, env: Any, max_agents: int, add_group_reward: bool) -> None:
        if not env.behavior_specs:
            env.reset()
        if not env.behavior_specs:
            raise ValueError(
                "The scene has no behaviour after its reset. Step it until its agents have "
                "appeared, and then call from_unity."
            )
        self.metadata = {"name": "unity"}
        self._scene = env
        self._add_group_reward = add_group_reward
        self._behaviors = {
            name: _new_behavior(name, spec, max_agents) for name, spec in env.behavior_specs.items()
        }
        self.agents_by_behavior = {name: own.names for name, own in self._behaviors.items()}
        self.possible_agents = [name for own in self._behaviors.values() for name in own.names]
        self.has_held_decisions = False

    @property
    def unwrapped(self) -> "UnityGame":
        return self

    @property
    def agents(self) -> list[str]:
        return [name for own in self._behaviors.values() for name in own.playing.values()]

    def observation_space(self, agent: str) -> gymnasium.Space[object]:
        return self._behaviors[agent.rpartition("/")[0]].observation_space

    def action_space(self, agent: str) -> gymnasium.Space[object]:
        return self._behaviors[agent.rpartition("/")[0]].action_space

    def reset(
        self, seed: int | None = None, options: object = None
    ) -> tuple[dict[str, object], _Infos]:
        """Reset the scene. It takes no seed: give that to `UnityEnvironment`."""
        self._scene.reset()
        self._check_behaviors()
        for behavior in self._behaviors.values():
            behavior.clear()
        results = self._decisions()  # any endings are those of episodes before the reset
        return results.observations, results.infos

    def step(self, actions: Mapping[str, object]) -> _Results:
        if not self.has_held_decisions:
            for name, behavior in self._behaviors.items():
                if behavior.deciding:
                    self._scene.set_actions(name, behavior.action_tuple(actions))
            self._scene.step()
            self._check_behaviors()
            if (endings := self._endings()).observations:
                self.has_held_decisions = True
                return endings
        return self._decisions()

    def close(self) -> None:
        self._scene.close()

    def _to_state(self) -> State:
        behaviors = [own.state() for own in self._behaviors.values()]
        return {**super()._to_state(), "behaviors": behaviors}

    def _from_state(self, state: State) -> None:
        super()._from_state(state)
        self._behaviors = {own["name"]: _Behavior(**own) for own in state["behaviors"]}

    def _endings(self) -> _Results:
        results = _Results({}, {}, {}, {}, {})
        for behavior_name, behavior in self._behaviors.items():
            _, steps = self._scene.get_steps(behavior_name)
            for row, agent_id in enumerate(steps.agent_id.tolist()):
                if (name := behavior.release(agent_id)) is not None:  # else it never decided
                    self._report(results, name, steps, row, behavior.observation(steps, row))
                    flags = results.truncations if steps.interrupted[row] else results.terminations
                    flags[name] = True
        return results

    def _decisions(self) -> _Results:
        results, self.has_held_decisions = _Results({}, {}, {}, {}, {}), False
        for behavior_name, behavior in self._behaviors.items():
            steps, _ = self._scene.get_steps(behavior_name)
            behavior.deciding = behavior.names_for(steps.agent_id.tolist())
            for row, name in enumerate(behavior.deciding):
                observation = behavior.observation(steps, row, steps.action_mask)
                self._report(results, name, steps, row, observation)
        return results

    def _report(
        self, results: _Results, name: str, steps: Any, row: int, observation: object
    ) -> None:
        group_reward = float(steps.group_reward[row])
        results.observations[name] = observation
        results.rewards[name] = float(steps.reward[row])
        if self._add_group_reward:
            results.rewards[name] += group_reward
        results.terminations[name] = results.truncations[name] = False
        results.infos[name] = {
            "agent_id": int(steps.agent_id[row]),
            "group_id": int(steps.group_id[row]),
            "group_reward": group_reward,
        }

    def _check_behaviors(self) -> None:
        if new := [name for name in self._scene.behavior_specs if name not in self._behaviors]:
            raise ValueError(
                f"The behaviour {new[0]!r} appeared after from_unity was called, so it has no "
                "team. Step the scene until all its behaviours are in behavior_specs, and then "
                "call from_unity."
            )


@dataclasses.dataclass
class _Behavior:
    """One behaviour's spaces, and the names that are assigned to its agents. Its fields are stored.

    Attributes:
        action_spec: Unity's.
        names: All that there are.
        playing: The name of each agent with an episode under way, by its id.
        deciding: The agents that Unity wants actions for, in its order.
        released: The names that are free again, by the id that last had each.
    """

    name: str
    action_spec: Any
    observation_space: gymnasium.Space[Any]
    action_space: gymnasium.Space[Any]
    names: list[str]
    playing: dict[int, str] = dataclasses.field(default_factory=dict)
    deciding: list[str] = dataclasses.field(default_factory=list)
    released: dict[int, str] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        self._n_continuous, self._branches = _action_sizes(self.action_spec)

    def state(self) -> State:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def clear(self) -> None:
        self.playing, self.deciding, self.released = {}, [], {}

    def release(self, agent_id: int) -> str | None:
        """End an agent's episode, and return its name. None if it has no episode."""
        if agent_id not in self.playing:
            return None
        self.released[agent_id] = self.playing.pop(agent_id)
        return self.released[agent_id]

    def names_for(self, agent_ids: list[int]) -> list[str]:
        """An id that comes back has its old name, and so its lane, unless another has taken it."""
        for agent_id in agent_ids:
            if agent_id in self.released:
                self.playing[agent_id] = self.released.pop(agent_id)
        for agent_id in agent_ids:
            if agent_id not in self.playing:
                self.playing[agent_id] = self._free_name()
        return [self.playing[agent_id] for agent_id in agent_ids]

    def observation(
        self, steps: Any, row: int, masks: Sequence[np.ndarray] | None = None
    ) -> object:
        """One agent's. In Unity's `masks`, True forbids an action."""
        sensors = tuple(np.array(each[row], np.float32) for each in steps.obs)
        seen = sensors[0] if len(sensors) == 1 else sensors
        if not self._branches:
            return seen
        allowed = np.ones(sum(self._branches), np.int8)
        if masks is not None:
            allowed[np.concatenate([branch[row] for branch in masks]).astype(bool)] = 0
        return {"observation": seen, "action_mask": allowed}

    def action_tuple(self, actions: Mapping[str, Any]) -> object:
        """Unity's ActionTuple, for the agents that are deciding."""
        result = self.action_spec.empty_action(len(self.deciding))
        for row, name in enumerate(self.deciding):
            action = actions[name]
            if self._n_continuous:
                result.continuous[row] = action["continuous"] if self._branches else action
            if self._branches:
                result.discrete[row] = action["discrete"] if self._n_continuous else action
        return result

    def _free_name(self) -> str:
        if self.released:
            return self.released.pop(next(iter(self.released)))
        if len(self.playing) == len(self.names):
            raise ValueError(
                f"The behaviour {self.name!r} has more than {len(self.names)} agents at once. "
                "Give from_unity a larger max_agents."
            )
        return self.names[len(self.playing)]


def _new_behavior(name: str, spec: Any, max_agents: int) -> _Behavior:
    n_continuous, branches = _action_sizes(spec.action_spec)
    action_space = _action_space(name, n_continuous, branches)
    sensors = [
        spaces.Box(-np.inf, np.inf, tuple(each.shape), np.float32)
        for each in spec.observation_specs
    ]
    if not sensors:
        raise ValueError(f"The behaviour {name!r} has no observations")
    seen: gymnasium.Space[Any] = sensors[0] if len(sensors) == 1 else spaces.Tuple(sensors)
    if branches:
        mask = spaces.Box(0, 1, (sum(branches),), np.int8)
        seen = spaces.Dict({"observation": seen, "action_mask": mask})
    names = [f"{name}/{index}" for index in range(max_agents)]
    return _Behavior(name, spec.action_spec, seen, action_space, names)


def _action_sizes(action_spec: Any) -> tuple[int, list[int]]:
    """The number of continuous actions, and the size of each discrete branch."""
    return int(action_spec.continuous_size), [int(size) for size in action_spec.discrete_branches]


def _action_space(name: str, n_continuous: int, branches: list[int]) -> gymnasium.Space[Any]:
    parts: dict[str, gymnasium.Space[Any]] = {}
    if n_continuous:
        parts["continuous"] = spaces.Box(-1, 1, (n_continuous,), np.float32)
    if len(branches) == 1:
        parts["discrete"] = spaces.Discrete(branches[0])
    elif branches:
        parts["discrete"] = spaces.MultiDiscrete(branches)
    if not parts:
        raise ValueError(f"The behaviour {name!r} has no actions")
    return spaces.Dict(parts) if len(parts) == 2 else parts.popitem()[1]
