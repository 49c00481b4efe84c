"""check_env."""

import contextlib
import copy
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import gymnasium
import numpy as np

from trajkit._live import deep_copy, repickled
from trajkit._state import publish
from trajkit._util.arguments import check_count
from trajkit.data._shared import KeyPath, columns, snapshot_info
from trajkit.envs._shared import (
    SingleEnv,
    WatchedEnv,
    close,
    construct,
    is_constructor,
    limits_of,
    refuse_unsupported,
)
from trajkit.policies import RandomPolicy
from trajkit.testing._check_autoreset import check_autoreset, flat, move_of
from trajkit.testing._compare import first_difference
from trajkit.testing._misfits import misfits
from trajkit.testing._report import Caution, Failure, Report, seed_generators

Env = TypeVar("Env")

_REPLAYED = 100  # steps in each of the runs that are compared


def check_env(env: object, *, steps: int = 1000, seed: int = 0) -> None:
    """Play random actions in `env`, and raise one AssertionError with all the faults found.

    It checks what `reset` and `step` return (shapes, dtypes, bounds, NaN), that the seed alone
    decides an episode, that copies and pickles behave alike and share nothing, and that it does
    not reset itself. What is allowed but often a mistake, such as a reused buffer, gives a warning.

    It compares runs on their first 100 steps, ignores action masks, and takes neither a vector env
    nor a game. A check that depends on one that failed is skipped.

    Args:
        env: A Gymnasium or old gym env, which is reset and stepped; a constructor; or an id.
        steps: How many steps to play. The endings of longer episodes are not checked.
        seed: For the env and the actions.
    """
    __tracebackhide__ = True
    env_report(env, steps, seed).conclude()


def env_report(source: object, steps: int, seed: int) -> Report:
    """The result of each of `check_env`'s checks."""
    steps, seed = check_count("steps", steps), check_count("seed", seed, 0)
    with contextlib.ExitStack() as opened:
        checks = _Checks(source, steps, seed, opened)
        unwrapped = getattr(checks.env, "unwrapped", checks.env)
        report = Report(source if isinstance(source, str) else type(unwrapped).__name__)
        if report.run(checks.reset_and_step):
            report.run(checks.observations, checks.rewards, checks.endings, checks.actions)
            report.run(checks.buffers, checks.seeding)
            if report.results[-1].status != "failed":  # or no two runs would agree
                report.run(checks.copying, checks.pickling)
            report.run(checks.autoreset)
    return report


class _Event(NamedTuple):
    """What one call of `reset` (step 0) or `step` gave."""

    episode: int
    step: int
    values: dict[str, Any]
    original: dict[str, object]  # the env's own objects, which it may have changed since

    def __str__(self) -> str:
        call = f"step {self.step - 1}" if self.step else "the reset"
        return f"{call} of episode {self.episode}"


class _Checks:
    def __init__(self, source: Any, steps: int, seed: int, opened: contextlib.ExitStack) -> None:
        self._source, self._steps, self._seed, self._opened = source, steps, seed, opened
        self._is_instance = not is_constructor(source)
        if self._is_instance and not hasattr(source, "step"):
            raise TypeError(f"Expected an env, a constructor or an id, but got {source!r}")
        self.env = source if self._is_instance else self._another()
        refuse_unsupported(self.env)
        if hasattr(self.env, "num_envs") or hasattr(self.env, "possible_agents"):
            raise TypeError(
                f"check_env takes one env with one agent, but got a {type(self.env).__name__}"
            )
        self._events: list[_Event] = []

    def reset_and_step(self) -> None:
        for name in ("observation_space", "action_space"):
            if not hasattr(getattr(self.env, name, None), "sample"):
                raise Failure(f"{name} must be a space, but is {getattr(self.env, name, None)!r}")
        self._events = list(_play(self.env, self._seed, self._steps))

    def observations(self) -> None:
        found: dict[str, str] = {}
        for event in self._events:
            observation = event.values["observation"]
            for kind, problem in misfits("observation", self.env.observation_space, observation):
                found.setdefault(kind, f"at {event}, {problem}")
        if found:
            raise Failure("; ".join(found.values()))

    def rewards(self) -> None:
        stepped = [event for event in self._events if event.step]
        for event in stepped:
            given = event.values["reward"]
            reward = np.asarray(given)
            if reward.dtype.kind not in "biuf" or reward.ndim > 1 or not np.isfinite(reward).all():
                raise Failure(f"at {event}, the reward must be a finite number, but is {given!r}")
            if reward.shape != (shape := np.shape(stepped[0].values["reward"])):
                raise Failure(
                    f"at {event}, the reward has shape {reward.shape}, not {shape} as before"
                )
        if shape == (1,):
            raise Caution("rewards have shape (1,), so a batch's will be [S, 1]. Return a float.")

    def endings(self) -> None:
        for event, flag in itertools.product(self._events, ("terminated", "truncated")):
            if event.step and not isinstance(event.values[flag], bool | np.bool_):
                raise Failure(f"at {event}, {flag} must be a bool, but is {event.values[flag]!r}")
        ends = [e for e in self._events if e.values.get("terminated") or e.values.get("truncated")]
        # Short episodes of one length are usual: bandits, and games of a few moves.
        same_length = len(ends) > 2 and len({end.step for end in ends}) == 1 and ends[0].step >= 10
        if same_length and all(end.values["terminated"] for end in ends):
            raise Caution(
                f"all {len(ends)} episodes terminated after exactly {ends[0].step} steps. If that "
                "is a time limit, report it as truncated, or learners will not bootstrap."
            )
        if not ends and limits_of(self.env)[0] is None:
            raise Caution(
                f"no episode ended in {self._steps} steps, and it declares no limit. If none "
                "ever ends, give samplers a max_episode_length."
            )

    def actions(self) -> None:
        for event in self._events:
            if event.step and not columns.equal(event.values["action"], event.original["action"]):
                raise Failure(f"the action given at {event} was changed in place. Copy it first.")

    def buffers(self) -> None:
        for event, name in itertools.product(self._events, ("observation", "info")):
            then, now = (_plain(part[name]) for part in (event.values, event.original))
            if not columns.equal(then, now):
                raise Caution(
                    f"the {name} from {event} changed afterwards. trajkit copies it in time, but "
                    "other code that keeps it will not. Return a new one from each call."
                )

    def seeding(self) -> None:
        # The first run is the env's first use, so what outlasts a reset shows too.
        first = self._events[: len(again := self._replay(self.env))]
        if difference := _difference(again, first):
            raise Failure(
                f"two runs from reset(seed={self._seed}) differ at {difference}. Either the seed "
                "is not used (call super().reset(seed=seed) and draw from self.np_random), or "
                "reset leaves some state from the episode before."
            )
        if difference := _difference(self._replay(self.env, global_seed=1), first):
            raise Failure(
                f"it draws from a global generator: with another state of those, runs from one "
                f"seed differ at {difference}. Draw from self.np_random."
            )
        starts = [snapshot_info(_reset(self.env, self._seed + n)[0]) for n in range(8)]
        later = [snapshot_info(_reset(self.env, None)[0]) for _ in range(32)]
        varied = sum(not columns.equal(start, starts[0]) for start in starts) > len(starts) / 2
        if varied and all(columns.equal(start, later[0]) for start in later):
            raise Failure(
                "every reset() without a seed starts the same episode, though seeds give "
                "different ones. Reseed only when a seed is given."
            )

    def copying(self) -> None:
        """Two lanes, made as a sampler makes them, and stepped by turns."""
        twin = self._another()
        if difference := _difference(self._replay(twin), self._events):
            raise Failure(f"a second env differs from the first, under one seed, at {difference}")
        count = min(self._steps, _REPLAYED)
        other = _play(self._another(), self._seed + 1, count)
        by_turns = [event for event, _ in zip(_play(twin, self._seed, count), other)]
        if difference := _difference(by_turns, self._events):
            raise Failure(
                f"stepping one env changes another, at {difference}. They share state, perhaps in "
                "a class attribute or a global."
            )

    def pickling(self) -> None:
        # Made from an id or a constructor, the env itself need never travel.
        problem = Failure if self._is_instance else Caution
        advice = "Give samplers its constructor or its id, not an instance."
        try:
            restored = self._own(repickled(self.env))
        except Exception as error:
            raise problem(f"it cannot be pickled ({error}). {advice}") from error
        if difference := _difference(self._replay(restored), self._events):
            raise problem(f"an unpickled env differs, under one seed, at {difference}. {advice}")

    def autoreset(self) -> None:
        names = "observation", "reward", "terminated", "truncated"
        moves = [
            move_of(flat(before.values["observation"]), *map(event.values.get, names))
            for before, event in itertools.pairwise(self._events)
            if event.step
        ]
        env = WatchedEnv(self.env)
        env.seed(self._seed)
        check_autoreset(env, RandomPolicy(copy.deepcopy(self.env.action_space), self._seed), moves)

    def _replay(self, env: object, global_seed: int = 0) -> list[_Event]:
        return list(_play(env, self._seed, min(self._steps, _REPLAYED), global_seed))

    def _another(self) -> Any:
        make = deep_copy if self._is_instance else construct
        return self._own(make(self._source))

    def _own(self, env: Env) -> Env:
        self._opened.callback(close, env)
        return env


def _play(env: Any, seed: int, steps: int, global_seed: int = 0) -> Iterator[_Event]:
    """Only the first reset is seeded, as in a sampler."""
    seed_generators(global_seed)
    policy = RandomPolicy(copy.deepcopy(env.action_space), seed)
    adapted, episode, step = WatchedEnv(env), 0, 0
    for _ in range(steps):
        if not step:
            given: dict[str, Any] = dict(
                zip(("observation", "info"), _reset(env, None if episode else seed))
            )
            yield _Event(episode, 0, snapshot_info(given), given)
        action = policy.get_action(None)[0]
        chosen = copy.deepcopy(action)
        given = {**_named(adapted.step(action)), "action": action}
        step += 1
        yield _Event(episode, step, {**snapshot_info(given), "action": chosen}, given)
        if np.any(given["terminated"]) or np.any(given["truncated"]):
            episode, step = episode + 1, 0


def _reset(env: gymnasium.Env, seed: int | None) -> tuple[object, object]:
    if not isinstance(env, gymnasium.Env):
        adapted = SingleEnv(env)
        if seed is not None:
            adapted.seed(seed)
        return adapted.reset()
    result = env.reset(seed=seed)
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
        raise Failure(f"reset must return (observation, info dict), but returned {result!r}")
    return result


def _named(result: object) -> dict[str, object]:
    names = "observation", "reward", "terminated", "truncated", "info"
    if not (isinstance(result, tuple) and len(result) == 5 and isinstance(result[-1], Mapping)):
        raise Failure(f"step must return ({', '.join(names)} dict), but returned {result!r}")
    return dict(zip(names, result))


def _plain(value: object) -> dict[KeyPath, object]:
    """The numbers, text and arrays in `value`. Copies of other objects need not be equal."""
    kinds = np.ndarray, np.generic, int, float, str
    return {
        path: leaf
        for path, leaf in columns.leaves(value)
        if isinstance(leaf, kinds) and getattr(leaf, "dtype", None) != np.dtype(object)
    }


def _difference(got: list[_Event], wanted: list[_Event]) -> str | None:
    """Where two runs first differ. Infos are left out, since they may hold timings."""
    for ours, theirs in zip(got, wanted):
        for name in ("observation", "reward", "terminated", "truncated"):
            if found := first_difference(name, ours.values.get(name), theirs.values.get(name)):
                return f"{theirs} ({found})"
    return None


publish(__name__)
