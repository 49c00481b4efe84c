"""Tensors from batches, policies from modules, statistics over ranks. Needs the `torch` extra."""

from trajkit._state import publish
from trajkit._util.extras import require

require("torch", "torch")

from trajkit.torch._policy import TorchPolicy  # noqa: E402
from trajkit.torch._ranks import gather_episodes, update_across_ranks  # noqa: E402
from trajkit.torch._to_torch import to_torch  # noqa: E402

__all__ = ["TorchPolicy", "gather_episodes", "to_torch", "update_across_ranks"]

publish(__name__)
