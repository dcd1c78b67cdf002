"""What a row means, whatever its format: plain text, or the messages of a chat."""

import json
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from mlx_optim.cli.lora.settings import Settings
from mlx_optim.cli.lora.values import FEATURES
from mlx_optim.errors import BuildError, nearest

Message = dict[str, Any]
_Turns = tuple[list[Any], list[Any]]
"""Those of the prompt, and those of the answer."""

_ROLES = {
    **{role: role for role in ("system", "user", "assistant", "tool")},
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response"), "tool"),
}
"""The roles that chat templates know, under each of their names. Others are left as they are."""
_TEXT_PARTS = ("text", "input_text", "output_text")
_MEDIA_PARTS = ("image", "image_url", "input_image", "audio", "input_audio", "video", "file")


class Chat(NamedTuple):
    messages: list[Message]
    """Each has a `role`, a string as its `content`, and any `tool_calls` in OpenAI's form."""
    tools: list[Any] | None
    trained: list[int] | None
    """The turns that are trained on, or None for the whole chat."""


Meaning = str | Chat


class _Format(NamedTuple):
    needed: tuple[str, ...]
    optional: tuple[str, ...]
    turns: Callable[..., _Turns] | None
    """Takes those keys' values."""


def meaning_of(row: Any, settings: Settings) -> tuple[tuple[str, ...], Meaning]:
    """Also return the keys that were read."""
    if not isinstance(row, dict):
        raise BuildError('It is not an object like {"text": ...}.')
    format = _format_of(row, settings)
    values = [row.get(key) for key in (*format.needed, *format.optional)]
    if format.turns is None:
        if settings.mask_prompt or settings.assistant_only:
            raise BuildError("It is plain text, and mask_prompt and assistant_only need a prompt.")
        if not isinstance(values[0], str):
            raise BuildError(f"Its {format.needed[0]!r} is not a string.")
        return format.needed, values[0]

    prompt, answer = format.turns(*values)
    messages = [_message(x, f"turn {number}") for number, x in enumerate(prompt + answer, start=1)]
    if row.get("system"):
        system = _message({"role": "system", "content": row["system"]}, "system")
        if messages[0]["role"] != "system":
            messages.insert(0, system)
        elif messages[0] != system:
            raise BuildError("It has a system turn, and another text as its 'system'.")
    tools = _decoded(row.get("tools") or row.get("functions") or [], "Its tools")
    if not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise BuildError("Its tools are not a list of objects.")
    keys = (*format.needed, *format.optional, "system", "tools", "functions")
    chat = Chat(messages, tools or None, _trained(messages, len(answer), settings))
    return tuple(key for key in keys if key in row), chat


def _format_of(row: dict[str, Any], settings: Settings) -> _Format:
    features = (getattr(settings, key) for key in FEATURES)
    formats = _formats(*features, settings.mask_prompt or settings.assistant_only)
    for format in formats:
        if all(row.get(key) is not None for key in format.needed):
            return format
    wanted = ", or ".join(" and ".join(map(repr, format.needed)) for format in formats)
    found = ", ".join(repr(key) for key, value in row.items() if value is not None)
    raise BuildError(
        f"A row needs {wanted}, but it has {found or 'no values':.200}. Name other keys with "
        "--prompt-feature and --completion-feature, --chat-feature or --text-feature."
    )


@cache
def _formats(prompt: str, completion: str, chat: str, text: str, is_masked: bool) -> list[_Format]:
    """The first that fits a row is used. If the user has named keys, only those are read."""
    alpaca = _Format(("instruction", "output"), ("input", "history"), _of_alpaca)
    pair = _Format((prompt, completion), (), _of_pair)
    if prompt == "instruction":
        pair = alpaca._replace(needed=pair.needed)
    named = [pair, _Format((chat,), (), _of_chat), _Format((text,), (), None)]
    usual = [("prompt", "completion"), ("messages",), ("text",)]
    if chosen := [format for format, keys in zip(named, usual) if format.needed != keys]:
        return chosen
    others = [_Format(("conversations",), (), _of_chat), alpaca]
    # Such a row may hold itself as `text` too. As in mlx-lm that comes first, if it can be used.
    return [*named[:2], *others, named[2]] if is_masked else [*named, *others]


def _of_pair(prompt: Any, completion: Any) -> _Turns:
    return _as_turns("user", prompt), _as_turns("assistant", completion)


def _as_turns(role: str, value: Any) -> list[Any]:
    """A prompt or a completion may be a list of turns itself."""
    items = value if isinstance(value, list) else []
    keys = [item.keys() if isinstance(item, dict) else () for item in items]
    is_turns = all("role" in each and ("content" in each or "tool_calls" in each) for each in keys)
    return items if items and is_turns else [{"role": role, "content": value}]


def _of_chat(turns: Any) -> _Turns:
    if not (isinstance(turns := _decoded(turns, "Its chat"), list) and turns):
        raise BuildError("Its chat is not a list of turns.")
    return turns[:-1], turns[-1:]


def _of_alpaca(instruction: Any, output: Any, given: Any, history: Any) -> _Turns:
    pairs = history or []
    if not (isinstance(pairs, list) and all(isinstance(x, list) and len(x) == 2 for x in pairs)):
        raise BuildError("Its history is not a list of [prompt, answer] pairs.")
    earlier = [turn for pair in pairs for turns in _of_pair(*pair) for turn in turns]
    parts = (_text(x, "its instruction") for x in (instruction, given) if x not in (None, ""))
    prompt, answer = _of_pair("\n".join(parts), output)
    return [*earlier, *prompt], answer


def _message(turn: Any, where: str) -> Message:
    if not isinstance(turn, dict):
        raise BuildError(f"Its {where} is not an object with a role and a content.")
    # A table gives each turn every key, and templates test which keys there are.
    message = {key: value for key, value in turn.items() if value is not None}
    role = message.pop("role", message.pop("from", ""))
    content = message.pop("content", message.pop("value", None))
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if not (isinstance(role, str) and (name := role.strip().lower())):
        raise BuildError(f"Its {where} has no role.")
    if name not in _ROLES and (meant := nearest(name, _ROLES, likeness=0.8)):
        raise BuildError(f"Its {where} has the role {role!r}. Did you mean {meant!r}?")
    if name == "function_call":
        calls, content = content, None
    if calls := _decoded(calls or [], f"The tool call of its {where}"):
        listed = calls if isinstance(calls, list) else [calls]
        message["tool_calls"] = [_call(call, where) for call in listed]
    elif content is None:
        raise BuildError(f"Its {where} has no content, and no tool call.")
    text = "" if content is None else _text(content, f"its {where}")
    return message | {"role": _ROLES.get(name, role), "content": text}


def _call(call: Any, where: str) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise BuildError(f"A tool call of its {where} has no name.")
    given = function.get("arguments") or function.get("parameters") or {}
    if not isinstance(arguments := _decoded(given, f"The arguments of its {where}"), dict):
        raise BuildError(f"The arguments of its {where} are not an object.")
    identity = {"id": call["id"]} if call.get("id") else {}
    function = {"name": function["name"], "arguments": arguments}
    return identity | {"type": "function", "function": function}


def _text(content: Any, where: str) -> str:
    """Return a string as it is, the text of a list of parts, and any other value as JSON."""
    if isinstance(content, str):
        return content
    parts = content if isinstance(content, list) else []
    kinds = [part.get("type") if isinstance(part, dict) else None for part in parts]
    if not any(kind in (*_TEXT_PARTS, *_MEDIA_PARTS, "tool_use", "tool_result") for kind in kinds):
        return json.dumps(content, ensure_ascii=False, default=str)
    for kind, part in zip(kinds, parts):
        if kind not in _TEXT_PARTS or not isinstance(part.get("text"), str):
            raise BuildError(f"Only text can be trained, but {where} has a part of type {kind!r}.")
    return "".join(part["text"] for part in parts)


def _decoded(value: Any, what: str) -> Any:
    """Lists and objects are often stored as JSON in a string."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise BuildError(f"{what} cannot be read as JSON: {error}.") from None


def _trained(messages: list[Message], answers: int, settings: Settings) -> list[int] | None:
    """As in OpenAI's format, a turn with a `weight` of 0 is not trained on."""
    skipped = {at for at, message in enumerate(messages) if message.pop("weight", 1) == 0}
    turns = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
    if settings.mask_prompt and not settings.assistant_only:
        turns = [at for at in turns if at >= len(messages) - answers] or [len(messages) - 1]
    elif not (settings.assistant_only or skipped):
        return None
    return [at for at in turns if at not in skipped]
