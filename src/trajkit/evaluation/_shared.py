"""What other packages of trajkit may use, besides the public names. It is not for users."""

from trajkit.evaluation._evaluate import play_in_blocks

__all__ = ["play_in_blocks"]
