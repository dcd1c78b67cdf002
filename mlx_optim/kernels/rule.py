"""What an optimizer's author writes. The engine does the rest."""

from collections.abc import Mapping
from typing import Any, ClassVar

import mlx.core as mx

from mlx_optim.options.values import Values
from mlx_optim.precision.slots import Shape, Slot

Slots = dict[str, mx.array]
Outcome = tuple[mx.array, Slots]
"""The change to add to the parameter, and the slots that have new values."""


class Rule:
    """Pure functions of float32 arrays. `slots` and `rule` are enough for most optimizers."""

    ELEMENTWISE: ClassVar[bool] = False
    """No element's step depends on another's. Other rules run on stacks of small tensors."""

    STACKABLE: ClassVar[bool] = True
    """False if the rule uses an operation that `mx.vmap` lacks, such as a factorization."""

    _MULTIPLIES_MATRICES: ClassVar[bool] = False
    """Matrix products dominate the rule's cost, so large tensors are worth stacking too."""

    _GATHERS: ClassVar[bool] = False
    """The rule gathers whole tensors from shards, so tensors are updated in turn to save memory."""

    EXACT_WEIGHTS: ClassVar[bool] = False
    """The rule takes differences of weights, so `p` must include a half-precision residual."""

    RANDOM: ClassVar[bool] = False
    """The rule has a `Slot.random_key()`."""

    RUNNING: ClassVar[Mapping[str, float]] = {}
    """Scalars that last between steps, with their first values. They appear on `o`, and a
    coefficient of the same name replaces them."""

    TOTALS: ClassVar[tuple[str, ...]] = ()
    """The names of the sums over all parameters that `measure` contributes to."""

    @classmethod
    def validate(cls, options: Mapping[str, Any]) -> None:
        """Raise `BuildError` if options that are each in range do not go together."""

    @classmethod
    def slots(cls, shape: Shape, o: Values) -> dict[str, Slot]:
        """What to keep for a parameter of this shape. Here `o` has no numbers, only flags."""
        return {}

    @classmethod
    def _flags_for(cls, shape: Shape, stored: Slots) -> dict[str, Any]:
        """Flags that join `o` for one parameter, so that `slots` declares what was loaded."""
        return {}

    @classmethod
    def coefficients(cls, t: mx.array, o: Values) -> dict[str, Any]:
        """Scalar work, done once a step, whose results join `o`.

        `t` counts the parameter's own updates from 1, in float32; `o.count` is `t` in int32.
        """
        return {}

    @classmethod
    def rule(cls, g: mx.array, p: mx.array, s: Slots, o: Values) -> Outcome:
        """One step for one parameter `p` with gradient `g` and slots `s`."""
        raise NotImplementedError(f"{cls.__name__} does not define `rule`.")

    @classmethod
    def is_elementwise(cls, o: Values) -> bool:
        """`ELEMENTWISE`, for a rule whose options decide it."""
        return cls.ELEMENTWISE

    @classmethod
    def measure(cls, g: mx.array, p: mx.array, s: Slots, o: Values) -> dict[str, mx.array]:
        """One parameter's share of each of `TOTALS`."""
        raise NotImplementedError(f"{cls.__name__} has TOTALS, but does not define `measure`.")

    @classmethod
    def conclude(cls, totals: Mapping[str, mx.array], o: Values) -> dict[str, Any]:
        """More coefficients, from the totals. They reach `rule` in the same step."""
        return {}

    @classmethod
    def period(cls, o: Values) -> int | None:
        """For a rule with costly work on its first update and on every `period`-th after it.

        The rule must still select that work's result on the device. It may leave the work out
        when `o.may_be_first` or `o.may_be_due`, both Python booleans, is false.
        """
        return None
