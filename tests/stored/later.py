"""For each public class that 0.2 lacked: a function that makes one, and one that uses it."""

import asyncio

import numpy as np
from gymnasium.spaces import Box, Discrete

from tests.text.parts import play
from trajkit import BatchBuilder, EnvSpec
from trajkit.io import Dataset
from trajkit.testing import make_awkward_batch
from trajkit.text import Chat, Completion, ServerModel, TransformersModel, to_tokens

SPEC = EnvSpec(Box(0, 99, (1,)), Discrete(2))


def add(builder, first):
    """Three ticks of two lanes. Tick 5 ends their episodes."""
    seen = np.arange(first, first + 3, dtype=np.float32)[:, None, None].repeat(2, 1)
    ended = seen[..., 0] == 5
    actions = np.zeros((3, 2), np.int64)
    return builder.add(seen, actions, seen[..., 0], ended, np.zeros_like(ended), seen + 1)


def builder():
    add(made := BatchBuilder(SPEC), 0)
    return made


def episodes():
    (dataset := Dataset("episodes.traj", "a")).append(make_awkward_batch("dict"))
    return dataset.episodes().select([2, 0, 1])


def jax_policy():
    from trajkit.jax import JaxPolicy

    return JaxPolicy(logits, np.ones(2, np.float32), SPEC, seed=0)


def logits(params, observations):
    return observations * params


def chat():
    from tests.text.test_chat import make_tokenizer

    return Chat(make_tokenizer(), "Be brief.")


def transformers_model():
    from tests.text.language_models import tiny_network

    return TransformersModel(tiny_network(), temperature=0.7)


def public_attributes(value):
    return {name: each for name, each in sorted(vars(value).items()) if name[0] != "_"}


LATER = {
    "BatchBuilder": (builder, lambda made: add(made, 3)),
    "Episodes": (episodes, list),
    "JaxPolicy": (jax_policy, lambda policy: policy.get_actions(np.ones((32, 1), np.float32))),
    "Chat": (chat, lambda made: made.encode("Go", None)),
    "Completion": (lambda: Completion([3, 4], [-0.5, -1.0], "stop"), public_attributes),
    "ServerModel": (lambda: ServerModel("http://127.0.0.1:9", "tiny"), public_attributes),
    "TokenRows": (lambda: to_tokens(play()), public_attributes),
    "TransformersModel": (
        transformers_model,
        lambda model: public_attributes(asyncio.run(model([3, 4], max_tokens=4, seed=0))),
    ),
}
