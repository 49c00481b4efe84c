"""Pickles from version 0.1 name this module."""

from trajkit._util.copying import global_generator

__all__ = ["global_generator"]
