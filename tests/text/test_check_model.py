import asyncio
import itertools

import numpy as np
import pytest

from trajkit.testing import check_model
from trajkit.text import Completion

LOGITS = np.random.default_rng(0).normal(size=(10, 10)) * 1.5  # of the token after each
END = 0


def table(temperature):
    return LOGITS / temperature - np.log(np.exp(LOGITS / temperature).sum(1, keepdims=True))


def score(prompt, reply):
    return table(1)[[prompt[-1], *reply[:-1]], reply]


def make_model(sampled=1, reported=1, seed_of=int, keep=lambda token: True, length_first=False):
    sums, logprobs = np.exp(table(sampled)).cumsum(1), table(reported)

    async def model(prompt, *, max_tokens, seed):
        rng, tokens = np.random.default_rng(seed_of(seed)), [prompt[-1]]
        while len(tokens) <= max_tokens and tokens[-1] != END:
            tokens.append(int(sums[tokens[-1]].searchsorted(rng.random())))
        is_cut = tokens[-1] != END or (length_first and len(tokens) > max_tokens)
        pairs = [pair for pair in itertools.pairwise(tokens) if keep(pair[1])]
        reason = "length" if is_cut else "stop"
        return Completion([b for _, b in pairs], [logprobs[pair] for pair in pairs], reason)

    return model


@pytest.mark.parametrize("options", [{}, {"reported": np.nan}, {"length_first": True}])
def test_a_right_model_passes_in_a_running_loop_too(options):
    async def notebook():
        check_model(make_model(**options), score)

    asyncio.run(notebook())


@pytest.mark.parametrize(
    ("options", "fault"),
    [
        ({"keep": lambda token: token != 7}, "drop no sampled tokens"),
        ({"keep": lambda token: token != END}, "drop"),
        ({"seed_of": lambda _, count=itertools.count(): next(count)}, "their seeds did not"),  # noqa: B008
        ({"seed_of": lambda _: 1}, "every seed gives the same reply"),
        ({"reported": 0.9}, "logprobs: .*another temperature"),
        ({"sampled": 0.7, "reported": 0.7}, "logprobs: .*another temperature"),
        ({"sampled": 0.5}, "sampling: .*another temperature"),
        ({"sampled": 0.5, "reported": np.nan}, "sampling: .*another temperature"),
    ],
)
def test_a_fault_is_found(options, fault):
    with pytest.raises(AssertionError, match=fault):
        check_model(make_model(**options), score)


def test_a_lost_end_token_is_found_where_no_reply_is_empty():
    async def model(prompt, *, max_tokens, seed):
        tokens = np.random.default_rng(seed).integers(1, 5, min(3, max_tokens))
        return Completion(tokens, [np.nan] * len(tokens), "stop" if max_tokens > 3 else "length")

    with pytest.raises(AssertionError, match="drop their end token"):
        check_model(model, lambda prompt, reply: np.log([0.25] * len(reply)))


def test_a_score_of_the_whole_sequence_is_explained():
    with pytest.raises(AssertionError, match="a number for each of the reply's"):
        check_model(make_model(), lambda prompt, reply: np.zeros(len(prompt + reply)))
