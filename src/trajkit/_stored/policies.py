"""Old policies and wrappers."""

from trajkit._state import State
from trajkit._stored.moments import moments
from trajkit._stored.shell import Shell
from trajkit._stored.upgrade import take

_EXPLORATION = ("_space", "_schedule", "_level", "_rng")


def adapter_state(old: Shell) -> State:
    """What `restore_policy` takes, from a `BatchedPolicy` or a `_PerLane`."""
    if old.kind != "_PerLane":
        return {"policy": old.policy}
    return {
        "policy": old.policy,
        "lane_copies": [member.policy for member in old.members[1:]],
        "seed": old._seed,
        "spare": getattr(old, "_spare", None),
    }


def wrapper(attributes: State, *own: str) -> State | None:
    if not isinstance(attributes.get("_inner"), Shell):
        return None
    inner = attributes.pop("_inner")
    return {
        **take(attributes, "_state", *own),
        "wrapped": adapter_state(inner),
        "on_tensors": getattr(inner, "given_tensors", False),
    }


def epsilon_greedy(attributes: State) -> State | None:
    return wrapper(attributes, *_EXPLORATION, "_mask_key", "_random")


def gaussian_noise(attributes: State) -> State | None:
    return wrapper(attributes, *_EXPLORATION)


def correlated_noise(attributes: State) -> State | None:
    return wrapper(attributes, *_EXPLORATION, "_kept", "_root_dt")


def frame_stack(attributes: State) -> State | None:
    return wrapper(attributes, "_n_frames")


def normalizer(attributes: State) -> State | None:
    state = wrapper(attributes, "_clip", "_epsilon", "_layout", "_names", "_moments")
    if state is None:
        return None
    del attributes["_scales"]
    return {**state, "moments": {key: moments(own) for key, own in state["moments"].items()}}


def per_agent(attributes: State) -> State | None:
    if not any(isinstance(each, Shell) for each in attributes.get("_policies", {}).values()):
        return None
    old = attributes.pop("_policies")
    states = {id(each): adapter_state(each) for each in old.values()}
    return {"policies": {name: states[id(each)] for name, each in old.items()}}
