"""Finding out what a batched env is, and what it can do."""

import re
import sys
from collections.abc import Mapping
from typing import Any

import gymnasium
from gymnasium.vector import (
    AsyncVectorEnv,
    AutoresetMode,
    SyncVectorEnv,
    VectorEnv,
    VectorRewardWrapper,
)

from trajkit._util.arguments import check_limit
from trajkit.data._shared import Space
from trajkit.envs._layers import find_attribute, is_from, layers, step_module
from trajkit.envs._self_reset import known_self_reset
from trajkit.envs._single import limits_of
from trajkit.envs._unsupported import is_pool as is_pool


def is_vector_env(value: object) -> bool:
    """Whether `value` is an env that steps a batch."""
    if isinstance(value, VectorEnv):
        return True
    if isinstance(value, type) or not hasattr(value, "step"):
        return False
    if is_pool(value) or not isinstance(value, gymnasium.Env):
        return is_pool(value) or hasattr(value, "num_envs")
    # ManiSkill's single envs have the attributes of its batched ones, with `num_envs` 1.
    base = unwrapped(value)
    return is_simulator(value) and (_is_isaac_lab(value) or getattr(base, "num_envs", 1) > 1)


def is_simulator(env: object) -> bool:
    """Whether a batched env is of Isaac Lab's or ManiSkill's kind, or is from trajkit's JAX."""
    base = unwrapped(env)
    has_lanes = isinstance(base, gymnasium.Env) and hasattr(base, "single_action_space")
    return (has_lanes and not is_pool(base)) or hasattr(base, "is_jax_env")


def unwrapped(env: Any) -> Any:
    return getattr(env, "unwrapped", env)


def has_sub_envs(env: object) -> bool:
    """Whether it is Gymnasium's own way of stepping several single envs."""
    return isinstance(unwrapped(env), SyncVectorEnv | AsyncVectorEnv)


def wrappers_may_add_rewards(env: object) -> bool:
    """Whether a wrapper may turn the zero that the env pays for a reset into something else."""
    return any(
        isinstance(layer, VectorRewardWrapper)
        or not step_module(layer).startswith(("gymnasium.", "trajkit."))
        for layer in list(layers(env))[:-1]
    )


def n_lanes_of(env: Any) -> int:
    return int(find_attribute(env, "num_envs") or len(env))


def lane_space(env: Any, name: str) -> Space:
    """One lane's `observation_space` or `action_space`."""
    space = find_attribute(env, f"single_{name}")
    return getattr(env, name) if space is None else space  # EnvPool's are those of one lane


def autoreset_mode_of(env: Any) -> AutoresetMode:
    """Raises for an env whose endings cannot be followed."""
    name = type(unwrapped(env)).__name__
    if (error := known_self_reset(env)) is not None:
        if not isinstance(env, VectorEnv):  # Brax's, with gym's interface
            raise error
        return AutoresetMode.NEXT_STEP  # it is refused when its first episode ends
    if not isinstance(env, VectorEnv) and hasattr(env, "step_wait"):
        raise TypeError(
            f"{type(env).__name__} is not a Gymnasium VectorEnv. Give one, or a single env."
        )
    is_bare = isinstance(env, gymnasium.Env) and is_simulator(env)
    if is_bare and _is_isaac_lab(env):
        return AutoresetMode.SAME_STEP  # not every version of Isaac Lab declares it
    mode = _own_mode(env) or getattr(env, "metadata", {}).get("autoreset_mode")
    # ManiSkillVectorEnv declares same-step autoreset, in a dict that all of ManiSkill's envs share.
    if is_bare and (mode is None or hasattr(env.unwrapped, "reconfiguration_freq")):
        raise TypeError(
            f"{name} steps {n_lanes_of(env)} lanes, but does not say how they are reset. Wrap a "
            "ManiSkill env in ManiSkillVectorEnv. In another, set metadata['autoreset_mode']."
        )
    if is_simulator(env) and find_attribute(env, "auto_reset") is False:
        raise ValueError(f"The lanes of {name} are never reset. Make it with auto_reset=True.")
    return AutoresetMode(mode or AutoresetMode.NEXT_STEP)


def declares_mode(env: object) -> bool:
    """Whether the env itself says how it resets."""
    metadata = getattr(env, "metadata", {})
    # ale-py writes its mode into the dict that every VectorEnv without its own inherits.
    may_be_others = metadata is VectorEnv.metadata and "ale_py.vector_env" in sys.modules
    return bool(_own_mode(env) or (metadata.get("autoreset_mode") and not may_be_others))


def _own_mode(env: object) -> AutoresetMode | str | None:
    return getattr(env, "autoreset_mode", None) or getattr(unwrapped(env), "autoreset_mode", None)


def can_reset_lanes(env: object) -> bool:
    """Whether `reset` is known to honour `reset_mask`.

    Others may ignore it, as CartPoleVectorEnv does, and wrappers may not expect it.
    """
    if is_from(env, "ale_py.vector_env"):
        version = re.findall(r"\d+", sys.modules["ale_py"].__version__)
        return tuple(map(int, version[:3])) >= (0, 12, 1)
    return isinstance(env, SyncVectorEnv | AsyncVectorEnv) or hasattr(type(env), "is_jax_env")


def has_final_obs_turned_off(env: object) -> bool:
    """Whether it is an Isaac Lab env whose configuration says so."""
    return getattr(getattr(unwrapped(env), "cfg", None), "compute_final_obs", None) is False


def limit_of(env: Any) -> int | None:
    """The longest episode that the env says it can have."""
    base = unwrapped(env)
    if isinstance(base, SyncVectorEnv):
        limits = [limits_of(each)[0] for each in base.envs]
    elif isinstance(base, AsyncVectorEnv):
        limits = _limits_in_processes(base)
    elif hasattr(base, "max_episode_steps"):
        limits = [base.max_episode_steps]
    elif isinstance(getattr(base, "config", None), Mapping):  # EnvPool
        limits = [base.config.get("max_episode_steps")]
    elif is_simulator(env):  # ManiSkillVectorEnv keeps its wrapped env as `_env`
        limits = [limits_of(find_attribute(env, "_env") or env)[0]]
    else:
        limits = [getattr(getattr(base, "spec", None), "max_episode_steps", None)]
    return None if None in limits else check_limit(max(filter(None, limits), default=None))


def _limits_in_processes(env: AsyncVectorEnv) -> list[int | None]:
    """Those in the sub-envs' specs.

    Asking for an attribute that they lack ends its processes, and so does asking for `spec`
    itself, if a wrapper's arguments cannot be pickled.
    """
    have_specs = not any(" instance>" in described for described in env.call("__str__"))
    if have_specs and all(env.call("has_wrapper_attr", "_max_episode_steps")):
        return list(env.get_attr("_max_episode_steps"))
    return [None]


def _is_isaac_lab(env: object) -> bool:
    return getattr(unwrapped(env), "is_vector_env", False)
