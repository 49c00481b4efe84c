"""The batches that code tends to get wrong."""

import numpy as np

from trajkit.data import TrajectoryBatch
from trajkit.data._shared import stack_infos
from trajkit.testing._builders import make_env_spec, make_trajectory_batch

AWKWARD_CASES = (
    "one_step",
    "one_trajectory",
    "timeouts",
    "fragments",
    "discrete",
    "dict",
    "tuple",
    "image",
    "sparse_infos",
    "no_infos",
)
"""The names that `make_awkward_batch` takes."""


def make_awkward_batch(case: str, seed: int = 0) -> TrajectoryBatch:
    """One of the batches of the `any_trajectory_batch` fixture, by its name in `AWKWARD_CASES`."""
    from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, Tuple

    def build(*spaces: object, **options: object) -> TrajectoryBatch:
        defaults = {"lengths": [4, 1, 6], "endings": ["terminal", "timeout", "timeout"]}
        spec = make_env_spec(*spaces)  # type: ignore[arg-type]
        return make_trajectory_batch(env_spec=spec, seed=seed, **defaults | options)  # type: ignore[arg-type]

    match case:
        case "one_step":
            return build(lengths=[1, 1, 1], endings=["terminal", "timeout", "terminal"])
        case "one_trajectory":
            return build(lengths=[5], endings="terminal")
        case "timeouts":
            return build(None, None, 4, lengths=[4, 4, 4], endings="timeout")
        case "fragments":
            # An episode's tail, a whole one in three pieces, a lone FIRST, and a middle.
            return build(
                lengths=[2, 7, 1, 3],
                endings=["terminal", "timeout", "fragment", "fragment"],
                start_steps=[5, 0, 0, 2],
                lanes=[0, 0, 0, 1],
                history=True,
            ).chunk(3)
        case "discrete":
            return build(Discrete(16), Discrete(3, start=-1))
        case "dict":
            arm = Dict({"pos": Box(-1, 1, (3,), np.float64)})
            return build(
                Dict({"arm": arm, "img": Box(0, 255, (4, 4), np.uint8)}),
                Dict({"grip": Discrete(2), "move": Box(-1, 1, (2,))}),
            )
        case "tuple":
            return build(
                Tuple([Discrete(5), Box(-1, 1, (2,))]), Tuple([MultiBinary(3), Box(-1, 1, ())])
            )
        case "image":
            return build(Box(0, 255, (8, 8, 3), np.uint8), Discrete(4))
        case "sparse_infos":
            rows: list[dict[str, object]] = [{"task": {"goal": row + 0.5}} for row in range(11)]
            rows[2]["bonus"], rows[7]["bonus"] = 0, 0.7
            rows[3]["reason"], rows[10]["reason"] = "fell", "ran out of time"
            rows[5]["contacts"], rows[6]["contacts"] = [1], [2, 3]
            return build(env_infos=stack_infos(rows), episode_infos={"level": np.array([3, 1, 2])})
        case "no_infos":
            return build(env_infos={}, agent_infos={})
    raise ValueError(f"case must be one of {AWKWARD_CASES}, but got {case!r}")
