"""The one step from what a row means to its tokens, and to those of them that are trained on."""

from functools import cached_property
from typing import Any

from mlx_optim.cli.lora.chat import QUESTION, Rendering, Template, common_prefix_length
from mlx_optim.cli.lora.formats import Chat, Meaning
from mlx_optim.cli.lora.settings import Settings
from mlx_optim.errors import BuildError

Spans = list[tuple[int, int]]


class Encoder:
    def __init__(self, tokenizer: Any, settings: Settings) -> None:
        self._tokenizer, self._settings, self._template = tokenizer, settings, Template(tokenizer)
        self.notes: set[str] = set()
        """What the user should know of how the rows so far were encoded."""

    def __call__(self, meaning: Meaning, longest: int) -> tuple[list[int], Spans]:
        """Return the tokens, and the start and stop of each run of targets.

        No turn is looked for after `longest` tokens, since each takes a rendering.
        """
        if isinstance(meaning, str):
            tokens = self._plain(meaning)
            return tokens, [(0, len(tokens))] if meaning else []
        has_template = self._settings.chat_template and self._tokenizer.has_chat_template
        tokens, spans = self._rendered(meaning, longest) if has_template else self._joined(meaning)
        if meaning.trained is None:
            return tokens, [(0, len(tokens))]
        return tokens, [spans[turn] for turn in meaning.trained if turn in spans]

    def _plain(self, text: str) -> list[int]:
        """Tokenize with at most one BOS and one EOS, even if the text has its own."""
        bos, eos = self._tokenizer.bos_token_id, self._tokenizer.eos_token_id
        tokens: list[int] = self._tokenizer.encode(text)
        if tokens[:2] == [bos, bos]:
            del tokens[0]
        while tokens[-1:] == [eos]:
            del tokens[-1]
        return tokens if eos is None else [*tokens, eos]

    def _joined(self, chat: Chat) -> tuple[list[int], dict[int, tuple[int, int]]]:
        prompt, completion = chat.messages[0], chat.messages[-1]
        is_pair = [message["role"] for message in chat.messages] == ["user", "assistant"]
        why = "the model has none" if self._settings.chat_template else "that is turned off"
        if not is_pair or chat.tools or "tool_calls" in completion:
            raise BuildError(f"Only a chat template can write such a chat, and {why}.")
        self.notes.add(f"Prompts and completions are joined without a chat template: {why}.")
        tokens = self._plain(prompt["content"] + completion["content"])
        start = common_prefix_length(self._plain(prompt["content"])[:-1], tokens)
        return tokens, {1: (start, len(tokens))}

    def _rendered(self, chat: Chat, longest: int) -> tuple[list[int], dict[int, tuple[int, int]]]:
        """Return the tokens, and the span of each turn that is trained on or needs an EOS."""
        rendering = Rendering(self._template, chat.messages, chat.tools)
        self._template.require_nothing_dropped(chat)
        answers = {at for at, x in enumerate(chat.messages) if x["role"] == "assistant"}
        tokens, spans = list(rendering.tokens), {}
        for turn in sorted({*(answers if self._adds_eos else ()), *(chat.trained or ())}):
            added = len(tokens) - len(rendering.tokens)
            start, stop = (at + added for at in rendering.span_of(turn))
            if self._adds_eos and turn in answers:
                stop = self._end_with_eos(tokens, start, stop)
            spans[turn] = start, stop
            if stop >= longest:
                break
        return tokens, spans

    @cached_property
    def _adds_eos(self) -> bool:
        """Whether the template ends an answer in no token that stops generation.

        Base models often have such a template, and a model that is tuned on it never stops.
        """
        is_wanted = self._settings.add_eos and self._settings.batches != "mlx_lm"
        if not is_wanted or self._tokenizer.eos_token_id is None:
            return False
        sample = Rendering(self._template, [QUESTION, {"role": "assistant", "content": "So."}])
        start, stop = sample.span_of(1)
        return set(sample.tokens[start:stop]).isdisjoint(self._tokenizer.eos_token_ids)

    def _end_with_eos(self, tokens: list[int], start: int, stop: int) -> int:
        """Put an EOS into `tokens` where the answer ends, and return the position after it."""
        if self._tokenizer.eos_token_ids.intersection(tokens[stop : stop + 1]):
            return stop + 1  # the next turn's header stops generation
        end = stop
        # The EOS goes before the template's own closing token, which a base model cannot produce.
        for at in reversed(range(start, stop)):
            text = self._tokenizer.decode([tokens[at]], skip_special_tokens=True)
            if not text.isspace():
                end = stop if text else at
                break
        tokens[end : stop if stop == len(tokens) else end] = [self._tokenizer.eos_token_id]
        self.notes.add(f"Answers end with {self._tokenizer.eos_token}, so that the model stops.")
        return end + 1
