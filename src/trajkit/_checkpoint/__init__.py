"""Checkpoints, from which a run goes on bit for bit. Both functions are exported from `trajkit`."""

from trajkit._checkpoint.objects import load_checkpoint, save_checkpoint

__all__ = ["load_checkpoint", "save_checkpoint"]
