"""Language agents: multi-turn rollouts as ordinary batches, in which a turn is a step."""

from trajkit._state import publish
from trajkit.text._protocols import Completion

__all__ = ["Completion"]

publish(__name__)
