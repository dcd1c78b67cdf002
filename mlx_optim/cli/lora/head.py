"""Splits any model into its body and its head, by running the model's own code lazily."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import mlx.core as mx
from mlx.nn.layers.base import Module

from mlx_optim.cli.lora.layers import calls_wrapped
from mlx_optim.distributed.weights import modules_gathered_by
from mlx_optim.quirks.dot import inputs_of
from mlx_optim.quirks.random import current_key, same_random_state
from mlx_optim.training.recompute import trainable, using_parameters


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


class Head(Module):
    """All that the model does after its body, soft-capping and scaling included."""

    def __init__(self, split: Split) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        parameters = trainable(split.model)
        self.split, self.weights = split, [parameters[name] for name in split.trained]
        self.train(split.model.training)

    def __call__(self, hidden: mx.array) -> mx.array:
        split, tokens = self.split, mx.zeros((1, len(hidden)), mx.int32)
        weights = dict(zip(split.trained, self.weights))
        with using_parameters(split.model, weights) if weights else nullcontext():
            return _logits_from(split.model, split.body, hidden[None], tokens).squeeze(0)


def split_of(model: Any) -> Split | None:
    """Split the model, or return None unless the logits depend only on one module's output.

    No weight is read.
    """
    modules = dict(model.named_modules())
    path = next((name for name, module in modules.items() if module is model.layers[-1]), "")
    around = [name for name in modules if name and path.startswith(f"{name}.")]
    bodies = (modules[name] for name in sorted(around, key=len, reverse=True))  # innermost first
    with same_random_state():
        splits = (_split_at(model, body) for body in bodies if callable(body))
        return next(filter(None, splits), None)


def used_parameters(model: Any, run: Callable[[], mx.array]) -> list[str]:
    """The names of the trainable parameters that `run()` is computed from. No weight is read."""
    stand_ins = {name: mx.zeros(x.shape, x.dtype) for name, x in trainable(model).items()}
    with same_random_state(), using_parameters(model, stand_ins):
        return inputs_of(run(), stand_ins)


def _split_at(model: Any, body: Module) -> Split | None:
    tokens = mx.array([[0, 1, 2]] * 2)
    outputs, logits = _body_outputs(model, body, tokens)
    if len(outputs) != 1 or not isinstance(outputs[0], mx.array):
        return None
    shape = outputs[0].shape
    if shape[:-1] != tokens.shape or logits.shape[:-1] != tokens.shape or shape == logits.shape:
        return None
    hidden, key = mx.zeros(shape, outputs[0].dtype), current_key()
    run_head = partial(_logits_from, model, body, hidden, tokens)
    logits = run_head()
    # Dropout in the head would draw other masks in chunks, and so change the run.
    if inputs_of(logits, {"hidden": hidden, "tokens": tokens, "key": key}) != ["hidden"]:
        return None
    trained, sharded = used_parameters(model, run_head), modules_gathered_by(model, run_head)
    return Split(model, body, tuple(trained), shape[-1], logits.shape[-1], logits.dtype, sharded)


def _body_outputs(model: Any, body: Module, tokens: mx.array) -> tuple[list[Any], mx.array]:
    """What the body returns each time that the model calls it, and the model's lazy logits."""
    outputs = []

    def record(module: Module, call: Any, *arguments: Any, **options: Any) -> Any:
        outputs.append(call(module, *arguments, **options))
        return outputs[-1]

    with calls_wrapped([body], record):
        return outputs, model(tokens)


def _logits_from(model: Any, body: Module, hidden: mx.array, tokens: mx.array) -> mx.array:
    with calls_wrapped([body], lambda *_, **__: hidden):
        return model(tokens)  # type: ignore[no-any-return]
