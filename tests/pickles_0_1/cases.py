"""A user's function. The pickles name it, so it must stay here as it is."""

from gymnasium.vector import SyncVectorEnv

from tests.pickles_0_1.parts import Walk


def vector_env(mode="NextStep"):
    return SyncVectorEnv([Walk] * 3, autoreset_mode=mode)
