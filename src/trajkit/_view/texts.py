"""Any value as text, and many texts in a given room."""

import json
from collections.abc import Sequence

import numpy as np

_SHORTEST = 16


def as_text(value: object) -> str:
    """Strings stay as they are."""
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, float | np.floating):
        return f"{value:.6g}"
    return str(value)


def clipped(text: str, limit: int) -> str:
    """Without its middle, if it is longer."""
    note = f" [… {len(text) - limit:,} characters left out …] "
    if len(text) <= limit + len(note):
        return text
    return text[: limit - limit // 2] + note + text[-(limit // 2) :]


def fitted(texts: Sequence[str], room: int) -> list[str]:
    """With the longest clipped until all take `room` bytes, or until all are short."""
    result, limit = list(texts), min(room, max(map(len, texts), default=0))
    while limit > _SHORTEST and size_of(result) > room:
        limit = max(_SHORTEST, limit * 2 // 3)
        result = [clipped(text, limit) for text in texts]
    return result


def size_of(data: object) -> int:
    """At most what it takes in the page, where markup is escaped."""
    text = json.dumps(data)
    return len(text) + 5 * sum(map(text.count, "<>&'\""))
