"""Pickling with paths relative to the current directory, since 0.1 keeps absolute ones."""

import io
import os
import pickle
from pathlib import Path


class _Pickler(pickle.Pickler):
    def persistent_id(self, value):
        if isinstance(value, str | Path) and os.path.dirname(value) == os.getcwd():
            return isinstance(value, Path), os.path.basename(value)
        return None


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, saved):
        is_path, name = saved
        return Path.cwd() / name if is_path else os.path.abspath(name)


def dumps(value):
    _Pickler(file := io.BytesIO(), protocol=4).dump(value)
    return file.getvalue()


def loads(data):
    return _Unpickler(io.BytesIO(data)).load()
