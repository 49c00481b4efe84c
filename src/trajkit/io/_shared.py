"""What other packages of trajkit may use, besides the public names. It is not for users."""

from trajkit.io._episodes import OpenEpisodes
from trajkit.io._files import map_buffer_state, verify

__all__ = ["OpenEpisodes", "map_buffer_state", "verify"]
