"""From an old public object's attributes to today's state."""

import pkgutil

from trajkit._state import State, declared, is_ours

# By public class: a function that takes the class's own attributes out of the dict, and returns the
# state. It raises KeyError if they are not there, as in a subclass that pickled in its own way.
_UPGRADES: dict[str, str] = {
    # Data and its consumers
    "CsvOutput": "data:csv_output",
    "EpisodeTracker": "data:tracker",
    "ReplayBuffer": "data:buffer",
    "RewardScaler": "data:scaler",
    "SequenceSample": "data:sequence_sample",
    # Policies
    "Categorical": "policies:categorical",
    "EpsilonGreedy": "policies:epsilon_greedy",
    "FrameStack": "policies:frame_stack",
    "GaussianNoise": "policies:gaussian_noise",
    "NormalizeObservations": "policies:normalizer",
    "OrnsteinUhlenbeckNoise": "policies:correlated_noise",
    "PerAgentPolicy": "policies:per_agent",
    "TensorBatch": "policies:tensor_batch",
    "TorchPolicy": "policies:torch_policy",
    "Wrapper": "policies:wrapper",
    # Envs
    "_Bounding": "envs:bounds",
    "_BoundDuckActions": "envs:duck_bounds",
    "JaxVectorEnv": "envs:jax_env",
    "UnityGame": "envs:unity_game",
    # Live objects
    "_Deferred": "live:deferred_constructor",
    # Sampling
    "BuiltInWorker": "engines:worker_state",
    "Collector": "samplers:collector_state",
    "MetaEvaluator": "samplers:evaluator_state",
    "Sampler": "samplers:sampler_state",
    "WorkerFactory": "samplers:factory_state",
}


def upgrade(cls: type, attributes: State) -> tuple[State, State]:
    """The state, and the attributes that are left, which the user had added."""
    for base in cls.__mro__:
        if is_ours(base) and base.__name__ in _UPGRADES:
            function = pkgutil.resolve_name(f"trajkit._stored.{_UPGRADES[base.__name__]}")
            return function(attributes), attributes
    return take(attributes, *declared(cls, "_STORED")), attributes


def take(attributes: State, *names: str) -> State:
    """Move these attributes into a state, each under its name less the underscore."""
    return {name.lstrip("_"): attributes.pop(name) for name in names}
