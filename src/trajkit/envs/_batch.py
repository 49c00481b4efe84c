"""The batched envs that samplers step: an adapter, under the checks."""

from collections.abc import Sequence

from trajkit._state import State
from trajkit.envs._adapters.autoreset import adapt_vector, vector_from_state
from trajkit.envs._adapters.env_list import EnvList, adapt_singles
from trajkit.envs._adapters.protocol import BatchedEnv
from trajkit.envs._adapters.single import SingleEnv
from trajkit.envs._checks.layer import CheckedSingles, CheckedVector


def batch_singles(singles: Sequence[SingleEnv], limit: int | None) -> BatchedEnv:
    """One lane for each env, under the caller's episode limit."""
    return CheckedSingles(adapt_singles(singles, limit))


def batch_vector(
    env: object, limit: int | None, on_device: bool = False, allow_missing_final: bool = False
) -> BatchedEnv:
    """The lanes of a vector env.

    Args:
        env: For which `is_vector_env` holds.
        limit: The caller's episode limit.
        on_device: Give the results of an env of tensors or JAX arrays as tensors, where they are.
        allow_missing_final: Go on if the env loses the final observation of an episode.
    """
    return CheckedVector(adapt_vector(env, limit, on_device, allow_missing_final))


def restore_singles(singles: Sequence[SingleEnv], state: State) -> BatchedEnv:
    """What `batch_singles` gave, as it was at its `state()`. The state's arrays are not copied."""
    adapter = EnvList(singles, state["spec"], state["limits"], state["observations"])
    return CheckedSingles(adapter, state["checks"])


def restore_vector(env: object, state: State) -> BatchedEnv:
    """The same for `batch_vector`."""
    return CheckedVector(vector_from_state(env, state), state["checks"])
