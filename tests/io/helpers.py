"""Strict comparison, and editing a file by the documented layout, checksums included."""

import json
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest

from trajkit.cli import main
from trajkit.data import _columns as columns


def assert_identical(actual, expected, where="value"):
    """Stricter than ==: types, dtypes, key order and every bit."""
    if hasattr(expected, "_FIELDS"):
        assert type(actual) is type(expected)
        assert actual.env_spec == expected.env_spec
        assert_identical(actual._fields(), expected._fields(), "batch")
    elif isinstance(expected, dict):
        assert isinstance(actual, dict), where
        assert_identical(list(actual), list(expected), f"the keys of {where}")
        for key in expected:
            assert_identical(actual[key], expected[key], columns.path_name(where, [key]))
    elif isinstance(expected, np.ndarray):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), where
        if expected.dtype == object:
            assert_identical(list(actual.flat), list(expected.flat), where)
        else:
            assert actual.tobytes() == expected.tobytes(), where
    else:
        assert type(actual) is type(expected), where
        if isinstance(expected, list | tuple):
            assert len(actual) == len(expected), where
            for index, pair in enumerate(zip(actual, expected)):
                assert_identical(*pair, f"{where}[{index}]")
        else:
            assert actual == expected or repr(actual) == repr(expected), where


def objects(*values):
    return np.fromiter(values, object, len(values))


def split_file(data):
    """Each record as `[header, arrays]`; arrays are their bytes, by offset, without checksums."""
    records, position = [], 32
    while position < len(data):
        size, header_bytes = struct.unpack_from("<QI", data, position)
        start = position + 16 + header_bytes
        header = json.loads(data[position + 16 : start])
        arrays = []
        for place in find(header, "offset"):
            nbytes = np.dtype(place["dtype"]).itemsize * int(np.prod(place["shape"]))
            arrays.append(bytearray(data[start + place["offset"] :][:nbytes]))
        records.append([header, arrays])
        position += size
    return records


def join_file(records, version=1, identity=bytes(8)):
    """The inverse of `split_file`, with fresh checksums. A header may be given as bytes."""
    body = b""
    for header, arrays in records:
        text = header if isinstance(header, bytes) else json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        data = b""
        for array in arrays:
            position = 32 + len(body) + 16 + len(text) + len(data)
            padded = bytes(array) + bytes(-len(array) % 8)
            data += padded
            for start in range(0, len(padded), 4096):
                words = np.frombuffer(padded[start : start + 4096], "<u8").tolist()
                data += struct.pack("<Q", (position + start + sum(words)) % 2**64)
        sizes = struct.pack("<QI", 16 + len(text) + len(data), len(text))
        body += sizes + struct.pack("<I", zlib.crc32(sizes + text)) + text + data
    preamble = struct.pack("<8sIQ8s", b"\x89TRAJKIT", version, 32 + len(body), identity)
    return preamble + struct.pack("<I", zlib.crc32(preamble)) + body


def find(node, key):
    """The JSON objects that have `key`, in order."""
    return [each for each in containers(node) if isinstance(each, dict) and key in each]


def containers(node):
    if isinstance(node, dict | list):
        yield node
        for child in node.values() if isinstance(node, dict) else node:
            yield from containers(child)


def shared_file(*parts):
    path = Path(__file__).parents[3].joinpath("shared", "data", *parts)
    if not path.exists():
        pytest.skip("needs ../shared/data")
    return path


def refusal(capsys, source, *options):
    """What `trajkit convert` says in its one line. It must write nothing."""
    folder = source.parent / "converted"
    assert main(["convert", str(source), str(folder / "out.traj"), *options]) == 2
    assert not list(folder.glob("*"))
    (line,) = capsys.readouterr().err.splitlines()
    return line
