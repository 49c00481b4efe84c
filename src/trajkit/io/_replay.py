"""A replay buffer as a record. The buffer says what its state is, and checks it."""

import dataclasses
from typing import Any

from trajkit._state import KEY, with_attributes
from trajkit._util.arguments import check_limit
from trajkit._util.files import Path
from trajkit.data import EnvSpec
from trajkit.io._container import FormatError
from trajkit.io._records import NewRecord
from trajkit.io._spaces import describe_spaces
from trajkit.policies import LinearSchedule
from trajkit.replay import ReplayBuffer
from trajkit.replay._shared import VERSION, from_contents


def buffer_record(buffer: ReplayBuffer) -> NewRecord:
    if own := sorted(with_attributes(buffer, None).keys() - {KEY}):
        raise ValueError(
            f"Cannot store this {type(buffer).__name__}'s own attributes, {own}: a file holds only "
            "trajkit's. Use trajkit.save_checkpoint(path, buffer=buffer), which keeps them."
        )
    spaces, state = describe_spaces(buffer.env_spec), buffer._contents()
    beta = state["options"].get("beta")
    if type(beta) is LinearSchedule:
        numbers = {name: float(value) for name, value in dataclasses.asdict(beta).items()}
        state["options"]["beta"] = numbers
    elif callable(beta):
        raise ValueError(
            f"Cannot store beta: it is {beta!r:.60}, and a file holds no code. Set buffer.beta to "
            "a number or a trajkit.policies.LinearSchedule before saving."
        )
    limit = check_limit(buffer.env_spec.max_episode_length)
    summary = {"kind": "replay", "max_episode_length": limit}
    return NewRecord(summary, {"spaces": spaces, "buffer": state})


def build_buffer(
    path: Path,
    env_spec: EnvSpec,
    state: dict[str, Any],
    device: object,
    directory: Path | None,
) -> ReplayBuffer:
    """The buffer whose record has `state` under "buffer"."""
    if state["version"] > VERSION:
        raise FormatError(
            f"{path} has a newer format of replay buffer than {VERSION}. Upgrade trajkit."
        )
    options = state["options"]
    if isinstance(beta := options.get("beta"), dict):
        schedule = LinearSchedule(**{name: float(value) for name, value in beta.items()})
        state = {**state, "options": {**options, "beta": schedule}}
    return from_contents(env_spec, state, device, directory)
