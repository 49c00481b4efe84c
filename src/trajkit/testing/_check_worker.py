"""check_worker."""

import functools

import gymnasium
import numpy as np

from trajkit._live import repickled
from trajkit._state import publish
from trajkit.data import StepType, TrajectoryBatch
from trajkit.data._shared import Columns, InfoColumns, columns
from trajkit.sampler import LocalSampler, WorkerFactory
from trajkit.testing._compare import differences, first_difference, place
from trajkit.testing._report import Failure, Report

_LIMIT = 4
_SAMPLES = 150


def check_worker(worker_class: type, worker_args: dict[str, object] | None = None) -> None:
    """Run a Worker class in a LocalSampler, and raise one AssertionError with all the faults found.

    The env and the policy are ones whose every step is known, and both reuse their buffers. It
    checks each column, the endings, policy resets, updates, seeding, pickling, and that a batch
    stays as it was. A worker that changes the data on purpose fails the check of that column.

    Args:
        worker_class: As for WorkerFactory.
        worker_args: As for WorkerFactory.
    """
    __tracebackhide__ = True
    if not isinstance(worker_class, type):
        raise TypeError(f"Expected a Worker class, but got {worker_class!r}")
    checks = _WorkerChecks(worker_class, worker_args)
    report = Report(worker_class.__name__)
    # The later checks read what happened from the columns.
    if all(map(report.run, (checks.sampling, checks.observations, checks.steps))):
        report.run(checks.endings, checks.policy_resets, checks.updates)
        report.run(checks.seeding, checks.buffers, checks.pickling)
    report.conclude()


class _Env(gymnasium.Env):
    """Observes (steps taken, steps until it terminates, a random label, its task)."""

    ignores_seed = True  # so that twins reach the check of seeding, which says what to mend

    def __init__(self, task: int = 0) -> None:
        self.observation_space = gymnasium.spaces.Box(0, np.inf, (4,), np.float64)
        self.action_space = gymnasium.spaces.Box(-np.inf, np.inf, (1,), np.float32)
        self._state = np.array([0.0, 0, 0, task])
        self._info: dict[str, object] = {}

    def reset(
        self, *, seed: int | None = None, options: object = None
    ) -> tuple[np.ndarray, dict[str, object]]:
        super().reset(seed=seed)
        self._state[:3] = 0, self.np_random.integers(1, _LIMIT + 3), self.np_random.random()
        return self._state, {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, object]]:
        self._state[0] += 1
        self._info["steps"] = self._state[0]
        reward = float(action[0] + self._state[2])
        return self._state, reward, bool(self._state[0] == self._state[1]), False, self._info


class _Policy:
    """Plays its parameter plus the steps taken, and counts its calls since each lane's reset."""

    def __init__(self, offset: float = 10.0) -> None:
        self._offset = offset
        self._calls = np.zeros(0, int)

    def reset(self, do_resets: np.ndarray | None = None) -> None:
        if do_resets is None or np.all(do_resets):
            self._calls = np.zeros(0, int)
        elif len(self._calls):
            self._calls[np.asarray(do_resets, bool)] = 0

    def get_actions(
        self, observations: np.ndarray | list[np.ndarray]
    ) -> tuple[np.ndarray, InfoColumns]:
        if len(self._calls) != len(observations):
            self._calls = np.zeros(len(observations), int)
        self._calls += 1
        actions = (np.asarray(observations)[:, :1] + self._offset).astype(np.float32)
        return actions, {"calls": self._calls}

    def get_action(self, observation: np.ndarray) -> tuple[np.ndarray, dict[str, object]]:
        return columns.take(self.get_actions([observation]), 0)

    def get_param_values(self) -> np.ndarray:
        return np.array([self._offset])

    def set_param_values(self, values: np.ndarray) -> None:
        self._offset = values[0]


class _WorkerChecks:
    def __init__(self, worker_class: type, worker_args: dict[str, object] | None) -> None:
        self._make_factory = functools.partial(
            WorkerFactory,
            max_episode_length=_LIMIT,
            n_workers=2,
            worker_class=worker_class,
            worker_args=worker_args,
        )
        self._factory = self._make_factory(seed=0)

    def sampling(self) -> None:
        self._batch = self._sample()

    def observations(self) -> None:
        batch, seen = self._batch, np.asarray(self._batch.observations)
        if seen.dtype != np.float64:
            raise Failure(f"the env gave float64, but they are {seen.dtype}")
        expected = seen[batch._starts].repeat(batch.lengths, 0)
        expected[:, 0] += np.arange(batch.n_steps) - batch._starts.repeat(batch.lengths)
        advice = "Record the one that the action was chosen on, and copy it: envs reuse buffers."
        self._expect("observations", seen, expected, advice)
        if np.any(expected[:, 0] >= np.minimum(expected[:, 1], _LIMIT)):
            raise Failure(
                "some come from an episode's end or after it. Record the one that the action was "
                f"chosen on, and stop at a termination or at max_episode_length ({_LIMIT})."
            )
        last = expected[batch._stops - 1] + [1, 0, 0, 0]
        advice = "Record what the last step returned, before any reset."
        self._expect("last_observations", batch.last_observations, last, advice)

    def steps(self) -> None:
        batch = self._batch
        taken, _, label, _ = np.asarray(batch.observations).T
        advice = "Record each unchanged, with the observation that it followed."
        self._expect("actions", np.asarray(batch.actions)[:, 0], taken + 10, advice)
        self._expect("rewards", batch.rewards, taken + 10 + label, advice)
        advice = "Keep a copy of each step's info: envs reuse their dicts."
        self._expect("env_infos['steps']", batch.env_infos.get("steps"), taken + 1, advice)

    def endings(self) -> None:
        taken, length, _, _ = np.asarray(self._batch.observations).T
        expected = np.select(
            [taken + 1 == length, taken + 1 == _LIMIT, taken == 0],
            [StepType.TERMINAL, StepType.TIMEOUT, StepType.FIRST],
            StepType.MID,
        )
        names = np.array([step_type.name for step_type in StepType])
        advice = "A limit gives TIMEOUT. TERMINAL wins over TIMEOUT, and both over FIRST."
        self._expect("step_types", names[self._batch.step_types], names[expected], advice)

    def policy_resets(self) -> None:
        self._expect(
            "agent_infos['calls']",
            self._batch.agent_infos.get("calls"),
            np.asarray(self._batch.observations)[:, 0] + 1,
            "The policy counts its calls since its lane was reset. Reset it as each episode "
            "starts, in that lane alone; call it once a step; and keep a copy of its info.",
        )

    def updates(self) -> None:
        with self._sampler() as sampler:
            sampler.obtain_samples(0, 1, None)
            for update, offset, name in (
                (np.array([20.0]), 20, "new parameters"),
                (None, 20, "None, which keeps the policy"),
                (_Policy(30), 30, "a new policy"),
            ):
                batch = sampler.obtain_samples(0, 20, update)
                if np.any(
                    np.asarray(batch.actions)[:, 0] != np.asarray(batch.observations)[:, 0] + offset
                ):
                    raise Failure(f"after update_agent with {name}, another policy acted")
            batch = sampler.obtain_samples(0, 20, None, _Env(task=1))
            if np.any(np.asarray(batch.observations)[:, 3] != 1):
                raise Failure("after update_env, steps still came from the old env")

    def seeding(self) -> None:
        if found := differences(self._sample(), self._batch):
            raise Failure(
                f"two runs with one seed differ, in {found[0]}. Seed the env from `seed`."
            )
        starts = [np.asarray(batch.observations) for batch in (self._batch, self._sample(seed=1))]
        ours, theirs = (rows[rows[:, 0] == 0, 2] for rows in starts)
        if len(set(ours)) < len(ours):
            raise Failure(
                "episodes repeat. Seed each worker's and each lane's env differently, and only at "
                "its first reset."
            )
        if set(ours) & set(theirs):
            raise Failure(
                "the seeds 0 and 1 share episodes. Use a SeedSequence, not seed + number."
            )

    def buffers(self) -> None:
        worker = self._factory(0)
        try:
            worker.update_agent(_Policy())
            worker.update_env(_Env())
            batch = worker.rollout()
            before = batch.replace(copy=True)
            for _ in range(10):
                worker.rollout()
        finally:
            worker.shutdown()
        if found := differences(batch, before):
            raise Failure(
                f"later rollouts changed a batch, in {found[0]}. Copy out of your buffers."
            )

    def pickling(self) -> None:
        """What crosses to another process: the class with its arguments, and the batches."""
        repickled(self._factory)(0).shutdown()
        repickled(self._batch)

    def _sampler(self, seed: int = 0) -> LocalSampler:
        return LocalSampler(self._make_factory(seed=seed), _Policy(), _Env())

    def _sample(self, seed: int = 0) -> TrajectoryBatch:
        with self._sampler(seed) as sampler:
            calls = [sampler.obtain_samples(itr, _SAMPLES // 3, None) for itr in range(3)]
        return TrajectoryBatch.concatenate(*calls)

    def _expect(self, name: str, got: Columns | None, expected: np.ndarray, advice: str) -> None:
        if got is None:
            raise Failure(f"{name} is missing. {advice}")
        if (shape := np.asarray(got).shape) != expected.shape:
            raise Failure(f"{name} must have shape {expected.shape}, but has {shape}")
        if first_difference(name, got, expected, 1e-6):
            pairs = (first_difference("", *rows, 1e-6) for rows in zip(got, expected))
            row, found = next(pair for pair in enumerate(pairs) if pair[1])
            field = "last_observations" if name == "last_observations" else "observations"
            raise Failure(f"{name} at {place(self._batch, field, row)}{found}. {advice}")


publish(__name__)
