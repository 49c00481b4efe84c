"""A Hugging Face chat template, applied one turn at a time."""

import functools
from typing import TYPE_CHECKING

from trajkit._state import Stateful
from trajkit.text._protocols import Completion

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Stand-ins, by which to find those places in what the template writes.
_REPLY, _OBSERVATION = "TRAJKITREPLY", "TRAJKITOBSERVATION"


class Chat(Stateful):
    """Gives observations to a model as the user's messages, in its tokenizer's chat template.

    Earlier turns stay as they were sampled, even where the template would rewrite them, as some do
    to drop reasoning. A special token's name in an observation is encoded as plain text.

    Args:
        tokenizer: A Hugging Face tokenizer that has a `chat_template`.
        system: The system message. By default the template decides.
    """

    _STORED = ("tokenizer", "system")
    _NOT_STORED = ("_added",)

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", system: str | None = None) -> None:
        if not hasattr(tokenizer, "added_tokens_decoder"):
            raise TypeError(
                f"Expected a tokenizer from AutoTokenizer.from_pretrained, not {tokenizer!r:.80}"
            )
        if not tokenizer.chat_template:
            raise ValueError(
                "The tokenizer has no chat template. Take an instruction-tuned model's, or set "
                "tokenizer.chat_template."
            )
        if not isinstance(system, str | None):
            raise TypeError(f"system must be text or None, but got {system!r:.80}")
        self.tokenizer, self.system = tokenizer, system

    @functools.cached_property
    def _added(self) -> tuple[set[int], list[str]]:
        """The added tokens' ids, and the special ones' names. There may be thousands."""
        added = self.tokenizer.added_tokens_decoder
        return set(added), [token.content for token in added.values() if token.special]

    def encode(self, observation: str, previous: Completion | None) -> list[int]:
        """The tokens that close the `previous` reply, give the observation, and open a reply."""
        added, special = self._added
        if any(name in observation for name in special):
            before, _, after = self._render(_OBSERVATION, previous).partition(_OBSERVATION)
            plain = self._tokenize(observation, split_special_tokens=True)
            tokens = self._tokenize(before) + plain + self._tokenize(after)
        else:
            tokens = self._tokenize(self._render(observation, previous))
        if previous is None or not previous.tokens:
            return tokens
        last = previous.tokens[-1]
        if (previous.finish_reason == "stop" or last in added) and last in tokens:
            end = tokens.index(last)
            if not self.tokenizer.decode(tokens[:end]).strip():  # the model has closed its reply
                return tokens[end + 1 :]
        return tokens

    def decode(self, tokens: list[int]) -> str:
        """A reply's text, without special tokens."""
        return self.tokenizer.decode(
            tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )

    def _render(self, observation: str, previous: Completion | None) -> str:
        """The template's text from the start, or from the end of the previous reply's words."""
        turns = [] if self.system is None else [("system", self.system)]
        if previous is not None:
            turns += [("user", "Hello"), ("assistant", _REPLY)]
        messages = [{"role": r, "content": text} for r, text in [*turns, ("user", observation)]]
        text = self.tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True
        )
        if previous is None:
            return text
        if _REPLY not in text:
            raise ValueError(
                "The chat template leaves out earlier replies, so it cannot be used for a second "
                "turn. Set another tokenizer.chat_template, or max_turns=1."
            )
        return text.partition(_REPLY)[2]

    def _tokenize(self, text: str, **options: bool) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, **options)
