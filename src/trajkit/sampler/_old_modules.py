"""The modules that pickles from version 0.1 name, and that have since moved."""

import importlib.machinery
import importlib.util
import sys

from trajkit._processes.pickling import Pickled
from trajkit._processes.tensors import restore_tensor
from trajkit._stepping.assembly import Origin
from trajkit.sampler._multi_agent import game, team, turns
from trajkit.sampler._old_pickles import OldObject
from trajkit.sampler._scheduling.messages import WorkerError
from trajkit.sampler._scheduling.transport import Copied

_OLD_NAMES: dict[str, dict[str, object]] = {
    "trajkit.envs._game": {"Game": game.Game, "Roster": game.Roster},
    "trajkit.sampler._ledger": {"Ledger": OldObject, "Origin": Origin},
    "trajkit.sampler._loop": {"Loop": OldObject},
    "trajkit.sampler._pickling": {"Pickled": Pickled},
    "trajkit.sampler._tape": {"Tape": OldObject},
    "trajkit.sampler._tensors": {"_tensor": restore_tensor},
    "trajkit.sampler._track": {"Track": OldObject},
    "trajkit.sampler._transport": {"Held": Copied, "WorkerError": WorkerError},
    "trajkit.sampler._turns": {"TurnTaker": turns.TurnTaker, "_Team": team.Team},
}


def register_old_modules() -> None:
    """Make those names importable. Python imports this package before any module in it."""
    for name, contents in _OLD_NAMES.items():
        module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, None))
        vars(module).update(contents)
        sys.modules[name] = module
