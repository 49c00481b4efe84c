"""What a TorchPolicy does in one way for arrays, and in another for tensors."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from trajkit.torch._distributions import Categorical, Gaussian
from trajkit.torch._finite import DeferredCheck, check_finite
from trajkit.torch._outputs import as_arrays, as_tensors


class OutputOperations(NamedTuple):
    """For arrays, or for the tensors of one device.

    Attributes:
        device: None for arrays.
        convert: Makes arrays or tensors of a module's output. The others take those.
        check: As `check_finite`.
        categorical: As `Categorical.act`.
        gaussian: As `Gaussian.act`.
        broadcast: As `np.broadcast_to`.
    """

    device: torch.device | None
    convert: Callable[[object], Any]
    check: Callable[..., None]
    categorical: Callable[..., tuple[Any, dict[str, Any]]]
    gaussian: Callable[..., tuple[Any, dict[str, Any]]]
    broadcast: Callable[..., torch.Tensor | np.ndarray]


ON_HOST = OutputOperations(
    None, as_arrays, check_finite, Categorical.act, Gaussian.act, np.broadcast_to
)


def operations_on(device: torch.device | None, deferred: DeferredCheck) -> OutputOperations:
    """Those for a device never wait for it, and so leave their checks to `deferred`."""
    if device is None:
        return ON_HOST
    return OutputOperations(
        device,
        convert=functools.partial(as_tensors, device=device),
        check=deferred.add,
        categorical=Categorical.act_on_tensors,
        gaussian=Gaussian.act_on_tensors,
        broadcast=torch.broadcast_to,
    )
