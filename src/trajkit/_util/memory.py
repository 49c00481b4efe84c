"""How much memory there is. Allocating proves nothing, since pages are taken only when written."""

import contextlib
import functools
import os
from pathlib import Path

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@functools.cache
def memory_limit() -> int:
    """The bytes of memory in this machine or container."""
    limits = [2**46]
    with contextlib.suppress(AttributeError, OSError, ValueError):  # Windows does not say
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # absent, or "max"
            limits.append(int(Path(path).read_text()))
    return min(limit for limit in limits if limit > 0)
