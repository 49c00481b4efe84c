"""Pickling ALE's emulator, with the action that it holds for sticky actions."""

import os
import zlib
from pathlib import Path
from typing import TYPE_CHECKING

from trajkit._live.kinds.held_action import NOOP, HeldAction, read_held_action
from trajkit._live.kinds.origins import origin
from trajkit._live.reducing import PicklerView, Reduction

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
    "Bool": ("color_averaging", "truncate_on_loss_of_life", "display_screen", "sound"),
    "String": ("cpu",),
}
# Its first draw is over 0.99999, so the first action does not stick.
_UNSTICKY_SEED = 91519


def is_emulator(cls: type) -> bool:
    return origin(cls) in (("ale_py", "ALEInterface"), ("trajkit", "RestoredEmulator"))


def obstacle_in(emulator: "ALEInterface") -> str | None:
    """Why a copy of the emulator would not go on exactly, or None."""
    if not emulator.getString("rom_file"):
        return "its emulator has no game loaded"
    if emulator.getBool("sound_obs"):
        return "ALE does not give out the state of its sound, which sound_obs observes"
    if emulator.getBool("color_averaging") and emulator.getInt("frame_skip") == 1:
        return "ALE does not give out the last frame, with which color_averaging blends the next"
    if _held_action(emulator) is None:
        return "this build of ale-py does not give out the sticky action that it holds"
    return None


def reduce_emulator(emulator: "ALEInterface", context: PicklerView) -> Reduction | None:
    if obstacle_in(emulator):
        return None
    settings = {
        (kind, name): getattr(emulator, f"get{kind}")(name)
        for kind, names in _SETTINGS.items()
        for name in names
    }
    state = emulator.cloneState(include_rng=True).serialize()
    screens = {}
    for name in ("getScreen", "getScreenRGB", "getScreenGrayscale"):
        screen = getattr(emulator, name)()
        screens[name] = screen.shape, zlib.compress(screen, 1)
    rom = emulator.getString("rom_file")
    return restore_emulator, (rom, settings, state, _held_action(emulator), screens)


def _held_action(emulator: "ALEInterface") -> HeldAction | None:
    if emulator.getFloat("repeat_action_probability") and emulator.getEpisodeFrameNumber():
        return read_held_action(emulator)
    return NOOP


def restore_emulator(
    rom: str,
    settings: dict[tuple[str, str], float | str],
    state: bytes,
    held: HeldAction,
    screens: dict[str, tuple[tuple[int, ...], bytes]],
) -> "ALEInterface":
    import ale_py
    from ale_py import roms

    from trajkit._live.kinds.restored_emulator import RestoredEmulator

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    emulator = RestoredEmulator()
    for (kind, name), value in settings.items():
        getattr(emulator, f"set{kind}")(name, value)
    emulator.setInt("random_seed", _UNSTICKY_SEED)
    # On another machine the same game lies elsewhere.
    emulator.loadROM(rom if os.path.isfile(rom) else roms.get_rom_path(Path(rom).stem))
    emulator.setInt("random_seed", int(settings["Int", "random_seed"]))
    emulator.act(*held)  # restoring a state leaves it held
    emulator.restoreState(ale_py.ALEState(state))
    emulator.show(screens)
    return emulator
