"""Lanes whose envs are in other processes, for CentralSampler."""
