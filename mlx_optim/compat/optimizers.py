"""The optimizers of `mlx.optimizers`: our rules under MLX's names, signatures and defaults."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, TypedDict, Unpack

import mlx.core as mx
from mlx.optimizers import optimizers as mlx_optimizers

from mlx_optim import multi
from mlx_optim import optimizers as main
from mlx_optim.compat import ranges
from mlx_optim.compat.drop_in import DropIn
from mlx_optim.compat.unfused import Unfused
from mlx_optim.engine.request import Proposal, Request
from mlx_optim.errors import BuildError
from mlx_optim.optimizers.adafactor import last_axes
from mlx_optim.options.checks import Guard
from mlx_optim.options.scalars import Scalar
from mlx_optim.options.settings import Groups
from mlx_optim.options.types import Numeric
from mlx_optim.precision.slots import Precision
from mlx_optim.quirks.private import MULTI_OPTIMIZER_ROUTING
from mlx_optim.rules import Shape, Slot, Values, boundary
from mlx_optim.transforms import standard
from mlx_optim.transforms.base import Transforms
from mlx_optim.tree.paths import Tree, flatten, replace_leaves

__all__ = [
    "SGD",
    "AdaDelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Lion",
    "MultiOptimizer",
    "Muon",
    "Optimizer",
    "RMSprop",
    "clip_grad_norm",
]


class Common(TypedDict, total=False):
    """The options that every optimizer of `mlx_optim` has."""

    transforms: Transforms
    groups: Groups
    skip_nonfinite: Guard
    precision: Precision | None


class Optimizer(Unfused):
    """The base of an optimizer that is written as MLX's are. Such a class runs unfused.

    Call `super().__init__()`, store the learning rate with
    `self._maybe_schedule("learning_rate", ...)`, and define `init_single` and `apply_single`.
    `transforms` and `skip_nonfinite` can be passed here or assigned later.

    Args:
        schedulers: Schedules by name. Each step begins by putting their values in `state`.
    """

    def __init__(self, schedulers: Mapping[str, Any] | None = None, **common: Unpack[Common]):
        self._start(schedulers or {}, common)

    def init(self, parameters: Tree) -> None:
        cls = type(self)  # an `update_single` in the style of mlx-rs makes its own state
        is_rust = cls.update_single is not Unfused.update_single
        is_rust &= cls.init_single is Optimizer.init_single
        super().init({} if is_rust and self._store.draft else parameters)

    def init_single(self, parameter: mx.array, state: dict[str, Any]) -> None:
        """Put the parameter's first state in the dict `state`."""
        raise NotImplementedError(f"{type(self).__name__} does not define init_single.")

    def apply_single(
        self, gradient: mx.array, parameter: mx.array, state: dict[str, Any]
    ) -> mx.array:
        """Update the dict `state`, and return the new parameter."""
        raise NotImplementedError(f"{type(self).__name__} does not define apply_single.")


class MultiOptimizer(multi.MultiOptimizer):
    """`mlx_optim.MultiOptimizer`: each parameter goes to the first optimizer that accepts it."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        if unused := vars(cls).keys() & {"apply_gradients", MULTI_OPTIMIZER_ROUTING}:
            raise TypeError(
                f"{cls.__name__} overrides {min(unused)}, which `update` would not call. "
                "Use `transforms` and `filters`, or subclass compat.Optimizer."
            )
        super().__init_subclass__(**kwargs)

    def _checked_learning_rate(self, value: Any) -> Scalar:
        if all(isinstance(part, DropIn | Unfused) for part in self.optimizers):
            return Numeric(ranges.ANY)("learning_rate", value)
        return super()._checked_learning_rate(value)


class SGD(DropIn, main.Sgd):
    """`mlx_optim.Sgd`. As in MLX, float32 state has a `v` even without momentum."""

    KIND = main.Sgd.KIND
    _ranges: ClassVar = {"momentum": ranges.FLOORED, "dampening": ranges.FLOORED}

    def __init__(
        self,
        learning_rate: Scalar,
        momentum: Scalar = 0.0,
        weight_decay: Scalar = 0.0,
        dampening: Scalar = 0.0,
        nesterov: bool = False,
        **common: Unpack[Common],
    ) -> None: ...

    def _propose(self, request: Request) -> Proposal:
        proposal = super()._propose(request)
        # MLX's plain SGD works if its state is only in `mx.compile`'s inputs, not its outputs. The
        # step counter is then left as a placeholder, so the weights must not depend on it.
        if self._store.is_captured() and len(proposal.also_evaluate) == 1 and not self.momentum:
            proposal.also_evaluate.clear()
        return proposal

    def _is_shardable(self) -> bool:
        return type(self)._propose is SGD._propose and not self._walks()

    def _check_arguments(self, options: Mapping[str, Any]) -> None:
        if options["nesterov"] and (options["momentum"] == 0 or options["dampening"] != 0):
            raise BuildError("nesterov needs a momentum above 0 and a dampening of 0.")

    @classmethod
    def slots(cls, shape: Shape, o: Values) -> dict[str, Slot]:
        idle = {"v": Slot.unused(shape)} if o.precision == "float32" else {}
        return super().slots(shape, o) or idle


class RMSprop(DropIn, main.RmsProp):
    """`mlx_optim.RmsProp`."""

    KIND = main.RmsProp.KIND
    _ranges: ClassVar = {"alpha": ranges.FRACTION, "epsilon": ranges.POSITIVE}

    def __init__(
        self,
        learning_rate: Scalar,
        alpha: Scalar = 0.99,
        eps: Scalar = 1e-8,
        **common: Unpack[Common],
    ) -> None: ...


class Adagrad(DropIn, main.AdaGrad):
    """`mlx_optim.AdaGrad`."""

    KIND = main.AdaGrad.KIND
    _ranges: ClassVar = {"eps": ranges.POSITIVE}

    def __init__(
        self, learning_rate: Scalar, eps: Scalar = 1e-8, **common: Unpack[Common]
    ) -> None: ...


class AdaDelta(DropIn, main.AdaDelta):
    """`mlx_optim.AdaDelta`, with ρ = 0.9."""

    DEFAULT_RHO = 0.9
    _ranges: ClassVar = {"rho": ranges.FRACTION, "eps": ranges.POSITIVE}

    def __init__(
        self, learning_rate: Scalar, rho: Scalar = 0.9, eps: Scalar = 1e-6, **common: Unpack[Common]
    ) -> None: ...


class Adam(DropIn, main.Adam):
    """`mlx_optim.Adam`."""

    _ranges: ClassVar = {"betas": ranges.BETA, "eps": ranges.NON_NEGATIVE}

    def __init__(
        self,
        learning_rate: Scalar,
        betas: Sequence[Scalar] = (0.9, 0.999),
        eps: Scalar = 1e-8,
        bias_correction: bool = False,
        **common: Unpack[Common],
    ) -> None: ...


class AdamW(Adam, main.AdamW):
    """`mlx_optim.AdamW`."""

    def __init__(
        self,
        learning_rate: Scalar,
        betas: Sequence[Scalar] = (0.9, 0.999),
        eps: Scalar = 1e-8,
        weight_decay: Scalar = 0.01,
        bias_correction: bool = False,
        **common: Unpack[Common],
    ) -> None: ...


@Adam.register
class Adamax(DropIn, main.Adamax):
    """`mlx_optim.Adamax`."""

    _ranges: ClassVar = Adam._ranges

    def __init__(
        self,
        learning_rate: Scalar,
        betas: Sequence[Scalar] = (0.9, 0.999),
        eps: Scalar = 1e-8,
        **common: Unpack[Common],
    ) -> None: ...


class Lion(DropIn, main.Lion):
    """`mlx_optim.Lion`, with the paper's β₂ = 0.99."""

    DEFAULT_BETAS = (0.9, 0.99)
    _ranges: ClassVar = {"betas": ranges.BETA, "weight_decay": ranges.FLOORED}

    def __init__(
        self,
        learning_rate: Scalar,
        betas: Sequence[Scalar] = (0.9, 0.99),
        weight_decay: Scalar = 0.0,
        **common: Unpack[Common],
    ) -> None: ...


class Adafactor(DropIn, main.Adafactor):
    """`mlx_optim.Adafactor`, factored over the last two axes. `relative_step` overrides `lr`."""

    _ranges: ClassVar = {"clip_threshold": ranges.UNBOUNDED}

    def __init__(
        self,
        learning_rate: Scalar | None = None,
        eps: Sequence[Scalar] = (1e-30, 1e-3),
        clip_threshold: Scalar = 1.0,
        decay_rate: Scalar = -0.8,
        beta_1: Scalar | None = None,
        weight_decay: Scalar = 0.0,
        scale_parameter: bool = True,
        relative_step: bool = True,
        warmup_init: bool = False,
        **common: Unpack[Common],
    ) -> None: ...

    @classmethod
    def validate(cls, options: Mapping[str, Any]) -> None:
        if options["lr"] is None:
            super().validate({**options, "warmup_init": False})
        elif options["relative_step"]:
            warnings.warn("Adafactor ignores lr unless you pass relative_step=False.", stacklevel=2)

    @classmethod
    def _factored_axes(cls, shape: Shape) -> tuple[int, int]:
        return last_axes(shape)


class Muon(DropIn, main.Muon):
    """`mlx_optim.Muon`, with decay in the gradient and a scale from a tensor's last two axes."""

    DEFAULT_DECOUPLED_WEIGHT_DECAY = False
    DEFAULT_SCALE_BY = "last_axes"

    def __init__(
        self,
        learning_rate: Scalar,
        momentum: Scalar = 0.95,
        weight_decay: Scalar = 0.01,
        nesterov: bool = True,
        ns_steps: int = 5,
        **common: Unpack[Common],
    ) -> None: ...

    @classmethod
    def _normalised(cls, u: mx.array, o: Values) -> mx.array:
        """Add 1e-7 to the norm as MLX does, which shortens the step for a tiny gradient."""
        return u / boundary(mx.sqrt(mx.sum(mx.square(u), (-2, -1), keepdims=True)) + 1e-7)


Optimizer.register(DropIn)
Optimizer.register(MultiOptimizer)


def clip_grad_norm(grads: Tree, max_norm: float | mx.array) -> tuple[Tree, mx.array]:
    """The gradients times `min(1, max_norm / (norm + 1e-6))`, and their global norm."""
    leaves = [leaf for _, leaf in flatten(grads)]
    dtypes = {leaf.dtype for leaf in leaves if isinstance(leaf, mx.array)}
    if mx.float64 in dtypes and all(isinstance(leaf, mx.array) for leaf in leaves):
        # Use MLX's function for float64, because ours computes in float32.
        return mlx_optimizers.clip_grad_norm(grads, max_norm)  # type: ignore[no-untyped-call,no-any-return]
    if whole := {dtype for dtype in dtypes if not mx.issubdtype(dtype, mx.inexact)}:
        cast = (x.astype(mx.float32) if getattr(x, "dtype", None) in whole else x for x in leaves)
        grads = replace_leaves(grads, cast)
    return standard.clip_grad_norm(grads, max_norm)
