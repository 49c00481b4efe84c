"""CentralSampler: the policy in this process, and the envs in others."""

from trajkit.sampler._central.sampler import CentralSampler

__all__ = ["CentralSampler"]
