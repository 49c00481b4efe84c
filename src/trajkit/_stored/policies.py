"""Old policies, their wrappers, and what `trajkit.torch` returned."""

from trajkit._state import State
from trajkit._stored.data import moments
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


def wrapper(attributes: State, *own: str) -> State:
    inner = attributes.pop("_inner")
    return {
        **take(attributes, "_state", *own),
        "wrapped": adapter_state(inner),
        "on_tensors": getattr(inner, "given_tensors", False),
    }


def epsilon_greedy(attributes: State) -> State:
    return wrapper(attributes, *_EXPLORATION, "_mask_key", "_random")


def gaussian_noise(attributes: State) -> State:
    return wrapper(attributes, *_EXPLORATION)


def correlated_noise(attributes: State) -> State:
    return wrapper(attributes, *_EXPLORATION, "_kept", "_root_dt")


def frame_stack(attributes: State) -> State:
    return wrapper(attributes, "_n_frames")


def normalizer(attributes: State) -> State:
    state = wrapper(attributes, "_clip", "_epsilon", "_layout", "_names", "_moments")
    del attributes["_scales"]
    return {**state, "moments": {key: moments(own) for key, own in state["moments"].items()}}


def per_agent(attributes: State) -> State:
    old = attributes.pop("_policies")
    states = {id(each): adapter_state(each) for each in old.values()}
    return {"policies": {name: states[id(each)] for name, each in old.items()}}


def torch_policy(attributes: State) -> State:
    state = take(attributes, "_module", "_space", "deterministic", "_device", "_bootstraps", "_rng")
    memory, deferred = attributes.pop("_memory"), attributes.pop("_deferred", None)
    layers = attributes.pop("_layers", None)  # 0.1 has these in place of `_eval_mode`
    acted_on = None
    if attributes.pop("_acts_on_tensors", False):  # without a memory, any device will do
        acted_on = getattr(memory, "_device", None) or state["device"]
    for name in ("_anchor", "_choices", "_chooser", "_is_continuous", "_is_unused_copy"):
        attributes.pop(name, None)
    return {
        **state,
        "eval_mode": attributes.pop("_eval_mode", bool(layers)),
        "memory": memory and {"initial": memory.initial, "current": memory.current},
        "unchecked": [(key[0], own) for key, own in getattr(deferred, "_marks", {}).items()],
        "acted_on": acted_on,
    }


def categorical(attributes: State) -> State:
    choices = attributes.pop("_choices")
    return {**take(attributes, "_log_probs"), "start": choices.start, "n_axes": len(choices.shape)}


def tensor_batch(attributes: State) -> State:
    options = attributes.pop("_convert").keywords
    return {**take(attributes, "_source"), "device": options["device"], "dtype": options["dtype"]}
