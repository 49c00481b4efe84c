"""One episode: a coroutine that plays it, and the turns that it leaves."""

import asyncio
import dataclasses
import inspect
import itertools
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from trajkit._util import seeds
from trajkit._util.global_generators import GlobalStreams
from trajkit.data._shared import Info
from trajkit.text._env import TextEnv, call, check_text, read_reset, read_step
from trajkit.text._protocols import ChatFormat, Completion, Model, token_ids
from trajkit.text._running import interruptible

MakeEnv: TypeAlias = Callable[[Any], TextEnv | Awaitable[TextEnv]]


class Turn(NamedTuple):
    observation: str
    context: np.ndarray
    tokens: np.ndarray
    logprobs: np.ndarray
    finish_reason: str
    action: str
    reward: float
    info: Info


@dataclasses.dataclass
class Job:
    """What the episodes of one call share."""

    make_env: MakeEnv
    model: Model
    chat: ChatFormat
    tasks: list[object]
    group_size: int
    seed: int
    max_turns: int
    max_tokens: int
    timeout: float | None
    first_observations: dict[int, str] = dataclasses.field(default_factory=dict)  # by group
    open_envs: set[int] = dataclasses.field(default_factory=set)  # their ids
    episodes: list["Episode"] = dataclasses.field(default_factory=list)  # those that have started
    stopped_by: BaseException | None = None

    def stop(self, cause: BaseException) -> None:
        self.stopped_by = cause
        for episode in self.episodes:
            episode.stop(cause)


class Episode:
    """Episode `index` of a job, which starts at once as `task`.

    Attributes:
        error: Once the task is done, why it failed, if it did.
        is_fatal: The error is a fault of the program, which must not be skipped.
    """

    def __init__(self, job: Job, index: int, on_end: Callable[["Episode"], None]) -> None:
        self.index, (self.group, self.member) = index, divmod(index, job.group_size)
        self.reset_seed = seeds.derived_seed(job.seed, seeds.ENVS, self.group)
        self.reset_info: Info = {}
        self.turns: list[Turn] = []
        self.last_observation: str | None = None
        self.terminated = self.is_fatal = False
        self.error: Exception | None = None
        self._job, self._stage, self._can_stop = job, "make_env", True
        self.task = asyncio.create_task(self._run())
        self.task.add_done_callback(lambda _: on_end(self))

    def stop(self, cause: BaseException) -> None:
        """Fail, and cancel what it waits for, unless that is the closing of its env."""
        if self._can_stop:
            self._can_stop = False
            self._fail(cause)
            self.task.cancel()

    async def _run(self) -> None:
        job, env, timer = self._job, None, None
        # A group's are alike, so that an env which never seeds them also starts alike.
        streams = GlobalStreams(
            seeds.seed_sequence(job.seed, seeds.GLOBALS, self.group), keeps_gaussian=True
        )
        if job.timeout is not None:
            late = TimeoutError(f"The episode took longer than timeout={job.timeout:g} seconds")
            timer = asyncio.get_running_loop().call_later(job.timeout, self.stop, late)
        try:
            made: TextEnv = await call(streams, interruptible, job.make_env, job.tasks[self.group])
            if id(made) in job.open_envs:
                raise self._fatal("It gave an env that is in use. Make a new one in each call.")
            job.open_envs.add(id(env := made))
            await self._play(env, streams)
        except (Exception, asyncio.CancelledError) as error:
            self._fail(error)
        except (KeyboardInterrupt, SystemExit) as error:  # raised again once all envs are closed
            self._can_stop = False
            job.stop(error)
        finally:
            self._can_stop = False
            if timer is not None:
                timer.cancel()
            if env is not None:
                await self._close(env, streams)

    async def _play(self, env: TextEnv, streams: GlobalStreams) -> None:
        job, self._stage = self._job, "the env's reset"
        observation, self.reset_info = read_reset(
            await call(streams, interruptible, env.reset, seed=self.reset_seed)
        )
        if observation != (first := job.first_observations.setdefault(self.group, observation)):
            raise self._fatal(_describe_difference(first, observation))
        prompt: list[int] = []
        reply = None
        while self.error is None:  # a model or an env may swallow its cancellation
            self._stage = "the chat's encode"
            context = token_ids("Its result", job.chat.encode(observation, reply))
            prompt += context.tolist()
            self._stage = "the model"
            reply = await self._sample(prompt)
            prompt += reply.tokens
            tokens = np.array(reply.tokens, np.int64)
            logprobs = np.array(reply.logprobs, np.float32)
            self._stage = "the chat's decode"
            action = check_text("Its result", job.chat.decode(list(reply.tokens)))
            self._stage = "the env's step"
            self.last_observation, reward, self.terminated, truncated, info = read_step(
                await call(streams, interruptible, env.step, action)
            )
            reason = reply.finish_reason
            turn = Turn(observation, context, tokens, logprobs, reason, action, reward, info)
            self.turns.append(turn)
            if self.terminated or truncated or len(self.turns) == job.max_turns:
                return
            assert self.last_observation is not None
            observation = self.last_observation
            await asyncio.sleep(0)  # lets Ctrl-C and the timeout in, where nothing else waits

    async def _sample(self, prompt: list[int]) -> Completion:
        job = self._job
        seed = seeds.derived_seed(job.seed, seeds.POLICY, self.group, self.member, len(self.turns))
        reply = job.model(list(prompt), max_tokens=job.max_tokens, seed=seed)
        if not inspect.isawaitable(reply):
            raise ValueError(f"A model must be async, but its call gave {reply!r:.80}")
        if not isinstance(completion := await reply, Completion):
            raise ValueError(f"Expected a trajkit.text.Completion, but got {completion!r:.80}")
        if (count := len(completion.tokens)) > job.max_tokens:
            raise ValueError(
                f"It gave {count} tokens, but max_tokens is {job.max_tokens}. Give only the "
                "reply's tokens, without the prompt's."
            )
        return completion

    async def _close(self, env: TextEnv, streams: GlobalStreams) -> None:
        self._stage = "the env's close"
        try:
            if close := getattr(env, "close", None):
                await asyncio.wait_for(call(streams, close), self._job.timeout)
        except (Exception, asyncio.CancelledError) as error:
            self._fail(error)
        self._job.open_envs.remove(id(env))

    def _fatal(self, message: str) -> ValueError:
        self.is_fatal = True
        return ValueError(message)

    def _fail(self, cause: BaseException) -> None:
        """Keep the first cause, under a message that says where it arose."""
        if self.error is None:
            kind = ValueError if isinstance(cause, ValueError) else RuntimeError
            self.error = kind(
                f"In episode {self.index} (task {self.group}), turn {len(self.turns)}, "
                f"{self._stage} failed. {type(cause).__name__}: {cause}"
            )
            self.error.__cause__ = cause


def _describe_difference(first: str, other: str) -> str:
    alike = itertools.takewhile(bool, map(str.__eq__, first, other))
    start = max(0, sum(alike) - 30)
    return (
        f"A group must start alike, but its first observations differ: {first[start:]!r:.100} and "
        f"{other[start:]!r:.100}. Let only the task and reset's seed decide how an episode starts."
    )
