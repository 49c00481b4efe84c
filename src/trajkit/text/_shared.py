"""What other packages of trajkit may use, beside the public names."""

from trajkit.text._protocols import Model
from trajkit.text._running import run_to_end

__all__ = ["Model", "run_to_end"]
