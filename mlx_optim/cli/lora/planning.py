"""Predicts the memory of a fine-tune, and of its variants with other settings or more ranks."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any

import mlx.core as mx

from mlx_optim.cli.lora import optimizers
from mlx_optim.cli.lora.batches import padded_length
from mlx_optim.cli.lora.loss import loss_for
from mlx_optim.cli.lora.model import adapt
from mlx_optim.cli.lora.recurrence import looping, side_by_side
from mlx_optim.cli.lora.settings import Settings
from mlx_optim.errors import BuildError
from mlx_optim.memory import LossGraph, Plan, UpdateGraph, as_first_rank
from mlx_optim.quirks.dot import count_operations
from mlx_optim.quirks.random import same_random_state
from mlx_optim.quirks.tracing import uncompiled
from mlx_optim.training.recompute import trainable
from mlx_optim.tree.arrays import bytes_of, size_text

_MOST_OPERATIONS = 10_000
"""The limit for one forward pass. A larger graph would take more than seconds to plan."""
_ACTIVITIES = {"train": "training", "valid": "validating", "test": "testing"}


def needs_small_buffers(settings: Settings) -> bool:
    """Small command buffers cost time, so a run that fits gets them only for large tensors."""
    return settings.train and (settings.is_full or settings.train_embeddings)


class Planner:
    """Traces each variant of the loss and of the update once. No weight is read or changed."""

    def __init__(self, model: Any, longest: Mapping[str, int], ranks: int) -> None:
        """`model` has no adapters yet. `longest` has the tokens of each split's longest example."""
        self.model, self.longest, self.ranks = model, longest, ranks
        self._updates: dict[object, UpdateGraph] = {}
        self._losses: dict[object, LossGraph] = {}
        self._is_averaged = False

    def plan(self, settings: Settings, has_small_buffers: bool = False) -> Plan:
        settings = replace(settings, shard_weights=settings.shard_weights and self.ranks > 1)
        update, caveats = self._update(settings), []
        lengths = {split: padded_length(x, settings) for split, x in self.longest.items()}
        try:
            losses = [
                self._loss(settings, split, length)
                for split, length in lengths.items()
                # Otherwise a training step needs more.
                if split == "train" or length > lengths["train"] or self._is_averaged
            ]
        except Exception as error:  # a model may raise anything here, and still train
            losses = []
            caveats.append(f"This model's activations and logits cannot be predicted: {error}")
        is_lazy = settings.shard_weights or settings.grad_accumulation_steps > 1
        plan = Plan.of(
            update,
            losses,
            sums_gradients=self.rows(settings) < settings.batch_size // self.ranks,
            averages_gradients=self.ranks > 1 and not is_lazy,
            has_small_buffers=has_small_buffers or needs_small_buffers(settings),
        )
        return replace(plan, caveats=(*caveats, *plan.caveats))

    def peak_on(self, ranks: int, settings: Settings, has_small_buffers: bool) -> int:
        return Planner(self.model, self.longest, ranks).plan(settings, has_small_buffers).peak

    def rows(self, settings: Settings) -> int:
        """The most rows that a rank runs at once."""
        own = max(settings.batch_size // self.ranks, 1)
        return min(own, settings.micro_batch_size or own)

    def _update(self, settings: Settings) -> UpdateGraph:
        # Here and in `_loss`, the key must hold each setting that fitting.py varies.
        key = (settings.num_layers, settings.precision, settings.per_tensor, settings.shard_weights)
        if key not in self._updates:
            with self._adapted(settings) as twin:
                optimizer = optimizers.build(settings, twin)
                self._is_averaged = optimizers.is_averaged(optimizer)
                try:
                    update = UpdateGraph(twin, optimizer, with_averages=self._is_averaged)
                except OverflowError:
                    size = size_text(bytes_of(trainable(twin).values()))
                    problem = f"The trained weights would take {size}, too much for MLX."
                    raise BuildError(f"{problem} Lower lora_parameters.rank.") from None
            self._updates[key] = update
        return self._updates[key]

    def _loss(self, settings: Settings, split: str, length: int) -> LossGraph:
        rows, is_training = self.rows(settings), split == "train"
        varied = (settings.grad_checkpoint, settings.num_layers, settings.shard_weights)
        key = (split, rows, length, *varied)
        if key not in self._losses:
            self._require_few_operations(length)
            batch = mx.zeros((rows, length), mx.int32), mx.zeros((rows, 2), mx.int32)
            moment = f"in {_ACTIVITIES[split]} on a batch of {rows} x {length:,} tokens"
            with self._adapted(settings) as twin, looping(side_by_side):
                loss, classes = loss_for(twin.train(is_training), settings)[0], self._vocabulary
                self._losses[key] = LossGraph(
                    twin, loss, *batch, moment=moment, is_training=is_training, classes=classes
                )
        return self._losses[key]

    def _require_few_operations(self, length: int) -> None:
        # A GPU may run a loop over tokens as one kernel, so the CPU's graph would mislead.
        most = _MOST_OPERATIONS if mx.default_device() == mx.cpu else 0
        if length > 96 and (count := self._operations_for_32_tokens * (length - 64) // 32) > most:
            raise ValueError(f"it loops over the tokens, in about {count:,} operations.")

    @cached_property
    def _operations_for_32_tokens(self) -> int:
        """Only a recurrent model has more operations for a longer row."""
        return count_operations(self._logits(96)) - count_operations(self._logits(64))

    @cached_property
    def _vocabulary(self) -> int:
        return self._logits(2).shape[-1]

    def _logits(self, tokens: int) -> mx.array:
        with same_random_state(), looping(side_by_side), uncompiled(), mx.stream(mx.cpu):
            return self.model(mx.zeros((1, tokens), mx.int32))  # type: ignore[no-any-return]

    @contextmanager
    def _adapted(self, settings: Settings) -> Iterator[Any]:
        """Yield a copy of the model with its adapters. It shares the model's arrays."""
        with same_random_state():
            adapt(twin := copy.deepcopy(self.model), settings)
            with as_first_rank(twin, self.ranks) if settings.shard_weights else nullcontext():
                yield twin
