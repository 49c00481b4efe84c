"""What other packages of trajkit may use, besides the public names. It is not for users."""

from trajkit.replay._format import VERSION

__all__ = ["VERSION"]
