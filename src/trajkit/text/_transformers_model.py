"""Sampling from a Hugging Face model in this process, with waiting calls joined into batches."""

import asyncio
import inspect
import math
import sys
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from trajkit._state import State, Stateful
from trajkit._util.arguments import check_count
from trajkit.text._protocols import Completion, check_prompt, check_temperature

if TYPE_CHECKING:
    import torch
    from transformers.utils import ModelOutput

_FORWARD = threading.Lock()  # a forward pass changes the model's mode while it runs


class _Call(NamedTuple):
    prompt: list[int]
    max_tokens: int
    seed: int
    reply: "asyncio.Future[Completion]"


class _Queue(threading.local):
    """The calls that wait in this thread's event loop, and the task that answers them."""

    calls: list[_Call]
    task: "asyncio.Task[None] | None" = None


class TransformersModel(Stateful):
    """Samples from a Hugging Face causal language model, with the weights that it has now.

    Calls that wait together run as one batch, so `concurrency` bounds the memory. Only the seed
    decides a reply, up to rounding. Tokens come from `softmax(logits / temperature)`, without
    dropout: of the model's `generation_config`, only `eos_token_id` is read. A reply that reaches
    the end of the model's context is cut.

    Args:
        model: As from `AutoModelForCausalLM`, on any device. It is neither copied nor changed.
        temperature: 0 takes the likeliest token, whose log-probability is then 0.
    """

    _STORED = ("model", "temperature")
    _NOT_STORED = ("_queue", "_inner", "_inputs", "_cache_name")

    def __init__(self, model: "torch.nn.Module", *, temperature: float = 1.0) -> None:
        self._from_state({"model": model, "temperature": check_temperature(temperature)})

    def _from_state(self, state: State) -> None:
        self.model, self.temperature, self._queue = state["model"], state["temperature"], _Queue()
        # The model may be inside a wrapper, such as PEFT's or torch.compile's.
        modules = self.model.modules() if hasattr(self.model, "modules") else ()
        inner = next((each for each in modules if hasattr(type(each), "can_generate")), None)
        if inner is None or not inner.can_generate() or inner.config.is_encoder_decoder:
            raise TypeError(
                "Expected a causal language model, as from AutoModelForCausalLM.from_pretrained, "
                f"but got a {type(self.model).__name__}"
            )
        self._inner, self._inputs = inner, set(inspect.signature(inner.forward).parameters)
        self._cache_name = "cache" if "cache" in self._inputs else "past_key_values"

    async def __call__(self, prompt_tokens: list[int], *, max_tokens: int, seed: int) -> Completion:
        # What one call could get wrong is checked here, so that it cannot fail a whole batch.
        prompt = check_prompt(prompt_tokens)
        if max(prompt) >= (n_ids := self._inner.config.get_text_config().vocab_size):
            raise ValueError(
                f"The prompt has the token {max(prompt)}, but the model has only {n_ids} tokens. "
                "Use the model's own tokenizer."
            )
        if (room := self._context_length - len(prompt)) < 1:
            raise ValueError(
                f"The prompt has {len(prompt)} tokens, which fills the model's context "
                f"(max_position_embeddings={self._context_length}). Lower max_turns or max_tokens."
            )
        loop, queue = asyncio.get_running_loop(), self._queue
        max_tokens = min(check_count("max_tokens", max_tokens), room)
        call = _Call(prompt, max_tokens, check_count("seed", seed, 0) % 2**64, loop.create_future())
        if queue.task is None or queue.task.done() or queue.task.get_loop() is not loop:
            queue.calls = []
            queue.task = loop.create_task(self._answer(queue.calls))
        queue.calls.append(call)
        return await call.reply

    @property
    def _context_length(self) -> int:
        length = getattr(self._inner.config.get_text_config(), "max_position_embeddings", None)
        return length or sys.maxsize

    async def _answer(self, calls: list[_Call]) -> None:
        while calls:
            for _ in range(4):  # the episodes that were just answered need a few turns to ask again
                await asyncio.sleep(0)
            batch = self._take_batch(calls)
            try:
                for _ in self._generate(batch):
                    await asyncio.sleep(0)
            except Exception as error:
                for call in batch:
                    if not call.reply.done():
                        call.reply.set_exception(error)

    def _take_batch(self, calls: list[_Call]) -> list[_Call]:
        """Remove the first call, and those that can be padded to run with it."""
        batch: list[_Call] = []
        left, width, steps = [], 0, 0
        can_pad = {"attention_mask", "position_ids"} <= self._inputs
        for call in calls:
            if call.reply.done():  # cancelled
                continue
            wider, longer = max(width, len(call.prompt)), max(steps, call.max_tokens)
            fits = can_pad or len(call.prompt) == width
            if not batch or (fits and wider + longer <= self._context_length):
                batch.append(call)
                width, steps = wider, longer
            else:
                left.append(call)
        calls[:] = left
        return batch

    def _generate(self, calls: list[_Call]) -> Iterator[None]:
        """Answer each call as its reply ends, and pause after each token."""
        import torch

        if not calls:
            return
        ends = self._inner.generation_config.eos_token_id
        ends = ends if isinstance(ends, list | tuple) else [ends]
        width = max(len(call.prompt) for call in calls)
        padded = [[-1] * (width - len(call.prompt)) + call.prompt for call in calls]
        ids = torch.tensor(padded, device=self._inner.device)  # `[rows, length]`
        generators = [torch.Generator(ids.device).manual_seed(call.seed) for call in calls]
        logprobs: list[list[float]] = [[] for _ in calls]
        rows, cache = list(range(len(calls))), None
        while True:
            output = self._forward(ids, cache)
            logits = output.logits[:, -1].to(ids.device, torch.float32)
            tokens, values = _sample(logits, self.temperature, [generators[row] for row in rows])
            ids = torch.cat([ids, tokens], 1)
            cache = output.get(self._cache_name) if self._cache_name in self._inputs else None
            for place, (row, [token], [value]) in enumerate(
                zip(rows, tokens.tolist(), values.tolist())
            ):
                logprobs[row].append(value)
                if (reply := calls[row].reply).done():
                    continue
                if math.isnan(value):
                    reply.set_exception(ValueError("The model's logits hold NaN or infinity"))
                elif token in ends or len(logprobs[row]) == calls[row].max_tokens:
                    reason = "stop" if token in ends else "length"
                    reply.set_result(Completion(ids[place, width:].tolist(), logprobs[row], reason))
            yield
            kept = [place for place, row in enumerate(rows) if not calls[row].reply.done()]
            if not kept:
                return
            if len(kept) < len(rows):
                rows, ids = [rows[place] for place in kept], ids[kept]
                if cache is not None:
                    cache.reorder_cache(torch.tensor(kept, device=ids.device))

    def _forward(self, ids: "torch.Tensor", cache: object) -> "ModelOutput":
        """`ids` has -1 as padding, on the left. The cache, if any, holds all but the last."""
        import torch

        mask, new = (ids >= 0).long(), slice(None if cache is None else -1, None)
        offered = {
            "attention_mask": None if mask.all() else mask,
            "position_ids": (mask.cumsum(1) - 1).clamp(min=0)[:, new],
            self._cache_name: cache,
            "use_cache": True,
            "logits_to_keep": 1,
        }
        inputs = {name: value for name, value in offered.items() if name in self._inputs}
        model = self.model
        if isinstance(model, torch.nn.parallel.DistributedDataParallel):
            model = model.module  # or it would wait for the other ranks
        with _FORWARD, torch.no_grad():
            training = [module for module in model.modules() if module.training]
            try:
                for module in training:
                    module.training = False
                return model(input_ids=ids[:, new].clamp(min=0), return_dict=True, **inputs)
            finally:
                for module in training:
                    module.training = True


def _sample(
    logits: "torch.Tensor", temperature: float, generators: "list[torch.Generator]"
) -> "tuple[torch.Tensor, torch.Tensor]":
    """Tokens and log-probabilities, `[rows, 1]`. Rounding seldom changes a Gumbel-max sample."""
    import torch

    if temperature == 0:
        best, tokens = logits.max(1, keepdim=True)
        return tokens, best - best  # NaN where it is not finite
    logprobs = (logits / temperature).log_softmax(1)
    noise = torch.empty_like(logprobs)
    for row, generator in zip(noise, generators):
        row.uniform_(generator=generator)
    tokens = (logprobs - noise.log_().neg_().log_()).argmax(1, keepdim=True)
    return tokens, logprobs.gather(1, tokens)
