"""The fixtures that the plugin offers."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import pytest

from trajkit import testing
from trajkit.data import EnvSpec, TrajectoryBatch
from trajkit.testing._builders import Endings, Lengths

if TYPE_CHECKING:
    from trajkit.testing._log import PerformanceLog
    from trajkit.testing.probes import ProbeEnv


@pytest.fixture
def env_spec() -> EnvSpec:
    """Box observations of shape (4, 3, 2) and MultiDiscrete([2, 5]) actions.

    Override it to have the other fixtures use your own spaces.
    """
    return testing.make_env_spec()


@pytest.fixture
def traj_data(env_spec: EnvSpec) -> dict[str, Any]:
    """Valid arguments for TrajectoryBatch, to corrupt one at a time."""
    return testing.make_traj_data(env_spec=env_spec)


@pytest.fixture
def timestep_data(env_spec: EnvSpec) -> dict[str, Any]:
    """Valid arguments for TimeStepBatch, to corrupt one at a time."""
    return testing.make_timestep_data(env_spec=env_spec)


@pytest.fixture
def single_step_data(env_spec: EnvSpec) -> dict[str, Any]:
    """Valid arguments for TimeStep, to corrupt one at a time."""
    return testing.make_single_step_data(env_spec=env_spec)


@pytest.fixture
def trajectory_batch(env_spec: EnvSpec) -> TrajectoryBatch:
    """Eight whole episodes of different lengths, which end in TERMINAL and TIMEOUT in turn."""
    return testing.make_trajectory_batch(endings=["terminal", "timeout"] * 4, env_spec=env_spec)


@pytest.fixture
def fragment_batches(trajectory_batch: TrajectoryBatch) -> list[TrajectoryBatch]:
    """The episodes of `trajectory_batch`, as a Collector with two lanes would give them in turn."""
    return testing.make_fragments(trajectory_batch)


@pytest.fixture
def make_trajectory_batch(env_spec: EnvSpec) -> Callable[..., TrajectoryBatch]:
    """`trajkit.testing.make_trajectory_batch`, with the `env_spec` fixture as its default spec."""
    default = env_spec

    def make(
        lengths: Lengths | None = None,
        endings: Endings = "terminal",
        env_spec: EnvSpec | None = None,
        *args: Any,
        **options: Any,
    ) -> TrajectoryBatch:
        spec = default if env_spec is None else env_spec
        return testing.make_trajectory_batch(lengths, endings, spec, *args, **options)

    return make


@pytest.fixture(params=testing.AWKWARD_CASES)
def any_trajectory_batch(request: pytest.FixtureRequest) -> TrajectoryBatch:
    """Runs the test once for each awkward case: timeouts, fragments, Dict spaces and so on."""
    return testing.make_awkward_batch(request.param)


@pytest.fixture(params=["Constant", "Observation", "Discount", "Timeout", "Action"])
def probe_env(request: pytest.FixtureRequest) -> ProbeEnv:
    """Runs the test once for each probe env that needs no memory, the simplest first."""
    from trajkit.testing import probes

    return getattr(probes, f"{request.param}Probe")()


@pytest.fixture
def make_sampler() -> Iterator[Callable[..., Any]]:
    """`trajkit.testing.make_sampler`. Its samplers are closed when the test ends."""
    with contextlib.ExitStack() as samplers:
        yield lambda *args, **options: samplers.enter_context(
            testing.make_sampler(*args, **options)
        )


@pytest.fixture
def performance_log(tmp_path_factory: pytest.TempPathFactory) -> Iterator[PerformanceLog]:
    """dowel's logger as new, writing a CSV. `rows()` logs what is pending and reads it back."""
    from trajkit.testing._log import isolated_log

    with isolated_log(tmp_path_factory.mktemp("performance_log") / "progress.csv") as log:
        yield log
