"""What a step, or a whole run, holds at its peak."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from mlx_optim.memory.graph import Array, Node, evaluation_order, nodes_behind, without_collection
from mlx_optim.memory.loss import LossGraph
from mlx_optim.memory.queues import queue_of_device
from mlx_optim.memory.replay import most_at_once, replay
from mlx_optim.memory.update import Update, UpdateGraph
from mlx_optim.tree.arrays import from_numpy, size_text
from mlx_optim.tree.paths import Tree

FROZEN, TRAINED, STATE = "Frozen weights", "Trained weights", "Optimizer state"
GRADIENTS, ACTIVATIONS, LOGITS, TEMPORARIES = "Gradients", "Activations", "Logits", "Temporaries"
_ALL = "All"

Added = Counter[str]
"""The most bytes of each kind, and of `_ALL`, that are held beside the weights and the state."""


def predict_peak(model: Tree, optimizer: Any, loss_fn: Callable[..., Any], *batch: Any) -> "Plan":
    """The plan of one training step on this device. Its `peak` is in bytes; print it for a table.

    The arguments are as for `compile_step`, and the optimizer may be one of MLX's. Only shapes are
    read, so the model and the batch may be lazy. Nothing is changed, the random state included.
    """
    return Plan.of(UpdateGraph(model, optimizer), [LossGraph(model, loss_fn, *from_numpy(batch))])


@dataclass(frozen=True)
class Plan:
    """The predicted memory of a step, or of a run."""

    peak: int
    sizes: dict[str, int]
    """The most bytes that each kind of array takes. The kinds do not all peak at once."""
    moment: str
    caveats: tuple[str, ...] = ()

    def __str__(self) -> str:
        rows = [f"  {title:16}{size_text(size):>10}" for title, size in self.sizes.items()]
        heading = f"Predicted memory, which peaks {self.moment}:"
        return "\n".join([*self.caveats, heading, *rows, f"Peak  {size_text(self.peak)}"])

    @classmethod
    def of(
        cls,
        update: UpdateGraph,
        losses: Sequence[LossGraph],
        *,
        sums_gradients: bool = False,
        averages_gradients: bool = False,
        has_small_buffers: bool = False,
    ) -> "Plan":
        """The plan of a run that computes each of these losses. Graphs can be used again.

        Args:
            sums_gradients: Whether the losses are of micro-batches, whose gradients are added to a
                float32 sum that the update reads.
            averages_gradients: Whether ranks average their gradients before each update.
            has_small_buffers: As for `Limit.enforced`.
        """
        with without_collection():
            moments = list(
                _moments(update, losses, sums_gradients, averages_gradients, has_small_buffers)
            )
        moment, added = max(moments, key=lambda each: each[1][_ALL])
        sizes = {
            FROZEN: update._frozen_bytes,
            TRAINED: update._trained_bytes,
            STATE: update._state_bytes,
        }
        peak = sum(sizes.values()) + added[_ALL]
        for kind in (GRADIENTS, ACTIVATIONS, LOGITS, TEMPORARIES):
            if kind != LOGITS or any(loss.classes for loss in losses):
                sizes[kind] = max(each[kind] for _, each in moments)
        return cls(peak, sizes, moment, tuple(update._caveats))


def _moments(
    graph: UpdateGraph,
    losses: Sequence[LossGraph],
    sums_gradients: bool,
    averages_gradients: bool,
    has_small_buffers: bool,
) -> Iterator[tuple[str, Added]]:
    """Each moment that could be the peak."""
    update, averages, added_by = graph._update, graph._averages, partial(_added, has_small_buffers)
    if sums_gradients:
        update = update.of([Array(x.shape, 4) for x in update.gradients])
    gradients = Counter(dict.fromkeys((GRADIENTS, _ALL), sum(x.nbytes for x in update.gradients)))
    if averages_gradients:
        yield "in averaging the gradients", gradients + gradients
    if sums_gradients or averages_gradients or not losses:
        yield "in the update", added_by(update)
    if averages:
        yield "in computing the averaged weights", added_by(Update([], [], averages))
    for loss in losses:
        if loss.is_training and sums_gradients:
            sums = list(map(_added_to, update.gradients, loss._gradients))
            added = added_by(Update(loss._gradients, update.gradients, sums), loss) + gradients
        elif loss.is_training and not averages_gradients:
            added = added_by(update.of(loss._gradients), loss)
        else:
            added = added_by(Update(loss._gradients, [], loss._gradients), loss)
        if averages and not loss.is_training:
            added[_ALL] += graph._trained_bytes
        yield loss.moment, added + Counter(dict.fromkeys((ACTIVATIONS, _ALL), loss._input_bytes))


def _added_to(total: Array, gradient: Array) -> Array:
    """The graph of `total + weight * gradient.astype(mx.float32)`."""

    def result(name: str, *inputs: Array) -> Array:
        return Node(name, list(inputs), [Array(total.shape, 4)]).outputs[0]

    widened = gradient if gradient.itemsize == 4 else result("AsType", gradient)
    return result("Add", total, result("Multiply", result("Broadcast", Array((), 4)), widened))


def _added(has_small_buffers: bool, update: Update, loss: LossGraph | None = None) -> Added:
    """Replay one evaluation of the loss and the update."""
    results = loss._results if loss else []
    outputs, gradients = [*update.new, *results], set(update.gradients)
    given = [*update.old, *(x for x in update.gradients if x.node is None)]
    queue = queue_of_device(has_small_buffers)
    buffers = replay(evaluation_order(outputs), outputs, given, queue)

    of_loss = set(nodes_behind([*results, *update.gradients]))
    by_kind = defaultdict(list, {_ALL: buffers})
    for buffer in buffers:
        if not gradients.isdisjoint(buffer.arrays):
            kind = GRADIENTS
        elif loss is None or buffer.node not in of_loss:
            kind = TEMPORARIES
        else:
            kind = LOGITS if buffer.arrays[0].shape[-1:] == (loss.classes,) else ACTIVATIONS
        by_kind[kind].append(buffer)
    added = Counter({kind: most_at_once(each) for kind, each in by_kind.items()})
    return added - Counter(dict.fromkeys((TEMPORARIES, _ALL), sum(x.nbytes for x in update.old)))
