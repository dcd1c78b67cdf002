"""The optimizer's part of a step's graph. Its kernels cannot be exported, so they are described."""

from dataclasses import dataclass
from typing import NamedTuple

from mlx_optim.cli.lora.memory.graph import Array, computed
from mlx_optim.cli.lora.memory.replay import IN_PLACE

_SCALAR = Array((), 4)
# As in the engine, small tensors of one shape share a kernel within each run of a few layers.
_LARGE, _LARGE_IN_A_SPAN = 1 << 16, 12


class Applied(NamedTuple):
    old: list[Array]
    """The weights and the state that the update lets go of."""
    new: list[Array]
    gradients: list[Array]
    """Those that the optimizer gets, which with accumulation are means."""


@dataclass(frozen=True)
class Update:
    slot_bytes: int
    sum_bytes: int
    """Those of the accumulated gradients, or 0."""
    has_barrier: bool
    """Whether the global norm is needed, so that no tensor is updated until all have gradients."""
    is_in_place: bool

    def applied(self, gradients: list[Array]) -> Applied:
        """With accumulation this is the last micro-batch, which holds the most."""
        weights = [Array(x.shape, x.itemsize) for x in gradients]
        slots = _shares(self.slot_bytes, gradients)
        sums = _shares(self.sum_bytes, gradients) if self.sum_bytes else []
        if sums:
            is_float32 = self.sum_bytes >= 4 * sum(x.size for x in gradients)
            means = [[Array(x.shape, 4 if is_float32 else x.itemsize)] for x in gradients]
            gradients = [x for (x,) in _in_turn("Mean", gradients, [[x] for x in sums], means)]
        norm = computed("GlobalNorm", gradients, _SCALAR) if self.has_barrier else []
        old = [[weight, slot] for weight, slot in zip(weights, slots)]
        new = _in_turn(IN_PLACE if self.is_in_place else "Update", gradients, old, old, *norm)
        return Applied([*weights, *slots, *sums], [x for xs in zip(*new) for x in xs], gradients)


def _shares(nbytes: int, gradients: list[Array]) -> list[Array]:
    total = sum(gradient.size for gradient in gradients)
    return [Array((nbytes * gradient.size // total,), 1) for gradient in gradients]


def _in_turn(
    name: str,
    gradients: list[Array],
    inputs: list[list[Array]],
    like: list[list[Array]],
    *shared: Array,
) -> list[list[Array]]:
    """Each tensor's outputs. The large tensors go in single file, last layers first."""
    new: dict[int, list[Array]] = {}
    ahead: list[Array] = []
    for batch in _batches(gradients):
        given = [gradients[at] for at in batch]
        is_large = given[0].size >= _LARGE
        if is_large and ahead:
            given = computed("Depends", [*given, *ahead], *given)
        own = [x for at in batch for x in inputs[at]]
        outputs = computed(name, [*own, *shared, *given], *(x for at in batch for x in like[at]))
        ahead = outputs if is_large else ahead
        rest = iter(outputs)
        new |= {at: [next(rest) for _ in like[at]] for at in batch}
    return [new[at] for at in range(len(gradients))]


def _batches(gradients: list[Array]) -> list[list[int]]:
    large: list[list[int]] = []
    small: dict[object, list[int]] = {}
    for at, gradient in enumerate(gradients):
        if gradient.size >= _LARGE:
            large.append([at])
        else:
            small.setdefault((len(large) // _LARGE_IN_A_SPAN, gradient.shape), []).append(at)
    return [*reversed(large), *small.values()]
