"""Checkpoints, from which a run goes on bit for bit. Both functions are exported from `trajkit`."""

from trajkit._checkpoint.contents import load_checkpoint, save_checkpoint
from trajkit._state import publish

__all__ = ["load_checkpoint", "save_checkpoint"]

publish(__name__)
