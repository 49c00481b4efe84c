"""Finding or starting Ray, and whether it has room."""

import os
import threading
from types import ModuleType
from typing import Any

from trajkit._processes.child import thread_settings
from trajkit._util.global_generators import GlobalStreams
from trajkit._util.seeds import seed_sequence

_lock = threading.RLock()
_n_samplers = 0
_our_job: tuple[str, str] | None = None  # `current_job` of the Ray that was initialised here
_is_local = False


def join_ray(ray: ModuleType) -> bool:
    """Make sure that Ray is there. Returns whether it is a local one that trajkit started."""
    global _n_samplers, _our_job, _is_local
    with _lock:
        if not ray.is_initialized():
            _is_local = "RAY_ADDRESS" not in os.environ
            _initialise(ray, {"address": "local", "include_dashboard": False} if _is_local else {})
            _our_job = current_job(ray)
        _n_samplers += 1
        return _is_local and _our_job == current_job(ray)


def leave_ray(ray: ModuleType) -> None:
    """After the last sampler, undo what `join_ray` did."""
    global _n_samplers
    with _lock:
        _n_samplers -= 1
        if not _n_samplers and _our_job is not None and _our_job == current_job(ray):
            ray.shutdown()


def _initialise(ray: ModuleType, options: dict[str, object]) -> None:
    name = "RAY_USAGE_STATS_ENABLED"
    before, os.environ[name] = os.environ.get(name), "0"
    try:
        # Ray draws its ports from `random`.
        GlobalStreams(seed_sequence(None)).run(ray.init, logging_level="warning", **options)
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before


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
