"""Old samplers, Collectors, factories and evaluators."""

import pickle
from concurrent.futures import Future

from trajkit._state import KEY, VERSION, State, Stateful, declared, restore
from trajkit._stored.engines import converted_later
from trajkit._stored.live import pickled_state, streams_state
from trajkit._stored.shell import Shell
from trajkit._stored.upgrade import take
from trajkit.evaluation import MetaEvaluator


def factory_state(attributes: State) -> State:
    names = "_seed", "_max_episode_length", "n_workers", "_worker_class", "_worker_args"
    return {**take(attributes, *names), "takes_any_kind": False, "round_steps": None}


def collector_state(attributes: State) -> State:
    state = take(attributes, "_steps", "_n_envs", "_n_workers", "_whole_episodes", "_sampler")
    updates = attributes.pop("_updates")
    return {
        **state,
        "policy": updates.policy,
        "known": None,
        "version": None,
        "found_rank": None,
    }


def evaluator_state(attributes: State) -> State:
    attributes.update(pickle.loads(attributes.pop("evaluator")))
    return take(attributes, *declared(MetaEvaluator, "_STORED"))


def sampler_state(attributes: State) -> State:
    """That of a pickle, which starts new episodes."""
    kept, saved = pickle.loads(attributes.pop("sampler"))
    attributes.update(kept)
    workers = [
        {
            **_journals(slot["envs"], slot["agents"]),
            "n_incarnations": slot["n_lives"],
            "env_incarnations": {},
            "has_gap": False,
            "capacity": {"spec": slot["spec"]},
            "first_lane": 0,
            "saved": None,
        }
        for slot in saved["slots"]
    ]
    return {
        **_options(attributes),
        **{key: saved[key] for key in ("max_restarts", "total_steps", "policy_version")},
        "workers": workers,
        "knows_capacities": False,
        "settings": {},
        "dealing": None,
    }


def resume(sampler: Stateful, old: tuple[State, Shell]) -> None:
    """Fill a sampler from a checkpoint of 0.2, which names this in place of `__setstate__`."""
    attributes, checkpoint = old
    max_restarts, total_steps, policy_version, dealer, slots = checkpoint.fields
    # Fragments need no record of lengths, so their workers can be asked for their ticks anew.
    gives_episodes = all(slot.layout.fields[2] is None for slot in slots)
    unknown: State = {"_mean_length": None, "_weight": 0, "_n_unmeasured": 0, "_worker_means": {}}
    state = {
        **_options(attributes),
        "max_restarts": max_restarts,
        "total_steps": total_steps,
        "policy_version": policy_version,
        "workers": list(map(_slot_state, slots)),
        "knows_capacities": dealer.knows_layouts and gives_episodes,
        "settings": {},
        "dealing": take(unknown | vars(dealer), "_cursor", "_exact_cursor", *unknown),
    }
    Stateful.__setstate__(sampler, {**attributes, KEY: (VERSION, state)})


def finished_future(result: object, error: BaseException | None, is_delivered: bool) -> object:
    future = restore("future")
    assert isinstance(future, Future) and isinstance(future, Stateful)
    future._from_state({"result": result, "error": error, "is_delivered": is_delivered})
    return future


def host_state(old: tuple[Shell, Shell]) -> State:
    """That of a worker and its global generators. Its own batches had no stream."""
    hosted, streams = old
    engine = getattr(hosted.worker, "_engine_state", None)
    if engine and engine["lanes"]:
        engine["lanes"]["were_used_elsewhere"] = False
    numbering: State = {
        **hosted.only("_first_id _n_ids"),
        "stream": None,
        "gives_fragments": False,
        "lane_steps": {},
    }
    return {
        "worker": hosted.worker,
        "adapter": {"numbering": numbering, "totals": None},
        "generators": streams_state(streams),
    }


def _options(attributes: State) -> State:
    options = attributes.pop("_worker_options", None)
    on_device, allow_missing_final = options.fields if options else (False, False)
    for name in "_is_serving", "_lanes_per_worker":
        attributes.pop(name, None)
    return {
        **take(attributes, "_factory", "_progress", "_options"),
        "on_device": on_device,
        "allow_missing_final": allow_missing_final,
        "pending": attributes.pop("_latest", None),
    }


def _slot_state(slot: Shell) -> State:
    names = "n_lanes", "spec", None, "takes_quotas", "has_reset_ticks", "has_vector_env"
    saved, incarnations = None, {}
    if slot.saved is not None:
        content, reasons = slot.saved.fields
        if isinstance(content, bytes):
            saved = {"content": converted_later(host_state, content), "reasons": reasons}
        else:
            saved = {"content": host_state(content), "reasons": reasons}
            processes = getattr(getattr(content[0].runner, "workers", None), "workers", [])
            incarnations = {number: own.incarnation for number, own in enumerate(processes)}
    return {
        **slot.only("n_incarnations has_gap first_lane"),
        **_journals([each.fields for each in slot.envs], [each.fields for each in slot.agents]),
        "env_incarnations": incarnations,
        "capacity": {name: value for name, value in zip(names, slot.layout.fields) if name},
        "saved": saved,
    }


def _journals(envs: list[tuple[Shell, object]], agents: list[tuple[Shell, object]]) -> State:
    return {
        key: [(_snapshot_state(packed), effects) for packed, effects in journal]
        for key, journal in (("env_updates", envs), ("agent_updates", agents))
    }


def _snapshot_state(packed: Shell) -> State:
    if packed.kind == "Pickled":
        return pickled_state(packed)
    if packed.kind == "ForEachWorker":
        return {"by_worker": [each and pickled_state(each.fields[0]) for each in packed.updates]}
    if not isinstance(packed._value, Shell):
        return packed.only("_value _kind")
    parts = packed._value.updates  # of a ForEachGroup
    return {
        "by_worker": [None if own is None else {"value": own, "kind": "policy"} for own in parts]
    }
