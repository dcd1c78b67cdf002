"""Options as a rule sees them."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import mlx.core as mx

Numbers = dict[str, Any]
"""One step's options and coefficients, as `pack` leaves them."""


@dataclass(frozen=True)
class Decay:
    """A decay rate β with its complement, since `1 − β` in float32 loses most of its digits."""

    value: mx.array
    complement: mx.array

    def average(self, old: mx.array, new: mx.array) -> mx.array:
        """β·old + (1 − β)·new."""
        return self.value * old + self.complement * new

    def log(self) -> mx.array:
        """ln β."""
        # Metal's fused kernels use an approximate logarithm. One Newton step removes its error.
        rough = mx.log1p(-self.complement)
        error = (mx.expm1(rough) + self.complement) / self.value
        return mx.where(self.value > 0.5, rough - error, rough)

    def bias(self, t: mx.array) -> mx.array:
        """1 − βᵗ, the weight that an average from zero has gathered after `t ≥ 1` updates."""
        return -mx.expm1(t * self.log())


class Variant(NamedTuple):
    """All that decides which code a rule runs. Equal variants share their kernels."""

    static: tuple[tuple[str, Any], ...]
    off: frozenset[str]

    def with_flags(self, flags: Mapping[str, Any]) -> "Variant":
        return self._replace(static=tuple({**dict(self.static), **flags}.items()))


class Values:
    """Options and coefficients by name: `o.lr`, `o.betas`, `o.nesterov`.

    Numbers are 0-d arrays, or `Decay`s if they are declared as decay rates. Flags, counts and
    strings are Python values, and a rule may branch on them.
    """

    def __init__(self, variant: Variant, numbers: Mapping[str, Any] | None = None) -> None:
        self._off = variant.off
        self.__dict__.update(variant.static)
        self.__dict__.update({name: unpack(value) for name, value in (numbers or {}).items()})

    def uses(self, name: str) -> bool:
        """Whether an option that 0 or None switches off is on. A rule may branch on this."""
        return name not in self._off

    def __getattr__(self, name: str) -> Any:
        known = [key for key in vars(self) if key.isidentifier() and not key.startswith("_")]
        raise AttributeError(
            f"`o` has no {name!r} here. It has the annotated options, and in `rule` what "
            f"`coefficients` returned: {', '.join(known)}."
        )


def pack(value: Any) -> Any:
    """A value in the containers that `mx.compile` can pass."""
    if isinstance(value, Decay):
        return {"value": value.value, "complement": value.complement}
    if isinstance(value, list | tuple):
        return [pack(item) for item in value]
    return mx.array(value, mx.float32) if isinstance(value, float) else value


def unpack(value: Any) -> Any:
    """Each array is a new handle, since `*=` would change the one that other tensors get."""
    if isinstance(value, mx.array):
        return copy.copy(value)
    if isinstance(value, dict):
        return Decay(**{name: unpack(array) for name, array in value.items()})
    return tuple(unpack(item) for item in value) if isinstance(value, list) else value
