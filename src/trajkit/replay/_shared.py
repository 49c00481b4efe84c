"""What other packages of trajkit may use, besides the public names. It is not for users."""

from trajkit.replay._format import VERSION
from trajkit.replay._placing import choose_place

__all__ = ["VERSION", "choose_place"]
