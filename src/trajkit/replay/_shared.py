"""What other packages of trajkit may use, besides the public names. It is not for users."""

from trajkit.replay._format import VERSION
from trajkit.replay._placing import choose_place
from trajkit.replay._prioritized import from_contents

__all__ = ["VERSION", "choose_place", "from_contents"]
