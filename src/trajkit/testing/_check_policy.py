"""check_policy."""

import copy
import pickle
import random
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from trajkit._live import repickled
from trajkit._state import publish
from trajkit._util.arguments import check_count
from trajkit.data import TrajectoryBatch
from trajkit.data._shared import Columns, Rows, columns
from trajkit.policies._shared import (
    BatchedPolicy,
    HasSpaces,
    Policy,
    batched,
    copy_policy,
    space_of,
)
from trajkit.testing._builders import distinct_samples
from trajkit.testing._compare import first_difference
from trajkit.testing._misfits import misfits
from trajkit.testing._report import Caution, Failure, Report, seed_generators

_LANES = 5
_TICKS = 12
_BEFORE, _AFTER = range(_TICKS), range(_TICKS, 2 * _TICKS)
_TOLERANCE = 1e-5

_Tick = dict[str, Columns]  # "actions" and "infos"


def check_policy(policy: Policy, env_spec: HasSpaces | TrajectoryBatch, *, seed: int = 0) -> None:
    """Run copies of `policy` as a sampler would, and raise one AssertionError with all faults.

    It checks the shapes and dtypes of actions and infos, seeding and pickling, that lanes are
    independent and reset one by one, and those optional methods that the policy has. It sees
    a policy's state only through its actions and infos, and allows actions outside a Box's bounds.

    Args:
        policy: Any policy. It is left as it was.
        env_spec: An EnvSpec or an env, whose observations are then made up. Or a TrajectoryBatch,
            for a policy that needs real ones, such as action masks.
        seed: For the observations and the policy.
    """
    __tracebackhide__ = True
    batched(policy)  # refuses what is no policy
    checks = _PolicyChecks(policy, env_spec, check_count("seed", seed, 0))
    report = Report(getattr(policy, "__name__", type(policy).__name__))
    # The later checks compare runs, which means something only if a run can be repeated.
    if report.run(checks.actions) and report.run(checks.infos, checks.inputs, checks.seeding):
        report.run(checks.lanes, checks.reset, checks.final_info, checks.state)
        report.run(checks.parameters, checks.pickling, checks.tensors)
    report.conclude()


class _PolicyChecks:
    def __init__(self, policy: Policy, source: HasSpaces | TrajectoryBatch, seed: int) -> None:
        self._policy, self._seed = policy, seed
        spec = source.env_spec if isinstance(source, TrajectoryBatch) else source
        if not hasattr(spec, "action_space"):
            raise TypeError(
                f"Expected an EnvSpec, an env or a TrajectoryBatch, but got {source!r}. "
                "trajkit.envs.spec_of takes an id."
            )
        self._action_space = space_of(spec, "action_space")
        rng, count = np.random.default_rng(seed), 3 * _TICKS * _LANES
        if isinstance(source, TrajectoryBatch):
            pool = columns.take(source.observations, rng.integers(source.n_steps, size=count))
        else:
            pool = distinct_samples(space_of(spec, "observation_space"), count, rng)
        self._observations = pool
        self._rewards = rng.normal(size=(count, *np.shape(getattr(source, "rewards", [0]))[1:]))
        self._rows = np.arange(count).reshape(-1, _LANES)  # `[tick, lane]`, into those two

    def actions(self) -> None:
        caution = None
        for lanes in (_LANES, 1):
            for tick in self._play(self._start(lanes=lanes), self._rows[_BEFORE, :lanes]):
                _check_rows("actions", tick["actions"], lanes)
                for lane in range(lanes):
                    action = columns.take(tick["actions"], lane)
                    for kind, problem in misfits("action", self._action_space, action):
                        if kind == "precision":
                            caution = f"{problem}. It is recorded, and given to the env, as it is."
                        elif kind != "bounds":  # a Gaussian's samples are for the env to clip
                            raise Failure(f"with {lanes} lanes, {problem}")
        if caution:
            raise Caution(caution)

    def infos(self) -> None:
        for lanes in (_LANES, 1):
            for tick in self._play(self._start(lanes=lanes), self._rows[_BEFORE, :lanes]):
                _check_rows("infos", tick["infos"], lanes)

    def inputs(self) -> None:
        player = self._start()
        for rows in self._rows[_BEFORE]:
            given = columns.take(self._observations, rows)
            player.get_actions(given)
            if not columns.equal(given, columns.take(self._observations, rows)):
                raise Failure("it changes the observations that it is given. Copy them first.")

    def seeding(self) -> None:
        if found := _difference(self._run(), self._run()):
            raise Failure(
                f"two copies with one seed differ at {found}. Draw from the global generators of "
                "random, numpy or torch, or from one that seed(seed) sets."
            )
        player = self._start(lanes=1)
        at_first = _private_generators(player.policy)
        self._play(player, self._rows[_BEFORE, :1])
        used = at_first - _private_generators(player.policy)
        if used & _private_generators(self._start(offset=1, lanes=1).policy):
            raise Failure(
                "it draws from a generator of its own that seed(seed) does not set, so every "
                "worker would draw the same numbers. Reseed it there."
            )

    def lanes(self) -> None:
        rows = self._rows[_BEFORE]
        rows[:, 1] = self._rows[_AFTER, 1]
        others = np.arange(_LANES) != 1
        if found := _difference(self._play(self._start(), rows), self._run(), others):
            raise Failure(
                f"other observations in lane 1 changed the other lanes, at {found}. Look for a "
                "mean or a softmax over axis 0, or batch norm in training mode."
            )

    def reset(self) -> None:
        chosen = np.arange(_LANES) % 2 == 1

        def after(player: BatchedPolicy, past: np.ndarray, mask: np.ndarray | None) -> list[_Tick]:
            self._play(player, past)
            self._reseed(player)
            if mask is not None:
                player.reset(mask.copy())
            self._reseed(player)
            return self._play(player, self._rows[_AFTER])

        past, other_past = self._rows[_BEFORE], self._rows[2 * _TICKS : -1]
        ticks = after(self._start(), past, chosen)
        if found := _difference(ticks, after(self._start(), past, None), ~chosen):
            raise Failure(
                f"reset({chosen.tolist()}) changed the lanes that go on, at {found}. Clear only "
                "the rows where do_resets is True."
            )
        if found := _difference(ticks, after(self._start(offset=1), other_past, chosen), chosen):
            raise Failure(
                f"after reset({chosen.tolist()}), those lanes still depend on the episode before, "
                f"at {found}. Clear their state in reset, and move schedules in set_total_steps."
            )

    def final_info(self) -> None:
        player = self._start()
        if not player.abilities.has_final_info:
            return
        self._play(player, self._rows[_BEFORE])
        final = columns.take(self._observations, self._rows[-1])
        _check_rows("final_info", player.final_info(final, np.ones(_LANES, bool)), _LANES)
        if found := self._goes_on_differently(player):
            raise Failure(f"final_info must not advance any state, but it changed {found}")

    def state(self) -> None:
        player = self._start()
        if player.abilities.gets_state != player.abilities.sets_state:
            raise Failure("it must have both get_state and set_state, or neither")
        self._play(player, self._rows[_BEFORE])
        if (state := player.get_state()) is None:
            return
        state = columns.snapshot(state)
        _check_rows("get_state()", state, _LANES)
        successor = self._start()
        successor.set_state(state)
        if found := self._goes_on_differently(successor):
            raise Failure(
                f"a copy given set_state(get_state()) in mid-episode differs at {found}. The "
                "state must hold all that the policy remembers."
            )

    def parameters(self) -> None:
        player = batched(copy_policy(self._policy))
        if (values := copy.deepcopy(player.get_param_values())) is None:
            return
        if isinstance(values, list):
            raise Failure(
                "get_param_values returns a list, which a sampler takes as one update for each "
                "worker. Return a dict, a tuple or an array."
            )
        player.set_param_values(copy.deepcopy(values))
        if found := _difference(self._run(player.policy), self._run()):
            raise Failure(f"set_param_values(get_param_values()) changed {found}")
        halved = columns.map_leaves(_halve, values)
        player.set_param_values(copy.deepcopy(halved))
        got, wanted = (_arrays(part) for part in (player.get_param_values(), halved))
        if found := first_difference("parameters", got, wanted, _TOLERANCE):
            raise Failure(f"get_param_values does not give what set_param_values took: {found}")

    def pickling(self) -> None:
        restored = repickled(self._policy)
        if found := _difference(self._run(restored), self._run()):
            raise Failure(f"an unpickled policy differs at {found}")

    def tensors(self) -> None:
        player = self._start()
        if not player.abilities.takes_tensors or (torch := sys.modules.get("torch")) is None:
            return
        calls, device = player.for_tensors(), player.device or torch.device("cpu")
        played: list[_Tick] = []
        for rows in self._rows[_BEFORE]:
            given = columns.take((self._observations, self._rewards), rows)
            observations, rewards = columns.to_device(given, device)
            actions, infos = calls.get_actions(observations)
            calls.observe(columns.clone(actions), rewards)
            played.append(columns.fetch({"actions": actions, "infos": infos}))
            _check_rows("get_tensor_actions()", played[-1], _LANES)
        calls.check_actions()
        # A GPU draws other random numbers than the host does.
        if device.type == "cpu" and (found := _difference(played, self._run())):
            raise Caution(
                f"get_tensor_actions differs from get_actions at {found}. That is right only if "
                "they draw different random numbers."
            )

    def _start(
        self, policy: Policy | None = None, offset: int = 0, lanes: int = _LANES
    ) -> BatchedPolicy:
        """A copy, as a worker has it before its first action."""
        player = batched(copy_policy(self._policy if policy is None else policy))
        self._reseed(player, offset)
        player.set_total_steps(0)
        player.reset(np.ones(lanes, bool))
        return player

    def _reseed(self, player: BatchedPolicy, offset: int = 0) -> None:
        seed_generators(self._seed + offset)
        player.seed(self._seed + offset)

    def _run(self, policy: Policy | None = None) -> list[_Tick]:
        return self._play(self._start(policy), self._rows[_BEFORE])

    def _play(self, player: BatchedPolicy, ticks: Iterable[np.ndarray]) -> list[_Tick]:
        played: list[_Tick] = []
        for rows in ticks:
            actions, infos = player.get_actions(columns.take(self._observations, rows))
            player.observe(columns.snapshot(actions), self._rewards[rows])
            played.append({"actions": actions, "infos": infos})
        return played

    def _goes_on_differently(self, player: BatchedPolicy) -> str | None:
        """Where `player` differs from a copy that has played the first ticks and nothing else."""
        plain, runs = self._start(), []
        self._play(plain, self._rows[_BEFORE])
        for each in (player, plain):
            self._reseed(each)
            runs.append(self._play(each, self._rows[_AFTER]))
        return _difference(*runs)  # type: ignore[arg-type]


def _check_rows(name: str, values: Columns, lanes: int) -> None:
    for path, leaf in columns.leaves(values):
        if np.shape(leaf)[:1] != (lanes,):
            raise Failure(
                f"{columns.path_name(name, path)} must have a row for each lane, but with {lanes} "
                f"it has shape {np.shape(leaf)}"
            )


def _difference(got: list[_Tick], wanted: list[_Tick], lanes: Rows = slice(None)) -> str | None:
    for step, ticks in enumerate(zip(got, wanted)):
        for name in ("actions", "infos"):
            ours, theirs = (columns.take(tick[name], lanes) for tick in ticks)
            if found := first_difference(name, ours, theirs, _TOLERANCE):
                return f"step {step} ({found})"
    return None


def _private_generators(policy: Policy) -> set[bytes]:
    """The state of each generator that a copy of `policy` would take with it."""
    copied: dict[int, object] = {}
    copy_policy(policy, copied)
    states = set()
    torch = sys.modules.get("torch")
    for part in copied.values():
        if isinstance(part, np.random.Generator | np.random.RandomState | random.Random):
            states.add(pickle.dumps(part))
        elif torch and isinstance(part, torch.Generator):
            states.add(part.get_state().numpy().tobytes())
    return states


def _halve(leaf: Any) -> object:
    return leaf * 0.5 if _is_float(leaf) else leaf


def _arrays(values: object) -> object:
    """The parameters that `_halve` changes."""
    return columns.map_leaves(lambda leaf: columns.as_array(leaf) if _is_float(leaf) else 0, values)


def _is_float(leaf: object) -> bool:
    return "float" in str(getattr(leaf, "dtype", ""))


publish(__name__)
