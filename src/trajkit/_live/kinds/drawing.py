"""Pickling the pygame surfaces, clocks and fonts that an env keeps for rendering."""

import os
import zlib
from typing import TYPE_CHECKING

import numpy as np

from trajkit._live.reducing import PicklerView, Reduction

if TYPE_CHECKING:
    from pygame import Surface
    from pygame.freetype import Font

Color = tuple[int, ...]


def is_supported(value: object) -> bool:
    """Whether `reduce_pygame` can do it. `pygame.font`'s fonts do not say what file they read."""
    return type(value).__name__ != "Font" or os.path.isfile(getattr(value, "path", ""))


def reduce_pygame(value: object, context: PicklerView) -> Reduction | None:
    import pygame

    if isinstance(value, pygame.Surface):
        try:
            return _reduce_surface(value)
        except pygame.error:  # a window that has been closed
            return type(None), ()
    if not is_supported(value):
        return None
    if hasattr(value, "path") and hasattr(value, "size"):
        return restore_font, (value.path, value.size)
    return type(value), ()


def _reduce_surface(surface: "Surface") -> Reduction:
    import pygame

    if surface is pygame.display.get_surface():
        return restore_window, (surface.get_size(),)
    if surface.get_parent() is not None:  # its rows are not next to each other
        surface = surface.copy()
    memory = np.asarray(surface.get_buffer())
    pixels = zlib.compress(memory.data, 1) if memory.max(initial=0) else None
    depth = surface.get_bitsize()
    layout = surface.get_size(), surface.get_flags() & pygame.SRCALPHA, depth, surface.get_masks()
    palette = list(map(tuple, surface.get_palette())) if depth == 8 else None
    return restore_surface, (layout, pixels, palette, surface.get_colorkey(), surface.get_alpha())


def restore_surface(
    layout: tuple[tuple[int, int], int, int, Color],
    pixels: bytes | None,
    palette: list[Color] | None,
    colorkey: Color | None,
    alpha: int | None,
) -> "Surface":
    import pygame

    pygame.font.init()  # envs start pygame when they make their surface, and then never again
    surface = pygame.Surface(*layout)
    if pixels is not None:
        surface.get_buffer().write(zlib.decompress(pixels))
    if palette is not None:
        surface.set_palette(palette)
    surface.set_colorkey(colorkey)
    if alpha != surface.get_alpha():
        surface.set_alpha(alpha)
    return surface


def restore_window(size: tuple[int, int]) -> "Surface":
    import pygame

    pygame.font.init()
    return pygame.display.get_surface() or pygame.display.set_mode(size)


def restore_font(path: str, size: float) -> "Font":
    from pygame import freetype

    freetype.init()
    # An env that is resumed on another machine may find the file gone, and need not draw at all.
    return freetype.Font(path if os.path.isfile(path) else None, size)
