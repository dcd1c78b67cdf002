"""Each split's rows as tokens, cut to the run's length, and what they add up to."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from mlx_optim.cli.lora.data import Row, Split
from mlx_optim.cli.lora.encoding import Encoder, Spans
from mlx_optim.cli.lora.formats import Chat
from mlx_optim.cli.lora.settings import Settings
from mlx_optim.errors import BuildError
from mlx_optim.run import Ranks

_NAMED_ROWS = 3


class Example(NamedTuple):
    tokens: np.ndarray[Any, Any]
    """Cut to max_seq_length."""
    spans: Spans
    """The first and the last position of each run of targets. No span is empty."""
    uncut_length: int
    where: str = ""

    @property
    def targets(self) -> int:
        return sum(last + 1 - first for first, last in self.spans)


class Examples(list[Example]):
    def __init__(self, split: Split, examples: list[Example]) -> None:
        super().__init__(examples)
        self.fingerprint = split.digest.hexdigest()
        self.order = sorted(range(len(self)), key=lambda at: len(split.rows[at].keys))
        """mlx-lm's row order. It is meant to be by length, but is by each row's number of keys."""
        self.most_spans = max(1, *(len(example.spans) for example in self))
        self.most_tokens = max(len(example.tokens) for example in self)
        self.read_keys = dict.fromkeys(key for row in split.rows for key in row.read_keys)
        chats = (row.meaning for row in split.rows if isinstance(row.meaning, Chat))
        self.roles = dict.fromkeys(turn["role"] for chat in chats for turn in chat.messages)
        self.other_keys = {key for row in split.rows for key in row.keys} - self.read_keys.keys()

    def summary(self) -> Iterator[str]:
        tokens, targets = sum(len(x.tokens) for x in self), sum(x.targets for x in self)
        cut = 1 - tokens / sum(x.uncut_length for x in self)
        rows = f"{len(self):,} {'row' if len(self) == 1 else 'rows'}"
        shares = f"{targets / tokens:.1%} are trained on, and {cut:.1%} were cut off"
        yield f"{rows}, {tokens:,} tokens, at most {self.most_tokens:,} in a row. {shares}."
        unread = ", ".join(sorted(self.other_keys))
        yield f"Keys read: {', '.join(self.read_keys)}." + (unread and f" Not read: {unread:.200}.")
        if self.roles.keys() - {"system", "user", "assistant", "tool"}:
            yield f"Roles: {', '.join(self.roles):.200}. Only the assistant's turns are answers."
        if shortened := [x for x in self if x.uncut_length > len(x.tokens)]:
            yield f"Cut at max_seq_length: {named(shortened)}."
        if empty := [x for x in self if not x.spans]:
            yield f"Left out, with nothing to learn: {named(empty)}."


Sets = dict[str, Examples]


def named(rows: list[Example]) -> str:
    others = f", and {len(rows) - _NAMED_ROWS:,} more" if rows[_NAMED_ROWS:] else ""
    return ", ".join(f"{x.where} ({x.uncut_length:,} tokens)" for x in rows[:_NAMED_ROWS]) + others


def tokenized(
    splits: Mapping[str, Split], tokenizer: Any, settings: Settings, context: int | None
) -> tuple[Sets, Settings]:
    """Tokenize every row, and print the totals.

    Given the model's `context`, no row is cut: max_seq_length grows in the settings returned.
    """
    encoder, ranks, found = Encoder(tokenizer, settings), Ranks(), {}
    for name, split in splits.items():
        rows = tqdm(split.rows, "Tokenizing", leave=False, delay=2, disable=ranks.rank or None)
        found[name] = [_encoded(row, encoder, context or settings.max_seq_length) for row in rows]
    if context is not None:
        every = [example for examples in found.values() for example in examples]
        if too_long := [x for x in every if x.uncut_length > context]:
            raise BuildError(
                f"The model's context is {context:,} tokens, and these rows are longer: "
                f"{named(too_long)}. Shorten them, or cut them with --max-seq-length {context}."
            )
        longest = max(settings.max_seq_length, *(x.uncut_length for x in every))
        settings = replace(settings, max_seq_length=min(longest, context))

    result = {x: Examples(splits[x], [_cut(each, settings) for each in found[x]]) for x in splits}
    for name, examples in result.items():
        _require_targets(name, examples, settings)
        ranks.say(f"The {name} set: " + "\n  ".join(examples.summary()))
    for note in sorted(encoder.notes):
        ranks.say(note)
    return result, settings


def _encoded(row: Row, encoder: Encoder, longest: int) -> Example:
    """The spans are still the encoder's."""
    try:
        tokens, spans = encoder(row.meaning, longest)
    except Exception as error:  # a chat template may raise anything
        cause = error if isinstance(error, BuildError) else f"The tokenizer says: {error}"
        raise BuildError(f"Cannot use {row.where}. {cause}") from error
    return Example(np.array(tokens[:longest], np.int32), spans, len(tokens), row.where)


def _cut(example: Example, settings: Settings) -> Example:
    spans = []
    for start, stop in example.spans:
        if settings.batches == "mlx_lm" and not settings.assistant_only:
            stop += stop == example.uncut_length  # mlx-lm also trains on one token of padding
        spans.append((max(start, 1), min(stop, settings.max_seq_length) - 1))
    return example._replace(spans=[(first, last) for first, last in spans if first <= last])


def _require_targets(name: str, examples: Examples, settings: Settings) -> None:
    left_out = len(examples) % settings.batch_size if settings.batches == "mlx_lm" else 0
    used = [examples[at] for at in examples.order[: len(examples) - left_out]]
    if any(example.spans for example in used):
        return
    cause = "has no assistant turn" if settings.assistant_only else "is empty"
    if used[0].uncut_length > settings.max_seq_length:
        cause = f"has no answer within max_seq_length, {settings.max_seq_length} tokens"
    way_out = " To train without it, use --val-batches 0." if name == "valid" else ""
    raise BuildError(f"The {name} set has nothing to learn: {used[0].where} {cause}.{way_out}")


def as_shown(example: Example, tokenizer: Any) -> str:
    """The row as the model sees it, with each run of targets between ⟦ and ⟧."""
    tokens = example.tokens.tolist()
    tokens += [0] * any(last == len(tokens) for _, last in example.spans)  # mlx-lm's padding
    edges = [0, *(at for first, last in example.spans for at in (first, last + 1)), len(tokens)]
    pieces = []
    for number, (start, stop) in enumerate(pairwise(edges)):
        # Some tokenizers drop the space that starts a text, so decode from the token before.
        before = tokenizer.decode(tokens[max(start - 1, 0) : start])
        text = tokenizer.decode(tokens[max(start - 1, 0) : stop]).removeprefix(before)
        pieces.append(f"⟦{text}⟧" if number % 2 else text)
    return "".join(pieces)
