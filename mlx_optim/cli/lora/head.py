"""Splits any model into its body and its head, by running the model's own code lazily."""

import io
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
from mlx.nn.layers.base import Module

from mlx_optim.distributed.weights import modules_gathered_by
from mlx_optim.quirks.random import current_key, seed_for
from mlx_optim.training.cross_entropy import trainable, using_parameters

_MOST_KEYWORDS = 1024
"""MLX's bindings refuse a call with more."""


@dataclass(frozen=True)
class Split:
    model: Any
    body: Module
    """The module that turns tokens into the last hidden states."""
    trained: tuple[str, ...]
    """The names of the trainable parameters that are used after the body."""
    width: int
    vocabulary: int
    dtype: mx.Dtype
    """The dtype of the logits."""
    sharded: tuple[Module, ...] = ()
    """The modules after the body that `shard_weights` has divided, in the order of their calls."""

    def hidden(self, tokens: mx.array) -> mx.array:
        return _body_outputs(self.model, self.body, tokens)[0][0]  # type: ignore[no-any-return]

    def head(self) -> Module:
        return _Head(self).train(self.model.training)


class _Head(Module):
    """All that the model does after its body, soft-capping and scaling included."""

    def __init__(self, split: Split) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        parameters = trainable(split.model)
        self.split, self.weights = split, [parameters[name] for name in split.trained]

    def __call__(self, hidden: mx.array) -> mx.array:
        split, tokens = self.split, mx.zeros((1, len(hidden)), mx.int32)
        with using_parameters(split.model, dict(zip(split.trained, self.weights))):
            return _logits_from(split.model, split.body, hidden[None], tokens).squeeze(0)


def split_of(model: Any) -> Split | None:
    """Split the model, or return None unless the logits depend only on one module's output.

    No weight is read.
    """
    with same_random_state():
        splits = (_split_at(model, body) for body in _body_candidates(model))
        return next(filter(None, splits), None)


def used_parameters(model: Any, run: Callable[[], mx.array]) -> list[str]:
    """The names of the trainable parameters that `run()` is computed from. No weight is read."""
    stand_ins = {name: mx.zeros(x.shape, x.dtype) for name, x in trainable(model).items()}
    with same_random_state(), using_parameters(model, stand_ins):
        return _inputs_of(run(), stand_ins)


def _inputs_of(output: mx.array, arrays: dict[str, mx.array]) -> list[str]:
    """Name the arrays that the lazy `output` depends on. They must not depend on each other."""
    if len(arrays) > _MOST_KEYWORDS:
        items = list(arrays.items())
        parts = items[:_MOST_KEYWORDS], items[_MOST_KEYWORDS:]
        return [name for part in parts for name in _inputs_of(output, dict(part))]
    graph = io.StringIO()
    labels = {f"input_{index}": name for index, name in enumerate(arrays)}
    mx.export_to_dot(graph, output, **{label: arrays[name] for label, name in labels.items()})
    sources = set(re.findall(r'"(\w+)" ->', graph.getvalue()))
    return [name for label, name in labels.items() if label in sources]


@contextmanager
def same_random_state() -> Iterator[None]:
    seed = seed_for(current_key())
    try:
        yield
    finally:
        mx.random.seed(seed)


def _body_candidates(model: Any) -> list[Module]:
    """The modules below the model that contain its last layer, the innermost first."""
    modules = dict(model.named_modules())
    path = next((name for name, module in modules.items() if module is model.layers[-1]), "")
    around = [name for name in modules if name and path.startswith(f"{name}.")]
    return [modules[name] for name in sorted(around, key=len, reverse=True)]


def _split_at(model: Any, body: Module) -> Split | None:
    if not callable(body):
        return None
    tokens = mx.array([[0, 1, 2]] * 2)
    outputs, logits = _body_outputs(model, body, tokens)
    if len(outputs) != 1 or not isinstance(outputs[0], mx.array):
        return None
    shape = outputs[0].shape
    if shape[:-1] != tokens.shape or logits.shape[:-1] != tokens.shape or shape == logits.shape:
        return None
    hidden, key = mx.zeros(shape, outputs[0].dtype), current_key()
    logits = _logits_from(model, body, hidden, tokens)
    # Dropout in the head would draw other masks in chunks, and so change the run.
    if _inputs_of(logits, {"hidden": hidden, "tokens": tokens, "key": key}) != ["hidden"]:
        return None
    trained = used_parameters(model, lambda: _logits_from(model, body, hidden, tokens))
    sharded = modules_gathered_by(model, lambda: _logits_from(model, body, hidden, tokens))
    return Split(model, body, tuple(trained), shape[-1], logits.shape[-1], logits.dtype, sharded)


def _body_outputs(model: Any, body: Module, tokens: mx.array) -> tuple[list[Any], mx.array]:
    """What the body returns each time that the model calls it, and the model's lazy logits."""
    original: Any = type(body).__call__
    outputs = []

    def record(*arguments: Any, **options: Any) -> Any:
        outputs.append(original(*arguments, **options))
        return outputs[-1]

    with _called_as(body, record):
        return outputs, model(tokens)


def _logits_from(model: Any, body: Module, hidden: mx.array, tokens: mx.array) -> mx.array:
    with _called_as(body, lambda *_, **__: hidden):
        return model(tokens)  # type: ignore[no-any-return]


@contextmanager
def _called_as(module: Module, call: Callable[..., Any]) -> Iterator[None]:
    """Temporarily replace one module's `__call__`, via a subclass, as Python looks on the class."""
    original = type(module)
    object.__setattr__(
        module, "__class__", type(original.__name__, (original,), {"__call__": call})
    )
    try:
        yield
    finally:
        object.__setattr__(module, "__class__", original)
