"""Playing rounds of evaluation episodes: the jobs, and the worker that does them."""

import collections
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, cast

import numpy as np

from trajkit._loop.assembly import Origin
from trajkit._loop.loop import Loop
from trajkit._util.global_generators import GlobalStreams
from trajkit._util.seeds import ENVS, EPISODE, GLOBALS, POLICY, derived_seed, seed_sequence
from trajkit.data import EnvSpec
from trajkit.data._shared import Info
from trajkit.envs._shared import SingleEnv
from trajkit.evaluation._deterministic import executing
from trajkit.evaluation._results import join_results, numbered
from trajkit.evaluation._rounds import Round, spread
from trajkit.evaluation._tasks import widest_spec
from trajkit.evaluation._video import FrameWriter
from trajkit.policies._shared import Policy, copy_policy
from trajkit.sampler import MultiAgentWorker, VecWorker, Worker
from trajkit.sampler._shared import HostedWorker, Report, Runner, Samples, runner_of, start_for_env


class Settings(NamedTuple):
    """What is the same for all of an evaluation's episodes.

    Attributes:
        entropy: Every seed comes from it. A factory's seed would change when a worker is replaced.
        deterministic: As for `evaluate`.
        game_args: For MultiAgentWorker.
        on_device: The sampler's option.
        allow_missing_final: The sampler's option.
    """

    entropy: int
    deterministic: bool
    game_args: Mapping[str, object]
    on_device: bool
    allow_missing_final: bool

    def seed_of(self, episode: int, purpose: int) -> int:
        return derived_seed(self.entropy, episode, EPISODE, purpose)


class PlayRounds(NamedTuple):
    """The job of an EpisodeWorker. The two functions are only for one in this process.

    Attributes:
        rounds: All that the worker has left to play.
        n_due: How many of them to play now. A VectorEnv plays all of its own at once.
        add_frame: Is called with the env at each step of the first lane's first episode.
        on_progress: Is called when a lane goes on to another episode of its round.
    """

    rounds: Sequence[Round]
    n_due: int
    add_frame: FrameWriter | None = None
    on_progress: Callable[[], object] | None = None

    def run(self, worker: HostedWorker, report: Report | None) -> Samples:
        return cast(EpisodeWorker, worker.worker).play(self)


class PlayCentrally(NamedTuple):
    """The job of playing a round, of one episode a lane, in CentralSampler's own worker."""

    round: Round
    settings: Settings

    def run(self, worker: HostedWorker, report: Report | None) -> Samples:
        assert worker.runner is not None
        if worker.runner.has_vector_env:
            raise ValueError(
                "Evaluation in CentralSampler needs single envs, but got a VectorEnv. Leave "
                "sampler_class out."
            )
        return _play(worker.runner, self.round, self.settings)


class _Lane(SingleEnv):
    """An env that seeds each of its episodes, and can add the frames of one to a video.

    Args:
        env: As the loop is to see it.
        given: The user's own, which for a game is another.
    """

    def __init__(self, env: object, given: object) -> None:
        super().__init__(env)
        self._given = given
        self._later_seeds: collections.deque[int] = collections.deque()
        self._has_begun = False
        self._on_progress: Callable[[], object] | None = None
        self._add_frame: FrameWriter | None = None

    def expect(self, later_seeds: Iterable[int], on_progress: Callable[[], object] | None) -> None:
        """Take the seeds of the episodes that follow the next."""
        self._later_seeds = collections.deque(later_seeds)
        self._has_begun, self._on_progress = False, on_progress

    def record_video(self, add_frame: FrameWriter) -> None:
        """Record the next episode. Call this before the lanes are batched."""
        self._add_frame, plain_step = add_frame, self.step

        def step(action: object) -> tuple[object, object, object, object, Info | None]:
            result = plain_step(action)
            if self._add_frame is not None:
                self._add_frame(self._given)
            return result

        self.step = step

    def reset(self) -> tuple[object, Info | None]:
        if self._has_begun:
            self._add_frame = None
            self.seed(self._later_seeds.popleft())
            if self._on_progress is not None:
                self._on_progress()
        self._has_begun = True
        result = super().reset()
        if self._add_frame is not None:
            self._add_frame(self._given)
        return result


class _Task(NamedTuple):
    """One env's lanes. There are none where it is a VectorEnv."""

    runner: Runner
    lanes: list[_Lane]


class EpisodeWorker(Worker[Samples]):
    """Plays the rounds that it is told to, each from its own seeds."""

    def __init__(
        self,
        *,
        settings: Settings,
        seed: int | None,
        max_episode_length: int | None,
        worker_number: int,
    ) -> None:
        super().__init__(
            seed=seed, max_episode_length=max_episode_length, worker_number=worker_number
        )
        self._settings = settings
        self._tasks: dict[int, _Task] = {}
        self._first_spec: EnvSpec | None = None
        self._copies: dict[int, Policy] = {}

    def update_agent(self, agent_update: Policy) -> None:
        self._policy = executing(agent_update, self._settings.deterministic)

    def update_env(self, env_update: Sequence[object]) -> None:
        self._envs = env_update

    def play(self, job: PlayRounds) -> Samples:
        results, finished = [], set()
        for due in job.rounds[: job.n_due]:
            if due.task in finished:
                continue
            runner, lanes = self._task_for(due, job.add_frame)
            if not lanes:
                if job.add_frame is not None:
                    raise ValueError(
                        "A video needs a single env, but got a VectorEnv. Give the env's id or a "
                        "constructor of one."
                    )
                finished.add(due.task)
                own = [each for each in job.rounds if each.task == due.task]
                episodes = sorted(k for each in own for lane in each.lanes for k in lane)
                due = spread(due.task, episodes, runner.n_lanes)
            for lane, numbers in zip(lanes, due.lanes):
                lane.expect([self._settings.seed_of(k, ENVS) for k in numbers[1:]], job.on_progress)
            seeds = seed_sequence(self._settings.entropy, due.first, EPISODE, GLOBALS)
            results.append(GlobalStreams(seeds).run(_play, runner, due, self._settings))
        return join_results(results)

    def shutdown(self) -> None:
        while self._tasks:
            self._tasks.popitem()[1].runner.close()

    def _task_for(self, due: Round, add_frame: FrameWriter | None) -> _Task:
        if due.task in self._tasks:
            return self._tasks[due.task]
        if len(due.lanes) > 1:  # such rounds come task by task, and would keep too many envs
            self.shutdown()
        start, env = functools.partial(self._new_task, due, add_frame), self._envs[due.task]
        task = start_for_env(start, env, self._policy, self._settings.game_args)
        self._tasks[due.task] = task
        if isinstance(spec := task.runner.spec, EnvSpec):
            # Spaces that cannot be joined are refused now, not after the last episode.
            self._first_spec = self._first_spec or spec
            widest_spec([self._first_spec, spec])
        return task

    def _new_task(self, due: Round, add_frame: FrameWriter | None, is_game: bool) -> _Task:
        settings = self._settings
        worker_class: Callable[..., Worker[Samples]] = MultiAgentWorker if is_game else VecWorker
        runner = runner_of(
            worker_class(
                seed=settings.entropy,
                max_episode_length=self._max_episode_length,
                worker_number=due.task,  # so that what it draws is the same in every worker
                n_envs=len(due.lanes),
                **settings.game_args,
            )
        )
        assert runner is not None
        runner.origin = Origin(self._worker_number)
        runner.options = runner.options._replace(
            on_device=settings.on_device, allow_missing_final=settings.allow_missing_final
        )
        lanes: list[_Lane] = []
        adapt = runner.lanes.adapt

        def add_lane(env: object) -> _Lane:
            lanes.append(_Lane(adapt(env).env if is_game else env, env))
            if add_frame is not None and len(lanes) == 1:
                lanes[0].record_video(add_frame)
            return lanes[-1]

        runner.lanes.adapt = add_lane
        # A constructor may draw, too.
        streams = GlobalStreams(seed_sequence(settings.entropy, due.task, ENVS))
        try:
            streams.run(runner.update_env, self._envs[due.task])
            runner.update_agent(self._policy_for(runner.n_lanes))
        except BaseException:
            runner.close()
            raise
        return _Task(runner, lanes)

    def _policy_for(self, n_lanes: int) -> Policy:
        """Tasks may have different numbers of lanes, and a policy need not cope with a change."""
        if len(self._envs) == 1:
            return self._policy
        if n_lanes not in self._copies:
            self._copies[n_lanes] = copy_policy(self._policy)
        return self._copies[n_lanes]


def _play(runner: Runner, due: Round, settings: Settings) -> Samples:
    """The round's episodes, with their numbers."""
    firsts = [lane[0] for lane in due.lanes if lane]
    if runner.has_vector_env:  # whose idle lanes step too
        firsts += firsts[:1] * (runner.n_lanes - len(firsts))
    runner.seed_envs([settings.seed_of(episode, ENVS) for episode in firsts])
    runner.seed_policy(settings.seed_of(due.first, POLICY))
    if isinstance(runner.loop, Loop) and runner.policy.current is not None:
        runner.loop.set_policy(runner.policy.current)  # so that idle lanes are reset too
    quotas = np.zeros(runner.n_lanes, np.int64)
    quotas[: len(due.lanes)] = list(map(len, due.lanes))
    return numbered(runner.episodes(quotas), due, runner.n_lanes)
