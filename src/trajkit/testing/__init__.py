"""Tools for testing RL code: builders, assertions, probe envs and conformance checks.

Installing trajkit also offers the builders to pytest as fixtures. Only those need pytest, and only
`trajkit.testing.strategies` needs Hypothesis. The probe envs are in `trajkit.testing.probes`.
"""

import importlib
from typing import TYPE_CHECKING

from trajkit._state import publish
from trajkit.testing._builders import (
    make_env_spec,
    make_single_step_data,
    make_timestep_data,
    make_traj_data,
    make_trajectory_batch,
)
from trajkit.testing._cases import AWKWARD_CASES, make_awkward_batch
from trajkit.testing._compare import assert_batches_equal
from trajkit.testing._fragments import make_fragments
from trajkit.testing._samplers import make_sampler

if TYPE_CHECKING:
    from trajkit.testing._check_env import check_env
    from trajkit.testing._check_model import check_model
    from trajkit.testing._check_policy import check_policy
    from trajkit.testing._check_worker import check_worker

__all__ = [
    "AWKWARD_CASES",
    "assert_batches_equal",
    "check_env",
    "check_model",
    "check_policy",
    "check_worker",
    "make_awkward_batch",
    "make_env_spec",
    "make_fragments",
    "make_sampler",
    "make_single_step_data",
    "make_timestep_data",
    "make_traj_data",
    "make_trajectory_batch",
]


if not TYPE_CHECKING:  # a type checker would accept every misspelt name

    def __getattr__(name: str) -> object:
        # The checks need Gymnasium, and every pytest run imports this package.
        if name in ("check_env", "check_model", "check_policy", "check_worker"):
            return getattr(importlib.import_module(f"{__name__}._{name}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


publish(__name__)
