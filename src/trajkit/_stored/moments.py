"""Old running means and variances."""

from trajkit._state import State
from trajkit._stored.shell import Shell


def moments(old: Shell) -> State:
    """The state of a `Moments`, which was a named tuple."""
    count, mean, variance = old
    return {"count": count, "mean": mean, "variance": variance}
