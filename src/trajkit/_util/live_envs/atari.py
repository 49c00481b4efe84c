"""Pickling ALE's emulator, with the action that it holds for sticky actions."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from trajkit._util.live_envs.held_action import NOOP, HeldAction, read_held_action
from trajkit._util.live_envs.kinds import Reduction

if TYPE_CHECKING:
    from ale_py import ALEInterface

_SETTINGS = {
    "Int": (
        "random_seed",
        "system_random_seed",
        "frame_skip",
        "max_num_frames",
        "max_num_frames_per_episode",
        "paddle_min",
        "paddle_max",
        "reward_min",
        "reward_max",
    ),
    "Float": ("repeat_action_probability",),
    "Bool": ("color_averaging", "truncate_on_loss_of_life", "display_screen", "sound", "sound_obs"),
    "String": ("cpu",),
}
# Its first draw is over 0.99999, so the first action does not stick.
_UNSTICKY_SEED = 91519


def obstacle_in(emulator: "ALEInterface") -> str | None:
    """Why a copy of the emulator would not go on exactly, or None."""
    if not emulator.getString("rom_file"):
        return "its emulator has no game loaded"
    if _held_action(emulator) is None:
        return "this build of ale-py does not give out the sticky action that it holds"
    return None


def reduce_emulator(emulator: "ALEInterface") -> Reduction | None:
    if obstacle_in(emulator):
        return None
    settings = {
        (kind, name): getattr(emulator, f"get{kind}")(name)
        for kind, names in _SETTINGS.items()
        for name in names
    }
    state = emulator.cloneState(include_rng=True).serialize()
    return restore_emulator, (
        emulator.getString("rom_file"),
        settings,
        state,
        _held_action(emulator),
    )


def _held_action(emulator: "ALEInterface") -> HeldAction | None:
    if emulator.getFloat("repeat_action_probability") and emulator.getEpisodeFrameNumber():
        return read_held_action(emulator)
    return NOOP


def restore_emulator(
    rom: str, settings: dict[tuple[str, str], float | str], state: bytes, held: HeldAction
) -> "ALEInterface":
    import ale_py
    from ale_py import roms

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    emulator = ale_py.ALEInterface()
    for (kind, name), value in settings.items():
        getattr(emulator, f"set{kind}")(name, value)
    emulator.setInt("random_seed", _UNSTICKY_SEED)
    # On another machine the same game lies elsewhere.
    emulator.loadROM(rom if os.path.isfile(rom) else roms.get_rom_path(Path(rom).stem))
    emulator.setInt("random_seed", int(settings["Int", "random_seed"]))
    emulator.act(*held)  # restoring a state leaves it held
    emulator.restoreState(ale_py.ALEState(state))
    return emulator
