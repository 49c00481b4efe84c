"""Collector."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, Generic, cast

from typing_extensions import Self

from trajkit._engine.samples import Samples, SamplesT
from trajkit._state import State, Stateful
from trajkit._util.arguments import check_count, check_seed, check_size
from trajkit._util.ranks import rank_and_size
from trajkit._util.seeds import RANK, derived_seed
from trajkit.envs._shared import is_game, is_vector_env, n_lanes_of
from trajkit.policies import PerAgentPolicy
from trajkit.policies._shared import Policy, batched, follow_schedules
from trajkit.sampler._base import Sampler, supervisor_of
from trajkit.sampler._central_sampler import CentralSampler
from trajkit.sampler._factory import WorkerFactory, fitting_envs
from trajkit.sampler._game_worker import GAME_OPTIONS, MultiAgentWorker
from trajkit.sampler._given_envs import check_policies_see_lanes, note_normalizers
from trajkit.sampler._local import LocalSampler, VecSampler
from trajkit.sampler._multiprocessing import MultiprocessingSampler
from trajkit.sampler._policy_sync import PolicySync
from trajkit.sampler._remote_envs.processes import GamesError
from trajkit.sampler._worker import FragmentWorker, VecWorker, Worker

_HERE = (LocalSampler, VecSampler, CentralSampler)  # whose copies of a policy are in this process


class Collector(Stateful, Generic[SamplesT]):
    """Collects batches of `steps` steps, each with the policy as it is then.

    Call `collect`, or iterate over it, which never stops. It is a thin layer over a sampler, and
    pickles and checkpoints as one does. A PettingZoo game gives a mapping from agent to batch.

    Args:
        env: An env, a VectorEnv, a game, a constructor of any of them, a Gymnasium id or an
            EnvUpdate. The entries of a list share the lanes equally, in order.
        policy: Any policy. Before each batch, the workers' copies get what has changed on it. In
            this process they share its torch parameters. What their acting writes stays with them.
        steps: The steps in a batch; fewer where a VectorEnv spends ticks on resets. For fragments
            of a game it counts moves, in each of which several agents may step.
        n_envs: The total number of lanes, over all workers. A VectorEnv's own number overrides it.
        n_workers: The number of workers. With more than one, each runs in its own process.
        whole_episodes: Give whole episodes, with at least `steps` steps in all. By default each
            lane takes `steps / n_envs` ticks, and its episode goes on in the next batch.
        seed: Seeds every random generator in the workers. With None, each run differs.
        rank: Is mixed into the seed, unless it is 0, so that the processes of a data-parallel job
            collect different data. By default it is torch.distributed's, or else `RANK` in the
            environment, and no other rank of a job may load the Collector.
        max_episode_length: Episodes time out at this or the env's own limit.
        sampler_class: By default VecSampler for one worker, CentralSampler for more with a policy
            on a GPU, and otherwise MultiprocessingSampler.
        **sampler_options: For the sampler, such as `timeout`. `on_device` defaults to True if the
            sampler has it. `teams`, `mask_from_info` and `record_state` go to MultiAgentWorker.
    """

    _STORED = ("_steps", "_n_envs", "_n_workers", "_whole_episodes", "_sampler", "_found_rank")
    _NOT_STORED = ("_updates",)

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
        rank: int | None = None,
        max_episode_length: int | None = None,
        sampler_class: Callable[..., Sampler[Samples]] | None = None,
        **sampler_options: object,
    ) -> None:
        self._steps = check_size("steps", steps)
        self._n_envs = check_count("n_envs", n_envs)
        self._n_workers = check_count("n_workers", n_workers)
        self._whole_episodes = whole_episodes
        self._found_rank = rank_and_size()[0] if rank is None else None
        rank = self._found_rank if rank is None else check_count("rank", rank, 0)
        if rank and seed is not None:
            seed = derived_seed(check_seed(seed), 0, RANK, rank)
        if env is None:
            raise ValueError("Expected an env, a constructor or a Gymnasium id, but got None")
        device, first = batched(policy).device, _first_env(env)
        if is_vector_env(first):
            self._n_envs = n_lanes_of(first) * self._n_workers
        else:
            _check_multiple("n_envs", self._n_envs, "n_workers", self._n_workers)
            if not callable(first):  # a constructor may make a VectorEnv
                self._check_steps()
        envs = self._for_workers(env)
        note_normalizers(envs)

        args = {name: sampler_options.pop(name) for name in GAME_OPTIONS & sampler_options.keys()}
        plays_games = bool(args) or isinstance(policy, PerAgentPolicy) or is_game(first)
        worker_class: type[Worker[Samples]] = VecWorker if whole_episodes else FragmentWorker
        args["n_envs"] = max(1, self._n_envs // self._n_workers)
        if not whole_episodes:
            args["timesteps_per_call"] = max(1, self._steps // self._n_envs)
        factory = WorkerFactory(
            seed=seed,
            max_episode_length=max_episode_length,
            n_workers=n_workers,
            worker_class=MultiAgentWorker if plays_games else worker_class,
            worker_args=args,
        )
        # Only the workers call a constructor: some simulators cannot be made twice, or here.
        factory = fitting_envs(factory, not plays_games, None if whole_episodes else self._steps)

        def start(chosen: Callable[..., Sampler[Samples]]) -> Sampler[SamplesT]:
            options = _with_on_device(chosen, sampler_options)
            made = getattr(chosen, "func", chosen)
            self._updates = PolicySync(policy, isinstance(made, type) and issubclass(made, _HERE))
            if self._updates.is_here:  # otherwise the sampler gets the policy itself, and checks it
                check_policies_see_lanes(policy, envs, is_here=made is not CentralSampler)
            first = self._updates.first_update()
            return cast(Sampler[SamplesT], chosen(factory, first, envs, **options))

        if sampler_class is not None or self._n_workers == 1:
            self._sampler = start(sampler_class or VecSampler)
        elif device is None or device.type == "cpu" or plays_games:
            self._sampler = start(MultiprocessingSampler)
        else:
            try:
                self._sampler = start(CentralSampler)
            except GamesError:
                self._sampler = start(MultiprocessingSampler)
        self._n_envs = supervisor_of(self._sampler).n_lanes
        try:
            self._check_steps()
        except ValueError:
            self.close()
            raise
        if self._updates.is_here == isinstance(self._sampler, _HERE):
            self._updates.confirm(supervisor_of(self._sampler))
        else:  # a function has made it
            self._updates = PolicySync(policy, is_here=True)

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
        envs = None if env_update is None else self._for_workers(env_update)
        update = self._updates.next_update(supervisor := supervisor_of(self._sampler))
        # Asking for one step gives one round of fragments, however many ticks go to resets.
        count = self._steps if self._whole_episodes else 1
        batch = self._sampler.obtain_samples(0, count, update, envs)
        self._updates.confirm(supervisor)
        follow_schedules(self._updates.policy, supervisor.total_steps)
        if not self._whole_episodes and (n_lanes := supervisor.n_lanes) != self._n_envs:
            raise ValueError(
                f"This Collector has {self._n_envs} lanes, but an env_update gave it {n_lanes}. "
                "Give a VectorEnv with as many as before, or make a new Collector."
            )
        return batch

    def call(self, name: str, /, *args: object, **kwargs: object) -> list[Any]:
        """Call a method of each lane's env, and give each lane's result. See `Sampler.call`."""
        return self._sampler.call(name, *args, **kwargs)

    def get_attr(self, name: str) -> list[Any]:
        """A copy of an attribute of each lane's env. See `Sampler.get_attr`."""
        return self._sampler.get_attr(name)

    def set_attr(self, name: str, values: object) -> None:
        """Set an attribute of each lane's env: to one value, or from a list with one for each.

        Episodes stay open. See `Sampler.set_attr`.
        """
        self._sampler.set_attr(name, values)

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

    def _to_state(self) -> State:
        return {**super()._to_state(), **self._updates.state()}

    def _from_state(self, state: State) -> None:
        super()._from_state(state)
        rank, size = rank_and_size()
        if size > 1 and self._found_rank not in (None, rank):
            raise ValueError(
                f"Rank {rank} cannot load the Collector of rank {self._found_rank}: both would "
                "collect the same data. Load a checkpoint that every rank saved, with the by-rank "
                "folder beside it, or make the Collector with rank=0."
            )
        is_here = isinstance(self._sampler, _HERE)
        self._updates = PolicySync(state["policy"], is_here, state["known"], state["version"])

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


def _first_env(env: object) -> object:
    return _first_env(env[0]) if isinstance(env, list | tuple) and env else env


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
