"""What other packages of trajkit may use, besides the public names. It is not for users."""

from trajkit.testing._check_env import env_report

__all__ = ["env_report"]
