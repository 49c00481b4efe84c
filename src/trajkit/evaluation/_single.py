"""The envs that evaluation takes: one lane, one agent."""

from typing import NoReturn

from trajkit.envs._shared import SingleEnv, is_vector_env


def check_single(env: object) -> None:
    """Refuse a VectorEnv or a multi-agent env, and say what does take them."""
    if is_vector_env(env):
        refuse_vector_env()
    if hasattr(env, "possible_agents"):
        raise ValueError(
            "Evaluation needs envs with one agent. For several, use a sampler with "
            "worker_class=MultiAgentWorker, and its obtain_exact_trajectories."
        )


def refuse_vector_env() -> NoReturn:
    """Say what takes one."""
    raise ValueError(
        "Evaluation needs single envs, but got a VectorEnv. Give the env's id or constructor, "
        "or use VecSampler's obtain_exact_trajectories."
    )


def single_env(env: object) -> SingleEnv:
    """`env`, checked and adapted."""
    check_single(env)
    return SingleEnv(env)
