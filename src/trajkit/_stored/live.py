"""Old snapshots of live objects, and old global generators."""

from trajkit._state import State
from trajkit._stored.shell import Shell


def pickled_state(old: Shell) -> State:
    """The state of a `Pickled`."""
    return {"name": old._name, "pickle": bytes(old.data)}


def deferred_constructor(attributes: State) -> State:
    """The state of the constructor in the `spec` of an env that a worker made by its id."""
    return pickled_state(attributes.pop("_constructor"))


def constructed(cls: type, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    """An env whose state was not captured, from its constructor's arguments."""
    return cls(*args, **kwargs)


def streams_state(old: Shell) -> State:
    """The state of a `GlobalStreams`."""
    own = {name: getattr(old._own, name) for name in ("python", "numpy", "gaussian", "torch")}
    return {**own, "mps": None, "torch_seed": old._torch_seed, "first_draw": old._first_draw}
