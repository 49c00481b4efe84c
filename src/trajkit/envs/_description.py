"""What an env is and what it can do, found out once."""

import re
import sys
from collections.abc import Mapping
from typing import NamedTuple

import gymnasium
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from trajkit._util.arguments import check_limit
from trajkit.data import EnvSpec
from trajkit.data._shared import Space
from trajkit.envs._kinds import (
    is_functional,
    is_isaac_lab,
    is_mjlab,
    is_pool,
    is_simulator,
    n_lanes_of,
)
from trajkit.envs._layers import find_attribute, is_from, layers, unwrapped
from trajkit.envs._unsupported import known_self_reset, refuse_unsupported
from trajkit.spaces import to_akro

_UNLIMITED = 2**31 - 1  # from here on, a limit is a library's way to say that there is none


class EnvDescription(NamedTuple):
    """All that the adapters and the checks ask of a vector env's kind.

    Attributes:
        autoreset_mode: None if it does not declare one.
        limit: The longest episode that it says it can have.
        is_simulator: Whether it is of Isaac Lab's or ManiSkill's kind, mjlab's or trajkit's JAX's.
        is_pool: Whether it is one of EnvPool's, with no wrapper.
        has_sub_envs: Whether it is Gymnasium's own way of stepping several single envs.
        can_reset_lanes: Whether one lane can be reset alone.
        has_final_obs_off: Whether it is an Isaac Lab env whose configuration says so.
        is_finite_horizon: Whether its configuration says that its time limit ends the task.
    """

    n_lanes: int
    autoreset_mode: AutoresetMode | None
    limit: int | None
    is_simulator: bool
    is_pool: bool
    has_sub_envs: bool
    can_reset_lanes: bool
    has_final_obs_off: bool
    is_finite_horizon: bool


def describe(env: object) -> EnvDescription:
    """Raises for a vector env that no sampler can take, or whose endings cannot be followed."""
    refuse_unsupported(env)
    return describe_as(env, _autoreset_mode_of(env), _vector_limit_of(env))


def describe_as(env: object, mode: AutoresetMode | None, limit: int | None) -> EnvDescription:
    """The description of a vector env whose mode and limit are known."""
    base = unwrapped(env)
    configuration = getattr(base, "cfg", None)
    return EnvDescription(
        n_lanes_of(env),
        mode,
        limit,
        is_simulator=is_simulator(env),
        is_pool=is_pool(env),
        has_sub_envs=isinstance(base, SyncVectorEnv | AsyncVectorEnv),
        can_reset_lanes=mode is AutoresetMode.DISABLED or _honours_reset_mask(env),
        has_final_obs_off=getattr(configuration, "compute_final_obs", None) is False,
        is_finite_horizon=getattr(configuration, "is_finite_horizon", None) is True,
    )


def vector_spec(env: object, limit: int | None) -> EnvSpec:
    """The spec of one lane of a vector env."""
    observations = vector_lane_space(env, "observation_space")
    actions = vector_lane_space(env, "action_space")
    return EnvSpec(to_akro(observations), to_akro(actions), limit)


def vector_lane_space(env: object, name: str) -> Space:
    """One lane's `observation_space` or `action_space`."""
    space = find_attribute(env, f"single_{name}")
    return getattr(env, name) if space is None else space  # EnvPool's are those of one lane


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


def refuse_longer_limit(owner: str, cut_at: int, limit: int | None) -> None:
    """Raise ValueError if the `limit` that an env now declares is above the one it is cut at."""
    if limit is None or limit > cut_at:
        raise ValueError(
            f"{owner}.max_episode_length has risen from {cut_at} to {limit}, but the sampler's "
            "env_spec cannot. Keep it at the longest, and have `step` truncate sooner. Or give an "
            "env_update with the new env."
        )


def _limit(holder: object, name: str) -> int | None:
    try:
        return _real_limit(getattr(holder, name, None))
    except ValueError as error:
        raise ValueError(f"{type(holder).__name__}.{name} is not a limit: {error}") from None


def _real_limit(value: object) -> int | None:
    limit = check_limit(value)
    return limit if limit is not None and limit < _UNLIMITED else None


def smallest(*limits: int | None) -> int | None:
    """The tightest of the limits that are set."""
    return min((limit for limit in limits if limit is not None), default=None)


def _autoreset_mode_of(env: object) -> AutoresetMode | None:
    base = unwrapped(env)
    name = type(base).__name__
    if (error := known_self_reset(env)) is not None:
        raise error
    if not isinstance(env, VectorEnv) and hasattr(env, "step_wait"):
        raise TypeError(
            f"{type(env).__name__} is not a Gymnasium VectorEnv. Give one, or a single env."
        )
    if is_pool(base) or is_functional(base):
        return AutoresetMode.NEXT_STEP
    if is_mjlab(base):
        return AutoresetMode.DISABLED  # for as long as it is called
    is_bare = isinstance(env, gymnasium.Env) and is_simulator(env)
    if is_bare and is_isaac_lab(env):
        return AutoresetMode.SAME_STEP  # not every version of Isaac Lab declares it
    mode = _declared_mode(env)
    # ManiSkillVectorEnv declares same-step autoreset, in a dict that all of ManiSkill's envs share.
    if is_bare and hasattr(base, "reconfiguration_freq"):
        raise TypeError(f"The lanes of {name} are never reset. Wrap it in ManiSkillVectorEnv.")
    if is_simulator(env) and find_attribute(env, "auto_reset") is False:
        raise ValueError(f"The lanes of {name} are never reset. Make it with auto_reset=True.")
    return AutoresetMode(mode) if mode else None


def _declared_mode(env: object) -> AutoresetMode | str | None:
    """The attribute comes first: ale-py writes into the metadata that all VectorEnvs inherit."""
    metadata = getattr(env, "metadata", None) or {}
    declared = None if metadata is VectorEnv.metadata else metadata.get("autoreset_mode")
    own = getattr(env, "autoreset_mode", None) or getattr(unwrapped(env), "autoreset_mode", None)
    return own or declared


def _honours_reset_mask(env: object) -> bool:
    """Whether `reset` is known to honour `reset_mask`.

    Others may ignore it, as CartPoleVectorEnv does, and wrappers may not expect it.
    """
    if is_from(env, "ale_py.vector_env"):
        version = re.findall(r"\d+", sys.modules["ale_py"].__version__)
        return tuple(map(int, version[:3])) >= (0, 12, 1)
    return isinstance(env, SyncVectorEnv | AsyncVectorEnv) or hasattr(type(env), "is_jax_env")


def _vector_limit_of(env: object) -> int | None:
    base = unwrapped(env)
    if isinstance(base, SyncVectorEnv | AsyncVectorEnv):
        limits = [declared for declared, _ in sub_env_limits(base)]
    elif hasattr(base, "max_episode_steps"):
        limits = [base.max_episode_steps]
    elif isinstance(getattr(base, "config", None), Mapping):  # EnvPool
        limits = [base.config.get("max_episode_steps")]
    elif is_mjlab(base):  # its length applies only through a termination term
        has_limit = any(term and term.time_out for term in base.cfg.terminations.values())
        limits = [base.max_episode_length if has_limit else None]
    elif is_simulator(env):  # ManiSkillVectorEnv keeps its wrapped env as `_env`
        limits = [limits_of(find_attribute(env, "_env") or env)[0]]
    else:
        limits = [getattr(getattr(base, "spec", None), "max_episode_steps", None)]
    return None if None in limits else _real_limit(max(filter(None, limits), default=None))


def sub_env_limits(env: SyncVectorEnv | AsyncVectorEnv) -> list[tuple[int | None, int | None]]:
    """`limits_of` each of its envs, as far as an AsyncVectorEnv can tell them.

    Asking that for an attribute which they lack ends its processes, and so does asking for `spec`
    itself, if a wrapper's arguments cannot be pickled.
    """
    if isinstance(env, SyncVectorEnv):
        return list(map(limits_of, env.envs))

    def ask(name: str) -> list[int | None]:
        is_there = all(env.call("has_wrapper_attr", name))
        values = env.get_attr(name) if is_there else [None] * env.num_envs
        return list(map(_real_limit, values))

    names = env.call("__str__")  # as in <TimeLimit<Maze<Maze-v0>>>, or <Maze instance> with no spec
    if not any(" instance>" in name for name in names):
        return [(limit, None) for limit in ask("_max_episode_steps")]
    if all(name.count("<") == 1 for name in names):
        return [(limit, limit) for limit in ask("max_episode_length")]
    return [(None, None)] * env.num_envs
