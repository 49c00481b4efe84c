"""Sampling from a server's /v1/completions, and checking that its replies can be trained on."""

import asyncio
import json
import math
import weakref
from typing import NamedTuple

from trajkit._state import State, Stateful
from trajkit._util.arguments import check_count
from trajkit._util.extras import require
from trajkit.text._http import Hidden, completions_url, post, quote
from trajkit.text._protocols import Completion, check_prompt, check_temperature

# A server fills in what is left out from its own or the model's defaults, such as top_k=40, and
# ignores what it does not know.
_PLAIN_SAMPLING = {
    "n": 1,
    "stream": False,
    "echo": False,
    "stop": [],
    "ignore_eos": False,
    "top_k": -1,
    "top_p": 1.0,
    "min_p": 0.0,
    "frequency_penalty": 0.0,
    "presence_penalty": 0.0,
    # vLLM and SGLang
    "repetition_penalty": 1.0,
    "min_tokens": 0,
    "return_token_ids": True,
    "return_tokens_as_token_ids": True,  # or vLLM lists tokens that decode alike as one
    # llama.cpp
    "samplers": ["temperature"],
    "repeat_penalty": 1.0,
    "dynatemp_range": 0.0,
    "mirostat": 0,
    "grammar": "",
    "post_sampling_probs": True,
}
_FLOOR = -9999  # what vLLM writes for any lower log-probability
_RECOMPUTE = "Give logprobs=False, and have the learner compute them."
# By URL and event loop, so that one call tests a server while the others wait.
_TESTING = weakref.WeakValueDictionary[object, asyncio.Lock]()


class _Reply(NamedTuple):
    tokens: list[int] | None
    logprobs: list[float | None]
    finish_reason: str
    n_prompt: int
    n_sampled: int
    is_tempered: bool  # it says itself that its logprobs come after the temperature
    likeliest: list[float]  # the highest logprobs at the first token, in falling order


class ServerModel(Stateful):
    """Samples from a vLLM, SGLang or llama.cpp server, by token ids. Needs the extra `text`.

    The server's own sampling defaults are overridden. Status 429, 5xx and lost connections are
    tried again 5 times, over about 20 seconds. A reply that lacks a token's id is an error. A
    server that never answers is bounded only by the `timeout` of `rollouts`.

    Args:
        url: Such as "http://localhost:8000", with or without "/v1".
        name: The model's name on the server.
        temperature: 0 takes the likeliest token, whose log-probability is then 0. At any other but
            1, two short requests may test once that the server's logprobs follow it.
        api_key: Sent as a bearer token. Pickles and copies leave it out.
        logprobs: False records NaN, for a learner that computes them itself.
    """

    _STORED = ("url", "name", "temperature", "logprobs")
    _NOT_STORED = ("_key", "_is_tempered")

    def __init__(
        self,
        url: str,
        name: str,
        *,
        temperature: float = 1.0,
        api_key: str | None = None,
        logprobs: bool = True,
    ) -> None:
        is_text = isinstance(api_key, str | None)
        url, api_key = Hidden(url), Hidden(str(api_key or "").strip())
        if not (is_text and api_key.isascii() and api_key.isprintable()):
            raise ValueError("api_key must be None, or a str of printable ASCII characters")
        if not isinstance(name, str):
            raise TypeError(f"name must be the model's name on the server, but got {name!r:.80}")
        self.url, self.name, self.logprobs = completions_url(url), name, logprobs
        self.temperature = check_temperature(temperature)
        self._key, self._is_tempered = api_key, False
        require("aiohttp", "text")

    def _from_state(self, state: State) -> None:
        super()._from_state(state)
        self._key, self._is_tempered = Hidden(), False

    async def __call__(self, prompt_tokens: list[int], *, max_tokens: int, seed: int) -> Completion:
        prompt, max_tokens = check_prompt(prompt_tokens), check_count("max_tokens", max_tokens)
        reply = await self._ask(prompt, max_tokens, check_count("seed", seed, 0), self.temperature)
        if reply.n_prompt != len(prompt):
            raise ValueError(
                f"The server read {reply.n_prompt} tokens of prompt, but was sent {len(prompt)}. "
                "It must neither cut the prompt nor add to it: check its context length."
            )
        if reply.tokens is None or len(reply.tokens) != reply.n_sampled:
            raise ValueError(
                f"The server sampled {reply.n_sampled} tokens, but gave {len(reply.tokens or ())} "
                "ids. vLLM and SGLang must be recent enough to take return_token_ids. llama.cpp "
                "omits its --reverse-prompt, and tokens that end within a character, as in emoji."
            )
        if reply.finish_reason not in ("stop", "length"):
            reason = quote(repr(reply.finish_reason), self._key)
            raise RuntimeError(f"The server gave up the reply, with the finish_reason {reason}")
        if not self.logprobs or self.temperature == 0:
            value = 0.0 if self.logprobs else math.nan
            return Completion(reply.tokens, [value] * reply.n_sampled, reply.finish_reason)
        known = [each for each in reply.logprobs if each is not None and each > _FLOOR]
        if not len(known) == len(reply.logprobs) == reply.n_sampled:
            raise ValueError(
                f"The server sampled {reply.n_sampled} tokens, but gave {len(known)} usable "
                f"logprobs among {len(reply.logprobs)}. {_RECOMPUTE}"
            )
        if not (self.temperature == 1 or reply.is_tempered):
            async with _TESTING.setdefault((self.url, asyncio.get_running_loop()), asyncio.Lock()):
                if not self._is_tempered:
                    await self._check_tempered(prompt)
        return Completion(reply.tokens, known, reply.finish_reason)

    async def _check_tempered(self, prompt: list[int]) -> None:
        """If logprobs come after the temperature, doubling it halves the gaps between them."""
        gaps = []
        for temperature in (1.0, 2.0):
            top = (await self._ask(prompt, 1, 0, temperature, n_likeliest=5)).likeliest[:4]
            gaps.append(top[0] - top[-1] if top else 0)
        if not 0.4 * gaps[0] < gaps[1] < 0.6 * gaps[0]:
            raise ValueError(
                "The server's logprobs do not follow the temperature, so they are not those of "
                f"the distribution that it samples at {self.temperature}. Start vLLM with "
                "--logprobs-mode processed_logprobs, or give temperature=1 or logprobs=False."
            )
        self._is_tempered = True

    async def _ask(
        self,
        prompt: list[int],
        max_tokens: int,
        seed: int,
        temperature: float,
        n_likeliest: int = 1,
    ) -> _Reply:
        body = _PLAIN_SAMPLING | {
            "model": self.name,
            "prompt": prompt,
            "max_tokens": max_tokens,
            "seed": seed,
            "temperature": temperature,
            "logprobs": n_likeliest,  # always, since llama.cpp's ids come with them
        }
        text = await post(self.url, body, self._key, seed % 101 / 100)
        try:
            return _read(text)
        except (ValueError, LookupError, TypeError, AttributeError):
            pass  # not chained, since a JSON error holds the whole text
        raise ValueError(
            f"Expected a completion with its usage from {self.url}, but got: "
            f"{quote(text, self._key)}"
        )


def _read(text: str) -> _Reply:
    answer = json.loads(text)
    (choice,), usage = answer["choices"], answer["usage"]
    facts = choice["finish_reason"], int(usage["prompt_tokens"]), int(usage["completion_tokens"])
    found = choice.get("logprobs") or {}
    if (entries := found.get("content")) is None:  # vLLM and SGLang
        first = (found.get("top_logprobs") or [None])[0] or {}
        values = [each and float(each) for each in found.get("token_logprobs") or ()]
        top = sorted(map(float, first.values()), reverse=True)
        return _Reply(choice.get("token_ids"), values, *facts, False, top)
    # llama.cpp. For a token that a draft model proposed, it writes 1 and lists no others.
    if is_tempered := all("prob" in each for each in entries):
        values = [math.log(e["prob"]) if e["prob"] and e["top_probs"] else None for e in entries]
    else:
        values = [each["logprob"] and float(each["logprob"]) for each in entries]
    return _Reply([each["id"] for each in entries], values, *facts, is_tempered, [])
