"""Tiny real models, and how a learner scores their tokens."""

import asyncio

import numpy as np
import torch
import transformers

END = 2
SIZES = {
    "vocab_size": 12,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "eos_token_id": END,
    "bos_token_id": 1,
    "pad_token_id": 0,
    "initializer_range": 0.3,
}


def tiny_network(kind="llama", **options):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(kind, **SIZES | options)
        return transformers.AutoModelForCausalLM.from_config(config).eval()


def scorer(network, temperature=1.0):
    @torch.no_grad()
    def score(prompt, reply):
        logits = network(torch.tensor([prompt + reply]), use_cache=False).logits[0]
        logprobs = (logits[len(prompt) - 1 : -1] / temperature).log_softmax(-1)
        return logprobs[range(len(reply)), reply]

    return score


@torch.no_grad()
def largest_error(network, rows, temperature):
    """Of the recorded logprobs. Transformers keeps attention within each run of positions."""
    tokens, positions = torch.tensor(rows.tokens), torch.tensor(rows.position_ids)
    logits = network(tokens, position_ids=positions, use_cache=False).logits[:, :-1]
    logits = logits[torch.tensor(rows.loss_mask[:, 1:])] / temperature
    logprobs = logits.log_softmax(-1).gather(1, tokens[torch.tensor(rows.loss_mask)][:, None])
    return np.abs(logprobs[:, 0].numpy() - rows.logprobs[rows.loss_mask]).max()


def ask_together(model, calls):
    """The reply to each prompt, max_tokens and seed, or its error."""

    async def ask():
        replies = [model(prompt, max_tokens=n, seed=seed) for prompt, n, seed in calls]
        return await asyncio.gather(*replies, return_exceptions=True)

    return asyncio.run(ask())


class Digits:
    def encode(self, observation, previous):
        return list(map(int, observation))

    def decode(self, tokens):
        return str(tokens)


class Questions:
    """An env that asks these in turn."""

    def __init__(self, questions):
        self.left = list(questions)

    def reset(self, seed=None):
        return self.left.pop(0), {}

    def step(self, reply):
        is_over = not self.left
        return "Bye" if is_over else self.left.pop(0), len(reply), is_over, False, {}
