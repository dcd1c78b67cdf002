"""What a run will hold at its peak."""

import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from mlx_optim.cli.lora import model as models
from mlx_optim.cli.lora import optimizers
from mlx_optim.cli.lora.data import padded_length
from mlx_optim.cli.lora.memory.graph import Array
from mlx_optim.cli.lora.memory.replay import Buffer, held_at_peak
from mlx_optim.cli.lora.memory.step import Graph, adapted_copy, graph_of
from mlx_optim.cli.lora.memory.update import Update
from mlx_optim.cli.lora.settings import Settings, changed
from mlx_optim.cli.tensors import bytes_of, size_text
from mlx_optim.errors import BuildError
from mlx_optim.training import Accumulate

FROZEN, TRAINED, STATE = "Frozen weights", "Trained weights", "Optimizer state"
GRADIENTS, ACTIVATIONS, LOGITS = "Gradients", "Activations", "Logits"

_WITH_GLOBAL_SUMS = ("lbfgs", "prodigy")
_WITH_TEMPORARIES = (*_WITH_GLOBAL_SUMS, "adafactor", "adamp", "lamb", "muon", "novograd", "soap")


@dataclass(frozen=True)
class Plan:
    sizes: dict[str, int]
    """The bytes that each kind of array takes at the moment of the peak."""
    moment: str
    trained_values: int
    has_half_weights: bool
    """Whether any that are trained are in half precision."""
    caveats: list[str]

    @property
    def peak(self) -> int:
        return sum(self.sizes.values())

    def table(self) -> Iterator[str]:
        yield f"Predicted memory at the peak, {self.moment}:"
        for title, size in self.sizes.items():
            yield f"  {title:16}{size_text(size):>10}"
        yield f"Peak  {size_text(self.peak)}"


class Planner:
    """Plans runs of one model on one dataset. It changes nothing, and reads no weight."""

    def __init__(self, model: Any, longest: Mapping[str, int], ranks: int) -> None:
        """`model` has no adapters yet. `longest` has the tokens of each split's longest example."""
        self.ranks, self.layers, self.longest = ranks, len(model.layers), longest
        self._model = model
        self._graphs: dict[tuple[Any, ...], Graph] = {}

    def plan(self, settings: Settings) -> Plan:
        with _quiet():
            with adapted_copy(self._model, changed(settings, grad_checkpoint=False)) as twin:
                built = optimizers.build(settings, twin)
                trained, frozen = models.trainable(twin).values(), models.frozen(twin).values()
                sizes = {FROZEN: bytes_of(frozen), TRAINED: bytes_of(trained)}
                update = _update_of(settings, built.optimizer, twin)
                sizes[STATE] = update.slot_bytes + update.sum_bytes
            caveats = list(_caveats(settings))
            try:
                averaged = 0 if built.averaging is None else sizes[TRAINED]
                moments = list(self._moments(settings, update, averaged))
            except (ValueError, RuntimeError, OverflowError) as error:
                moments = [("without the activations", Counter({GRADIENTS: sizes[TRAINED]}))]
                caveats.append(
                    "The peak will be higher. This model's activations and logits cannot be "
                    f"predicted, since MLX cannot trace it: {error}"
                )
        moment, added = max(moments, key=lambda each: each[1].total())
        kinds = (*sizes, GRADIENTS, ACTIVATIONS, LOGITS)
        return Plan(
            {kind: sizes.get(kind, 0) + added[kind] for kind in kinds},
            moment,
            sum(x.size for x in trained),
            any(x.itemsize == 2 for x in trained),
            caveats,
        )

    def _moments(
        self, settings: Settings, update: Update, averaged_bytes: int
    ) -> Iterator[tuple[str, Counter[str]]]:
        """Each moment that could be the peak, and what it adds to the weights and the state."""
        for split, longest in self.longest.items():
            shape = settings.batch_size // self.ranks, padded_length(longest, settings)
            batch = f"{shape[0]} × {shape[1]:,} tokens"
            graph = self._graph(settings, shape, is_training=split == "train")
            if split == "train":
                for added in self._step(graph, update):
                    yield f"in a step on {batch}", added
            else:
                added = _by_kind(held_at_peak(graph.results), graph)
                added[TRAINED] += averaged_bytes
                yield f"in {'testing' if split == 'test' else 'validating'} {batch}", added

    def _step(self, graph: Graph, update: Update) -> Iterator[Counter[str]]:
        gradients = graph.gradients
        if self.ranks > 1:  # they are evaluated, and then averaged into a second set
            yield _by_kind(held_at_peak([*graph.results, *gradients]), graph)
            yield Counter({GRADIENTS: 2 * sum(x.nbytes for x in gradients)})
            gradients = [Array(x.shape, x.itemsize) for x in gradients]
        old, new, means = update.applied(gradients)
        if self.ranks > 1:
            held = held_at_peak(new, [*old, *gradients])
        else:
            held = held_at_peak([*new, *graph.results], old)
        added = _by_kind(held, graph._replace(gradients=[*gradients, *means]), {*old, *new})
        added[STATE] -= sum(x.nbytes for x in old)
        yield added

    def _graph(self, settings: Settings, shape: tuple[int, int], is_training: bool) -> Graph:
        key = (shape, is_training, settings.num_layers, is_training and settings.grad_checkpoint)
        if key not in self._graphs:
            self._graphs[key] = graph_of(self._model, settings, shape, is_training)
        return self._graphs[key]


@contextmanager
def _quiet() -> Iterator[None]:
    """The run will give the same warnings, unless an error stops it here."""
    try:
        with warnings.catch_warnings(record=True) as caught:
            yield
    except BuildError:
        for warning in caught:
            warnings.warn(warning.message, stacklevel=1)
        raise


def _update_of(settings: Settings, optimizer: Any, model: Any) -> Update:
    try:
        in_all = optimizer.memory(model)
        slots = optimizer.optimizer.memory(model) if isinstance(optimizer, Accumulate) else in_all
    except OverflowError:
        raise BuildError(
            f"The trained weights would take {size_text(bytes_of(models.trainable(model).values()))}"
            ", in tensors too large for MLX. Lower lora_parameters.rank."
        ) from None
    is_in_place = mx.default_device() == mx.cpu
    return Update(slots, in_all - slots, _has_barrier(settings), is_in_place)


def _by_kind(buffers: list[Buffer], graph: Graph, kept: set[Array] | None = None) -> Counter[str]:
    """`kept` has the weights and slots that an update replaces, and those that replace them."""
    gradients, sizes = set(graph.gradients), Counter[str]()
    for buffer in buffers:
        if kept and not kept.isdisjoint(buffer.arrays):
            kind = STATE
        elif not gradients.isdisjoint(buffer.arrays):
            kind = GRADIENTS
        else:
            kind = LOGITS if buffer.arrays[0].shape[-1:] == (graph.vocabulary,) else ACTIVATIONS
        sizes[kind] += buffer.nbytes
    return sizes


def _has_barrier(settings: Settings) -> bool:
    is_protected = settings.skip_nonfinite or settings.max_grad_norm
    return (
        bool(is_protected and not settings.per_tensor)
        or "global_norm" in str(settings.optimizer_config.get("transforms"))
        or any(name in settings.optimizer.lower() for name in _WITH_GLOBAL_SUMS)
    )


def _caveats(settings: Settings) -> Iterator[str]:
    name = settings.optimizer
    if "." in name or any(rule in name.lower() for rule in _WITH_TEMPORARIES):
        yield f"The plan leaves out the temporary arrays of {name}'s own update."
    if mx.default_device() != mx.cpu:
        yield "The plan has been checked only on the CPU. A GPU's queue may hold arrays for longer."
