"""What the conformance checks share: their report, and judging one sample of a space."""

import io
import pickle
import random
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from trajkit.data._spec import bounds_of, kind_of
from trajkit.sampler._streams import GlobalStreams, _torch_generators


class Fault(Exception):
    """The subject breaks its contract."""


class Doubt(Exception):
    """The subject does something that is allowed, but is often a mistake."""


class Result(NamedTuple):
    name: str
    status: str  # ok, warning or failed
    message: str = ""


class Report:
    """The results of named checks on one subject."""

    def __init__(self, subject: str) -> None:
        self.subject = subject
        self.results: list[Result] = []
        self._cause: Exception | None = None

    @property
    def passed(self) -> bool:
        return all(result.status != "failed" for result in self.results)

    def run(self, *checks: Callable[[], object]) -> bool:
        """Run each check under its function's name, and say whether none has failed so far."""
        for check in checks:
            status, message = "ok", ""
            try:
                with GlobalStreams(np.random.SeedSequence(0)):
                    check()
            except Doubt as doubt:
                status, message = "warning", str(doubt)
            except Fault as fault:
                status, message = "failed", str(fault)
            except Exception as error:
                status, message = "failed", f"raised {type(error).__name__}: {error}"
                self._cause = self._cause or error
            self.results.append(Result(check.__name__.replace("_", " "), status, message))
        return self.passed

    def conclude(self) -> None:
        """Warn of each doubt, and raise one AssertionError for all the faults."""
        __tracebackhide__ = True
        faults = ""
        for name, status, message in self.results:
            if status == "warning":
                warnings.warn(f"{self.subject}: {name}: {message}", stacklevel=3)
            elif status == "failed":
                faults += f"\n- {name}: {message}"
        if faults:
            raise AssertionError(f"{self.subject} fails these checks:{faults}") from self._cause


def seed_generators(seed: int) -> None:
    """Seed the global generators, which inside a check are not the caller's."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    for generator in _torch_generators() if "torch" in sys.modules else ():
        generator.manual_seed(seed)


def repickled(value: Any) -> Any:
    """`value` as another process would get it.

    Its classes are kept by reference. Loading a class that cloudpickle sent by value, as it does
    those of a script, would overwrite the caller's class with the copy.
    """
    cloudpickle.dumps(value)  # the classes must be able to travel too
    classes: dict[int, type] = {}

    class Pickler(cloudpickle.Pickler):
        def persistent_id(self, part: Any) -> int | None:
            return id(classes.setdefault(id(part), part)) if isinstance(part, type) else None

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, key: int) -> type:
            return classes[key]

    file = io.BytesIO()
    Pickler(file).dump(value)
    return Unpickler(io.BytesIO(file.getvalue())).load()


def misfits(name: str, space: Any, sample: Any) -> Iterator[tuple[str, str]]:
    """How one sample fails to be of `space`: (shape, dtype or value; a sentence) for each way.

    A Box's `bounds`, and its floats' `precision`, are kinds of their own.
    """
    kind = kind_of(space)
    if kind == "dict":
        if not isinstance(sample, Mapping) or sample.keys() != space.spaces.keys():
            found = list(sample) if isinstance(sample, Mapping) else f"a {type(sample).__name__}"
            yield "shape", f"{name} must have the keys {list(space.spaces)}, but got {found}"
        else:
            for key, child in space.spaces.items():
                yield from misfits(f"{name}[{key!r}]", child, sample[key])
    elif kind == "tuple":
        if not isinstance(sample, tuple | list) or len(sample) != len(space.spaces):
            yield "shape", f"{name} must be a tuple of {len(space.spaces)}, but got {sample!r}"
        else:
            for index, child in enumerate(space.spaces):
                yield from misfits(f"{name}[{index}]", child, sample[index])
    elif kind != "other":
        yield from _leaf_misfits(name, space, sample)
    elif not space.contains(sample):
        yield "value", f"{name} must be in {space}, but got {sample!r}"


def _leaf_misfits(name: str, space: Any, sample: Any) -> Iterator[tuple[str, str]]:
    array, dtype, shape = np.asarray(sample), np.dtype(space.dtype), tuple(space.shape or ())
    is_box = kind_of(space) == "box"
    if array.shape != shape or array.dtype.kind not in "biuf":
        found = f"shape {array.shape}" if array.shape != shape else f"a {type(sample).__name__}"
        yield "shape", f"{name} must be numbers of shape {shape}, but got {found}"
        return
    # Any integers will do for a choice, and a Python number has no width to get wrong.
    any_width = not is_box or not hasattr(sample, "dtype")
    same_kind = (array.dtype.kind == "f") == (dtype.kind == "f")
    if array.dtype != dtype and not (any_width and same_kind):
        problem = "precision" if same_kind and dtype.kind == "f" else "dtype"
        yield problem, f"{name} must have dtype {dtype}, but got {array.dtype}"
    low, high = (np.broadcast_to(bound, shape) for bound in bounds_of(space) or ())
    finite = np.isfinite(array)
    rounded = array.astype(dtype) if same_kind and dtype.kind == "f" else array
    if len(bad := np.argwhere(~finite | (rounded < low) | (rounded > high))):
        index = tuple(bad[0].tolist())
        where = f"{name}{list(index) if index else ''}"
        if finite.all():
            limits = f"from {low[index]} to {high[index]}"
            yield (
                "bounds" if is_box else "value",
                f"{where} must be {limits}, but is {array[index]}",
            )
        else:
            yield "value", f"{name} must be finite, but holds {array[~finite][0]}"
