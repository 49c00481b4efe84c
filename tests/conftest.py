"""Hypothesis profiles. The default is quick and repeatable; `HYPOTHESIS_PROFILE=deep` explores."""

import os

from hypothesis import HealthCheck, settings

_UNTIMED = settings(deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow])
settings.register_profile("quick", _UNTIMED, max_examples=30, derandomize=True)
settings.register_profile("deep", _UNTIMED, max_examples=500)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))
