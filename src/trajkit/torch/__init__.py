"""Tensors from batches, and policies from torch modules. Needs the `torch` extra."""

from trajkit._state import publish
from trajkit._util.extras import require

require("torch", "torch")

from trajkit.torch._policy import TorchPolicy  # noqa: E402
from trajkit.torch._to_torch import to_torch  # noqa: E402

__all__ = ["TorchPolicy", "to_torch"]

publish(__name__)
