"""What the parent has set up at run time and a new process lacks: import paths and env ids."""

import copy
import sys
import warnings

import gymnasium
from gymnasium.envs.registration import EnvSpec

from trajkit._live import Pickled
from trajkit._state import State, Stateful

_CONSTRUCTORS = ("entry_point", "vector_entry_point")


class ParentSetup:
    """A snapshot of the parent, to `install` in a worker's process."""

    def __init__(self) -> None:
        self._paths = list(sys.path)
        self._specs = list(gymnasium.registry.values())
        self._registry = []
        for spec in self._specs:
            try:
                self._registry.append(Pickled(_deferred(spec), "env"))
            except TypeError:
                continue  # it matters only if a worker asks for it, and then its id is unknown

    def renewed(self) -> "ParentSetup":
        """This one, unless the parent has changed since."""
        has_same_ids = list(map(id, self._specs)) == list(map(id, gymnasium.registry.values()))
        return self if has_same_ids and self._paths == sys.path else ParentSetup()

    def __getstate__(self) -> dict[str, object]:
        return {"_paths": self._paths, "_registry": self._registry}

    def install(self) -> None:
        """Make this process like the parent."""
        sys.path += [path for path in self._paths if path not in sys.path]
        # A package that registers its ids when it is imported will find them there already.
        warnings.filterwarnings("ignore", ".*Overriding environment")
        for pickled in self._registry:
            try:
                spec = pickled.open()
            except TypeError:
                continue
            gymnasium.registry[spec.id] = spec


def _deferred(spec: EnvSpec) -> EnvSpec:
    spec = copy.copy(spec)
    for name in _CONSTRUCTORS:
        if callable(getattr(spec, name)):
            setattr(spec, name, _Deferred(getattr(spec, name)))
    return spec


class _Deferred(Stateful):
    """A constructor that is unpickled only if it is used, since that may import a great deal.

    An env that is made by its id holds this in its `spec`, and takes it into checkpoints.
    """

    _KIND = "deferred constructor"
    _NOT_STORED = ("_constructor",)

    def __init__(self, constructor: object) -> None:
        self._constructor = Pickled(constructor, "env")

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self._constructor.open()(*args, **kwargs)

    @property
    def metadata(self) -> object:
        return self._constructor.open().metadata

    def _to_state(self) -> State:
        return self._constructor.state()

    def _from_state(self, state: State) -> None:
        self._constructor = Pickled.from_state(state)
