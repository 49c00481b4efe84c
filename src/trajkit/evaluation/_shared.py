"""What other packages of trajkit may use, besides the public names. It is not for users."""

from trajkit.evaluation._play import play
from trajkit.evaluation._results import in_order
from trajkit.evaluation._video import check_video

__all__ = ["check_video", "in_order", "play"]
