"""What a model and a chat are, the Completion that passes between them, and checks of each."""

import dataclasses
import math
import numbers
from collections.abc import Awaitable
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike

from trajkit._state import Stateful
from trajkit.data._shared import columns

_ROUNDING = 1e-3  # by which a certain token's log-probability may pass 0


@dataclasses.dataclass(frozen=True, init=False)
class Completion(Stateful):
    """One reply of a model. Arrays and tensors are copied to lists.

    Args:
        tokens: The ids that were sampled, with the end token if one was.
        logprobs: Each token's log-probability in the distribution that it was sampled from, or NaN.
        finish_reason: "stop" if the model ended the reply, or "length" if it was cut.
    """

    tokens: list[int]
    logprobs: list[float]
    finish_reason: str

    _STORED = ("tokens", "logprobs", "finish_reason")

    def __init__(self, tokens: ArrayLike, logprobs: ArrayLike, finish_reason: str) -> None:
        ids, values = token_ids("A Completion's tokens", tokens), columns.as_array(logprobs)
        if values.shape != ids.shape or values.dtype.kind not in "iuf":
            raise ValueError(
                f"A Completion has {len(ids)} tokens, but {values.size} logprobs: "
                f"{logprobs!r:.80}. Give a number for each token, or NaN where it is unknown."
            )
        if (impossible := (values > _ROUNDING) | (values == -np.inf)).any():
            raise ValueError(
                "A sampled token's log-probability is finite and at most 0, but a Completion has "
                f"{values[impossible][0]}. Take the log-softmax of the logits."
            )
        if finish_reason not in ("stop", "length"):
            raise ValueError(f'finish_reason must be "stop" or "length", but got {finish_reason!r}')
        vars(self).update(
            tokens=ids.tolist(), logprobs=values.tolist(), finish_reason=finish_reason
        )


class Model(Protocol):
    """`await model(prompt_tokens, max_tokens=..., seed=...)` samples a reply.

    Many calls wait at once, and any may be cancelled. The seed is below 2**31.
    """

    def __call__(
        self, prompt_tokens: list[int], /, *, max_tokens: int, seed: int
    ) -> Awaitable[Completion]: ...


class ChatFormat(Protocol):
    """Between text and tokens. All episodes share one, so it keeps no state."""

    def encode(self, observation: str, previous: Completion | None, /) -> ArrayLike:
        """The tokens to append: what closes the `previous` reply, the observation, and what
        opens the next reply. `previous` is None in the first turn."""

    def decode(self, tokens: list[int], /) -> str:
        """A reply's text, which is the env's action."""


def token_ids(name: str, tokens: object) -> np.ndarray:
    """int64 `[n]`: a copy of the tokens, or a ValueError."""
    ids = columns.as_array(tokens)
    if ids.ndim != 1 or (len(ids) and (ids.dtype.kind not in "iu" or ids.min() < 0)):
        raise ValueError(f"{name} must be a flat list of token ids, but got {tokens!r:.80}")
    return ids.astype(np.int64)


def check_temperature(value: object) -> float:
    """vLLM raises a smaller temperature than 0.01 to that, and others take it as 0."""
    if not isinstance(value, numbers.Real) or not (value == 0 or 0.01 <= float(value) < math.inf):
        raise ValueError(f"temperature must be 0, or a number from 0.01 up, but got {value!r}")
    return float(value)


def check_prompt(tokens: object) -> list[int]:
    if not len(ids := token_ids("The prompt", tokens)):
        raise ValueError("The prompt is empty, but a model needs at least one token to go on from")
    return ids.tolist()
