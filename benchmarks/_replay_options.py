"""Replay with hindsight, on a device, and in a directory."""

import itertools
import pickle
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator

import gymnasium
import numpy as np
from gymnasium import spaces

from benchmarks._replay_data import BATCH_SIZE, FRAMES, LANES, compare, fragments, repeated
from benchmarks._timing import interleave, report
from trajkit import EnvSpec, TrajectoryBatch
from trajkit.replay import Hindsight, PrioritizedReplayBuffer, ReplayBuffer
from trajkit.testing import make_trajectory_batch

GOAL = spaces.Box(-1, 1, (3,))
GOALS = EnvSpec(
    spaces.Dict(observation=spaces.Box(-1, 1, (25,)), achieved_goal=GOAL, desired_goal=GOAL),
    spaces.Box(-1, 1, (4,)),
)
WIDE = EnvSpec(spaces.Box(-np.inf, np.inf, (64,)), spaces.Box(-1, 1, (12,)))


class Reach(gymnasium.Env):
    """The spaces and the reward of Gymnasium-Robotics' FetchPush."""

    observation_space, action_space = GOALS.observation_space, GOALS.action_space

    def compute_reward(self, achieved: np.ndarray, desired: np.ndarray, _: object) -> np.ndarray:
        return -(np.linalg.norm(achieved - desired, axis=-1) > 0.05).astype(np.float32)


def hindsight(capacity: int, repeats: int) -> None:
    from stable_baselines3 import HerReplayBuffer
    from stable_baselines3.common.vec_env import DummyVecEnv

    relabel = Hindsight(Reach().compute_reward)
    ours = {
        "plain": ReplayBuffer(GOALS, capacity, seed=0),
        "hindsight": ReplayBuffer(GOALS, capacity, seed=0, hindsight=relabel),
        "plain 3": PrioritizedReplayBuffer(GOALS, capacity, n_step=3, seed=0),
        "hindsight 3": PrioritizedReplayBuffer(
            GOALS, capacity, n_step=3, seed=0, hindsight=relabel
        ),
    }
    lanes, length = 100, 100
    env = DummyVecEnv([Reach] * lanes)
    theirs = HerReplayBuffer(capacity, env.observation_space, env.action_space, env, "cpu", lanes)
    batch = make_trajectory_batch([length] * lanes, "timeout", GOALS, provenance=True)
    for _ in range(capacity // batch.n_steps):
        for buffer in ours.values():
            buffer.add(batch)
        for tick in range(length):
            now, after = (
                {key: column[tick::length] for key, column in observations.items()}
                for observations in (batch.observations, batch.next_observations)
            )
            rest = (
                column[tick::length] for column in (batch.actions, batch.rewards, batch.timeouts)
            )
            theirs.add(now, after, *rest, [{}] * lanes)
    work = {name: repeated(lambda b=buffer: b.sample(BATCH_SIZE)) for name, buffer in ours.items()}
    work["sb3"] = lambda: len([theirs.sample(BATCH_SIZE) for _ in range(30)])
    times = interleave(work, repeats)
    compare(
        "Hindsight sample, speed of a plain one", times["hindsight"], times["plain"], at_least=0.4
    )
    compare("  with priorities and n_step=3", times["hindsight 3"], times["plain 3"])
    compare("Hindsight sample, speed of SB3's HerReplayBuffer", times["hindsight"], times["sb3"])


def on_device(
    name: str, spec: EnvSpec, sizes: tuple[int, int, int], target: int, device: str, repeats: int
) -> None:
    """Samples a second, each of whole 3-step windows as tensors on the device.

    The limit only gathers the same bytes, by indices that are there already. TorchRL's storage has
    whole stacks and next observations, as its collectors give them, and sums no windows.
    """
    import torch
    from tensordict import TensorDict
    from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

    capacity, batch_size, depth = sizes
    ours = ReplayBuffer(spec, capacity, n_step=3, frame_stack=depth, seed=0, device=device)
    for batch in fragments(spec, 250, seed=0):
        ours.add(batch)
        if len(ours) == capacity:
            break
    storage = LazyTensorStorage(capacity, device=device)
    theirs = TensorDictReplayBuffer(storage=storage, batch_size=batch_size)
    sample = ours.sample(min(capacity, 4096))
    fields = ("observations", "next_observations", "actions", "rewards", "terminals")
    steps = TensorDict({field: getattr(sample, field) for field in fields}, [len(sample)])
    while len(theirs) < capacity:
        theirs.extend(steps)
    frames, actions = ours._store.pool.main, ours._store.steps["actions"]

    def gather() -> object:
        rows = torch.randint(capacity, (batch_size * depth,), device=device)
        taken = [frames.index_select(0, rows), frames.index_select(0, capacity - 1 - rows)]
        return taken, actions.index_select(0, rows[:batch_size])

    def finished(work: Callable[[], object]) -> Callable[[], int]:
        def job() -> int:
            for _ in range(10):
                work()
            torch.zeros((), device=device).item()  # waits for the device
            return 10

        return job

    work = {"ours": lambda: ours.sample(batch_size), "limit": gather, "torchrl": theirs.sample}
    times = interleave({key: finished(job) for key, job in work.items()}, repeats)
    goal = {"at_least": target} if device.startswith("cuda") else {}
    report(f"{name}, samples/s on {device}", 1 / statistics.median(times["ours"]), **goal)
    compare("  speed of the gathers alone", times["ours"], times["limit"])
    compare("  speed of TorchRL's LazyTensorStorage", times["ours"], times["torchrl"])


def anonymous_bytes() -> int:
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmData"))


def in_directory(capacity: int, parent: str | None) -> None:
    """Fill, sample and pickle under a hard limit of 1 GB on private memory. Linux only."""
    import resource

    resource.setrlimit(resource.RLIMIT_DATA, (10**9, 10**9))
    batches: Iterator[TrajectoryBatch] = fragments(FRAMES, 50, seed=0)
    episodes = list(itertools.islice(batches, 20))
    with tempfile.TemporaryDirectory(dir=parent) as directory:
        options = {"n_step": 3, "frame_stack": 4, "seed": 0, "directory": directory}
        buffer = PrioritizedReplayBuffer(FRAMES, capacity, **options)
        start, peak = time.perf_counter(), 0
        for batch in itertools.cycle(episodes):
            buffer.add(batch)
            peak = max(peak, anonymous_bytes())
            if buffer.total_steps > capacity + 1000 * LANES:
                break
        added = buffer.total_steps / (time.perf_counter() - start)
        times = interleave({"sample": repeated(lambda: buffer.sample(32))}, 3)
        parts: list[pickle.PickleBuffer] = []
        pickle.dumps(buffer, 5, buffer_callback=parts.append)
        peak = max(peak, anonymous_bytes())
        report(
            "A buffer in a directory, GB pickled out of band",
            sum(part.raw().nbytes for part in parts) / 1e9,
        )
        report("  most private memory, GB, with this program's own", peak / 1e9, at_most=1)
        report("  thousands of 84x84 steps added a second", added / 1000)
        report("  samples of 32 4-stacks a second", 1 / statistics.median(times["sample"]))
