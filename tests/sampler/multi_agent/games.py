"""Small PettingZoo games, and ways to play any game: in a sampler, or in a naive loop."""

import copy

import numpy as np
from gymnasium.spaces import Box, Discrete
from pettingzoo import AECEnv, ParallelEnv

from trajkit import StepType
from trajkit.sampler import LocalSampler, MultiAgentWorker, WorkerFactory

NAMES = ["ann", "bob", "cat"]


def factory(n_workers=1, limit=None, seed=0, **worker_args):
    return WorkerFactory(
        seed=seed,
        n_workers=n_workers,
        max_episode_length=limit,
        worker_class=MultiAgentWorker,
        worker_args=worker_args,
    )


def play(policy, env, n_games=1, **arguments):
    with LocalSampler(factory(**arguments), policy, env) as sampler:
        return sampler.obtain_exact_trajectories(n_games, None)


def classic(name):
    import pytest  # not at the top, since worker processes import this module

    pytest.importorskip("pygame")
    return pytest.importorskip(f"pettingzoo.classic.{name}.{name}")


def legal(observations):
    mask = observations["action_mask"]
    return (np.random.random(mask.shape) + mask).argmax(1)


def ones(observations):
    return np.ones(len(observations), int)


def dice(observations):
    return np.random.randint(3, size=len(observations))


class _Spaces:
    metadata = {}  # noqa: RUF012
    render_mode = None

    def __init__(self, names=NAMES):
        self.possible_agents = list(names)
        self._action_spaces = {name: Discrete(3) for name in names}
        self._buffer = np.zeros(2, np.float32)

    def observation_space(self, agent):
        return Box(0, np.inf, (2,), np.float32)

    def action_space(self, agent):
        return self._action_spaces[agent]

    def close(self):
        pass


class Scripted(_Spaces, ParallelEnv):
    """At tick t, everyone present is paid t, and observes `[t, its number]`.

    Each agent's script has a letter a tick: `a` it must act, `w` it waits, `T` it terminates, `O`
    it times out, `.` it is absent. Absent after being present, it has vanished without an ending.
    """

    def __init__(self, **scripts):
        super().__init__(scripts)
        self._scripts = scripts

    def reset(self, seed=None, options=None):
        self._tick = 0
        observations, *_, infos = self._results()
        return observations, infos

    def step(self, actions):
        assert set(actions) == set(self._with("a"))
        self._tick += 1
        return self._results()

    def state(self):
        return np.array([self._tick, -1.0])

    def _with(self, letters):
        return [name for name, script in self._scripts.items() if script[self._tick] in letters]

    def _results(self):
        tick, number = self._tick, self.possible_agents.index
        self.agents, present = self._with("aw"), self._with("awTO")
        return (
            {name: np.array([tick, number(name)], np.float32) for name in self._with("aTO")},
            dict.fromkeys(present, tick),
            {name: name in self._with("T") for name in present},
            {name: name in self._with("O") for name in present},
            {name: {"tick": tick} for name in present},
        )


class Tavern(_Spaces, AECEnv):
    """Agents move in a random order, and end, join and come back at random.

    Every move pays everyone. One observation array and one info dict an agent are reused. An info's
    `action_mask` forbids one action, and the game checks it if `strict`.
    """

    def __init__(self, script, strict=False):
        super().__init__()
        self._script, self._strict = script, strict

    def reset(self, seed=None, options=None):
        self._rng = np.random.default_rng(self._script)
        self._n_moves = 0
        self.agents, self.rewards, self._cumulative_rewards = [], {}, {}
        self.terminations, self.truncations, self.infos = {}, {}, {}
        self._join("ann")
        self._join("bob")
        self._choose()

    def observe(self, agent):
        self._buffer[:] = self._n_moves, NAMES.index(agent)
        return self._buffer

    def state(self):
        self._buffer[:] = self._n_moves, -1
        return self._buffer

    def step(self, action):
        mover, rng = self.agent_selection, self._rng
        if self.terminations[mover] or self.truncations[mover]:
            self._was_dead_step(action)
        else:
            assert not self._strict or self.infos[mover]["action_mask"][action]
            self._n_moves += 1
            self._cumulative_rewards[mover] = 0
            self.rewards = {name: int(action) + rng.integers(4) / 2 for name in self.agents}
            self._accumulate_rewards()
            for name in self.agents:
                self.terminations[name] |= bool(rng.random() < 0.1)
                self.truncations[name] |= bool(rng.random() < 0.1)
        absent = [name for name in NAMES if name not in self.agents]
        if absent and self._n_moves < 12 and (not self.agents or rng.random() < 0.5):
            self._join(absent[rng.integers(len(absent))])
        if self.agents:
            self._choose()

    def _join(self, name):
        self.agents.append(name)
        self.rewards[name] = self._cumulative_rewards[name] = 0
        self.terminations[name] = self.truncations[name] = False
        self.infos[name] = {}

    def _choose(self):
        self.agent_selection = self.agents[self._rng.integers(len(self.agents))]
        for info in self.infos.values():
            info.update(move=self._n_moves, action_mask=np.arange(3) != self._n_moves % 3)


class _Diary:
    """Each agent's episodes, as dicts of lists. `observations` and `infos` have T + 1 items."""

    def __init__(self, choose):
        self.episodes = {}
        self._open = {}
        self._choose = choose

    @property
    def playing(self):
        return list(self._open)

    def hear(self, name, observation, reward, terminated, truncated, info):
        """The agent's action, or None if it has ended."""
        has_ended = terminated or truncated
        if name in self._open:
            self._open[name]["rewards"].append(reward)
        elif has_ended:
            return None
        else:
            self._open[name] = {"observations": [], "infos": [], "actions": [], "rewards": []}
            self._open[name]["early"] = reward
            self.episodes.setdefault(name, []).append(self._open[name])
        episode = self._open[name]
        episode["observations"].append(copy.deepcopy(observation))
        episode["infos"].append(copy.deepcopy(info))
        if has_ended:
            self._open.pop(name)["ending"] = StepType.TERMINAL if terminated else StepType.TIMEOUT
            return None
        episode["actions"].append(self._choose(name, observation))
        return episode["actions"][-1]


def play_turns(game, choose):
    """One game by PettingZoo's own loop, with `choose(name, observation)`. Episodes by agent."""
    diary = _Diary(choose)
    game.reset()
    for name in game.agent_iter():
        game.step(diary.hear(name, *game.last()))
    return diary.episodes


def play_parallel(game, choose):
    """The same for a parallel game that shows every agent at every tick."""
    diary = _Diary(choose)
    observations, infos = game.reset()
    actions = {
        name: diary.hear(name, observations[name], 0, False, False, infos[name])
        for name in game.agents
    }
    while game.agents:
        results = game.step({name: actions[name] for name in game.agents})
        actions = {name: diary.hear(name, *[part[name] for part in results]) for name in results[0]}
    return diary.episodes


def play_with_waiting(game, choose):
    """The same for a parallel game whose agents wait, and may vanish without an ending."""
    diary, earned, actions = _Diary(choose), {}, {}
    observations, infos = game.reset()
    rewards, terminations, truncations, said = {}, {}, {}, {}
    while True:
        said.update(infos)
        for name, reward in rewards.items():
            earned[name] = earned.get(name, 0) + reward
        vanished = [name for name in diary.playing if name not in [*game.agents, *observations]]
        for name in [*observations, *vanished]:
            ending = terminations.get(name, False), truncations.get(name, name in vanished)
            seen = observations.get(name, np.zeros(2, np.float32))  # unknown, if it has vanished
            heard = seen, earned.pop(name, 0), *ending, said.pop(name, {})
            actions[name] = diary.hear(name, *heard)
        if not game.agents:
            return diary.episodes
        moves = {name: actions[name] for name in game.agents if name in observations}
        observations, rewards, terminations, truncations, infos = game.step(moves)
