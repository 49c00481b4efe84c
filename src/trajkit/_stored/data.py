"""Old batches, and the objects that took them: trackers, scalers, logs and replay buffers."""

import os

import numpy as np

from trajkit._state import State, declared
from trajkit._stored.shell import Shell
from trajkit._stored.upgrade import take
from trajkit.data import EnvSpec, TrajectoryBatch


def record(cls: type[TrajectoryBatch], env_spec: EnvSpec, fields: State) -> TrajectoryBatch:
    """A batch, or likewise a TimeStep or a TimeStepBatch."""
    return cls._trusted(env_spec, **fields)


def tracker(attributes: State) -> State:
    """0.1 had no games, and 0.2 set them only at the first update.

    One that has warned of an episode without a start goes on leaving those out.
    """
    state = take(attributes, "_discount", "_has_warned", "_open")
    sums, unfinished, incomplete = attributes.pop("_games", ({}, frozenset(), frozenset()))
    return {
        **state,
        "allow_missing_start": state["has_warned"],
        "open": {agent: _open_episodes(old) for agent, old in state["open"].items()},
        "games": {"sums": sums, "unfinished": unfinished, "incomplete": incomplete},
    }


def _open_episodes(old: Shell) -> State:
    """0.1 kept only each lane's latest episode, and only if it had seen the start."""
    count = len(old.episodes)
    return {
        "episodes": old.episodes,
        "observations": old.observations,
        "start_steps": getattr(old, "start_steps", np.zeros(count, np.int64)),
        "begins": getattr(old, "begins", np.ones(count, bool)),
        "is_latest": getattr(old, "is_latest", np.ones(count, bool)),
    }


def moments(old: Shell) -> State:
    """The state of a `Moments`, which was a named tuple."""
    count, mean, variance = old
    return {"count": count, "mean": mean, "variance": variance}


def scaler(attributes: State) -> State:
    """Its open episodes had no stream."""
    state = take(attributes, "_discount", "_clip", "_epsilon", "_moments", "_open")
    episodes = {lane: ((None, *key)[-3:], *rest) for lane, (key, *rest) in state["open"].items()}
    return {**state, "moments": moments(state["moments"]), "open": episodes}


def csv_output(attributes: State) -> State:
    take(attributes, "_spare", "_names", "_n_rows", "_stamp")
    return {"path": os.fspath(attributes.pop("_path"))}


def buffer(attributes: State) -> State:
    """0.1's was in memory, and had its steps in the header, as a file has."""
    state = {"env_spec": attributes.pop("env_spec"), "header": attributes.pop("state")}
    for key in ("snapshot", "device", "directory", "hindsight"):
        state[key] = attributes.pop(key, None)
    attributes.update(attributes.pop("attributes"))
    return state


def sequence_sample(attributes: State) -> State:
    """0.1's lacks two columns, and gets empty ones."""
    from trajkit.replay import SequenceSample

    attributes.setdefault("is_first", np.empty(0, bool))
    attributes.setdefault("step_ids", np.empty(0, np.int64))
    return take(attributes, *declared(SequenceSample, "_STORED"))
