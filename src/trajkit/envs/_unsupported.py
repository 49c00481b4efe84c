"""Envs of other libraries that a sampler cannot take, and what to give in their place."""

from trajkit.envs._kinds import is_mjlab, is_pool
from trajkit.envs._layers import is_from, layers, name_of, step_module

DROP_THE_RESET = "Return the last observation from step, and leave the reset to the caller."


def refuse_unsupported(env: object) -> None:
    """Raise a TypeError of one line, if the env is of such a kind."""
    if env is not None and (problem := _problem(env)):
        raise TypeError(f"{type(env).__name__} {problem}")


def _problem(env: object) -> str | None:
    base = list(layers(env))[-1 if hasattr(env, "single_action_space") else 0]
    if hasattr(env, "observation_spec") and not hasattr(env, "observation_space"):
        if is_pool(env):
            return "is EnvPool's dm form. Make it with envpool.make_gymnasium."
        if is_from(env, "torchrl"):
            return "is a TorchRL env. Give the Gymnasium env that it wraps."
        return (
            "is a dm_env, not a Gymnasium env. Wrap it in shimmy.DmControlCompatibilityV0, or in "
            "Shimmy's wrapper for its kind."
        )
    if is_pool(base) and getattr(base, "is_async", False):
        return "is EnvPool's async form, which steps only some lanes. Leave batch_size out."
    if is_pool(base) and getattr(base, "config", {}).get("max_num_players", 1) > 1:
        return "is an EnvPool game of several players. Give the game as a PettingZoo env."
    if is_from(base, "pufferlib.pufferlib"):
        return (
            "is a native PufferLib env, whose agents reset themselves in the same step. Give "
            "pufferlib.vector.make(..., backend=Serial), and declare its autoreset mode."
        )
    if is_from(base, "pufferlib.vector") and base.num_envs < base.num_agents:
        return "is PufferLib's async form, which steps only some lanes. Leave batch_size out."
    if is_from(env, "rsl_rl") and is_mjlab(env):
        return "is mjlab's wrapper for RSL-RL, which loses final observations. Give env.unwrapped."
    if is_from(base, "ale_py.vector_env") and getattr(base, "batch_size", 0) < base.num_envs:
        return "is ale-py's async form, which steps only some lanes. Leave batch_size out."
    if is_from(base, "vmas.simulator.environment.environment"):
        return (
            "is a VMAS env, with a list of tensors for its agents. Give a Gymnasium VectorEnv "
            "that steps it, as under 'VMAS, or your own' in docs/devices.md."
        )
    if is_from(env, "gymnax.environments"):
        return "is a gymnax env of pure functions. Give trajkit.envs.from_gymnax(env, params, n)."
    if is_from(env, "brax.envs.base") or is_from(env, "mujoco_playground"):
        return "is a Brax env of pure functions. Give trajkit.envs.from_brax(env, n, limit)."
    return None


def self_reset_error(env: object, evidence: str, remedy: str = DROP_THE_RESET) -> ValueError:
    return ValueError(
        f"{name_of(env)} resets itself in the same step in which an episode ends (autoreset), so "
        f"the final observation is lost: {evidence}. {remedy}"
    )


def gymnax_error(env: object) -> ValueError:
    return self_reset_error(
        env,
        "gymnax's wrappers do so, and report a timeout as terminated",
        "Give trajkit.envs.from_gymnax(env, params, n_envs) in place of the wrapper.",
    )


def known_self_reset(env: object) -> ValueError | None:
    """The error for a library's wrapper that is known to do so, in any of its layers."""
    for layer in layers(env):
        if step_module(layer).startswith("gymnax.wrappers"):
            return gymnax_error(env)
        if step_module(layer).startswith("brax.") and any(
            type(inner).__name__.endswith("AutoResetWrapper")
            for inner in layers(getattr(layer, "_env", None))
        ):
            return self_reset_error(
                env,
                "it has Brax's AutoResetWrapper",
                "Give trajkit.envs.from_brax(env, n_envs, max_episode_length) in place of the "
                "wrappers.",
            )
    return None
