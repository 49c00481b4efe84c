"""A record: a JSON header that describes nested dicts and tuples, then the arrays in them."""

import mmap
import struct
import zlib
from collections.abc import Mapping
from functools import cached_property
from typing import Any, BinaryIO

import numpy as np

from trajkit.data._shared import KeyPath, columns
from trajkit.io import _arrays as arrays
from trajkit.io import _values as values
from trajkit.io._arrays import StoredArray
from trajkit.io._objects import READERS, StoredObjects, pack_objects

MAX_HEADER_BYTES = 64 << 20
MAX_TREE_DEPTH = 72  # 32 levels of spaces take two each

_SIZES = struct.Struct("<QI")  # of the record, and of its header
_PREFIX_BYTES = _SIZES.size + 4  # with a CRC


class NewRecord:
    """A record that is ready to write. What cannot be stored raises here, before any write.

    Args:
        summary: JSON values that a reader needs before it looks at the content.
        content: A dict of nested dicts and tuples of arrays and plain data.
        version: The oldest format whose readers would read it rightly, ragged columns aside.
    """

    def __init__(
        self, summary: Mapping[str, object], content: Mapping[str, object], version: int = 1
    ) -> None:
        self.version = version
        self._arrays: list[np.ndarray] = []
        self._data_bytes = 0
        header = values.to_json({**summary, "content": self._encode(content, ())})
        self._header = header.ljust(arrays.round_up(len(header), arrays.WORD.itemsize))
        if len(self._header) > MAX_HEADER_BYTES:
            raise ValueError(
                f"Cannot save: describing the keys and columns takes {len(header)} bytes, and "
                f"the limit is {MAX_HEADER_BYTES}. Use fewer or shorter info keys."
            )
        self.size = _PREFIX_BYTES + len(self._header) + self._data_bytes

    def write(self, file: BinaryIO) -> None:
        sizes = _SIZES.pack(self.size, len(self._header))
        file.write(sizes + zlib.crc32(sizes + self._header).to_bytes(4, "little") + self._header)
        for array in self._arrays:
            arrays.write_array(file, array)

    def _encode(self, tree: object, path: KeyPath) -> object:
        try:
            if len(path) > MAX_TREE_DEPTH:
                raise values.NotStorable(f"data nested more than {MAX_TREE_DEPTH} deep")
            if isinstance(tree, dict):
                pairs = [
                    [_encode_key(key, path), self._encode(child, (*path, key))]
                    for key, child in tree.items()
                ]
                return {"dict": pairs}
            if isinstance(tree, tuple):
                items = [self._encode(child, (*path, index)) for index, child in enumerate(tree)]
                return {"tuple": items}
            if not isinstance(tree, np.ndarray):
                return values.encode(tree)
            if tree.dtype != object:
                return {"column": self._place(tree)}
            shape = values.describe_shape(tree)
            tag, bounds, data = pack_objects(tree)
            if tag != "object_column":
                self.version = max(self.version, 3)
            places = {"bounds": self._place(bounds), READERS[tag].DATA_KEY: self._place(data)}
            return {tag: {"shape": shape, **places}}
        except values.NotStorable as error:
            raise ValueError(cannot_store(path, error)) from None

    def _place(self, array: np.ndarray) -> dict[str, object]:
        place = {**values.describe_layout(array), "offset": self._data_bytes}
        self._arrays.append(array)
        self._data_bytes += arrays.extent(array.nbytes)
        return place


def _encode_key(key: object, path: KeyPath) -> object:
    try:
        return values.encode(key)
    except values.NotStorable as error:
        raise ValueError(cannot_store((*path, key), f"{error} as its key")) from None


def cannot_store(path: KeyPath, what: object) -> str:
    """The message for a column that is not plain data."""
    name = columns.path_name(str(path[0]), path[1:])
    return (
        f"Cannot store {name}: it has {what}, and only plain data "
        "is stored (numbers, text, bytes, None, arrays, and lists, tuples, sets and dicts of "
        f"them). {how_to_leave_out(path)}"
    )


def how_to_leave_out(path: KeyPath) -> str:
    """Advice for the column at `path`, which begins with its field."""
    field, *keys = path
    if not str(field).endswith("_infos") or not keys:
        return "Convert it first."
    return (
        f"Convert it, or leave it out: batch.replace({field}={{key: column for key, "
        f"column in batch.{field}.items() if key != {keys[0]!r}}})"
    )


class StoredRecord:
    """The record at `position`, which must stop by `end`. Only its header is read.

    Attributes:
        summary: The header's JSON values.
        stop: Where the next record begins.
        data_bytes: The room that its arrays take.
    """

    def __init__(self, file: BinaryIO, position: int, end: int) -> None:
        if end - position < _PREFIX_BYTES:
            raise ValueError(f"there is no room for a record at byte {position}")
        prefix = bytearray(_PREFIX_BYTES)
        arrays.read_into(file, position, prefix)
        size, header_bytes = _SIZES.unpack_from(prefix)
        self._data_start, self.stop = position + _PREFIX_BYTES + header_bytes, position + size
        if not self._data_start <= self.stop <= end:
            raise ValueError(f"the record at byte {position} declares more than the file holds")
        self.data_bytes = self.stop - self._data_start
        if header_bytes > MAX_HEADER_BYTES:
            raise ValueError(f"a header declares more than the limit of {MAX_HEADER_BYTES} bytes")
        header = bytearray(header_bytes)
        arrays.read_into(file, position + _PREFIX_BYTES, header)
        crc = int.from_bytes(prefix[_SIZES.size :], "little")
        if zlib.crc32(prefix[: _SIZES.size] + header) != crc or header_bytes % arrays.WORD.itemsize:
            raise ValueError(f"the header of the record at byte {position} fails its checksum")
        self.summary = values.from_json(bytes(header))
        self._encoded = self.summary.pop("content")

    @cached_property
    def content(self) -> dict[str, Any]:
        """The nested dicts and tuples, with a StoredArray or StoredObjects for each array."""
        self._cursor = self._data_start
        content = self._decode(self._encoded, ())
        if self._cursor != self.stop or not isinstance(content, dict):
            raise ValueError("a record's arrays do not fill it")
        return content

    def _decode(self, node: object, path: KeyPath) -> object:
        if len(path) > MAX_TREE_DEPTH:
            raise ValueError(f"its content is nested deeper than the limit of {MAX_TREE_DEPTH}")
        if not isinstance(node, dict):
            return values.decode(node)
        ((tag, body),) = node.items()
        if tag == "dict":
            pairs = [(values.decode(key), child) for key, child in body]
            return {key: self._decode(child, (*path, key)) for key, child in pairs}
        if tag == "tuple":
            return tuple(self._decode(child, (*path, index)) for index, child in enumerate(body))
        if tag != "column" and tag not in READERS:
            return values.decode(node)
        name = columns.path_name(str(path[0]), path[1:])
        if tag == "column":
            return self._locate(name, body)
        shape, bounds = values.parse_shape(body["shape"]), self._locate(name, body["bounds"])
        return READERS[tag](name, shape, bounds, self._locate(name, body[READERS[tag].DATA_KEY]))

    def _locate(self, name: str, place: dict[str, Any]) -> StoredArray:
        """Arrays lie end to end, so together they never declare more than the file holds."""
        dtype, shape = values.parse_dtype(place["dtype"]), values.parse_shape(place["shape"])
        if place["offset"] != self._cursor - self._data_start:
            raise ValueError(f"{name} does not begin where the array before it ends")
        stored = StoredArray(name, dtype, shape, self._cursor)
        self._cursor += arrays.extent(stored.nbytes)
        if self._cursor > self.stop:
            raise ValueError(f"{name} declares {stored.nbytes} bytes, more than the file holds")
        return stored


def read_tree(
    file: BinaryIO, tree: object, rows: range | None = None, mapping: mmap.mmap | None = None
) -> Any:
    """Part of a record's content with its arrays read, or only their `rows`, or mapped."""

    def read(leaf: object) -> object:
        if mapping is not None and isinstance(leaf, StoredArray):
            return leaf.map(mapping)
        return leaf.read(file, rows) if isinstance(leaf, StoredArray | StoredObjects) else leaf

    return columns.map_leaves(read, tree)


def stored_arrays(tree: object) -> list[StoredArray | StoredObjects]:
    """The arrays in part of a record's content."""
    return [
        leaf for _, leaf in columns.leaves(tree) if isinstance(leaf, StoredArray | StoredObjects)
    ]
