"""A typed builder for each optimizer.

Written by tools/generate_builders.py; run `make builders` rather than editing it.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, Self, overload

from mlx_optim.core.builder import Builder
from mlx_optim.core.options import Scalar
from mlx_optim.optimizers import (
    PSGLD,
    SGLD,
    AdaDelta,
    Adafactor,
    AdaGrad,
    Adam,
    Adamax,
    AdamP,
    AdamW,
    Lion,
    Muon,
    Novograd,
    RAdam,
    RmsProp,
    Sgd,
)

__all__ = [
    "AdaDeltaBuilder",
    "AdaGradBuilder",
    "AdafactorBuilder",
    "AdamBuilder",
    "AdamPBuilder",
    "AdamWBuilder",
    "AdamaxBuilder",
    "LionBuilder",
    "MuonBuilder",
    "NovogradBuilder",
    "PSGLDBuilder",
    "RAdamBuilder",
    "RmsPropBuilder",
    "SGLDBuilder",
    "SgdBuilder",
]


class AdaDeltaBuilder(Builder[AdaDelta], builds=AdaDelta):
    """Builds `AdaDelta`."""

    def __init__(self, lr: Scalar) -> None:
        super().__init__(lr)

    @classmethod
    def new(cls, lr: Scalar) -> Self:  # type: ignore[override]
        return cls(lr)

    def lr(self, lr: Scalar) -> Self:
        return self._set("lr", lr)

    def rho(self, rho: Scalar) -> Self:
        return self._set("rho", rho)

    def eps(self, eps: Scalar) -> Self:
        return self._set("eps", eps)

    def weight_decay(self, weight_decay: Scalar) -> Self:
        return self._set("weight_decay", weight_decay)


class AdafactorBuilder(Builder[Adafactor], builds=Adafactor):
    """Builds `Adafactor`."""

    def __init__(self, lr: Scalar | None = Adafactor.DEFAULT_LR) -> None:
        super().__init__(lr)

    @classmethod
    def new(cls, lr: Scalar | None = Adafactor.DEFAULT_LR) -> Self:  # type: ignore[override]
        return cls(lr)

    def lr(self, lr: Scalar | None) -> Self:
        return self._set("lr", lr)

    def eps(self, eps: Sequence[Scalar]) -> Self:
        return self._set("eps", eps)

    def clip_threshold(self, clip_threshold: Scalar) -> Self:
        return self._set("clip_threshold", clip_threshold)

    def decay_rate(self, decay_rate: Scalar) -> Self:
        return self._set("decay_rate", decay_rate)

    def beta1(self, beta1: Scalar | None) -> Self:
        return self._set("beta1", beta1)

    def weight_decay(self, weight_decay: Scalar) -> Self:
        return self._set("weight_decay", weight_decay)

    def scale_parameter(self, scale_parameter: bool) -> Self:
        return self._set("scale_parameter", scale_parameter)

    def relative_step(self, relative_step: bool) -> Self:
        return self._set("relative_step", relative_step)

    def warmup_init(self, warmup_init: bool) -> Self:
        return self._set("warmup_init", warmup_init)


class AdaGradBuilder(Builder[AdaGrad], builds=AdaGrad):
    """Builds `AdaGrad`."""

    def __init__(self, lr: Scalar) -> None:
        super().__init__(lr)

    @classmethod
    def new(cls, lr: Scalar) -> Self:  # type: ignore[override]
        return cls(lr)

    def lr(self, lr: Scalar) -> Self:
        return self._set("lr", lr)

    def eps(self, eps: Scalar) -> Self:
        return self._set("eps", eps)

    def weight_decay(self, weight_decay: Scalar) -> Self:
        return self._set("weight_decay", weight_decay)

    def lr_decay(self, lr_decay: Scalar) -> Self:
        return self._set("lr_decay", lr_decay)

    def initial_accumulator_value(self, initial_accumulator_value: Scalar) -> Self:
        return self._set("initial_accumulator_value", initial_accumulator_value)


class AdamBuilder(Builder[Adam], builds=Adam):
    """Builds `Adam`."""

    def __init__(self, lr: Scalar) -> None:
        super().__init__(lr)

    @classmethod
    def new(cls, lr: Scalar) -> Self:  # type: ignore[override]
        return cls(lr)

    def lr(self, lr: Scalar) -> Self:
        return self._set("lr", lr)

    def betas(self, betas: Sequence[Scalar]) -> Self:
        return self._set("betas", betas)

    def eps(self, eps: Scalar) -> Self:
        return self._set("eps", eps)

    def weight_decay(self, weight_decay: Scalar) -> Self:
        return self._set("weight_decay", weight_decay)

    def bias_correction(self, bias_correction: bool) -> Self:
        return self._set("bias_correction", bias_correction)

    def amsgrad(self, amsgrad: bool) -> Self:
        return self._set("amsgrad", amsgrad)

    def cautious(self, cautious: bool) -> Self:
        return self._set("cautious", cautious)


class AdamaxBuilder(Builder[Adamax], builds=Adamax):
    """Builds `Adamax`."""

    def __init__(self, lr: Scalar) -> None:
        super().__init__(lr)

    @classmethod
    def new(cls, lr: Scalar) -> Self:  # type: ignore[override]
        return cls(lr)

    def lr(self, lr: Scalar) -> Self:
        return self._set("lr", lr)

    def betas(self, betas: Sequence[Scalar]) -> Self:
        return self._set("betas", betas)

    def eps(self, eps: Scalar) -> Self:
        return self._set("eps", eps)

    def weight_decay(self, weight_decay: Scalar) -> Self:
        return self._set("weight_decay", weight_decay)

    def bias_correction(self, bias_correction: bool) -> Self:
        return self._set("bias_correction", bias_correction)

    def cautious(self, cautious: bool) -> Self:
        return self._set("cautious", cautious)


class AdamPBuilder(Builder[AdamP], builds=AdamP):
    """Builds `AdamP`."""

    def __init__(self, lr: Scalar = AdamP.DEFAULT_LR) -> None:
        super().__init__(lr)

    @classmethod
    def new(cls, lr: Scalar = AdamP.DEFAULT_LR) -> Self:  # type: ignore[override]
        return cls(lr)

    def lr(self, lr: Scalar) -> Self:
        return self._set("lr", lr)

    def betas(self, betas: Sequence[Scalar]) -> Self:
        return self._set("betas", betas)

    def eps(self, eps: Scalar) -> Self:
        return self._set("eps", eps)

    def weight_decay(self, weight_decay: Scalar) -> Self:
        return self._set("weight_decay", weight_decay)

    def delta(self, delta: Scalar) -> Self:
        return self._set("delta", delta)

    def wd_ratio(self, wd_ratio: Scalar) -> Self:
        return self._set("wd_ratio", wd_ratio)

    def nesterov(self, nesterov: bool) -> Self:
        return self._set("nesterov", nesterov)

    def cautious(self, cautious: bool) -> Self:
        return self._set("cautious", cautious)


class AdamWBuilder(Builder[AdamW], builds=AdamW):
    """Builds `AdamW`."""

    def __init__(self, lr: Scalar) -> None:
        super().__init__(lr)

    @classmethod
    def new(cls, lr: Scalar) -> Self:  # type: ignore[override]
        return cls(lr)

    def lr(self, lr: Scalar) -> Self:
        return self._set("lr", lr)

    def betas(self, betas: Sequence[Scalar]) -> Self:
        return self._set("betas", betas)

    def eps(self, eps: Scalar) -> Self:
        return self._set("eps", eps)

    def weight_decay(self, weight_decay: Scalar) -> Self:
        return self._set("weight_decay", weight_decay)

    def bias_correction(self, bias_correction: bool) -> Self:
        return self._set("bias_correction", bias_correction)

    def amsgrad(self, amsgrad: bool) -> Self:
        return self._set("amsgrad", amsgrad)

    def cautious(self, cautious: bool) -> Self:
        return self._set("cautious", cautious)


class LionBuilder(Builder[Lion], builds=Lion):
    """Builds `Lion`."""

    def __init__(self, lr: Scalar) -> None:
        super().__init__(lr)

    @classmethod
    def new(cls, lr: Scalar) -> Self:  # type: ignore[override]
        return cls(lr)

    def lr(self, lr: Scalar) -> Self:
        return self._set("lr", lr)

    def betas(self, betas: Sequence[Scalar]) -> Self:
        return self._set("betas", betas)

    def weight_decay(self, weight_decay: Scalar) -> Self:
        return self._set("weight_decay", weight_decay)

    def cautious(self, cautious: bool) -> Self:
        return self._set("cautious", cautious)


class MuonBuilder(Builder[Muon], builds=Muon):
    """Builds `Muon`."""

    def __init__(self, lr: Scalar) -> None:
        super().__init__(lr)

    @classmethod
    def new(cls, lr: Scalar) -> Self:  # type: ignore[override]
        return cls(lr)

    def lr(self, lr: Scalar) -> Self:
        return self._set("lr", lr)

    def momentum(self, momentum: Scalar) -> Self:
        return self._set("momentum", momentum)

    def weight_decay(self, weight_decay: Scalar) -> Self:
        return self._set("weight_decay", weight_decay)

    def nesterov(self, nesterov: bool) -> Self:
        return self._set("nesterov", nesterov)

    def ns_steps(self, ns_steps: int) -> Self:
        return self._set("ns_steps", ns_steps)

    def decoupled_weight_decay(self, decoupled_weight_decay: bool) -> Self:
        return self._set("decoupled_weight_decay", decoupled_weight_decay)

    def scale_by(self, scale_by: Literal["matrix", "last_axes"]) -> Self:
        return self._set("scale_by", scale_by)

    def cautious(self, cautious: bool) -> Self:
        return self._set("cautious", cautious)


class NovogradBuilder(Builder[Novograd], builds=Novograd):
    """Builds `Novograd`."""

    def __init__(self, lr: Scalar = Novograd.DEFAULT_LR) -> None:
        super().__init__(lr)

    @classmethod
    def new(cls, lr: Scalar = Novograd.DEFAULT_LR) -> Self:  # type: ignore[override]
        return cls(lr)

    def lr(self, lr: Scalar) -> Self:
        return self._set("lr", lr)

    def betas(self, betas: Sequence[Scalar]) -> Self:
        return self._set("betas", betas)

    def eps(self, eps: Scalar) -> Self:
        return self._set("eps", eps)

    def weight_decay(self, weight_decay: Scalar) -> Self:
        return self._set("weight_decay", weight_decay)

    def grad_averaging(self, grad_averaging: bool) -> Self:
        return self._set("grad_averaging", grad_averaging)

    def amsgrad(self, amsgrad: bool) -> Self:
        return self._set("amsgrad", amsgrad)

    def cautious(self, cautious: bool) -> Self:
        return self._set("cautious", cautious)


class PSGLDBuilder(Builder[PSGLD], builds=PSGLD):
    """Builds `PSGLD`."""

    def __init__(self, lr: Scalar) -> None:
        super().__init__(lr)

    @classmethod
    def new(cls, lr: Scalar) -> Self:  # type: ignore[override]
        return cls(lr)

    def lr(self, lr: Scalar) -> Self:
        return self._set("lr", lr)

    def weight_decay(self, weight_decay: Scalar) -> Self:
        return self._set("weight_decay", weight_decay)

    def alpha(self, alpha: Scalar) -> Self:
        return self._set("alpha", alpha)

    def eps(self, eps: Scalar) -> Self:
        return self._set("eps", eps)


class RAdamBuilder(Builder[RAdam], builds=RAdam):
    """Builds `RAdam`."""

    def __init__(self, lr: Scalar = RAdam.DEFAULT_LR) -> None:
        super().__init__(lr)

    @classmethod
    def new(cls, lr: Scalar = RAdam.DEFAULT_LR) -> Self:  # type: ignore[override]
        return cls(lr)

    def lr(self, lr: Scalar) -> Self:
        return self._set("lr", lr)

    def betas(self, betas: Sequence[Scalar]) -> Self:
        return self._set("betas", betas)

    def eps(self, eps: Scalar) -> Self:
        return self._set("eps", eps)

    def weight_decay(self, weight_decay: Scalar) -> Self:
        return self._set("weight_decay", weight_decay)

    def degenerated_to_sgd(self, degenerated_to_sgd: bool) -> Self:
        return self._set("degenerated_to_sgd", degenerated_to_sgd)

    def cautious(self, cautious: bool) -> Self:
        return self._set("cautious", cautious)


class RmsPropBuilder(Builder[RmsProp], builds=RmsProp):
    """Builds `RmsProp`."""

    def __init__(self, lr: Scalar) -> None:
        super().__init__(lr)

    @classmethod
    def new(cls, lr: Scalar) -> Self:  # type: ignore[override]
        return cls(lr)

    def lr(self, lr: Scalar) -> Self:
        return self._set("lr", lr)

    def alpha(self, alpha: Scalar) -> Self:
        return self._set("alpha", alpha)

    def epsilon(self, epsilon: Scalar) -> Self:
        return self._set("epsilon", epsilon)

    def weight_decay(self, weight_decay: Scalar) -> Self:
        return self._set("weight_decay", weight_decay)

    def momentum(self, momentum: Scalar) -> Self:
        return self._set("momentum", momentum)

    def centered(self, centered: bool) -> Self:
        return self._set("centered", centered)


class SgdBuilder(Builder[Sgd], builds=Sgd):
    """Builds `Sgd`."""

    def __init__(self, lr: Scalar) -> None:
        super().__init__(lr)

    @classmethod
    def new(cls, lr: Scalar) -> Self:  # type: ignore[override]
        return cls(lr)

    def lr(self, lr: Scalar) -> Self:
        return self._set("lr", lr)

    def momentum(self, momentum: Scalar) -> Self:
        return self._set("momentum", momentum)

    def weight_decay(self, weight_decay: Scalar) -> Self:
        return self._set("weight_decay", weight_decay)

    def dampening(self, dampening: Scalar) -> Self:
        return self._set("dampening", dampening)

    def nesterov(self, nesterov: bool) -> Self:
        return self._set("nesterov", nesterov)

    def cautious(self, cautious: bool) -> Self:
        return self._set("cautious", cautious)


class SGLDBuilder(Builder[SGLD], builds=SGLD):
    """Builds `SGLD`."""

    def __init__(self, lr: Scalar) -> None:
        super().__init__(lr)

    @classmethod
    def new(cls, lr: Scalar) -> Self:  # type: ignore[override]
        return cls(lr)

    def lr(self, lr: Scalar) -> Self:
        return self._set("lr", lr)

    def weight_decay(self, weight_decay: Scalar) -> Self:
        return self._set("weight_decay", weight_decay)


if TYPE_CHECKING:

    class BuilderOf:
        """Tells a type checker which builder `X.builder` is."""

        @overload
        def __get__(self, instance: Any, owner: type[AdamW]) -> type[AdamWBuilder]: ...
        @overload
        def __get__(self, instance: Any, owner: type[Adam]) -> type[AdamBuilder]: ...
        @overload
        def __get__(self, instance: Any, owner: type[Adamax]) -> type[AdamaxBuilder]: ...
        @overload
        def __get__(self, instance: Any, owner: type[AdamP]) -> type[AdamPBuilder]: ...
        @overload
        def __get__(self, instance: Any, owner: type[Lion]) -> type[LionBuilder]: ...
        @overload
        def __get__(self, instance: Any, owner: type[Muon]) -> type[MuonBuilder]: ...
        @overload
        def __get__(self, instance: Any, owner: type[Novograd]) -> type[NovogradBuilder]: ...
        @overload
        def __get__(self, instance: Any, owner: type[PSGLD]) -> type[PSGLDBuilder]: ...
        @overload
        def __get__(self, instance: Any, owner: type[RAdam]) -> type[RAdamBuilder]: ...
        @overload
        def __get__(self, instance: Any, owner: type[Sgd]) -> type[SgdBuilder]: ...
        @overload
        def __get__(self, instance: Any, owner: type[AdaDelta]) -> type[AdaDeltaBuilder]: ...
        @overload
        def __get__(self, instance: Any, owner: type[Adafactor]) -> type[AdafactorBuilder]: ...
        @overload
        def __get__(self, instance: Any, owner: type[AdaGrad]) -> type[AdaGradBuilder]: ...
        @overload
        def __get__(self, instance: Any, owner: type[RmsProp]) -> type[RmsPropBuilder]: ...
        @overload
        def __get__(self, instance: Any, owner: type[SGLD]) -> type[SGLDBuilder]: ...
        @overload
        def __get__(self, instance: Any, owner: type) -> Any: ...
        def __get__(self, instance: Any, owner: Any) -> Any: ...
