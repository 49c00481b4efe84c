"""What an env is and what it can do, found out once."""

import re
import sys
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

import gymnasium
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from trajkit._util.arguments import check_limit
from trajkit.envs._kinds import (
    is_game,
    is_isaac_lab,
    is_pool,
    is_simulator,
    is_vector_env,
    n_lanes_of,
)
from trajkit.envs._layers import find_attribute, is_from, layers, unwrapped
from trajkit.envs._unsupported import known_self_reset, refuse_unsupported

ArrayType: TypeAlias = Literal["numpy", "torch", "jax"]


class EnvDescription(NamedTuple):
    """All that the adapters and the checks ask of an env's kind.

    Attributes:
        n_lanes: 1, unless it is a vector env.
        autoreset_mode: DISABLED, unless it is a vector env.
        limit: The longest episode that it says it can have. A game's is left to its adapter.
        array_type: That of the actions that a vector env gets. None until its first reset.
        is_simulator: Whether it is of Isaac Lab's or ManiSkill's kind, or is from trajkit's JAX.
        is_pool: Whether it is one of EnvPool's, with no wrapper.
        has_sub_envs: Whether it is Gymnasium's own way of stepping several single envs.
        declares_mode: Whether the env itself says how it resets.
        can_reset_lanes: Whether one lane can be reset alone.
        has_final_obs_off: Whether it is an Isaac Lab env whose configuration says so.
    """

    kind: Literal["single", "vector", "game"]
    n_lanes: int = 1
    autoreset_mode: AutoresetMode = AutoresetMode.DISABLED
    limit: int | None = None
    array_type: ArrayType | None = None
    is_simulator: bool = False
    is_pool: bool = False
    has_sub_envs: bool = False
    declares_mode: bool = False
    can_reset_lanes: bool = True
    has_final_obs_off: bool = False


def describe(env: object) -> EnvDescription:
    """Raises for an env that no sampler can take, or whose endings cannot be followed."""
    refuse_unsupported(env)
    if is_vector_env(env):
        return describe_vector(env, _autoreset_mode_of(env), _vector_limit_of(env))
    if is_game(env):
        return EnvDescription("game")
    return EnvDescription("single", limit=limits_of(env)[0])


def describe_vector(env: object, mode: AutoresetMode, limit: int | None) -> EnvDescription:
    """The description of a vector env whose mode and limit are known."""
    base = unwrapped(env)
    return EnvDescription(
        "vector",
        n_lanes_of(env),
        mode,
        limit,
        is_simulator=is_simulator(env),
        is_pool=is_pool(env),
        has_sub_envs=isinstance(base, SyncVectorEnv | AsyncVectorEnv),
        declares_mode=_declares_mode(env),
        can_reset_lanes=mode is AutoresetMode.DISABLED or _honours_reset_mask(env),
        has_final_obs_off=getattr(getattr(base, "cfg", None), "compute_final_obs", None) is False,
    )


def limits_of(env: object) -> tuple[int | None, int | None]:
    """The episode limit that an env declares, and the one that its caller must apply.

    A TimeLimit applies its own, and a wrapper around it may play several of its episodes as one.
    """
    own = _limit(env, "max_episode_length")
    names = "_max_episode_steps", "max_episode_length"
    inner = smallest(*[_limit(layer, name) for layer in layers(env) for name in names])
    if inner is None:
        spec = getattr(env, "spec", None)
        inner = own = smallest(
            _limit(spec, "max_episode_steps"), _limit(spec, "max_episode_length")
        )
    return own or inner, own


def _limit(holder: object, name: str) -> int | None:
    try:
        return check_limit(getattr(holder, name, None))
    except ValueError as error:
        raise ValueError(f"{type(holder).__name__}.{name} is not a limit: {error}") from None


def smallest(*limits: int | None) -> int | None:
    """The tightest of the limits that are set."""
    return min((limit for limit in limits if limit is not None), default=None)


def _autoreset_mode_of(env: Any) -> AutoresetMode:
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
    if is_bare and is_isaac_lab(env):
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


def _declares_mode(env: object) -> bool:
    metadata = getattr(env, "metadata", {})
    # ale-py writes its mode into the dict that every VectorEnv without its own inherits.
    may_be_others = metadata is VectorEnv.metadata and "ale_py.vector_env" in sys.modules
    return bool(_own_mode(env) or (metadata.get("autoreset_mode") and not may_be_others))


def _own_mode(env: object) -> AutoresetMode | str | None:
    return getattr(env, "autoreset_mode", None) or getattr(unwrapped(env), "autoreset_mode", None)


def _honours_reset_mask(env: object) -> bool:
    """Whether `reset` is known to honour `reset_mask`.

    Others may ignore it, as CartPoleVectorEnv does, and wrappers may not expect it.
    """
    if is_from(env, "ale_py.vector_env"):
        version = re.findall(r"\d+", sys.modules["ale_py"].__version__)
        return tuple(map(int, version[:3])) >= (0, 12, 1)
    return isinstance(env, SyncVectorEnv | AsyncVectorEnv) or hasattr(type(env), "is_jax_env")


def _vector_limit_of(env: Any) -> int | None:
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
