"""Finds a turn among the tokens of a chat, for any chat template."""

from bisect import bisect_left
from typing import Any

Message = dict[str, Any]


class Chat:
    def __init__(self, tokenizer: Any, messages: list[Message], tools: Any) -> None:
        self._tokenizer, self._tools, self.messages = tokenizer, tools, messages
        self.tokens = self._rendered(messages)
        self.is_prompt_a_prefix = True
        """Whether every prompt rendered so far was a prefix of the whole chat's tokens."""

    def span_of(self, turn: int) -> tuple[int, int]:
        """Return the span from the token after the turn's header through its closing tokens."""
        prompt = self._prompt_for(turn) if turn else []
        start = _common_prefix_length(prompt, self.tokens)
        if start < len(prompt):
            self.is_prompt_a_prefix = False
        if not turn or (start < len(prompt) and self._diverges_early(turn, prompt, start)):
            start = self._content_start(turn)
        if turn == len(self.messages) - 1:
            return start, len(self.tokens)
        # A template may render a turn differently when it is last, e.g. with its reasoning.
        ending_here = self._rendered(self.messages[: turn + 1])
        own = ending_here[_common_prefix_length(prompt, ending_here) :]
        return start, start + _longest_prefix_within(self.tokens[start:], own)

    def _prompt_for(self, turn: int) -> list[int]:
        is_answer = self.messages[turn].get("role") == "assistant"
        return self._rendered(self.messages[:turn], add_generation_prompt=is_answer)

    def _diverges_early(self, turn: int, prompt: list[int], start: int) -> bool:
        """Whether prompt and chat differ before the question ends.

        That happens with templates that move the system message.
        """
        history = _common_prefix_length(prompt, self._rendered(self.messages[:turn]))
        return start < history - 1  # the last token may have merged with the answer's first

    def _content_start(self, turn: int) -> int:
        """Find where the turn's content starts, by rendering the chat with other content there."""
        before, role, after = self.messages[:turn], self.messages[turn]["role"], turn + 1
        others = ([*before, {"role": role, "content": x}, *self.messages[after:]] for x in "0x")
        return min(_common_prefix_length(self._rendered(other), self.tokens) for other in others)

    def _rendered(self, messages: list[Message], **options: bool) -> list[int]:
        render = self._tokenizer.apply_chat_template
        return list(render(messages, tools=self._tools, return_dict=False, **options))


def _common_prefix_length(first: list[int], second: list[int]) -> int:
    mismatches = (at for at, (x, y) in enumerate(zip(first, second)) if x != y)
    return next(mismatches, min(len(first), len(second)))


def _longest_prefix_within(tokens: list[int], other: list[int]) -> int:
    """The length of the longest prefix of `tokens` that occurs anywhere in `other`."""
    start, text = "".join(map(chr, tokens[: len(other)])), "".join(map(chr, other))
    return bisect_left(range(len(start)), True, key=lambda last: start[: last + 1] not in text)
