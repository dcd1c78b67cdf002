"""Renders a chat with any chat template, and finds a turn among its tokens."""

import json
from bisect import bisect_left
from contextlib import suppress
from functools import cached_property
from typing import Any

from mlx_optim.cli.lora.formats import Chat, Message
from mlx_optim.errors import BuildError

_REASONING = ("reasoning_content", "reasoning", "thinking")
QUESTION = {"role": "user", "content": "Why?"}


class Template:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._checked: set[int] = set()

    def render(self, messages: list[Message], tools: Any, **options: bool) -> Any:
        if any("tool_calls" in message for message in messages) and self._takes_json_strings:
            messages = [_with_functions(message, _as_json_string) for message in messages]
        return self._tokenizer.apply_chat_template(messages, tools=tools, **options)

    @cached_property
    def _takes_json_strings(self) -> bool:
        """Most templates encode a tool call's arguments. Others fail, or print Python's repr."""
        function = {"name": "f", "arguments": {"a": 1}}
        call = {"id": "call00001", "type": "function", "function": function}
        chat = [QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}]
        with suppress(TypeError):
            return "{'a': 1}" in self._tokenizer.apply_chat_template(chat, tokenize=False)
        return True

    def require_nothing_dropped(self, chat: Chat) -> None:
        """Render the chat with a mark in place of each text, since templates may edit a text."""
        marks: dict[str, str] = {}

        def mark(what: str) -> str:
            marks[text := f"mark{len(marks)}x"] = what
            return text

        def outline(message: Message) -> Message:
            # Some templates leave out the remark before a tool call, or earlier turns' reasoning.
            content = "" if "tool_calls" in message else mark(f"{message['role']} turn")
            marked = _with_functions(message, lambda x: x | {"name": mark("tool call")})
            if message is chat.messages[-1]:
                if "</think>" in message["content"]:
                    content = f"<think>{mark('<think> part')}</think>{content}"
                marked = marked | {key: mark(key) for key in _REASONING if message.get(key)}
            return marked | {"content": content}

        def marked_tool(tool: dict[str, Any]) -> dict[str, Any]:
            marked = tool.get("function", tool) | {"name": mark("tools")}
            return tool | {"function": marked} if "function" in tool else marked

        messages = [outline(message) for message in chat.messages]
        tools = chat.tools and [marked_tool(tool) for tool in chat.tools]
        if (form := hash(tuple(marks.values()))) in self._checked:
            return
        text = self.render(messages, tools, tokenize=False)
        if dropped := [what for each, what in marks.items() if each not in text]:
            raise BuildError(
                f"This model's chat template leaves out its {dropped[0]}. Remove that from the "
                "data, write the rows out as `text`, or use a model whose template has it."
            )
        self._checked.add(form)


def _with_functions(message: Message, change: Any) -> Message:
    calls = [x | {"function": change(x["function"])} for x in message.get("tool_calls", ())]
    return message | {"tool_calls": calls} if calls else message


def _as_json_string(function: dict[str, Any]) -> dict[str, Any]:
    return function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}


class Rendering:
    def __init__(self, template: Template, messages: list[Message], tools: Any = None) -> None:
        self._template, self._tools, self.messages = template, tools, messages
        self.tokens = self._rendered(messages)

    def span_of(self, turn: int) -> tuple[int, int]:
        """Return the span from the token after the turn's header through its closing tokens."""
        before, is_answer = self.messages[:turn], self.messages[turn]["role"] == "assistant"
        prompt = self._rendered(before, add_generation_prompt=is_answer) if turn else []
        start = common_prefix_length(prompt, self.tokens)
        # A template that moves the system message makes the two differ before the question ends.
        # Its last token does not count, since that may have merged with the answer's first.
        asked = common_prefix_length(prompt, self._rendered(before)) if start < len(prompt) else 0
        if not turn or start < asked - 1:
            start = self._content_start(turn)
        if turn == len(self.messages) - 1:
            return start, len(self.tokens)
        # A template may render a turn differently when it is last, e.g. with its reasoning.
        ending_here = self._rendered(self.messages[: turn + 1])
        own = ending_here[common_prefix_length(prompt, ending_here) :]
        return start, start + _longest_prefix_within(self.tokens[start:], own)

    def _content_start(self, turn: int) -> int:
        """Find where the turn's content starts, by rendering the chat with other content there."""
        before, role, after = self.messages[:turn], self.messages[turn]["role"], turn + 1
        others = ([*before, {"role": role, "content": x}, *self.messages[after:]] for x in "0x")
        return min(common_prefix_length(self._rendered(other), self.tokens) for other in others)

    def _rendered(self, messages: list[Message], **options: bool) -> list[int]:
        return list(self._template.render(messages, self._tools, **options))


def common_prefix_length(first: list[int], second: list[int]) -> int:
    mismatches = (at for at, (x, y) in enumerate(zip(first, second)) if x != y)
    return next(mismatches, min(len(first), len(second)))


def _longest_prefix_within(tokens: list[int], other: list[int]) -> int:
    """The length of the longest prefix of `tokens` that occurs anywhere in `other`."""
    start, text = "".join(map(chr, tokens[: len(other)])), "".join(map(chr, other))
    return bisect_left(range(len(start)), True, key=lambda last: start[: last + 1] not in text)
