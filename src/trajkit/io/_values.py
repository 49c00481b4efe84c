"""Plain data as JSON, exactly. What JSON lacks is an object with one key, which names its type."""

import base64
import json
import math
import re
import sys
from collections import OrderedDict
from typing import Any

import numpy as np

from trajkit.data._shared import FrozenCell, FrozenDict, FrozenList, columns

MAX_JSON_DEPTH = 384
MAX_AXES = 32

_DTYPE = re.compile(
    r"\|(b1|[iu]1|S[1-9]\d{0,8})"
    r"|[<>]([iuf][248]|c8|c16|U[1-9]\d{0,7}|[mM]8(\[([1-9]\d{0,8})?[a-zA-Z]{1,2}\])?)"
)
_COLLECTIONS = {"tuple": tuple, "set": set, "frozenset": frozenset}
_NESTING = np.zeros(256, np.int8)
_NESTING[list(b"[{")], _NESTING[list(b"]}")] = 1, -1


class NotStorable(ValueError):
    """The format has no exact form for a value. The message is a noun phrase that describes it."""


def to_json(encoded: object) -> bytes:
    # JSON's escapes would merge two lone surrogates into one character.
    text = json.dumps(encoded, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    return text.encode("utf-8", "surrogatepass")


def from_json(data: bytes) -> Any:
    """Parse, having checked the depth: the parser recurses on the C stack."""
    if data.count(b"[") + data.count(b"{") > MAX_JSON_DEPTH:
        unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
        outside_strings = np.frombuffer(b"".join(unescaped.split(b'"')[::2]), np.uint8)
        steps = _NESTING[outside_strings]
        if steps[steps != 0].cumsum().max(initial=0) > MAX_JSON_DEPTH:
            raise ValueError(f"its JSON is nested deeper than the limit of {MAX_JSON_DEPTH}")
    return json.loads(data.decode("utf-8", "surrogatepass"))


def describe_layout(array: np.ndarray) -> dict[str, object]:
    """The dtype and shape of an array whose bytes are its values."""
    if isinstance(array, np.ma.MaskedArray):
        raise NotStorable("a masked array")
    if not _DTYPE.fullmatch(array.dtype.str):
        raise NotStorable(f"an array of dtype {array.dtype}")
    return {"dtype": array.dtype.str, "shape": describe_shape(array)}


def describe_shape(array: np.ndarray) -> list[int]:
    if array.ndim > MAX_AXES:
        raise NotStorable(f"an array with more than {MAX_AXES} axes")
    return list(array.shape)


def parse_dtype(text: object) -> np.dtype:
    if not isinstance(text, str) or not _DTYPE.fullmatch(text):
        raise ValueError(f"{text!r:.40} is not a dtype of the format")
    return np.dtype(text)


def parse_shape(sizes: object) -> tuple[int, ...]:
    if not isinstance(sizes, list) or len(sizes) > MAX_AXES:
        raise ValueError(f"a shape must be a list of at most {MAX_AXES} sizes")
    return tuple(map(parse_size, sizes))


def parse_size(size: object) -> int:
    if type(size) is not int or not 0 <= size < 2**63:
        raise ValueError(f"{size!r:.40} is not a size")
    return size


def check_text(data: bytearray | np.ndarray, dtype: np.dtype) -> None:
    """Refuse a text array's bytes if a code is past Unicode's last: numpy would make a bad str."""
    if dtype.kind == "U":
        codes = np.frombuffer(data, dtype.str[0] + "u4")
        if codes.max(initial=0) > sys.maxunicode:
            raise ValueError("a text array holds a code that is not a character")


def encode(value: Any, depth: int = 0) -> object:
    """`value` in terms that JSON has. Types must be exact: a subclass would not come back."""
    kind = type(value)
    if depth > columns.MAX_DEPTH:
        raise NotStorable(f"a value nested more than {columns.MAX_DEPTH} deep")
    if value is None or kind in (bool, str):
        return value
    if kind is int:
        return value if -(2**63) <= value < 2**63 else {"int": hex(value)}
    if kind is float:
        return value if math.isfinite(value) else {"float": repr(value)}
    if kind is complex:
        return {"complex": [encode(value.real), encode(value.imag)]}
    if kind is bytes:
        return {"bytes": base64.b64encode(value).decode()}
    depth += 1
    if kind in (list, FrozenList):
        return [encode(item, depth) for item in value]
    if kind in _COLLECTIONS.values():
        return {kind.__name__: [encode(item, depth) for item in value]}
    if kind in (dict, OrderedDict, FrozenDict, FrozenCell):
        return {"dict": [[encode(key, depth), encode(item, depth)] for key, item in value.items()]}
    if kind is np.ndarray and value.dtype == object:
        items = [encode(item, depth) for item in value.flat]
        return {"object_array": {"shape": describe_shape(value), "items": items}}
    if isinstance(value, np.ndarray | np.generic):
        array = np.asanyarray(value)
        body = {**describe_layout(array), "data": base64.b64encode(array.tobytes()).decode()}
        return {"array" if isinstance(value, np.ndarray) else "scalar": body}
    if kind.__name__ == "GraphInstance" and kind.__module__.startswith("gymnasium."):
        return {"graph": [encode(part, depth) for part in value]}
    raise NotStorable(f"an object of type {kind.__qualname__}")


def decode(node: object, depth: int = 0) -> Any:
    """The inverse of `encode`."""
    if depth > columns.MAX_DEPTH:
        raise ValueError(f"a value is nested deeper than the limit of {columns.MAX_DEPTH}")
    depth += 1
    if isinstance(node, list):
        return [decode(item, depth) for item in node]
    if not isinstance(node, dict):
        return node
    ((tag, body),) = node.items()
    if tag == "int":
        return int(body, 16)
    if tag == "float":
        return float(body)
    if tag == "complex":
        return complex(*[decode(part) for part in body])
    if tag == "bytes":
        return base64.b64decode(body, validate=True)
    if tag in _COLLECTIONS:
        return _COLLECTIONS[tag](decode(item, depth) for item in body)
    if tag == "dict":
        return {decode(key, depth): decode(item, depth) for key, item in body}
    if tag == "object_array":
        items = [decode(item, depth) for item in body["items"]]
        return np.fromiter(items, object, len(items)).reshape(parse_shape(body["shape"]))
    if tag in ("array", "scalar"):
        data = bytearray(base64.b64decode(body["data"], validate=True))
        array = np.frombuffer(data, parse_dtype(body["dtype"])).reshape(parse_shape(body["shape"]))
        check_text(data, array.dtype)
        return array if tag == "array" else array[()]
    if tag == "graph":
        from gymnasium.spaces import GraphInstance

        return GraphInstance(*[decode(part, depth) for part in body])
    raise ValueError(f"{tag!r:.40} is not a type of the format")
