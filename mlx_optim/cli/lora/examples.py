"""One split's rows as tokens, and which of those are trained on."""

import hashlib
import heapq
import json
import warnings
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from mlx_lm.tuner import datasets

from mlx_optim.cli.lora.chat import Chat
from mlx_optim.cli.lora.ranks import Ranks
from mlx_optim.cli.lora.settings import Settings
from mlx_optim.errors import BuildError

_COLUMNS = ("text_key", "chat_key", "prompt_key", "completion_key")
_MEASURED = 1000

Spans = list[tuple[int, int]]


class Example(NamedTuple):
    tokens: np.ndarray[Any, Any]
    """Cut to max_seq_length."""
    spans: Spans
    """The first and the last position of each run of targets. No span is empty."""
    uncut_length: int

    @property
    def targets(self) -> int:
        return sum(last + 1 - first for first, last in self.spans)


def is_as_in_mlx_lm(settings: Settings) -> bool:
    """Whether targets follow mlx-lm: one span per row, ending with the first padding token."""
    return settings.batches == "mlx_lm" and not settings.assistant_only


class Examples:
    """A split's examples, tokenized on first use. Errors name the example; cuts warn once."""

    def __init__(self, dataset: Any, split: str, settings: Settings) -> None:
        self._dataset, self._split, self._settings = dataset, split, settings
        self._cache: dict[int, Example] = {}
        self._has_warned_of_cut = self._has_told_of_template = self._has_warned_of_type = False
        self._has_warned_of_error = False
        self.has_targets = True
        """False only for a validation set, since a run can go on without one."""
        digest, fields, self._sizes = hashlib.sha256(), [], []
        for index in range(len(dataset)):
            row = dataset[index]
            texts = [*self._checked_values(index, row), row.get("tools")]
            digest.update(json.dumps(row, sort_keys=True, default=str).encode())
            fields.append(len(row))
            self._sizes.append(len(repr(texts).encode()) if any(texts) else 0)
        self.fingerprint = digest.hexdigest()
        self.order = sorted(range(len(fields)), key=fields.__getitem__)
        """mlx-lm's row order. It is meant to be by length, but is by each row's number of keys."""
        self.without_targets = self._rows_without_targets()
        """The indices of the rows that have no target tokens."""
        self._report_rows_without_targets()
        self.most_spans = max([1, *(len(example.spans) for example in self._cache.values())])

    def __len__(self) -> int:
        return len(self._sizes)

    def __getitem__(self, index: int) -> Example:
        example = self._example(index)
        if example.uncut_length > len(example.tokens) and not self._has_warned_of_cut:
            self._has_warned_of_cut = True
            warnings.warn(
                f"Example {index + 1} of the {self._split} set has {example.uncut_length} tokens. "
                f"It is cut to max_seq_length, {len(example.tokens)}, and so is any other that is "
                "longer.",
                stacklevel=1,
            )
        return example

    def length(self, index: int) -> int:
        """Return the truncated length, or 0 for a bad example, which raises only when used."""
        try:
            return len(self._example(index).tokens)
        except BuildError as error:
            if not self._has_warned_of_error:
                self._has_warned_of_error = True
                warnings.warn(f"{error}. The run will stop if it gets there.", stacklevel=1)
            return 0

    def most_tokens(self) -> int:
        """Estimate the longest example's length, tokenizing only the largest rows in bytes."""
        most = max([1, *map(self.length, self._cache)])
        for index in heapq.nlargest(_MEASURED, range(len(self)), key=self._sizes.__getitem__):
            if most >= self._settings.max_seq_length:
                break
            most = max(most, self.length(index))
        return most

    def _checked_values(self, index: int, row: dict[str, Any]) -> list[Any]:
        """Validate the row, and return the values of the columns that are trained on."""
        source, where = self._source_of(row), f"Example {index + 1} of the {self._split} set"
        if self._settings.assistant_only and isinstance(source, datasets.TextDataset):
            raise BuildError(
                f"assistant_only needs chats or prompts, but the {self._split} set is plain text."
            )
        columns = [getattr(source, name) for name in _COLUMNS if hasattr(source, name)]
        for column in columns:
            if row.get(column) is None:
                raise BuildError(f"{where} has no {column!r}.")
            is_chat = isinstance(source, datasets.ChatDataset)
            if not (isinstance(row[column], list if is_chat else str) or self._has_warned_of_type):
                self._has_warned_of_type = True
                warnings.warn(
                    f"{where} has a {column!r} that is not {'a list' if is_chat else 'a string'}. "
                    "A chat template may write it as Python prints it, or leave it out.",
                    stacklevel=1,
                )
        return [row[column] for column in columns]

    def _rows_without_targets(self) -> set[int]:
        rows = range(len(self))
        if not is_as_in_mlx_lm(self._settings):
            return {index for index in rows if not self._example(index).spans}
        # A short run on a large set must not tokenize it all. Only a blank or truncated row can
        # lack targets, and a row has at most one token per byte, plus the template's own tokens.
        room = self._settings.max_seq_length - self.length(min(rows, key=self._sizes.__getitem__))
        found = set()
        for index, size in enumerate(self._sizes):
            is_masked = getattr(self._source_of(self._dataset[index]), "mask_prompt", False)
            with suppress(BuildError):
                if (not size or (is_masked and size >= room)) and not self._example(index).spans:
                    found.add(index)
        return found

    def _report_rows_without_targets(self) -> None:
        if not self.without_targets:
            return
        settings, first = self._settings, min(self.without_targets)
        example = self._example(first)
        if example.uncut_length > len(example.tokens):
            cause = f"has no answer within max_seq_length, {settings.max_seq_length} tokens"
        else:
            cause = "has no assistant turn" if settings.assistant_only else "is empty"
        left_out = len(self) % settings.batch_size if settings.batches == "mlx_lm" else 0
        if self.without_targets.issuperset(self.order[: len(self) - left_out]):
            problem = (
                f"No batch of the {self._split} set has anything to learn: example {first + 1}, "
                f"for one, {cause}."
            )
            if self._split != "valid":
                raise BuildError(problem)
            self.has_targets = False
            return warnings.warn(f"{problem} That set is left out.", stacklevel=1)
        warnings.warn(
            f"{len(self.without_targets):,} of the {len(self):,} examples of the {self._split} set "
            f"have nothing to learn, and add nothing. The first, example {first + 1}, {cause}.",
            stacklevel=1,
        )

    def _example(self, index: int) -> Example:
        if index not in self._cache:
            try:
                tokens, spans = self._tokenized(self._dataset[index])
            except Exception as error:  # a chat template may raise anything
                raise BuildError(
                    f"Example {index + 1} of the {self._split} set cannot be tokenized: {error}"
                ) from error
            longest, padding = self._settings.max_seq_length, is_as_in_mlx_lm(self._settings)
            cut = [(max(start, 1), min(stop + padding, longest) - 1) for start, stop in spans]
            spans = [(first, last) for first, last in cut if first <= last]
            self._cache[index] = Example(np.array(tokens[:longest], np.int32), spans, len(tokens))
        return self._cache[index]

    def _tokenized(self, row: dict[str, Any]) -> tuple[list[int], Spans]:
        """Return the tokens, and the start and stop of each span of targets."""
        source = self._source_of(row)
        if isinstance(source, datasets.TextDataset):
            if row[source.text_key] == "" and not source.tokenizer.encode(""):
                return [], []
            tokens = source.process(row)[0]
            return tokens, [(0, len(tokens))]
        chat = Chat(source.tokenizer, _messages_of(row, source), row.get("tools"))
        if self._settings.assistant_only:
            turns = [at for at, x in enumerate(chat.messages) if x.get("role") == "assistant"]
            return chat.tokens, list(map(chat.span_of, turns))
        if not source.mask_prompt:
            return chat.tokens, [(0, len(chat.tokens))]
        span = chat.span_of(len(chat.messages) - 1)
        if not (chat.is_prompt_a_prefix or self._has_told_of_template):
            self._has_told_of_template = True
            Ranks().say(
                f"In the {self._split} set, the chat template writes a prompt differently once it "
                "is answered. The whole answer counts here, whereas mlx-lm may mask part of it."
            )
        return chat.tokens, [span]

    def _source_of(self, row: dict[str, Any]) -> Any:
        """mlx-lm's dataset for this row, which knows its columns."""
        if isinstance(self._dataset, datasets.ConcatenatedDataset):
            return self._dataset._data[row["_dataset"]]
        return self._dataset


def _messages_of(row: dict[str, Any], source: Any) -> Any:
    if isinstance(source, datasets.ChatDataset):
        return row[source.chat_key]
    return [
        {"role": "user", "content": row[source.prompt_key]},
        {"role": "assistant", "content": row[source.completion_key]},
    ]
