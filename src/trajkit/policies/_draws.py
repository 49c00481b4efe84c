"""Random tensors that follow from a policy's numpy generator.

That generator is all the state there is, so a policy copies and pickles alike on every device. A
CUDA device draws for itself, from a seed taken from it. Any other gets numpy's own numbers.
"""

from typing import TYPE_CHECKING

import numpy as np

from trajkit.data._shared import tensors

if TYPE_CHECKING:
    import torch


def normal(rng: np.random.Generator, like: "torch.Tensor", wide: bool) -> "torch.Tensor":
    """Standard normal values with the shape and device of `like`: float64 if `wide`, or float32."""
    dtype = np.float64 if wide else np.float32
    if not _draws_for_itself(like):
        return tensors.upload(rng.standard_normal(tuple(like.shape), dtype), like.device)
    values = like.new_empty(like.shape, dtype=tensors.torch_dtype(np.dtype(dtype)))
    return values.normal_(generator=_generator(rng, like))


def gumbel(rng: np.random.Generator, like: "torch.Tensor") -> "torch.Tensor":
    """Standard Gumbel values, all finite, with the shape and device of `like`."""
    if not _draws_for_itself(like):
        return tensors.upload(rng.gumbel(size=like.shape), like.device)
    values = like.new_empty(like.shape, dtype=tensors.torch_dtype(np.dtype(np.float32)))
    # torch's exponential values are never 0.
    return values.exponential_(generator=_generator(rng, like)).log_().neg_()


def _draws_for_itself(like: "torch.Tensor") -> bool:
    return like.is_cuda


def _generator(rng: np.random.Generator, like: "torch.Tensor") -> "torch.Generator":
    import torch

    return torch.Generator(like.device).manual_seed(int(rng.integers(2**63)))
