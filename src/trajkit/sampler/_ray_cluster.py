"""Joining the user's Ray, and whether it has room."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from trajkit._processes.child import thread_settings
from trajkit._util.global_generators import GlobalStreams
from trajkit._util.seeds import seed_sequence

_lock = threading.RLock()
_n_samplers = 0
_our_job: tuple[str, str] | None = None  # `current_job` of the connection that was made here


class NoRayError(RuntimeError):
    """trajkit starts none: by default it would listen on the network, and query cloud metadata."""


def join_ray(ray: ModuleType) -> None:
    """Use the Ray that the program has initialised, or connect to the one at RAY_ADDRESS."""
    global _n_samplers, _our_job
    with _lock:
        if not ray.is_initialized():
            if not os.environ.get("RAY_ADDRESS"):
                raise NoRayError(
                    "RaySampler needs a Ray. Call ray.init() first, or set RAY_ADDRESS: after "
                    "`ray start --head`, to auto."
                )
            with _handler_kept():  # Ray draws its ports from `random`
                GlobalStreams(seed_sequence(None)).run(ray.init, logging_level="warning")
            _our_job = current_job(ray)
        _n_samplers += 1


def leave_ray(ray: ModuleType) -> None:
    """After the last sampler, undo what `join_ray` did."""
    global _n_samplers
    with _lock:
        _n_samplers -= 1
        if not _n_samplers and _our_job is not None and _our_job == current_job(ray):
            with _handler_kept():
                ray.shutdown()


@contextlib.contextmanager
def _handler_kept() -> Iterator[None]:
    """`ray.init` replaces the program's handler of SIGTERM, and `ray.shutdown` removes it."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


def current_job(ray: ModuleType) -> tuple[str, str] | None:
    """Tells one `ray.init` from another. Ask first, since other calls start a Ray if none runs."""
    if not ray.is_initialized():
        return None
    context = ray.get_runtime_context()
    return context.get_node_id(), context.get_job_id()


def with_threads(options: dict[str, Any]) -> dict[str, Any]:
    """Actor options that give math libraries a thread for each CPU, whatever the node has set."""
    runtime_env = dict(options.get("runtime_env") or {})
    threads = thread_settings(max(1, int(options["num_cpus"] or 0)))
    runtime_env["env_vars"] = {**threads, **(runtime_env.get("env_vars") or {})}
    return {**options, "runtime_env": runtime_env}


def check_room(ray: ModuleType, n_workers: int, options: dict[str, Any]) -> None:
    """Raise ValueError if the nodes could not hold the workers even with nothing else on them."""
    needs = {
        "CPU": options.get("num_cpus"),
        "GPU": options.get("num_gpus"),
        "memory": options.get("memory"),
        **(options.get("resources") or {}),
    }
    needs = {name: amount for name, amount in needs.items() if amount}
    if not needs:
        return
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    room = sum(
        min(int(node.get(name, 0) / amount + 1e-6) for name, amount in needs.items())
        for node in nodes
    )
    if room < n_workers:
        totals = {name: sum(node.get(name, 0) for node in nodes) for name in needs}
        raise ValueError(
            f"The Ray cluster cannot place {n_workers} workers that need {needs} each: its "
            f"{len(nodes)} nodes have {totals}, which is room for {room}. Lower n_workers or "
            "actor_options, or give placement_timeout= to wait for an autoscaler."
        )
