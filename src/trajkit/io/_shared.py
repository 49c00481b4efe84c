"""What other packages of trajkit may use, besides the public names. It is not for users."""

from trajkit.io._files import map_buffer_state, verify
from trajkit.io._from_arrays import convert
from trajkit.io._layouts import LAYOUTS

__all__ = ["LAYOUTS", "convert", "map_buffer_state", "verify"]
