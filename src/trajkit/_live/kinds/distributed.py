"""A DistributedDataParallel in a checkpoint: it goes on exactly in a job, and opens outside one."""

from typing import TYPE_CHECKING

from trajkit._live.kinds.modules import undistributed
from trajkit._live.reducing import PicklerView, Reduction
from trajkit._util.ranks import rank_and_size

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module
    from torch.nn.parallel import DistributedDataParallel


def reduce_distributed(module: "DistributedDataParallel", context: PicklerView) -> Reduction:
    """With its buckets, which it rearranges early in a run.

    A gradient's place in them decides the order in which the ranks' are added, and so, with more
    than two ranks, the rounding.
    """
    state, buckets = module.__getstate__(), []
    if rank_and_size()[1] > 2 and not any(getattr(each, "sparse", 0) for each in module.modules()):
        buckets = [each.parameters() for each in module.reducer._get_zeros_like_grad_buckets()]
    return restore_distributed, (type(module),), (state, buckets), None, None, restore_attributes


def restore_distributed(cls: type["Module"]) -> "Module":
    import torch

    if torch.distributed.is_initialized():
        return object.__new__(cls)
    if rank_and_size()[1] > 1:
        raise RuntimeError(
            "This checkpoint has a DistributedDataParallel module. Call "
            "torch.distributed.init_process_group() before loading it."
        )
    return object.__new__(torch.nn.DataParallel)


def restore_attributes(
    module: "Module", saved: tuple[dict[str, object], list[list["Tensor"]]]
) -> None:
    from unittest import mock

    import torch

    def assign(parameters: list["Tensor"], limits: list[int], *_: object) -> object:
        index = {id(each): position for position, each in enumerate(parameters)}
        indices = [[index[id(each)] for each in bucket] for bucket in reversed(buckets)]
        return indices, limits[-1:] * len(buckets)

    state, buckets = saved
    if isinstance(module, torch.nn.DataParallel):
        vars(module).update(undistributed(state))
    elif buckets:
        with mock.patch.object(torch.distributed, "_compute_bucket_assignment_by_size", assign):
            module.__setstate__(state)
    else:
        module.__setstate__(state)
