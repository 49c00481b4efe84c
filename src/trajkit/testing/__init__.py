"""Tools for testing RL code: builders, assertions, probe envs and conformance checks.

Installing trajkit also offers the builders to pytest as fixtures. Only those need pytest, and only
`trajkit.testing.strategies` needs Hypothesis. The probe envs are in `trajkit.testing.probes`.
"""

from trajkit.testing._builders import (
    make_env_spec,
    make_single_step_data,
    make_timestep_data,
    make_traj_data,
    make_trajectory_batch,
)
from trajkit.testing._cases import AWKWARD_CASES, make_awkward_batch
from trajkit.testing._check_env import check_env
from trajkit.testing._check_policy import check_policy
from trajkit.testing._compare import assert_batches_equal
from trajkit.testing._samplers import make_sampler

__all__ = [
    "AWKWARD_CASES",
    "assert_batches_equal",
    "check_env",
    "check_policy",
    "make_awkward_batch",
    "make_env_spec",
    "make_sampler",
    "make_single_step_data",
    "make_timestep_data",
    "make_traj_data",
    "make_trajectory_batch",
]
