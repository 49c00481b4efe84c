"""MetaEvaluator."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from trajkit._util.arguments import check_count, check_limit, check_seed
from trajkit._util.global_generators import GlobalStreams
from trajkit._util.seeds import EPISODE, seed_sequence
from trajkit.data import TrajectoryBatch
from trajkit.evaluation._tasks import join_tasks
from trajkit.performance import log_multitask_performance
from trajkit.policies._shared import variables_kept
from trajkit.sampler import DefaultWorker, LocalSampler, TaskSampler, Worker, WorkerFactory
from trajkit.sampler._shared import StatefulByValue


class MetaEvaluator(StatefulByValue):
    """Measures how well a meta-RL algorithm adapts to test tasks. It can be pickled.

    Args:
        test_task_sampler: Draws the tasks.
        max_episode_length: Episodes time out at this or the env's own limit.
        n_exploration_traj: The episodes that the algorithm may adapt on, in each task.
        n_test_tasks: By default, all that the task sampler has.
        n_test_rollouts: The episodes of the adapted policy, in each task.
        prefix: Columns are logged under it.
        test_task_names: The name for each `task_id` in the infos. All are logged every time.
        worker_class: As for WorkerFactory.
        worker_args: As for WorkerFactory.
        seed: For the episodes, and for the tasks unless their sampler has its own. By default, each
            evaluation draws one from numpy's global generator.
    """

    _STORED = (
        *("_tasks", "_n_tasks", "_n_exploration", "_n_rollouts", "_prefix", "_names", "_seed"),
        *("_factory_arguments", "_iteration"),
    )

    def __init__(
        self,
        *,
        test_task_sampler: TaskSampler,
        max_episode_length: int | None,
        n_exploration_traj: int = 10,
        n_test_tasks: int | None = None,
        n_test_rollouts: int = 1,
        prefix: str = "MetaTest",
        test_task_names: Sequence[str] | None = None,
        worker_class: type[Worker] = DefaultWorker,
        worker_args: Mapping[str, Any] | None = None,
        seed: int | None = None,
    ) -> None:
        n_test_tasks = test_task_sampler.n_tasks if n_test_tasks is None else n_test_tasks
        if n_test_tasks is None:
            raise ValueError("Give n_test_tasks, since the task sampler has no number of tasks")
        self._tasks = test_task_sampler
        self._n_tasks = check_count("n_test_tasks", n_test_tasks)
        self._n_exploration = check_count("n_exploration_traj", n_exploration_traj)
        self._n_rollouts = check_count("n_test_rollouts", n_test_rollouts)
        if isinstance(test_task_names, str | Mapping):
            raise TypeError(f"test_task_names must be a list of names, not {test_task_names!r}")
        self._prefix = prefix
        self._names = None if test_task_names is None else dict(enumerate(test_task_names))
        self._seed = check_seed(seed)
        self._factory_arguments: dict[str, Any] = {
            "max_episode_length": check_limit(max_episode_length),
            "worker_class": worker_class,
            "worker_args": worker_args,
        }
        self._iteration = 0

    def evaluate(self, algo: Any, test_rollouts_per_task: int | None = None) -> TrajectoryBatch:
        """Explore, adapt and test in each task; log per task; and return the test episodes.

        Both policies take sampled actions, in this process. A recurrent TorchPolicy's state after
        exploring is in `batch.last_agent_infos["state"]`, if its module outputs a `value`.

        Args:
            algo: Has `get_exploration_policy()` and `adapt_policy(policy, batch)`, which returns
                the policy to test. `policy` is the exploration policy, a copy of which sampled
                `batch`. `algo.discount` is used if there is one; otherwise the discount is 1.
            test_rollouts_per_task: In place of `n_test_rollouts`.
        """
        from dowel import tabular

        count = self._n_rollouts if test_rollouts_per_task is None else test_rollouts_per_task
        count = check_count("test_rollouts_per_task", count)
        seed = np.random.randint(2**31) if self._seed is None else self._seed
        task_seeds, episode_seeds = seed_sequence(seed, self._iteration, EPISODE).spawn(2)
        tasks = GlobalStreams(task_seeds).run(self._tasks.sample, self._n_tasks)
        seed = int(episode_seeds.generate_state(1)[0])
        factory = WorkerFactory(seed=seed, n_workers=1, **self._factory_arguments)
        batches = []
        with LocalSampler(factory, None, None) as sampler:
            for task in tasks:
                policy = algo.get_exploration_policy()
                with variables_kept(policy):
                    explored = sampler.obtain_exact_trajectories(self._n_exploration, policy, task)
                adapted = algo.adapt_policy(policy, explored)
                if adapted is None:
                    raise TypeError("adapt_policy must return the adapted policy, but gave None")
                with variables_kept(adapted):
                    batches.append(sampler.obtain_exact_trajectories(count, adapted))
        batch = join_tasks(batches)
        with tabular.prefix(f"{self._prefix}/" if self._prefix else ""):
            discount = getattr(algo, "discount", 1.0)
            log_multitask_performance(self._iteration, batch, discount, self._names)
        self._iteration += 1
        return batch
