"""Having a sampler play an evaluation's rounds."""

import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import cast

from trajkit._util.arguments import check_count, check_seed
from trajkit._util.seeds import derived_seed, seed_sequence
from trajkit.evaluation._deterministic import Evaluated
from trajkit.evaluation._results import episodes_in
from trajkit.evaluation._rounds import Round, blocks, shares
from trajkit.evaluation._video import check_video, rendering, video_writer
from trajkit.evaluation._worker import EpisodeWorker, PlayCentrally, PlayRounds, Settings
from trajkit.policies._shared import Policy, batched, copy_policy
from trajkit.sampler import (
    CentralSampler,
    LocalSampler,
    MultiprocessingSampler,
    Sampler,
    VecSampler,
    VecWorker,
    WorkerFactory,
)
from trajkit.sampler._shared import GAME_OPTIONS, Samples, run_jobs, start_for_env

SamplerClass = Callable[..., Sampler[Samples]]

# With a progress bar, the work is dealt in about this many parts.
_N_WAVES = 20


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
    batched(policy)  # refuses what is not a policy, before any worker starts
    if video is not None:
        check_video(video)
    options = dict(sampler_options or {})
    if isinstance(sampler_class, functools.partial):
        options = {**sampler_class.keywords, **options}
        sampler_class = sampler_class.func
    if _is_kind(sampler_class, VecSampler):  # which is one worker here, with all the lanes
        sampler_class, n_workers = LocalSampler, 1
    settings = Settings(
        cast(int, seed_sequence(check_seed(seed)).entropy),
        deterministic,
        {name: options.pop(name) for name in GAME_OPTIONS & options.keys()},
        bool(options.get("on_device")),
        bool(options.get("allow_missing_final")),
    )
    if is_central := _is_kind(sampler_class, CentralSampler):
        rounds = blocks(n_episodes, len(envs), n_envs)
    elif in_blocks or n_envs == n_workers:
        rounds = blocks(n_episodes, len(envs), n_envs // n_workers)
    else:
        rounds = shares(n_episodes, len(envs), n_envs, n_workers)

    with _progress_bar(n_episodes, progress) as show:
        dealer = _RoundDealer(policy, envs, settings, max_episode_length, show)
        if video is not None:
            yield dealer.record_video(rounds.pop(0), video)
        if not rounds:
            return
        chosen = sampler_class or (LocalSampler if n_workers == 1 else MultiprocessingSampler)
        if is_central:
            yield from dealer.play_centrally(rounds, chosen, n_workers, options)
        else:
            n_waves = _N_WAVES if progress else 1
            yield from dealer.play(rounds, chosen, min(n_workers, len(rounds)), options, n_waves)


class _RoundDealer:
    """Starts samplers, deals rounds to them, and tells `show` how many episodes are done."""

    def __init__(
        self,
        policy: Policy,
        envs: Sequence[object],
        settings: Settings,
        limit: int | None,
        show: Callable[[int], object],
    ) -> None:
        self._policy, self._envs, self._settings, self._limit = policy, envs, settings, limit
        self._show = show
        self._done: set[int] = set()

    def record_video(self, first: Round, path: str | os.PathLike[str]) -> Samples:
        """Play it in this process, where the file is."""
        envs = list(map(rendering, self._envs))
        with (
            video_writer(path) as add_frame,
            LocalSampler(self._factory(1), self._policy, [envs]) as local,
        ):
            return self._counted(run_jobs(local, {0: PlayRounds([first], 1, add_frame)})[0])

    def play(
        self,
        rounds: Sequence[Round],
        sampler_class: SamplerClass,
        n_workers: int,
        options: Mapping[str, object],
        n_waves: int,
    ) -> Iterator[Samples]:
        left = {worker: rounds[worker::n_workers] for worker in range(n_workers)}
        n_due = -(-len(left[0]) // n_waves)
        envs = [self._envs] * n_workers
        try:
            sampler = sampler_class(self._factory(n_workers), self._policy, envs, **options)
        except TypeError as error:
            if EpisodeWorker.__name__ not in str(error):  # those two samplers refuse it by name
                raise
            raise TypeError(
                "To evaluate with VecSampler or CentralSampler, give the class itself as "
                f"sampler_class, and its options as keywords, but got {sampler_class!r:.200}"
            ) from None
        with sampler:
            while left:
                on_progress = self._counter() if isinstance(sampler, LocalSampler) else None
                jobs = {at: PlayRounds(own, n_due, None, on_progress) for at, own in left.items()}
                yield from map(self._counted, run_jobs(sampler, jobs))
                left = {
                    worker: rest
                    for worker, own in left.items()
                    if (rest := [each for each in own if each.first not in self._done])
                }

    def play_centrally(
        self,
        rounds: Sequence[Round],
        sampler_class: SamplerClass,
        n_workers: int,
        options: Mapping[str, object],
    ) -> Iterator[Samples]:
        """CentralSampler takes only the built-in workers, so each env has a sampler of its own."""
        # Copied first, so that an error names the user's policy.
        agent = Evaluated(copy_policy(self._policy), self._settings.deterministic)
        for task, env in enumerate(self._envs):
            if not (own := [each for each in rounds if each.task == task]):
                continue
            n_lanes = len(own[0].lanes)
            factory = WorkerFactory(
                seed=derived_seed(self._settings.entropy),
                max_episode_length=self._limit,
                n_workers=min(n_workers, n_lanes),
                worker_class=VecWorker,
                worker_args={"n_envs": -(-n_lanes // n_workers)},
            )
            make = functools.partial(sampler_class, factory, agent, env, **options)
            start = functools.partial(_unless_game, make)
            with start_for_env(start, env, self._policy, self._settings.game_args) as sampler:
                for each in own:
                    job = PlayCentrally(each, self._settings)
                    yield self._counted(run_jobs(sampler, {0: job})[0])

    def _factory(self, n_workers: int) -> WorkerFactory[Samples]:
        return WorkerFactory(
            seed=0,
            max_episode_length=self._limit,
            n_workers=n_workers,
            worker_class=EpisodeWorker,
            worker_args={"settings": self._settings},
        )

    def _counter(self) -> Callable[[], object]:
        """Shows one more episode at each call."""
        counts = itertools.count(len(self._done) + 1)
        return lambda: self._show(next(counts))

    def _counted(self, samples: Samples) -> Samples:
        self._done |= episodes_in(samples)
        self._show(len(self._done))
        return samples


def _unless_game(start: Callable[[], Sampler[Samples]], is_game: bool) -> Sampler[Samples]:
    if is_game:
        raise ValueError("CentralSampler cannot play games. Leave sampler_class out.")
    return start()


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
