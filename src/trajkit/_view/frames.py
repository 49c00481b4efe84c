"""Arrays that are pictures, as images for the page."""

import base64
import io
import math
from typing import NamedTuple

import numpy as np
from PIL import Image

from trajkit._view.choice import spread

_LEAST_SIDE = 5
_LARGEST_SIDE = 400
_MOST_TILES, _TILES_ACROSS = 16, 4
_MOST_FRAMES = 500
_CODES_BELOW = 32  # uint8 values that stay under this are a grid's codes, and would look black


class Camera(NamedTuple):
    """`images` are data URLs, one for each of `steps`. `note` says what was done to them."""

    name: str
    steps: list[int]
    images: list[str]
    size: tuple[int, int]
    note: str


def is_picture(leaf: np.ndarray) -> bool:
    """Whether each row is one: grey, or with channels first or last, alone or in a stack."""
    shape = [size for size in leaf.shape[1:] if size > 1]
    if leaf.dtype.kind not in "biuf" or not leaf.size or not 2 <= len(shape) <= 4:
        return False
    return sorted(shape[-3:])[-2] >= _LEAST_SIDE


def camera(
    name: str, leaf: np.ndarray, final: np.ndarray | None, steps: np.ndarray, room: int
) -> Camera:
    """With as many of `steps` as fit in `room` bytes. Step `len(leaf)` is the `final` frame."""
    steps = steps if final is not None else steps[steps < len(leaf)]

    def frames(count: int) -> dict[int, np.ndarray]:
        chosen = steps[spread(len(steps), count)].tolist()
        return {step: leaf[step] if final is None or step < len(leaf) else final for step in chosen}

    wanted = frames(_MOST_FRAMES)
    limits = _limits(list(wanted.values()))

    def encoded(count: int, is_exact: bool) -> dict[int, str]:
        return {step: _url(_image(own, limits), is_exact) for step, own in frames(count).items()}

    def fitting(images: dict[int, str]) -> int:
        return int(room * len(images) / sum(map(len, images.values())))

    exact = encoded(5, True)
    lossy = exact if fitting(exact) >= len(wanted) else encoded(5, False)
    is_exact = fitting(exact) >= min(len(wanted), fitting(lossy))
    images = encoded(min(len(wanted), max(2, fitting(exact if is_exact else lossy))), is_exact)
    while 2 < len(images) > fitting(images):
        kept = np.array(list(images))[spread(len(images), max(2, fitting(images)))]
        images = {step: images[step] for step in kept.tolist()}

    tiles, size = _tiles(leaf[0]), _image(leaf[0], limits).size
    total = len(leaf) + (final is not None)
    notes = {
        f"{leaf.dtype} {list(leaf.shape[1:])}": True,
        f"{len(images):,} of {total:,} frames": len(images) < total,
        f"{min(len(tiles), _MOST_TILES)} of {len(tiles)} planes side by side": len(tiles) > 1,
        f"black is {limits[0]:.4g}, white {limits[1]:.4g}": limits != (0, 255),
        "shrunk": max(tiles.shape[1:3]) > _side(tiles),
        "compressed": not is_exact,
    }
    note = ", ".join(text for text, applies in notes.items() if applies)
    return Camera(name, list(images), list(images.values()), size, note)


def _tiles(frame: np.ndarray) -> np.ndarray:
    """`[K, H, W, 1 or 3]`. Three channels are RGB, and any other number are grey planes."""
    frame = frame.squeeze()
    if frame.ndim == 2:
        return frame[None, :, :, None]
    if frame.shape[-1] != 3 and (frame.shape[-3] == 3 or frame.shape[-3] < frame.shape[-1]):
        frame = np.moveaxis(frame, -3, -1)
    *_, height, width, planes = frame.shape
    depth = 3 if planes == 3 or (planes % 3 == 0 and frame.dtype == np.uint8) else 1
    stacked = frame.reshape(-1, height, width, planes // depth, depth)
    return np.moveaxis(stacked, 3, 1).reshape(-1, height, width, depth)


def _limits(frames: list[np.ndarray]) -> tuple[float, float]:
    """The values that are black and white."""
    low, high = math.inf, -math.inf
    for frame in frames:
        if (finite := frame[np.isfinite(frame)] if frame.dtype.kind == "f" else frame).size:
            low, high = min(low, float(finite.min())), max(high, float(finite.max()))
    if frames[0].dtype == np.uint8 and high >= _CODES_BELOW:
        return 0, 255
    if low >= 0 and high <= 1:
        return 0, 1
    return (low, high) if low < high else (min(low, 0), max(high, 0))


def _side(tiles: np.ndarray) -> int:
    return _LARGEST_SIDE if len(tiles) == 1 else _LARGEST_SIDE // 2


def _image(frame: np.ndarray, limits: tuple[float, float]) -> Image.Image:
    tiles, (low, high) = _tiles(frame)[:_MOST_TILES], limits
    if tiles.dtype != np.uint8 or limits != (0, 255):
        with np.errstate(all="ignore"):
            scaled = np.nan_to_num((tiles.astype(np.float64) - low) / (high - low))
        tiles = (scaled.clip(0, 1) * 255).round().astype(np.uint8)
    images = [Image.fromarray(tile if tile.shape[2] == 3 else tile[:, :, 0]) for tile in tiles]
    for image in images:
        image.thumbnail((_side(tiles), _side(tiles)))
    across, down = min(len(images), _TILES_ACROSS), -(-len(images) // _TILES_ACROSS)
    width, height = (side + 1 for side in images[0].size)  # with a line between tiles
    sheet = Image.new("RGB", (across * width - 1, down * height - 1), "grey")
    for index, image in enumerate(images):
        sheet.paste(image, (index % across * width, index // across * height))
    return sheet


def _url(image: Image.Image, is_exact: bool) -> str:
    file = io.BytesIO()
    image.save(file, "WEBP", lossless=is_exact, quality=25 if is_exact else 70, method=1)
    return f"data:image/webp;base64,{base64.b64encode(file.getvalue()).decode()}"
