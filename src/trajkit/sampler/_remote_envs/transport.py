"""CentralSampler's transport: one engine in this process, over envs in others."""

import functools

from trajkit._engine.protocol import Packed, Report
from trajkit.sampler._remote_envs.lanes import RemoteLanes
from trajkit.sampler._remote_envs.requests import Requests
from trajkit.sampler._supervision.batch_memory import BatchMemory
from trajkit.sampler._supervision.messages import Lost, Order, Reply
from trajkit.sampler._supervision.snapshots import Kind
from trajkit.sampler._supervision.supervisor import Supervisor
from trajkit.sampler._supervision.transport import InProcess


class Central(InProcess):
    """Policies stay in this process, and envs are pickled for the others."""

    def __init__(self, supervisor: Supervisor, overlap: bool, timeout: float | None) -> None:
        self._requests = Requests(supervisor, timeout)
        super().__init__(1, functools.partial(RemoteLanes, self._requests, overlap))

    def begin_call(self, in_background: bool) -> None:
        self._hosts[0].swaps_generators = not in_background

    def pack(self, value: object, kind: Kind) -> Packed:
        if kind in ("env", "value"):
            return self._requests.pack(value, kind)
        return super().pack(value, kind)

    def run(
        self, orders: dict[int, Order], report: Report | None, memory: BatchMemory | None
    ) -> dict[int, Reply | Lost]:
        try:
            return super().run(orders, report, memory)
        except BaseException:  # such as Ctrl-C, which may have cut a message in two
            self._requests.kill()
            raise

    def interrupt(self) -> None:
        self._requests.interrupt()

    def close(self) -> None:
        super().close()
        self._requests.pool.stop()
