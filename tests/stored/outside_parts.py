"""A user's JAX and Unity envs. Stored files name them, so they must stay as they are."""

import numpy as np

from trajkit.envs import from_brax, from_gymnax, from_unity


def gymnax_env(name="Pendulum-v1"):
    import gymnax

    env, params = gymnax.make(name)
    return from_gymnax(env, params.replace(max_steps_in_episode=5), 2)


def brax_env():
    from brax import envs

    return from_brax(envs.get_environment("inverted_pendulum", backend="spring"), 2, 5)


def push(observations):
    return observations[:, 1:2] / 2


def unity_game():
    return from_unity(Scene(), max_agents=4, add_group_reward=True)


class Scene:
    """As a BaseEnv. Each id's script has a letter a tick, and then repeats.

    `d` it decides, `T` it terminates, `I` it is interrupted, `B` it terminates and decides, and `.`
    it says nothing. The sensors show the tick, and the sum of all actions so far.
    """

    def __init__(self):
        self.scripts = {"walker": {1: "Bd.dd", 2: "d.dI.."}, "goalie": {3: "dddT"}}

    @property
    def behavior_specs(self):
        from mlagents_envs import base_env as unity

        sensor = unity.ObservationSpec(
            (2,), (unity.DimensionProperty.NONE,), unity.ObservationType.DEFAULT, "sensor"
        )
        return {
            "walker": unity.BehaviorSpec([sensor], unity.ActionSpec(2, ())),
            "goalie": unity.BehaviorSpec([sensor], unity.ActionSpec(0, (3,))),
        }

    def reset(self):
        self.tick, self.total = 0, 0.0

    def step(self):
        self.tick += 1

    def close(self):
        pass

    def set_actions(self, behavior_name, action):
        self.total += float(action.continuous.sum() + action.discrete.sum())

    def get_steps(self, behavior_name):
        from mlagents_envs import base_env as unity

        def ids(letters):
            scripts = self.scripts[behavior_name].items()
            found = [id_ for id_, own in scripts if own[self.tick % len(own)] in letters]
            return np.array(found, np.int32)

        def fields(ids):
            return {
                "obs": [np.add.outer(ids, [-self.tick, self.total]).astype(np.float32)],
                "reward": np.full(len(ids), self.tick, np.float32),
                "agent_id": ids,
                "group_id": ids % 2 + 1,
                "group_reward": np.full(len(ids), 0.5, np.float32),
            }

        deciding, ending = ids("dB"), ids("TIB")
        mask = np.tile(np.arange(3) == self.tick % 3, (len(deciding), 1))
        masks = [mask] if behavior_name == "goalie" else None
        return (
            unity.DecisionSteps(**fields(deciding), action_mask=masks),
            unity.TerminalSteps(**fields(ending), interrupted=np.isin(ending, ids("I"))),
        )
