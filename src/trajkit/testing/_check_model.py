"""check_model."""

import asyncio
import collections
import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from trajkit._state import publish
from trajkit._util.arguments import check_count
from trajkit.data._shared import columns
from trajkit.testing._report import Failure, Report
from trajkit.text import Completion
from trajkit.text._shared import Model, run_to_end

_Score = Callable[[list[int], list[int]], ArrayLike]
_PROMPTS = ((3, 4), (5, 6, 7, 3, 4))
_REPLIES, _DRAWS, _AT_ONCE = 16, 512, 64
_SURPRISE = 18  # a right model fails a test of chance about once in exp(this) times


def check_model(
    model: Model,
    score: _Score,
    *,
    prompts: Sequence[Sequence[int]] = _PROMPTS,
    max_tokens: int = 16,
    tolerance: float = 0.01,
) -> None:
    """Sample from a language model, and raise one AssertionError with all faults.

    It finds a model that drops tokens, ignores its seed, or reports log-probabilities that are not
    the learner's, or not those that it samples by.

    Args:
        model: As `trajkit.text.rollouts` takes.
        score: `score(prompt_tokens, reply_tokens)` gives the log-probability of each of the reply's
            tokens, as the learner computes it, at the temperature that the model should have.
        prompts: Lists of token ids. Real ones, whose replies end, also test the end token.
        max_tokens: For each reply.
        tolerance: For the mean difference from `score`. 16-bit weights may need 0.05.
    """
    __tracebackhide__ = True
    if not len(prompts):
        raise ValueError("prompts must hold at least one list of token ids")
    checks = _ModelChecks(model, score, prompts, check_count("max_tokens", max_tokens), tolerance)
    report = Report(getattr(model, "__name__", type(model).__name__))
    if report.run(checks.replies):
        report.run(checks.seeding, checks.end_token, checks.logprobs, checks.sampling)
    report.conclude()


class _ModelChecks:
    def __init__(
        self,
        model: Model,
        score: _Score,
        prompts: Sequence[Sequence[int]],
        max_tokens: int,
        tolerance: float,
    ) -> None:
        self._model, self._score, self._tolerance = model, score, tolerance
        cycle = range(max(_REPLIES, len(prompts)))
        self._calls = [(list(map(int, prompts[i % len(prompts)])), max_tokens, i) for i in cycle]
        self._replies: list[Completion] = []

    def replies(self) -> None:
        self._replies = self._ask(self._calls)
        for (_, limit, _), reply in zip(self._calls, self._replies):
            if not isinstance(reply, Completion):
                raise Failure(f"expected a trajkit.text.Completion, but got {reply!r:.80}")
            count = len(reply.tokens)
            if not 0 < count <= limit or (reply.finish_reason == "length" and count < limit):
                raise Failure(
                    f"a reply has {count} tokens and the finish_reason {reply.finish_reason!r}, at "
                    f"max_tokens={limit}. It must drop no sampled tokens, and add none."
                )

    def seeding(self) -> None:
        again = self._ask(self._calls[::-1])[::-1]
        count = sum(a.tokens != b.tokens for a, b in zip(self._replies, again))
        if count > len(again) / 4:  # rounding may change a few
            raise Failure(f"{count} of {len(again)} replies changed, though their seeds did not")
        prompt = self._calls[0][0]
        first, *rest = (r.tokens for c, r in zip(self._calls, self._replies) if c[0] == prompt)
        is_constant = all(tokens == first for tokens in rest)
        if is_constant and -self._scores(prompt, first).sum() * len(rest) > _SURPRISE:
            raise Failure("every seed gives the same reply")

    def end_token(self) -> None:
        """Given just the room for its tokens, a reply that lost its end token is cut instead."""
        stopped = [(c, r) for c, r in zip(self._calls, self._replies) if r.finish_reason == "stop"]
        ends = {reply.tokens[-1] for _, reply in stopped}
        if len(ends) <= 2 and not any(ends.intersection(r.tokens[:-1]) for r in self._replies):
            return  # they look like end tokens, and SGLang calls any reply of full length cut
        again = self._ask([(prompt, len(r.tokens), seed) for (prompt, _, seed), r in stopped])
        if all(reply.finish_reason == "length" for reply in again):
            raise Failure("replies that stop drop their end token. It was sampled, so keep it.")

    def logprobs(self) -> None:
        reported = np.concatenate([reply.logprobs for reply in self._replies])
        scores = [self._scores(c[0], r.tokens) for c, r in zip(self._calls, self._replies)]
        errors = np.abs(reported - np.concatenate(scores))[~np.isnan(reported)]
        if len(errors) and not errors.mean() <= self._tolerance:
            raise Failure(
                f"they differ from score's by {errors.mean():.3g} on average, and by up to "
                f"{errors.max():.3g}. They may be of another temperature or other weights, or "
                f"tokens were dropped. If it is rounding, raise tolerance={self._tolerance}."
            )

    def sampling(self) -> None:
        """Count first tokens, and bound the chance of each count by Chernoff's inequality."""
        prompt = self._calls[0][0]
        replies = self._ask([(prompt, 1, seed) for seed in range(_DRAWS)])
        for tokens, count in collections.Counter(tuple(r.tokens) for r in replies).most_common(8):
            if len(tokens) != 1:
                raise Failure(f"a reply has {len(tokens)} tokens at max_tokens=1")
            chance = min(max(math.exp(self._scores(prompt, list(tokens))[0]), 1e-30), 1 - 1e-6)
            pairs = (count, chance), (_DRAWS - count, 1 - chance)
            if sum(n * math.log(n / _DRAWS / p) for n, p in pairs if n) > _SURPRISE:
                raise Failure(
                    f"{count} of {_DRAWS} replies start with the token {tokens[0]}, but score "
                    f"gives it a probability of {chance:.3g}. The model samples at another "
                    "temperature, or by top-k or top-p, or does not use its seed."
                )

    def _scores(self, prompt: list[int], tokens: list[int]) -> np.ndarray:
        scores = columns.as_array(self._score(list(prompt), list(tokens))).astype(float)
        if scores.shape != (len(tokens),):
            raise Failure(
                f"score(prompt_tokens, reply_tokens) must give a number for each of the reply's "
                f"{len(tokens)} tokens, but gave the shape {scores.shape}"
            )
        return scores

    def _ask(self, calls: list[tuple[list[int], int, int]]) -> list[Completion]:
        """The replies to these prompts, max_tokens and seeds."""

        async def ask_all() -> list[Completion]:
            places = asyncio.Semaphore(_AT_ONCE)

            async def ask(prompt: list[int], max_tokens: int, seed: int) -> Completion:
                async with places:
                    return await self._model(list(prompt), max_tokens=max_tokens, seed=seed)

            return await asyncio.gather(*(ask(*call) for call in calls))

        return run_to_end(ask_all())


publish(__name__)
