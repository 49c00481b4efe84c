"""trajkit: the data layer of reinforcement learning.

Importing it loads numpy and nothing else heavy; the rest loads on first use.

PYTEST_DONT_REWRITE: pytest would otherwise warn that a plugin's package was imported before it.
"""

import importlib
from typing import TYPE_CHECKING

from trajkit._state import publish as _publish
from trajkit._stored import finder as _finder
from trajkit.data import EnvSpec, StepType, TimeStep, TimeStepBatch, TrajectoryBatch

if TYPE_CHECKING:
    from trajkit import envs as envs
    from trajkit import evaluation as evaluation
    from trajkit import io as io
    from trajkit import jax as jax
    from trajkit import performance as performance
    from trajkit import policies as policies
    from trajkit import replay as replay
    from trajkit import returns as returns
    from trajkit import sampler as sampler
    from trajkit import spaces as spaces
    from trajkit import testing as testing
    from trajkit import text as text
    from trajkit import torch as torch
    from trajkit._checkpoint import load_checkpoint, save_checkpoint
    from trajkit._loop.builder import BatchBuilder
    from trajkit._view import view
    from trajkit.evaluation import evaluate
    from trajkit.io import load, save
    from trajkit.performance import CsvOutput, log_multitask_performance, log_performance
    from trajkit.sampler import Collector

__version__ = "0.3.0"

__all__ = [
    "BatchBuilder",
    "Collector",
    "CsvOutput",
    "EnvSpec",
    "StepType",
    "TimeStep",
    "TimeStepBatch",
    "TrajectoryBatch",
    "evaluate",
    "load",
    "load_checkpoint",
    "log_multitask_performance",
    "log_performance",
    "save",
    "save_checkpoint",
    "view",
]

_HOMES = {
    "BatchBuilder": "_loop.builder",
    "Collector": "sampler",
    "CsvOutput": "performance",
    "evaluate": "evaluation",
    "load": "io",
    "load_checkpoint": "_checkpoint",
    "log_multitask_performance": "performance",
    "log_performance": "performance",
    "save": "io",
    "save_checkpoint": "_checkpoint",
    "view": "_view",
}
_SUBMODULES = (
    "envs",
    "evaluation",
    "io",
    "jax",
    "performance",
    "policies",
    "replay",
    "returns",
    "sampler",
    "spaces",
    "testing",
    "text",
    "torch",
)

_finder.install()
_publish(__name__)

if not TYPE_CHECKING:  # a type checker would accept every misspelt name

    def __getattr__(name: str) -> object:
        if name in _HOMES:
            return getattr(importlib.import_module(f"trajkit.{_HOMES[name]}"), name)
        if name in _SUBMODULES:
            return importlib.import_module(f"trajkit.{name}")
        raise AttributeError(f"module 'trajkit' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
