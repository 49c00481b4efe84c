"""Collector."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Generic, cast

from typing_extensions import Self

from trajkit._util.arguments import check_count, check_size
from trajkit.envs._shared import is_vector_env, n_lanes_of
from trajkit.policies._shared import Policy, batched
from trajkit.sampler._batches import Samples, SamplesT
from trajkit.sampler._central import CentralSampler
from trajkit.sampler._env_kinds import GAME_OPTIONS, first_env, start_for_env
from trajkit.sampler._factory import WorkerFactory
from trajkit.sampler._local import LocalSampler, VecSampler
from trajkit.sampler._multi_agent import MultiAgentWorker
from trajkit.sampler._multiprocessing import MultiprocessingSampler
from trajkit.sampler._policy_updates import PolicyUpdates
from trajkit.sampler._sampler import Sampler
from trajkit.sampler._workers import FragmentWorker, VecWorker, Worker


class Collector(Generic[SamplesT]):
    """Collects batches of `steps` steps, each with the policy's current weights.

    Call `collect`, or iterate over it, which never stops. It is a thin layer over a sampler, and
    pickles and checkpoints as one does. A PettingZoo game gives a mapping from agent to batch.

    Args:
        env: An env, a VectorEnv, a game, a constructor of any of them, a Gymnasium id or an
            EnvUpdate. The entries of a list share the lanes equally, in order.
        policy: Any policy. The workers' copies get its `get_param_values()` before each batch. One
            without that method is copied anew whenever it has changed.
        steps: The steps in a batch; fewer where a VectorEnv spends ticks on resets. For fragments
            of a game it counts moves, in each of which several agents may step.
        n_envs: The total number of lanes, over all workers. A VectorEnv's own number overrides it.
        n_workers: The number of workers. With more than one, each runs in its own process.
        whole_episodes: Give whole episodes, with at least `steps` steps in all. By default each
            lane takes `steps / n_envs` ticks, and its episode goes on in the next batch.
        seed: Seeds every random generator in the workers. With None, each run differs.
        max_episode_length: Episodes time out at this or the env's own limit.
        sampler_class: By default VecSampler for one worker, CentralSampler for more with a policy
            on a GPU, and otherwise MultiprocessingSampler.
        **sampler_options: For the sampler, such as `timeout`. `on_device` defaults to True if the
            sampler has it. `teams`, `mask_from_info` and `record_state` go to MultiAgentWorker.
    """

    def __init__(
        self,
        env: object,
        policy: Policy,
        *,
        steps: int,
        n_envs: int = 8,
        n_workers: int = 1,
        whole_episodes: bool = False,
        seed: int | None = None,
        max_episode_length: int | None = None,
        sampler_class: Callable[..., Sampler[Samples]] | None = None,
        **sampler_options: object,
    ) -> None:
        self._steps = check_size("steps", steps)
        self._n_envs = check_count("n_envs", n_envs)
        self._n_workers = check_count("n_workers", n_workers)
        self._whole_episodes = whole_episodes
        if env is None:
            raise ValueError("Expected an env, a constructor or a Gymnasium id, but got None")
        device = batched(policy).device
        if is_vector_env(first_env(env)):
            self._n_envs = n_lanes_of(first_env(env)) * self._n_workers
        else:
            _check_multiple("n_envs", self._n_envs, "n_workers", self._n_workers)
            if not callable(first_env(env)):  # a constructor may make a VectorEnv
                self._check_steps()
        envs = self._for_workers(env)
        game_args = {
            name: sampler_options.pop(name) for name in GAME_OPTIONS & sampler_options.keys()
        }

        def start(is_game: bool) -> Sampler[Samples]:
            on_gpu = device is not None and device.type != "cpu" and not is_game
            chosen = sampler_class or _default_sampler(self._n_workers, on_gpu)
            factory = functools.partial(
                WorkerFactory, seed=seed, max_episode_length=max_episode_length, n_workers=n_workers
            )
            options = _with_on_device(chosen, sampler_options)
            return self._start(
                lambda worker_class, args: chosen(
                    factory(worker_class=worker_class, worker_args=args), policy, envs, **options
                ),
                game_args if is_game else None,
            )

        self._sampler = cast(Sampler[SamplesT], start_for_env(start, env, policy, game_args))
        is_here = isinstance(self.sampler, LocalSampler | VecSampler | CentralSampler)
        self._updates = PolicyUpdates(
            policy, has_open_episodes=not whole_episodes, shares_classes=is_here
        )

    @property
    def sampler(self) -> Sampler[SamplesT]:
        """The sampler underneath, which has `env_spec`."""
        return self._sampler

    @property
    def total_env_steps(self) -> int:
        """The steps in all batches so far, which logs plot against as `TotalEnvSteps`."""
        return self._sampler.total_env_steps

    @property
    def policy(self) -> Policy:
        """The policy that was given, not a worker's copy."""
        return self._updates.policy

    def collect(self, env_update: object = None) -> SamplesT:
        """Sample the next batch.

        Args:
            env_update: New envs, in any form that `env` takes. They are put in first, and the open
                episodes are dropped. None in a list leaves those lanes' envs as they are.
        """
        envs = self._for_workers(env_update)
        update = self._updates.next_update()
        if isinstance(update, list):  # a sampler would take it for one entry a worker
            update = [update] * self._n_workers
        # Asking for one step gives one round of fragments, however many ticks go to resets.
        count = self._steps if self._whole_episodes else 1
        batch = self._sampler.obtain_samples(0, count, update, envs)
        self._updates.confirm()
        if not self._whole_episodes and (n_lanes := _n_lanes_in(self._sampler)) != self._n_envs:
            raise ValueError(
                f"This Collector has {self._n_envs} lanes, but an env_update gave it {n_lanes}. "
                "Give a VectorEnv with as many as before, or make a new Collector."
            )
        return batch

    def close(self) -> None:
        """Stop the workers and close the envs that they made. Safe to call again."""
        self._sampler.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> SamplesT:
        return self.collect()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return (
            f"Collector(steps={self._steps}, n_envs={self._n_envs}, n_workers={self._n_workers}, "
            f"whole_episodes={self._whole_episodes}, sampler_class={type(self._sampler).__name__})"
        )

    def _start(
        self,
        make: Callable[[type[Worker[Samples]], Mapping[str, object]], Sampler[Samples]],
        game_args: Mapping[str, object] | None,
    ) -> Sampler[Samples]:
        """A sampler whose round of fragments is one batch."""
        worker_class: type[Worker[Samples]] = VecWorker if self._whole_episodes else FragmentWorker
        if game_args is not None:
            worker_class = MultiAgentWorker
        args = {"n_envs": max(1, self._n_envs // self._n_workers), **(game_args or {})}
        if not self._whole_episodes:
            args["timesteps_per_call"] = max(1, self._steps // self._n_envs)
        sampler = make(worker_class, args)
        # Only now is it certain how many lanes there are.
        self._n_envs = _n_lanes_in(sampler)
        if self._whole_episodes or args["timesteps_per_call"] == self._steps / self._n_envs:
            return sampler
        sampler.close()
        self._check_steps()
        return make(worker_class, {**args, "timesteps_per_call": self._steps // self._n_envs})

    def _check_steps(self) -> None:
        if not self._whole_episodes:
            _check_multiple("steps", self._steps, "n_envs", self._n_envs)

    def _for_workers(self, env: object) -> object:
        """A list as samplers take it: with an entry for each worker."""
        if not isinstance(env, list | tuple) or len(env) == self._n_workers:
            return env
        if not env or any(isinstance(each, list | tuple) or is_vector_env(each) for each in env):
            raise ValueError(
                f"Expected a list of single envs, or one with an entry for each of the "
                f"{self._n_workers} workers, but got {env!r:.200}"
            )
        _check_multiple("n_envs", self._n_envs, "len(env)", len(env))
        lanes = [each for each in env for _ in range(self._n_envs // len(env))]
        width = self._n_envs // self._n_workers
        return [lanes[start : start + width] for start in range(0, self._n_envs, width)]


def _n_lanes_in(sampler: Sampler[Samples]) -> int:
    return sum(slot.layout.n_lanes for slot in sampler._scheduler.slots)


def _default_sampler(n_workers: int, on_gpu: bool) -> Callable[..., Sampler[Samples]]:
    if n_workers == 1:
        return VecSampler
    return CentralSampler if on_gpu else MultiprocessingSampler


def _with_on_device(
    sampler_class: Callable[..., object], options: Mapping[str, object]
) -> dict[str, object]:
    if "on_device" in inspect.signature(sampler_class).parameters:
        chosen = sampler_class.keywords if isinstance(sampler_class, functools.partial) else {}
        return {"on_device": chosen.get("on_device", True), **options}
    return {name: value for name, value in options.items() if name != "on_device" or value}


def _check_multiple(name: str, value: int, divisor_name: str, divisor: int) -> None:
    if value % divisor:
        below = value - value % divisor
        nearest = " or ".join(f"{name}={size}" for size in (below, below + divisor) if size)
        raise ValueError(
            f"{name}={value} must be a multiple of {divisor_name}={divisor}. Use {nearest}."
        )
