"""Reading the action that ALE repeats when the next one does not take.

`cloneState` leaves it out, and no method gives it. Playing frames to see what it does would draw
over the env's screen. So it is read from the emulator's memory, at a place that is found by trying
known actions on a spare emulator. Nothing is written, and a wrong address is an error, not a crash.
"""

import ctypes
import os
import struct
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ale_py import ALEInterface

HeldAction = tuple[int, float]  # the action, and the strength with which it turns a paddle
NOOP: HeldAction = (0, 1.0)

_RECORD = struct.Struct("iif")  # the first player's action, the second's, the first's strength
_SECOND_PLAYER_NOOP = 18
_POINTER = struct.Struct("P")
_SEARCHED = 2**20  # bytes; the record follows half a megabyte of color tables
_PAGE = 4096


def read_held_action(emulator: "ALEInterface") -> HeldAction | None:
    """None if this build of ale-py keeps it in some other way."""
    if (place := _find_place(emulator.getString("rom_file"))) is None:
        return None
    return _read_record(emulator, *place)


_places: list[tuple[int, int] | None] = []


def _find_place(rom: str) -> tuple[int, int] | None:
    if not _places:  # it is the same for all games
        _places.append(_search(rom))
    return _places[0]


def _search(rom: str) -> tuple[int, int] | None:
    """Where an emulator has the pointer to its environment, and where that has the record."""
    from ale_py import ALEInterface

    spare = ALEInterface()
    spare.setFloat("repeat_action_probability", 0.0)
    spare.loadROM(rom)
    spare.act(11, 0.8125)
    wanted = _RECORD.pack(11, _SECOND_PLAYER_NOOP, 0.8125)
    places = []
    for slot in range(0, ALEInterface.__basicsize__ - _POINTER.size + 1, _POINTER.size):
        if (offset := _read(_pointer(spare, slot), _SEARCHED).find(wanted)) >= 0:
            places.append((slot, offset))
    spare.act(4, 0.375)
    places = [place for place in places if _read_record(spare, *place) == (4, 0.375)]
    # Other objects may happen to lie before the environment. Its own pointer is the nearest.
    return min(places, key=lambda place: place[1], default=None)


def _read_record(emulator: "ALEInterface", slot: int, offset: int) -> HeldAction | None:
    data = _read(_pointer(emulator, slot) + offset, _RECORD.size)
    if len(data) < _RECORD.size:
        return None
    action, second, strength = _RECORD.unpack(data)
    return (action, strength) if second == _SECOND_PLAYER_NOOP and 0 <= action < second else None


def _pointer(emulator: "ALEInterface", slot: int) -> int:
    return _POINTER.unpack(ctypes.string_at(id(emulator) + slot, _POINTER.size))[0]


def _read(address: int, size: int) -> bytes:
    """Up to `size` bytes, as far as they exist. The kernel reads them, so it checks the address."""
    data = bytearray()
    source, sink = os.pipe()
    try:
        while len(data) < size:
            start = address + len(data)
            count = min(size - len(data), _PAGE - start % _PAGE)
            written = os.write(sink, (ctypes.c_char * count).from_address(start))
            data += os.read(source, written)
    except (OSError, OverflowError, ValueError):
        pass
    finally:
        os.close(source)
        os.close(sink)
    return bytes(data)
