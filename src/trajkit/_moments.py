"""Pickles from version 0.1 name this module."""

from trajkit._util.moments import Moments

__all__ = ["Moments"]
