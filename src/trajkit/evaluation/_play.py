"""Having a sampler play an evaluation's rounds."""

import contextlib
import dataclasses
import functools
import itertools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import cast

from trajkit import _live
from trajkit._engine.env_updates import copy_env
from trajkit._engine.local_lanes import is_in_use
from trajkit._engine.protocol import Capacity
from trajkit._engine.samples import Samples
from trajkit._util.arguments import check_count, check_seed
from trajkit._util.seeds import derived_seed, seed_sequence
from trajkit.envs._shared import is_game, is_vector_env
from trajkit.evaluation._deterministic import Evaluated
from trajkit.evaluation._job import PlayRounds, TaskWorker
from trajkit.evaluation._results import episodes_in
from trajkit.evaluation._rounds import Round, blocks, shares
from trajkit.evaluation._video import FrameWriter, check_video, rendering, video_writer
from trajkit.policies import PerAgentPolicy
from trajkit.policies._shared import Policy, batched, copy_policy, variables_kept
from trajkit.sampler import (
    CentralSampler,
    LocalSampler,
    MultiprocessingSampler,
    Sampler,
    VecSampler,
    VecWorker,
    Worker,
    WorkerFactory,
)
from trajkit.sampler._shared import (
    GAME_OPTIONS,
    GamesError,
    TwinCheck,
    check_normalizers,
    fitting_envs,
    supervisor_of,
)

SamplerClass = Callable[..., Sampler[Samples]]

# With a progress bar, the work is dealt in about this many parts.
_N_WAVES = 20
_ENGINE_OPTIONS = frozenset({"on_device", "allow_missing_final"})


def play(
    policy: Policy,
    env: object,
    n_episodes: int,
    *,
    seed: int | None,
    n_envs: int,
    deterministic: bool,
    max_episode_length: int | None,
    n_workers: int = 1,
    sampler_class: SamplerClass | None = None,
    progress: bool = False,
    video: str | os.PathLike[str] | None = None,
    in_blocks: bool = False,
    sampler_options: Mapping[str, object] | None = None,
) -> Iterator[Samples]:
    """The episodes of `evaluate`, in parts, for `in_order`.

    With `in_blocks`, a worker's lanes wait for one another after each episode. The episodes then
    depend on the lanes in a worker, and not on the number of workers.
    """
    n_episodes = check_count("n_episodes", n_episodes)
    n_workers = check_count("n_workers", n_workers)
    n_envs = max(check_count("n_envs", n_envs), n_workers)
    envs = list(env) if isinstance(env, list | tuple) else [env]
    if not envs or any(each is None or isinstance(each, list | tuple) for each in envs):
        raise ValueError(f"Expected an env, or a flat list of at least one, but got {env!r}")
    check_normalizers(envs)
    envs = list(map(_undisturbing, envs))
    batched(policy)  # refuses what is not a policy, before any worker starts
    if video is not None:
        check_video(video)
    options = dict(sampler_options or {})
    if isinstance(sampler_class, functools.partial):
        options = {**sampler_class.keywords, **options}
        sampler_class = sampler_class.func
    if _is_kind(sampler_class, VecSampler):  # which is one worker here, with all the lanes
        sampler_class, n_workers = LocalSampler, 1
    game_args = {name: options.pop(name) for name in GAME_OPTIONS & options.keys()}
    entropy = cast(int, seed_sequence(check_seed(seed)).entropy)
    if is_central := _is_kind(sampler_class, CentralSampler):
        rounds = blocks(n_episodes, len(envs), n_envs)
    elif in_blocks or n_envs == n_workers:
        rounds = blocks(n_episodes, len(envs), n_envs // n_workers)
    else:
        rounds = shares(n_episodes, len(envs), n_envs, n_workers)

    with _progress_bar(n_episodes, progress) as show, variables_kept(policy):
        evaluation = _Evaluation(
            policy, deterministic, entropy, max_episode_length, game_args, show
        )
        if video is not None:  # its round is played in this process, where the file is
            here = {name: options[name] for name in _ENGINE_OPTIONS & options.keys()}
            with (
                variables_kept(policy),
                video_writer(video) as add_frame,
                evaluation.start(LocalSampler, 1, list(map(rendering, envs)), here) as sampler,
            ):
                [part] = evaluation.deal(sampler, [rounds.pop(0)], 1, add_frame)
            yield part
        chosen = sampler_class or (LocalSampler if n_workers == 1 else MultiprocessingSampler)
        if is_central:  # its processes are made for one env, and one number of lanes
            for task, own_env in enumerate(envs):
                if own := [each for each in rounds if each.task == task]:
                    lanes = len(own[0].lanes)
                    with evaluation.start_central(
                        chosen, n_workers, lanes, own_env, options
                    ) as one:
                        yield from evaluation.deal(one, own, len(own))
        elif rounds:
            with evaluation.start(chosen, min(n_workers, len(rounds)), envs, options) as sampler:
                yield from evaluation.deal(sampler, rounds, _N_WAVES if progress else 1)


@dataclasses.dataclass
class _Evaluation:
    """Starts samplers, deals rounds to them, and tells `show` how many episodes are done."""

    policy: Policy
    deterministic: bool
    entropy: int
    limit: int | None
    game_args: Mapping[str, object]
    show: Callable[[int], object]
    done: set[int] = dataclasses.field(default_factory=set)

    def start(
        self,
        sampler_class: SamplerClass,
        n_workers: int,
        envs: list[object],
        options: Mapping[str, object],
    ) -> Sampler[Samples]:
        """A sampler whose workers each have all the tasks."""
        factory = self._factory(n_workers, TaskWorker, self.game_args)
        return sampler_class(factory, self.policy, [envs] * n_workers, **options)

    def start_central(
        self,
        sampler_class: SamplerClass,
        n_workers: int,
        n_lanes: int,
        env: object,
        options: Mapping[str, object],
    ) -> Sampler[Samples]:
        """A CentralSampler for one task."""
        if self._plays_games or is_game(env):
            raise GamesError
        # Copied first, so that an error names the user's policy.
        agent = Evaluated(copy_policy(self.policy), self.deterministic)
        arguments = {"n_envs": -(-n_lanes // n_workers)}
        factory = self._factory(min(n_workers, n_lanes), VecWorker, arguments)
        return sampler_class(factory, agent, env, **options)

    def deal(
        self,
        sampler: Sampler[Samples],
        rounds: Sequence[Round],
        n_waves: int,
        add_frame: FrameWriter | None = None,
    ) -> Iterator[Samples]:
        """Have the workers play the rounds in turn."""
        supervisor = supervisor_of(sampler)
        n_workers = len(supervisor.slots)
        left = {worker: rounds[worker::n_workers] for worker in range(n_workers)}
        job = PlayRounds(self.entropy, -(-len(left[0]) // n_waves), self.deterministic, add_frame)
        if isinstance(sampler, CentralSampler):
            job = job._replace(n_processes=supervisor.slots[0].env_incarnations.total)
        # In several tasks, different episodes are no sign of randomness.
        twins = TwinCheck() if len({each.task for each in rounds}) > 1 else None
        while left:
            if isinstance(sampler, LocalSampler):
                job = job._replace(on_progress=self._counter())
            replies = supervisor.run({at: job._replace(rounds=own).run for at, own in left.items()})
            parts = {worker: cast(Samples, replies[worker].samples) for worker in left}
            if twins is None:
                capacities = [cast(Capacity, replies[worker].capacity) for worker in left]
                twins = TwinCheck(capacities, supervisor.placement.n_merged, are_joined=False)
            twins.look_at(parts)
            for part in parts.values():
                self.done |= episodes_in(part)
                self.show(len(self.done))
                yield part
            left = {
                worker: rest
                for worker, own in left.items()
                if (rest := [each for each in own if each.first not in self.done])
            }

    @property
    def _plays_games(self) -> bool:
        """Whether the arguments say so. Otherwise the first env does."""
        return bool(self.game_args) or isinstance(self.policy, PerAgentPolicy)

    def _factory(
        self, n_workers: int, worker_class: type[Worker[Samples]], arguments: Mapping[str, object]
    ) -> WorkerFactory[Samples]:
        factory = WorkerFactory(
            seed=derived_seed(self.entropy),
            max_episode_length=self.limit,
            n_workers=n_workers,
            worker_class=worker_class,
            worker_args=arguments,
        )
        return fitting_envs(factory, takes_any_kind=not self._plays_games)

    def _counter(self) -> Callable[[], object]:
        """Shows one more episode at each call."""
        counts = itertools.count(len(self.done) + 1)
        return lambda: self.show(next(counts))


def _undisturbing(env: object) -> object:
    """For a VectorEnv that a sampler is using, a constructor of copies. Any other env as it is."""
    if not (is_vector_env(env) and is_in_use(env)):
        return env
    if reason := _live.why_not_captured(env):
        raise ValueError(
            f"A sampler is using this vector env, and evaluate cannot copy it ({reason}). Give "
            "evaluate an env of its own, or close the sampler. To share this one, at the cost of "
            "the sampler's open episodes, give trajkit.sampler.ExistingEnvUpdate(env)."
        )
    return functools.partial(copy_env, env)


def _is_kind(sampler_class: object, kind: type) -> bool:
    return isinstance(sampler_class, type) and issubclass(sampler_class, kind)


@contextlib.contextmanager
def _progress_bar(total: int, is_shown: bool) -> Iterator[Callable[[int], object]]:
    """Gives a function that takes the count so far."""
    if not is_shown:  # even a disabled bar warns in a notebook that has no widgets
        yield lambda count: None
        return
    from tqdm.auto import tqdm

    with tqdm(total=total, unit="episode", leave=False) as bar:
        yield lambda count: bar.update(max(0, count - bar.n))
