"""What the samplers with other processes share."""

import math
from typing import Any

from trajkit._util.arguments import check_seconds
from trajkit.sampler._host import Order
from trajkit.sampler._pickling import Pickled
from trajkit.sampler._surroundings import Surroundings
from trajkit.sampler._transport import Transport

# Starting Python and importing torch can take longer than a sensible timeout.
_SECONDS_TO_START = 60.0
SECONDS_TO_LEAVE = 3.0
"""How long workers have to close their envs."""
POLL_SECONDS = 0.25
"""How often a wait looks up, for a worker that died unheard or a sampler that was closed."""


class Remote(Transport):
    """Pickles its parcels, and knows how long each order may take."""

    def __init__(self, timeout: float | None) -> None:
        self._timeout = check_seconds("timeout", timeout) or math.inf
        self._surroundings: Surroundings | None = None
        self._is_interrupted = False

    def pack(self, value: Any, kind: str) -> Pickled:
        if self._surroundings is None or self._surroundings.is_outdated():
            self._surroundings = Surroundings()
        return Pickled(value, kind)

    def interrupt(self) -> None:
        self._is_interrupted = True

    def _check_open(self) -> None:
        if self._is_interrupted:
            raise RuntimeError("The sampler was closed before the request was done")

    def _phases(self, order: Order) -> list[tuple[Order, float]]:
        """The order as messages, each with the seconds that it may take."""
        if order.birth is None:
            return [(order, self._timeout)]
        start = order._replace(job=None), self._timeout + _SECONDS_TO_START
        if order.job is None:
            return [start]
        return [start, (order._replace(birth=None, envs=(), agents=()), self._timeout)]

    def _too_slow(self) -> str:
        return f"took longer than timeout={self._timeout:g} seconds"
