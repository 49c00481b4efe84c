"""A user's code. The stored files name it, so it must stay as it is."""

import types

import numpy as np
import torch

from tests.stored.parts import Stroll


def reset(key):
    import jax

    place = jax.random.randint(key, (2,), -4, 5) / 4
    return (place, 0), place


def step(key, state, action):
    place, time = state[0] + action, state[1] + 1
    return (place, time), place, place[0], place[1] > 2, time == 5, {"time": time}


def gaussian(params, observations):
    return {"mean": observations * params["gain"], "log_std": params["log_std"]}


class Viewed(Stroll):
    """Its observation is a view of its memory."""

    def __init__(self):
        super().__init__()
        self.memory = np.zeros(4, np.float32)
        self.shown = self.memory[1:3]

    def observe(self):
        self.memory[1:3] = self.place
        return self.shown.copy()


class Tokenizer:
    """As much of a Hugging Face tokenizer as a Chat uses. Theirs pickle differently over time."""

    added_tokens_decoder, chat_template = types.MappingProxyType({}), "plain"

    def apply_chat_template(self, messages, **options):
        return "".join(f"{each['role']}: {each['content']}\n" for each in messages)

    def encode(self, text, **options):
        return list(text.encode())


class LanguageModel(torch.nn.Linear):
    """Likewise, as much as a TransformersModel looks at when it is made."""

    config = types.SimpleNamespace(is_encoder_decoder=False)

    def can_generate(self):
        return True
