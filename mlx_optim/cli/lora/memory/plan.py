"""What a run will hold at its peak."""

import gc
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_optim.cli.lora import model as models
from mlx_optim.cli.lora import optimizers
from mlx_optim.cli.lora.batches import padded_length
from mlx_optim.cli.lora.memory.limit import needs_small_buffers
from mlx_optim.cli.lora.memory.step import Graph, adapted_copy, graph_of
from mlx_optim.cli.lora.settings import Settings, changed
from mlx_optim.cli.peak.graph import Array
from mlx_optim.cli.peak.order import evaluation_order
from mlx_optim.cli.peak.queues import queue_of_device
from mlx_optim.cli.peak.replay import Buffer, most_at_once, replay
from mlx_optim.cli.peak.update import Update, add_means
from mlx_optim.cli.tensors import bytes_of, size_text
from mlx_optim.distributed.weights import whole_weights
from mlx_optim.errors import BuildError
from mlx_optim.quirks.tracing import is_compiling_on
from mlx_optim.registry.lookup import get_optimizer_class
from mlx_optim.training import Accumulate

FROZEN, TRAINED, STATE = "Frozen weights", "Trained weights", "Optimizer state"
GRADIENTS, ACTIVATIONS, LOGITS = "Gradients", "Activations", "Logits"
_ALL = "All"

_WITH_TEMPORARIES = ("adafactor", "adamp", "lamb", "lbfgs", "muon", "novograd", "prodigy", "soap")


@dataclass(frozen=True)
class Plan:
    sizes: dict[str, int]
    """The peak bytes of each kind of array. These peaks do not all occur at once."""
    peak: int
    moment: str
    trained_values: int
    has_half_weights: bool
    """Whether any trained weights are in half precision."""
    caveats: list[str]

    def table(self) -> Iterator[str]:
        yield f"Predicted memory, which peaks {self.moment}:"
        for title, size in self.sizes.items():
            yield f"  {title:16}{size_text(size):>10}"
        yield f"Peak  {size_text(self.peak)}"


class _Run(NamedTuple):
    """The parts of a plan that do not depend on the batch."""

    sizes: dict[str, int]
    trained: list[mx.array]
    trained_values: int
    """The number of trained values, over all ranks."""
    update: Update
    sum_bytes: int
    """The part of the state that holds accumulated gradients."""
    is_averaged: bool
    has_small_buffers: bool


class Planner:
    """Predicts the memory of a run, and of its variants with other sizes or remedies.

    Planning changes nothing and reads no weight.
    """

    def __init__(self, model: Any, longest: Mapping[str, int], ranks: int) -> None:
        """`model` has no adapters yet. `longest` has the tokens of each split's longest example."""
        self.ranks, self.layers, self.longest = ranks, len(model.layers), longest
        self._model = model
        self._runs: dict[tuple[Any, ...], _Run] = {}
        self._graphs: dict[tuple[Any, ...], Graph] = {}

    def on(self, ranks: int) -> "Planner":
        return Planner(self._model, self.longest, ranks)

    def plan(self, settings: Settings) -> Plan:
        settings = changed(settings, shard_weights=settings.shard_weights and self.ranks > 1)
        with _warnings_only_on_error(), _without_collection():
            run = self._run(settings)
            caveats = list(_caveats(settings, run))
            try:
                peaks = list(self._possible_peaks(settings, run))
            except Exception as error:  # a model may raise anything here, and still train
                gradients = Counter(dict.fromkeys((GRADIENTS, _ALL), run.sizes[TRAINED]))
                peaks = [("higher than this", gradients)]
                caveats.append(f"This model's activations and logits cannot be predicted: {error}")
        moment, added = max(peaks, key=lambda each: each[1][_ALL])
        kinds = (GRADIENTS, ACTIVATIONS, LOGITS)
        return Plan(
            run.sizes | {kind: max(each[kind] for _, each in peaks) for kind in kinds},
            sum(run.sizes.values()) + added[_ALL],
            moment,
            run.trained_values,
            any(x.itemsize == 2 for x in run.trained),
            caveats,
        )

    def _possible_peaks(self, settings: Settings, run: _Run) -> Iterator[tuple[str, Counter[str]]]:
        """Each moment that could be the peak, and what it adds to the weights and the state."""
        for split, longest in self.longest.items():
            shape = max(settings.batch_size // self.ranks, 1), padded_length(longest, settings)
            is_longer = shape[1] > padded_length(self.longest["train"], settings)
            if not (split == "train" or is_longer or run.is_averaged):
                continue  # a training step on such a batch needs more
            batch = f"a batch of {shape[0]} x {shape[1]:,} tokens"
            graph = self._graph(settings, shape, is_training=split == "train")
            if split != "train":
                added = _evaluated(graph, run)
                added[_ALL] += run.sizes[TRAINED] * run.is_averaged
                yield f"in {'testing' if split == 'test' else 'validating'} on {batch}", added
                continue
            is_lazy = settings.shard_weights or settings.grad_accumulation_steps > 1
            if self.ranks > 1 and not is_lazy:  # the gradients are averaged into a second set
                yield f"in training on {batch}", _evaluated(graph, run)
                both = dict.fromkeys((GRADIENTS, _ALL), 2 * run.sizes[TRAINED])
                yield "in averaging the gradients", Counter(both)
                graph = Graph([], [Array(x.shape, x.itemsize) for x in graph.gradients], 0)
            yield f"in training on {batch}", _updated(graph, run)

    def _run(self, settings: Settings) -> _Run:
        key = (settings.num_layers, settings.precision, settings.per_tensor, settings.shard_weights)
        if key not in self._runs:
            self._runs[key] = _run_of(self._model, settings, self.ranks)
        return self._runs[key]

    def _graph(self, settings: Settings, shape: tuple[int, int], is_training: bool) -> Graph:
        is_checkpointed = is_training and settings.grad_checkpoint
        key = (shape, is_training, settings.num_layers, is_checkpointed, settings.shard_weights)
        if key not in self._graphs:
            self._graphs[key] = graph_of(self._model, settings, self.ranks, shape, is_training)
        return self._graphs[key]


@contextmanager
def _warnings_only_on_error() -> Iterator[None]:
    """Suppress warnings, since the real run repeats them, unless a `BuildError` stops it here."""
    try:
        with warnings.catch_warnings(record=True) as caught:
            yield
    except BuildError:
        for warning in caught:
            warnings.warn(warning.message, stacklevel=1)
        raise


@contextmanager
def _without_collection() -> Iterator[None]:
    """Pause the garbage collector, which would scan the many new graph nodes repeatedly."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _run_of(model: Any, settings: Settings, ranks: int) -> _Run:
    # The last micro-batch peaks the same for any accumulation, so two steps are enough.
    steps = min(settings.grad_accumulation_steps, 2)
    settings = changed(settings, grad_checkpoint=False, grad_accumulation_steps=steps)
    with adapted_copy(model, settings, ranks) as twin:
        built, trained = optimizers.build(settings, twin), list(models.trainable(twin).values())
        sizes = {FROZEN: bytes_of(models.frozen(twin).values()), TRAINED: bytes_of(trained)}
        with whole_weights(twin.modules()):
            values = sum(x.size for x in models.trainable(twin).values())
        optimizer = built.optimizer
        try:
            sizes[STATE] = optimizer.memory(twin)
            inner = optimizer.optimizer.memory(twin) if isinstance(optimizer, Accumulate) else None
            # the first update only creates the state
            update = Update(optimizer, twin, calls=2 * steps)
        except OverflowError:
            raise BuildError(
                f"The trained weights would take {size_text(sizes[TRAINED])}, in tensors too large "
                "for MLX. Lower lora_parameters.rank."
            ) from None
    sum_bytes = 0 if inner is None else sizes[STATE] - inner
    return _Run(
        sizes,
        trained,
        values,
        update,
        sum_bytes,
        built.averaging is not None,
        needs_small_buffers(settings),
    )


def _evaluated(graph: Graph, run: _Run) -> Counter[str]:
    outputs = [*graph.results, *graph.gradients]
    queue = queue_of_device(run.has_small_buffers)
    return _by_kind(replay(evaluation_order(outputs), outputs, (), queue), graph)


def _updated(graph: Graph, run: _Run) -> Counter[str]:
    old, new = run.update.applied(graph.gradients)
    outputs, means = [*new, *graph.results], list[Array]()
    order = evaluation_order(outputs)
    if run.sum_bytes:
        sums, means = add_means(order, graph.gradients, old, run.sum_bytes)
        old = [*old, *sums]
    replaced = [*old, *(x for x in graph.gradients if x.node is None)]
    held = replay(order, outputs, replaced, queue_of_device(run.has_small_buffers))
    added = _by_kind(held, graph._replace(gradients=[*graph.gradients, *means]), {*old, *new})
    added[_ALL] -= sum(x.nbytes for x in old)
    return added


def _by_kind(buffers: list[Buffer], graph: Graph, kept: set[Array] | None = None) -> Counter[str]:
    """`kept` has the weights and slots that an update replaces, and those that replace them."""
    gradients, by_kind = set(graph.gradients), defaultdict(list)
    for buffer in buffers:
        if kept and not kept.isdisjoint(buffer.arrays):
            kind = STATE
        elif not gradients.isdisjoint(buffer.arrays):
            kind = GRADIENTS
        else:
            kind = LOGITS if buffer.arrays[0].shape[-1:] == (graph.vocabulary,) else ACTIVATIONS
        by_kind[kind].append(buffer)
    return Counter({kind: most_at_once(x) for kind, x in (by_kind | {_ALL: buffers}).items()})


def _caveats(settings: Settings, run: _Run) -> Iterator[str]:
    name = settings.optimizer
    is_fallback = mx.default_device() == mx.cpu and not run.update.is_in_place
    if "." in name:
        has_temporaries = not get_optimizer_class(name).ELEMENTWISE
    else:
        has_temporaries = any(rule in name.lower() for rule in _WITH_TEMPORARIES)
    if is_fallback or has_temporaries:
        yield f"The plan leaves out the temporary arrays of {name}'s update, which can be large."
    if run.is_averaged:
        yield "The plan leaves out the temporary arrays in which the average is computed."
    if not is_compiling_on():
        yield "MLX is not compiling, so it may hold a few more activations than the plan has."
    if mx.default_device() != mx.cpu:
        yield "The plan includes a model of Metal's queue, which no GPU has yet confirmed."
