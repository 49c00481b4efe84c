"""Finding the names of trajkit's code in a pickle or a checkpoint, without running it."""

import contextlib
import importlib
import pickletools
import re

from trajkit._live.table import STORED_NAMES
from trajkit._state import _UNNAMED_CLASSES

RESTORE_FUNCTIONS = {"trajkit._state:restore", "trajkit._state:fill", "trajkit._live:restorer"}

_START = re.compile(rb"\x80[\x02-\x05]")


def names_in(data):
    """Each `module:name` of trajkit's, each private method, and each string that is like a module.

    A pickle inside another, or in a block of a checkpoint, is there byte for byte. So one is looked
    for wherever the bytes could start one.
    """
    names = set()
    for start in _START.finditer(data):
        with contextlib.suppress(ValueError, KeyError, IndexError, MemoryError, OverflowError):
            names.update(_walk(data[start.start() :]))
    return names


def private_names(data):
    """Those of `names_in` that could change in a release, less the restore functions."""
    return {name for name in names_in(data) - RESTORE_FUNCTIONS if not _is_public(name)}


def names_lacking(data, classes):
    """Those of these names, and of all that the restore functions take, that are not in it."""
    names = {*classes, *_UNNAMED_CLASSES, *STORED_NAMES.values()}
    return {name for name in names if b"\x8c%c%s" % (len(name), name.encode()) not in data}


def _walk(data):
    memo, texts = {}, []  # for each operation so far, the text that it pushed, or its name
    has_getattr = False
    for operation, argument, _ in pickletools.genops(data):
        kind = operation.name
        if kind == "MEMOIZE" or kind.endswith("PUT"):
            memo[len(memo) if argument is None else argument] = texts[-1]
        elif kind.endswith("GLOBAL"):
            module, name = argument.split(" ") if argument else (texts.pop(-2), texts.pop())
            has_getattr |= name == "getattr"
            texts.append(kind)
            if module.partition(".")[0] == "trajkit":
                yield f"{module}:{name}"
        elif kind != "FRAME":
            texts.append(
                memo[argument] if "GET" in kind else argument if "UNICODE" in kind else kind
            )
            if has_getattr and texts[-2:] == ["TUPLE2", "REDUCE"] and re.match("_[a-z]", texts[-3]):
                yield f"the method {texts[-3]}"
    # Code that goes by value names its module, and imports others, by their names.
    yield from filter(re.compile(r"trajkit(\.\w+)*\._[\w.:]+").fullmatch, texts)


def _is_public(name):
    module, _, qualified = name.partition(":")
    if not qualified or re.search(r"[.:]_", name):
        return False
    return qualified.partition(".")[0] in importlib.import_module(module).__all__
