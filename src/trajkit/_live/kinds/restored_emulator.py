"""An emulator that shows the screen of the one it was copied from. ALE's states have no screen."""

import functools
import zlib
from collections.abc import Callable

import numpy as np
from ale_py import ALEInterface

_REDRAWING = ("act", "reset_game", "loadROM", "restoreState", "restoreSystemState")


class RestoredEmulator(ALEInterface):
    """It overrides methods only until it draws a frame itself, so later steps cost no more."""

    def show(self, screens: dict[str, tuple[tuple[int, ...], bytes]]) -> None:
        """Make each named method give the compressed pixels of that shape."""
        for name, screen in screens.items():
            setattr(self, name, functools.partial(_read_screen, *screen))
        for name in _REDRAWING:
            setattr(self, name, functools.partial(self._redraw, getattr(ALEInterface, name)))

    def _redraw(self, method: Callable[..., object], *args: object, **kwargs: object) -> object:
        if method is not ALEInterface.act or not self.game_over():  # then no frame is played
            vars(self).clear()
        return method(self, *args, **kwargs)


def _read_screen(
    shape: tuple[int, ...], pixels: bytes, out: np.ndarray | None = None
) -> np.ndarray | None:
    screen = np.frombuffer(zlib.decompress(pixels), np.uint8).reshape(shape)
    if out is None:
        return screen.copy()
    out[...] = screen.reshape(out.shape)
    return None
