"""save_checkpoint and load_checkpoint.

The file's first block has a pickle of the generators, then one of the script's outline and its
generators, then one of the numbers that the run reads from variables. The second is a pickle of the
objects, and the others are their large arrays.
"""

import contextlib
import io
import os
import pickle
import types
import warnings
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from typing import Any

from gymnasium.utils import EzPickle

from trajkit._checkpoint.file import use_blocks
from trajkit._checkpoint.left_out import check_nothing_left_out, is_of_interest
from trajkit._checkpoint.ranks import file_for_rank, write_for_rank
from trajkit._checkpoint.script_generators import States, script_generators, set_script_generators
from trajkit._live import dumps_exactly, pickled_if_possible, uncaptured
from trajkit._live.kinds.scripts import end_loading, from_script
from trajkit._live.numbers import Numbers, restore_numbers, watched_numbers
from trajkit._live.pickler import LARGE_BYTES, Pickler
from trajkit._live.reducing import Purpose
from trajkit._live.script import SCRIPT_NAMES, loading_script, outline, own_script
from trajkit._state import State
from trajkit._util.files import Path
from trajkit._util.global_generators import generators_in_use, set_global_generators
from trajkit.policies._shared import is_policy
from trajkit.sampler._shared import NotSavableNowError, StatefulByValue, is_any_open, reduce_future


def save_checkpoint(path: Path, *, exact: bool = True, **objects: object) -> None:
    """Save the objects together, and the global `random`, numpy and torch generators.

    A sampler or Collector among them resumes bit for bit, with its envs' state, open episodes and
    policy state. A pending `request` is finished first. Saving does not change the run. The write
    is atomic: after a kill, the file at `path` is the complete old checkpoint or the new one.

    Tensors keep their devices, strides, shared storage and gradients. A replay buffer's content is
    written without a copy in memory, even from a `directory=`. A Dataset's file stays as it is, and
    after loading it skips the batches that the run had appended since. No other thread may change
    the objects while they are saved.

    In a job of several ranks, each rank's last two saves are kept in `by-rank/` beside `path`, so
    all may give one path. No rank waits for another.

    Args:
        path: The file.
        exact: With False, an env whose state cannot be captured gives a warning and no ValueError.
            After loading, its worker starts new episodes, and its wrappers may start over.
        **objects: Anything that cloudpickle takes. Shared parts are still shared after loading.

    Raises:
        TypeError: An object cannot be saved. The message names it.
        ValueError: They lack what the run learns: the module that an optimizer trains, or a network
            or table that their code reads from a global of the script or of your modules. Or they
            have only the state_dict of a Collector's network.
        RuntimeError: One of a sampler's calls is under way. In a signal handler, set a flag, and
            let your loop save.
    """
    if not isinstance(exact, bool):
        raise TypeError(
            f"exact must be True or False, but got {exact!r}. Name your object otherwise."
        )
    with contextlib.ExitStack() as held:
        reducer = _Reducer(held)
        try:
            data, buffers = Pickler(Purpose.EXACT, LARGE_BYTES, reducer).dumps(objects)
        except NotSavableNowError as error:
            raise RuntimeError(str(error)) from None
        except Exception as error:
            name = _first_to_fail(objects, reducer)
            raise TypeError(
                f"Cannot save {name} in a checkpoint: {error}. Leave it out, or give the class of "
                "what cannot be pickled a __getstate__."
            ) from error
        check_nothing_left_out(objects, reducer.met)
        given = [env for env in objects.values() if hasattr(env, "step") and hasattr(env, "reset")]
        if reasons := dict.fromkeys(reducer.reasons + uncaptured(given)):
            problem = f"Cannot capture the state of {'; '.join(reasons)}."
            if exact:
                raise ValueError(
                    f"{problem} Give exact=False to save all the rest: after loading, those lanes "
                    "start new episodes, and their wrappers' statistics may start over. An env of "
                    "your own is captured if it has a __getstate__ and a __setstate__."
                )
            warnings.warn(f"{problem} Its lanes will start new episodes.", RuntimeWarning, 2)
        script = outline(), script_generators()
        process = dumps_exactly(generators_in_use()) + pickle.dumps(script, 5)
        process += dumps_exactly(watched_numbers())
        write_for_rank(path, [memoryview(process), memoryview(data), *buffers])


def load_checkpoint(path: Path) -> dict[str, Any]:
    """The objects that `save_checkpoint` saved, by name. It also restores the global generators.

    A checkpoint is a pickle, and can run any code: load only those that you trust. The classes
    and functions of the loading script take the place of those saved, in every process. A sampler's
    workers start at its first call. Its `pending` has the batch of a request that was under way.

    A setting that an env or a Collector's policy reads from a global, a class or a global config is
    restored too, unless it is now other than it was when the saved run began. That is a number, a
    flag, a string, or a container of up to 1,000 of them.

    While a sampler is open, a checkpoint of only networks or policies, such as an opponent, does
    not resume a run, and so leaves the generators and numbers alone.

    A lambda or nested function gets the script's code in the same place, and keeps its saved
    closure. Code that the script lacks runs as it was saved. A worker process keeps its own copy
    of a global that is an object, such as a generator, or that it has changed.

    In a job whose ranks all saved, each gets its own part of the last save that all completed.

    Raises:
        trajkit.io.FormatError: The file is truncated, damaged, too new, or not a checkpoint.
        ValueError: A saved lambda or nested function was edited in a way that cannot be followed.
    """
    is_in_run = is_any_open()
    try:
        generators, of_script, numbers, objects = use_blocks(file_for_rank(path), _unpickle)
    except (ImportError, AttributeError) as error:
        raise pickle.UnpicklingError(
            f"The checkpoint {os.fspath(path)} needs code that is not here: {error}"
        ) from error
    if not (is_in_run and _are_only_models(objects.values())):
        set_global_generators(generators)  # last, since imports and envs may draw
        set_script_generators(of_script)
        restore_numbers(numbers)
    end_loading()
    return objects


def _are_only_models(objects: Iterable[object]) -> bool:
    """Whether there are networks, policies or their state_dicts, and else only numbers or text."""

    def is_model(value: object) -> bool:
        if isinstance(value, Mapping):
            return bool(value) and all(hasattr(each, "requires_grad") for each in value.values())
        return is_policy(value)

    others = [each for each in objects if not isinstance(each, int | float | str | None)]
    return bool(others) and all(map(is_model, others))


def _unpickle(blocks: list[memoryview]) -> tuple[State, States, Numbers, dict[str, object]]:
    process = io.BytesIO(blocks[0])
    generators = pickle.load(process)
    saved, of_script = pickle.load(process) if process.tell() < len(blocks[0]) else (None, {})
    numbers = pickle.load(process) if process.tell() < len(blocks[0]) else {}
    with loading_script(saved, blocks[1]).loading():
        return generators, of_script, numbers, pickle.loads(blocks[1], buffers=blocks[2:])


class _Reducer:
    """Reduces samplers, futures and what the script defines, and notes envs that are not captured.

    Args:
        held: Keeps the samplers from serving other threads until the checkpoint is written.

    Attributes:
        reasons: Why some of the samplers' envs are not captured.
        met: The code, Collectors, modules and optimizers that it was asked about.
    """

    def __init__(self, held: contextlib.ExitStack) -> None:
        self._held = held
        self.reasons: list[str] = []
        self.met: list[object] = []
        self._env_classes: set[type] = set()
        self._reduced: dict[int, tuple[object, object]] = {}  # pickling may take two passes

    def __call__(self, value: object) -> object:
        if is_of_interest(value):
            self.met.append(value)
        if isinstance(value, StatefulByValue):
            if id(value) not in self._reduced:
                self._reduced[id(value)] = value, value._checkpointed(self._held, self.reasons)
            return self._reduced[id(value)][1]
        if isinstance(value, Future):
            return reduce_future(value)
        if isinstance(value, type | types.FunctionType) and _is_in_script(value):
            return from_script, (value.__qualname__, pickled_if_possible(value))
        if isinstance(value, EzPickle) and type(value) not in self._env_classes:
            self._env_classes.add(type(value))
            self.reasons += uncaptured([value])
        return NotImplemented


def _is_in_script(value: type | types.FunctionType) -> bool:
    return value.__module__ in SCRIPT_NAMES and own_script().find(value.__qualname__) is value


def _first_to_fail(objects: dict[str, object], reducer: _Reducer) -> str:
    for name, value in objects.items():
        try:
            Pickler(Purpose.EXACT, LARGE_BYTES, reducer).dumps(value)
        except Exception:
            return f"{name!r} ({type(value).__name__})"
    return "these objects"
