"""Changes that Ctrl-C does not leave half done."""

from collections.abc import Callable


def do_whole(change: Callable[[], None]) -> None:
    """Make a change that can be made twice. If it is interrupted, finish it, and then raise."""
    try:
        change()
    except BaseException:
        change()
        raise
