"""A typed builder for each optimizer.

Written by tools/generate_builders.py; run `make builders` rather than editing it.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, Self, overload

from mlx.core import Dtype

from mlx_optim.core.builder import Builder
from mlx_optim.optimizers import (
    ASGD,
    LAMB,
    LBFGS,
    PSGLD,
    SGLD,
    SOAP,
    AdaDelta,
    Adafactor,
    AdaGrad,
    Adam,
    Adamax,
    AdamP,
    AdamW,
    AdEMAMix,
    Lion,
    Muon,
    NAdam,
    NorMuon,
    Novograd,
    Prodigy,
    RAdam,
    RmsProp,
    Rprop,
    ScheduleFreeAdamW,
    ScheduleFreeSgd,
    Sgd,
    SparseAdam,
)
from mlx_optim.options.field import setter
from mlx_optim.options.scalars import Scalar

__all__ = [
    "ASGDBuilder",
    "AdEMAMixBuilder",
    "AdaDeltaBuilder",
    "AdaGradBuilder",
    "AdafactorBuilder",
    "AdamBuilder",
    "AdamPBuilder",
    "AdamWBuilder",
    "AdamaxBuilder",
    "LAMBBuilder",
    "LBFGSBuilder",
    "LionBuilder",
    "MuonBuilder",
    "NAdamBuilder",
    "NorMuonBuilder",
    "NovogradBuilder",
    "PSGLDBuilder",
    "ProdigyBuilder",
    "RAdamBuilder",
    "RmsPropBuilder",
    "RpropBuilder",
    "SGLDBuilder",
    "SOAPBuilder",
    "ScheduleFreeAdamWBuilder",
    "ScheduleFreeSgdBuilder",
    "SgdBuilder",
    "SparseAdamBuilder",
]


class AdaDeltaBuilder(Builder[AdaDelta], builds=AdaDelta):
    """Builds `AdaDelta`, with a setter for each of its options."""

    def __init__(self, lr: Scalar) -> None:
        super().__init__(lr)

    @classmethod
    def new(cls, lr: Scalar) -> Self:
        return cls(lr)

    @setter
    def lr(self, lr: Scalar) -> Self:
        return self._set("lr", lr)

    @setter
    def rho(self, rho: Scalar) -> Self:
        return self._set("rho", rho)

    @setter
    def eps(self, eps: Scalar) -> Self:
        return self._set("eps", eps)

    @setter
    def weight_decay(self, weight_decay: Scalar) -> Self:
        return self._set("weight_decay", weight_decay)


class AdafactorBuilder(Builder[Adafactor], builds=Adafactor):
    """Builds `Adafactor`, with a setter for each of its options."""

    def __init__(self, lr: Scalar | None = Adafactor.DEFAULT_LR) -> None:
        super().__init__(lr)

    @classmethod
    def new(cls, lr: Scalar | None = Adafactor.DEFAULT_LR) -> Self:
        return cls(lr)

    @setter
    def lr(self, lr: Scalar | None) -> Self:
        return self._set("lr", lr)

    @setter
    def eps(self, eps: Sequence[Scalar]) -> Self:
        return self._set("eps", eps)

    @setter
    def clip_threshold(self, clip_threshold: Scalar) -> Self:
        return self._set("clip_threshold", clip_threshold)

    @setter
    def decay_rate(self, decay_rate: Scalar) -> Self:
        return self._set("decay_rate", decay_rate)

    @setter
    def beta1(self, beta1: Scalar | None) -> Self:
        return self._set("beta1", beta1)

    @setter
    def weight_decay(self, weight_decay: Scalar) -> Self:
        return self._set("weight_decay", weight_decay)

    @setter
    def scale_parameter(self, scale_parameter: bool) -> Self:
        return self._set("scale_parameter", scale_parameter)

    @setter
    def relative_step(self, relative_step: bool) -> Self:
        return self._set("relative_step", relative_step)

    @setter
    def warmup_init(self, warmup_init: bool) -> Self:
        return self._set("warmup_init", warmup_init)

    @setter
    def cautious_decay(self, cautious_decay: bool) -> Self:
        return self._set("cautious_decay", cautious_decay)


class AdaGradBuilder(Builder[AdaGrad], builds=AdaGrad):
    """Builds `AdaGrad`, with a setter for each of its options."""

    def __init__(self, lr: Scalar) -> None:
        super().__init__(lr)

    @classmethod
    def new(cls, lr: Scalar) -> Self:
        return cls(lr)

    @setter
    def lr(self, lr: Scalar) -> Self:
        return self._set("lr", lr)

    @setter
    def eps(self, eps: Scalar) -> Self:
        return self._set("eps", eps)

    @setter
    def weight_decay(self, weight_decay: Scalar) -> Self:
        return self._set("weight_decay", weight_decay)

    @setter
    def lr_decay(self, lr_decay: Scalar) -> Self:
        return self._set("lr_decay", lr_decay)

    @setter
    def initial_accumulator_value(self, initial_accumulator_value: Scalar) -> Self:
        return self._set("initial_accumulator_value", initial_accumulator_value)


class AdamBuilder(Builder[Adam], builds=Adam):
    """Builds `Adam`, with a setter for each of its options."""

    def __init__(self, lr: Scalar) -> None:
        super().__init__(lr)

    @classmethod
    def new(cls, lr: Scalar) -> Self:
        return cls(lr)

    @setter
    def lr(self, lr: Scalar) -> Self:
        return self._set("lr", lr)

    @setter
    def betas(self, betas: Sequence[Scalar]) -> Self:
        return self._set("betas", betas)

    @setter
    def eps(self, eps: Scalar) -> Self:
        return self._set("eps", eps)

    @setter
    def weight_decay(self, weight_decay: Scalar) -> Self:
        return self._set("weight_decay", weight_decay)

    @setter
    def bias_correction(self, bias_correction: bool) -> Self:
        return self._set("bias_correction", bias_correction)

    @setter
    def amsgrad(self, amsgrad: bool) -> Self:
        return self._set("amsgrad", amsgrad)

    @setter
    def cautious(self, cautious: bool) -> Self:
        return self._set("cautious", cautious)


class AdamaxBuilder(Builder[Adamax], builds=Adamax):
    """Builds `Adamax`, with a setter for each of its options."""

    def __init__(self, lr: Scalar) -> None:
        super().__init__(lr)

    @classmethod
    def new(cls, lr: Scalar) -> Self:
        return cls(lr)

    @setter
    def lr(self, lr: Scalar) -> Self:
        return self._set("lr", lr)

    @setter
    def betas(self, betas: Sequence[Scalar]) -> Self:
        return self._set("betas", betas)

    @setter
    def eps(self, eps: Scalar) -> Self:
        return self._set("eps", eps)

    @setter
    def weight_decay(self, weight_decay: Scalar) -> Self:
        return self._set("weight_decay", weight_decay)

    @setter
    def bias_correction(self, bias_correction: bool) -> Self:
        return self._set("bias_correction", bias_correction)

    @setter
    def cautious(self, cautious: bool) -> Self:
        return self._set("cautious", cautious)


class AdamPBuilder(Builder[AdamP], builds=AdamP):
    """Builds `AdamP`, with a setter for each of its options."""

    def __init__(self, lr: Scalar = AdamP.DEFAULT_LR) -> None:
        super().__init__(lr)

    @classmethod
    def new(cls, lr: Scalar = AdamP.DEFAULT_LR) -> Self:
        return cls(lr)

    @setter
    def lr(self, lr: Scalar) -> Self:
        return self._set("lr", lr)

    @setter
    def betas(self, betas: Sequence[Scalar]) -> Self:
        return self._set("betas", betas)

    @setter
    def eps(self, eps: Scalar) -> Self:
        return self._set("eps", eps)

    @setter
    def weight_decay(self, weight_decay: Scalar) -> Self:
        return self._set("weight_decay", weight_decay)

    @setter
    def delta(self, delta: Scalar) -> Self:
        return self._set("delta", delta)

    @setter
    def wd_ratio(self, wd_ratio: Scalar) -> Self:
        return self._set("wd_ratio", wd_ratio)

    @setter
    def nesterov(self, nesterov: bool) -> Self:
        return self._set("nesterov", nesterov)

    @setter
    def cautious(self, cautious: bool) -> Self:
        return self._set("cautious", cautious)

    @setter
    def cautious_decay(self, cautious_decay: bool) -> Self:
        return self._set("cautious_decay", cautious_decay)


class AdamWBuilder(Builder[AdamW], builds=AdamW):
    """Builds `AdamW`, with a setter for each of its options."""

    def __init__(self, lr: Scalar) -> None:
        super().__init__(lr)

    @classmethod
    def new(cls, lr: Scalar) -> Self:
        return cls(lr)

    @setter
    def lr(self, lr: Scalar) -> Self:
        return self._set("lr", lr)

    @setter
    def betas(self, betas: Sequence[Scalar]) -> Self:
        return self._set("betas", betas)

    @setter
    def eps(self, eps: Scalar) -> Self:
        return self._set("eps", eps)

    @setter
    def weight_decay(self, weight_decay: Scalar) -> Self:
        return self._set("weight_decay", weight_decay)

    @setter
    def bias_correction(self, bias_correction: bool) -> Self:
        return self._set("bias_correction", bias_correction)

    @setter
    def amsgrad(self, amsgrad: bool) -> Self:
        return self._set("amsgrad", amsgrad)

    @setter
    def cautious(self, cautious: bool) -> Self:
        return self._set("cautious", cautious)

    @setter
    def cautious_decay(self, cautious_decay: bool) -> Self:
        return self._set("cautious_decay", cautious_decay)


class AdEMAMixBuilder(Builder[AdEMAMix], builds=AdEMAMix):
    """Builds `AdEMAMix`, with a setter for each of its options."""

    def __init__(self, lr: Scalar = AdEMAMix.DEFAULT_LR) -> None:
        super().__init__(lr)

    @classmethod
    def new(cls, lr: Scalar = AdEMAMix.DEFAULT_LR) -> Self:
        return cls(lr)

    @setter
    def lr(self, lr: Scalar) -> Self:
        return self._set("lr", lr)

    @setter
    def betas(self, betas: Sequence[Scalar]) -> Self:
        return self._set("betas", betas)

    @setter
    def alpha(self, alpha: Scalar) -> Self:
        return self._set("alpha", alpha)

    @setter
    def eps(self, eps: Scalar) -> Self:
        return self._set("eps", eps)

    @setter
    def weight_decay(self, weight_decay: Scalar) -> Self:
        return self._set("weight_decay", weight_decay)

    @setter
    def alpha_warmup(self, alpha_warmup: int) -> Self:
        return self._set("alpha_warmup", alpha_warmup)

    @setter
    def beta3_warmup(self, beta3_warmup: int) -> Self:
        return self._set("beta3_warmup", beta3_warmup)

    @setter
    def cautious(self, cautious: bool) -> Self:
        return self._set("cautious", cautious)

    @setter
    def cautious_decay(self, cautious_decay: bool) -> Self:
        return self._set("cautious_decay", cautious_decay)


class ASGDBuilder(Builder[ASGD], builds=ASGD):
    """Builds `ASGD`, with a setter for each of its options."""

    def __init__(self, lr: Scalar = ASGD.DEFAULT_LR) -> None:
        super().__init__(lr)

    @classmethod
    def new(cls, lr: Scalar = ASGD.DEFAULT_LR) -> Self:
        return cls(lr)

    @setter
    def lr(self, lr: Scalar) -> Self:
        return self._set("lr", lr)

    @setter
    def lambd(self, lambd: Scalar) -> Self:
        return self._set("lambd", lambd)

    @setter
    def alpha(self, alpha: Scalar) -> Self:
        return self._set("alpha", alpha)

    @setter
    def t0(self, t0: Scalar) -> Self:
        return self._set("t0", t0)

    @setter
    def weight_decay(self, weight_decay: Scalar) -> Self:
        return self._set("weight_decay", weight_decay)


class LAMBBuilder(Builder[LAMB], builds=LAMB):
    """Builds `LAMB`, with a setter for each of its options."""

    def __init__(self, lr: Scalar = LAMB.DEFAULT_LR) -> None:
        super().__init__(lr)

    @classmethod
    def new(cls, lr: Scalar = LAMB.DEFAULT_LR) -> Self:
        return cls(lr)

    @setter
    def lr(self, lr: Scalar) -> Self:
        return self._set("lr", lr)

    @setter
    def betas(self, betas: Sequence[Scalar]) -> Self:
        return self._set("betas", betas)

    @setter
    def eps(self, eps: Scalar) -> Self:
        return self._set("eps", eps)

    @setter
    def weight_decay(self, weight_decay: Scalar) -> Self:
        return self._set("weight_decay", weight_decay)

    @setter
    def bias_correction(self, bias_correction: bool) -> Self:
        return self._set("bias_correction", bias_correction)

    @setter
    def cautious(self, cautious: bool) -> Self:
        return self._set("cautious", cautious)

    @setter
    def cautious_decay(self, cautious_decay: bool) -> Self:
        return self._set("cautious_decay", cautious_decay)


class LBFGSBuilder(Builder[LBFGS], builds=LBFGS):
    """Builds `LBFGS`, with a setter for each of its options."""

    def __init__(self, lr: Scalar = LBFGS.DEFAULT_LR) -> None:
        super().__init__(lr)

    @classmethod
    def new(cls, lr: Scalar = LBFGS.DEFAULT_LR) -> Self:
        return cls(lr)

    @setter
    def lr(self, lr: Scalar) -> Self:
        return self._set("lr", lr)

    @setter
    def max_iter(self, max_iter: int) -> Self:
        return self._set("max_iter", max_iter)

    @setter
    def max_eval(self, max_eval: int | None) -> Self:
        return self._set("max_eval", max_eval)

    @setter
    def tolerance_grad(self, tolerance_grad: float) -> Self:
        return self._set("tolerance_grad", tolerance_grad)

    @setter
    def tolerance_change(self, tolerance_change: float) -> Self:
        return self._set("tolerance_change", tolerance_change)

    @setter
    def history_size(self, history_size: int) -> Self:
        return self._set("history_size", history_size)

    @setter
    def line_search_fn(self, line_search_fn: Literal["strong_wolfe"] | None) -> Self:
        return self._set("line_search_fn", line_search_fn)


class LionBuilder(Builder[Lion], builds=Lion):
    """Builds `Lion`, with a setter for each of its options."""

    def __init__(self, lr: Scalar) -> None:
        super().__init__(lr)

    @classmethod
    def new(cls, lr: Scalar) -> Self:
        return cls(lr)

    @setter
    def lr(self, lr: Scalar) -> Self:
        return self._set("lr", lr)

    @setter
    def betas(self, betas: Sequence[Scalar]) -> Self:
        return self._set("betas", betas)

    @setter
    def weight_decay(self, weight_decay: Scalar) -> Self:
        return self._set("weight_decay", weight_decay)

    @setter
    def cautious(self, cautious: bool) -> Self:
        return self._set("cautious", cautious)

    @setter
    def cautious_decay(self, cautious_decay: bool) -> Self:
        return self._set("cautious_decay", cautious_decay)


class MuonBuilder(Builder[Muon], builds=Muon):
    """Builds `Muon`, with a setter for each of its options."""

    def __init__(self, lr: Scalar) -> None:
        super().__init__(lr)

    @classmethod
    def new(cls, lr: Scalar) -> Self:
        return cls(lr)

    @setter
    def lr(self, lr: Scalar) -> Self:
        return self._set("lr", lr)

    @setter
    def momentum(self, momentum: Scalar) -> Self:
        return self._set("momentum", momentum)

    @setter
    def weight_decay(self, weight_decay: Scalar) -> Self:
        return self._set("weight_decay", weight_decay)

    @setter
    def nesterov(self, nesterov: bool) -> Self:
        return self._set("nesterov", nesterov)

    @setter
    def ns_steps(self, ns_steps: int) -> Self:
        return self._set("ns_steps", ns_steps)

    @setter
    def decoupled_weight_decay(self, decoupled_weight_decay: bool) -> Self:
        return self._set("decoupled_weight_decay", decoupled_weight_decay)

    @setter
    def scale_by(self, scale_by: Literal["matrix", "last_axes", "adamw_rms"]) -> Self:
        return self._set("scale_by", scale_by)

    @setter
    def cautious(self, cautious: bool) -> Self:
        return self._set("cautious", cautious)

    @setter
    def cautious_decay(self, cautious_decay: bool) -> Self:
        return self._set("cautious_decay", cautious_decay)

    @setter
    def batch_axes(self, batch_axes: int) -> Self:
        return self._set("batch_axes", batch_axes)

    @setter
    def ns_coefficients(
        self,
        ns_coefficients: Sequence[float] | Sequence[Sequence[float]] | Literal["polar_express"],
    ) -> Self:
        return self._set("ns_coefficients", ns_coefficients)

    @setter
    def ns_dtype(self, ns_dtype: str | Dtype) -> Self:
        return self._set("ns_dtype", ns_dtype)

    @setter
    def eps(self, eps: Scalar) -> Self:
        return self._set("eps", eps)


class NAdamBuilder(Builder[NAdam], builds=NAdam):
    """Builds `NAdam`, with a setter for each of its options."""

    def __init__(self, lr: Scalar = NAdam.DEFAULT_LR) -> None:
        super().__init__(lr)

    @classmethod
    def new(cls, lr: Scalar = NAdam.DEFAULT_LR) -> Self:
        return cls(lr)

    @setter
    def lr(self, lr: Scalar) -> Self:
        return self._set("lr", lr)

    @setter
    def betas(self, betas: Sequence[Scalar]) -> Self:
        return self._set("betas", betas)

    @setter
    def eps(self, eps: Scalar) -> Self:
        return self._set("eps", eps)

    @setter
    def weight_decay(self, weight_decay: Scalar) -> Self:
        return self._set("weight_decay", weight_decay)

    @setter
    def momentum_decay(self, momentum_decay: Scalar) -> Self:
        return self._set("momentum_decay", momentum_decay)

    @setter
    def decoupled_weight_decay(self, decoupled_weight_decay: bool) -> Self:
        return self._set("decoupled_weight_decay", decoupled_weight_decay)

    @setter
    def cautious(self, cautious: bool) -> Self:
        return self._set("cautious", cautious)

    @setter
    def cautious_decay(self, cautious_decay: bool) -> Self:
        return self._set("cautious_decay", cautious_decay)


class NorMuonBuilder(Builder[NorMuon], builds=NorMuon):
    """Builds `NorMuon`, with a setter for each of its options."""

    def __init__(self, lr: Scalar) -> None:
        super().__init__(lr)

    @classmethod
    def new(cls, lr: Scalar) -> Self:
        return cls(lr)

    @setter
    def lr(self, lr: Scalar) -> Self:
        return self._set("lr", lr)

    @setter
    def momentum(self, momentum: Scalar) -> Self:
        return self._set("momentum", momentum)

    @setter
    def weight_decay(self, weight_decay: Scalar) -> Self:
        return self._set("weight_decay", weight_decay)

    @setter
    def nesterov(self, nesterov: bool) -> Self:
        return self._set("nesterov", nesterov)

    @setter
    def ns_steps(self, ns_steps: int) -> Self:
        return self._set("ns_steps", ns_steps)

    @setter
    def decoupled_weight_decay(self, decoupled_weight_decay: bool) -> Self:
        return self._set("decoupled_weight_decay", decoupled_weight_decay)

    @setter
    def scale_by(self, scale_by: Literal["matrix", "last_axes", "adamw_rms"]) -> Self:
        return self._set("scale_by", scale_by)

    @setter
    def cautious(self, cautious: bool) -> Self:
        return self._set("cautious", cautious)

    @setter
    def cautious_decay(self, cautious_decay: bool) -> Self:
        return self._set("cautious_decay", cautious_decay)

    @setter
    def batch_axes(self, batch_axes: int) -> Self:
        return self._set("batch_axes", batch_axes)

    @setter
    def ns_coefficients(
        self,
        ns_coefficients: Sequence[float] | Sequence[Sequence[float]] | Literal["polar_express"],
    ) -> Self:
        return self._set("ns_coefficients", ns_coefficients)

    @setter
    def ns_dtype(self, ns_dtype: str | Dtype) -> Self:
        return self._set("ns_dtype", ns_dtype)

    @setter
    def eps(self, eps: Scalar) -> Self:
        return self._set("eps", eps)

    @setter
    def beta2(self, beta2: Scalar) -> Self:
        return self._set("beta2", beta2)


class NovogradBuilder(Builder[Novograd], builds=Novograd):
    """Builds `Novograd`, with a setter for each of its options."""

    def __init__(self, lr: Scalar = Novograd.DEFAULT_LR) -> None:
        super().__init__(lr)

    @classmethod
    def new(cls, lr: Scalar = Novograd.DEFAULT_LR) -> Self:
        return cls(lr)

    @setter
    def lr(self, lr: Scalar) -> Self:
        return self._set("lr", lr)

    @setter
    def betas(self, betas: Sequence[Scalar]) -> Self:
        return self._set("betas", betas)

    @setter
    def eps(self, eps: Scalar) -> Self:
        return self._set("eps", eps)

    @setter
    def weight_decay(self, weight_decay: Scalar) -> Self:
        return self._set("weight_decay", weight_decay)

    @setter
    def grad_averaging(self, grad_averaging: bool) -> Self:
        return self._set("grad_averaging", grad_averaging)

    @setter
    def amsgrad(self, amsgrad: bool) -> Self:
        return self._set("amsgrad", amsgrad)

    @setter
    def cautious(self, cautious: bool) -> Self:
        return self._set("cautious", cautious)


class ProdigyBuilder(Builder[Prodigy], builds=Prodigy):
    """Builds `Prodigy`, with a setter for each of its options."""

    def __init__(self, lr: Scalar = Prodigy.DEFAULT_LR) -> None:
        super().__init__(lr)

    @classmethod
    def new(cls, lr: Scalar = Prodigy.DEFAULT_LR) -> Self:
        return cls(lr)

    @setter
    def lr(self, lr: Scalar) -> Self:
        return self._set("lr", lr)

    @setter
    def betas(self, betas: Sequence[Scalar]) -> Self:
        return self._set("betas", betas)

    @setter
    def beta3(self, beta3: Scalar | None) -> Self:
        return self._set("beta3", beta3)

    @setter
    def eps(self, eps: Scalar) -> Self:
        return self._set("eps", eps)

    @setter
    def weight_decay(self, weight_decay: Scalar) -> Self:
        return self._set("weight_decay", weight_decay)

    @setter
    def decoupled_weight_decay(self, decoupled_weight_decay: bool) -> Self:
        return self._set("decoupled_weight_decay", decoupled_weight_decay)

    @setter
    def bias_correction(self, bias_correction: bool) -> Self:
        return self._set("bias_correction", bias_correction)

    @setter
    def safeguard_warmup(self, safeguard_warmup: bool) -> Self:
        return self._set("safeguard_warmup", safeguard_warmup)

    @setter
    def d0(self, d0: Scalar) -> Self:
        return self._set("d0", d0)

    @setter
    def d_coef(self, d_coef: Scalar) -> Self:
        return self._set("d_coef", d_coef)

    @setter
    def growth_rate(self, growth_rate: Scalar | None) -> Self:
        return self._set("growth_rate", growth_rate)

    @setter
    def cautious_decay(self, cautious_decay: bool) -> Self:
        return self._set("cautious_decay", cautious_decay)


class PSGLDBuilder(Builder[PSGLD], builds=PSGLD):
    """Builds `PSGLD`, with a setter for each of its options."""

    def __init__(self, lr: Scalar) -> None:
        super().__init__(lr)

    @classmethod
    def new(cls, lr: Scalar) -> Self:
        return cls(lr)

    @setter
    def lr(self, lr: Scalar) -> Self:
        return self._set("lr", lr)

    @setter
    def weight_decay(self, weight_decay: Scalar) -> Self:
        return self._set("weight_decay", weight_decay)

    @setter
    def alpha(self, alpha: Scalar) -> Self:
        return self._set("alpha", alpha)

    @setter
    def eps(self, eps: Scalar) -> Self:
        return self._set("eps", eps)


class RAdamBuilder(Builder[RAdam], builds=RAdam):
    """Builds `RAdam`, with a setter for each of its options."""

    def __init__(self, lr: Scalar = RAdam.DEFAULT_LR) -> None:
        super().__init__(lr)

    @classmethod
    def new(cls, lr: Scalar = RAdam.DEFAULT_LR) -> Self:
        return cls(lr)

    @setter
    def lr(self, lr: Scalar) -> Self:
        return self._set("lr", lr)

    @setter
    def betas(self, betas: Sequence[Scalar]) -> Self:
        return self._set("betas", betas)

    @setter
    def eps(self, eps: Scalar) -> Self:
        return self._set("eps", eps)

    @setter
    def weight_decay(self, weight_decay: Scalar) -> Self:
        return self._set("weight_decay", weight_decay)

    @setter
    def degenerated_to_sgd(self, degenerated_to_sgd: bool) -> Self:
        return self._set("degenerated_to_sgd", degenerated_to_sgd)

    @setter
    def cautious(self, cautious: bool) -> Self:
        return self._set("cautious", cautious)

    @setter
    def cautious_decay(self, cautious_decay: bool) -> Self:
        return self._set("cautious_decay", cautious_decay)


class RmsPropBuilder(Builder[RmsProp], builds=RmsProp):
    """Builds `RmsProp`, with a setter for each of its options."""

    def __init__(self, lr: Scalar) -> None:
        super().__init__(lr)

    @classmethod
    def new(cls, lr: Scalar) -> Self:
        return cls(lr)

    @setter
    def lr(self, lr: Scalar) -> Self:
        return self._set("lr", lr)

    @setter
    def alpha(self, alpha: Scalar) -> Self:
        return self._set("alpha", alpha)

    @setter
    def epsilon(self, epsilon: Scalar) -> Self:
        return self._set("epsilon", epsilon)

    @setter
    def weight_decay(self, weight_decay: Scalar) -> Self:
        return self._set("weight_decay", weight_decay)

    @setter
    def momentum(self, momentum: Scalar) -> Self:
        return self._set("momentum", momentum)

    @setter
    def centered(self, centered: bool) -> Self:
        return self._set("centered", centered)


class RpropBuilder(Builder[Rprop], builds=Rprop):
    """Builds `Rprop`, with a setter for each of its options."""

    def __init__(self, lr: Scalar = Rprop.DEFAULT_LR) -> None:
        super().__init__(lr)

    @classmethod
    def new(cls, lr: Scalar = Rprop.DEFAULT_LR) -> Self:
        return cls(lr)

    @setter
    def lr(self, lr: Scalar) -> Self:
        return self._set("lr", lr)

    @setter
    def etas(self, etas: Sequence[Scalar]) -> Self:
        return self._set("etas", etas)

    @setter
    def step_sizes(self, step_sizes: Sequence[Scalar]) -> Self:
        return self._set("step_sizes", step_sizes)


class ScheduleFreeAdamWBuilder(Builder[ScheduleFreeAdamW], builds=ScheduleFreeAdamW):
    """Builds `ScheduleFreeAdamW`, with a setter for each of its options."""

    def __init__(self, lr: Scalar = ScheduleFreeAdamW.DEFAULT_LR) -> None:
        super().__init__(lr)

    @classmethod
    def new(cls, lr: Scalar = ScheduleFreeAdamW.DEFAULT_LR) -> Self:
        return cls(lr)

    @setter
    def lr(self, lr: Scalar) -> Self:
        return self._set("lr", lr)

    @setter
    def betas(self, betas: Sequence[Scalar]) -> Self:
        return self._set("betas", betas)

    @setter
    def eps(self, eps: Scalar) -> Self:
        return self._set("eps", eps)

    @setter
    def weight_decay(self, weight_decay: Scalar) -> Self:
        return self._set("weight_decay", weight_decay)

    @setter
    def cautious_decay(self, cautious_decay: bool) -> Self:
        return self._set("cautious_decay", cautious_decay)

    @setter
    def warmup_steps(self, warmup_steps: int) -> Self:
        return self._set("warmup_steps", warmup_steps)

    @setter
    def r(self, r: Scalar) -> Self:
        return self._set("r", r)

    @setter
    def weight_lr_power(self, weight_lr_power: Scalar) -> Self:
        return self._set("weight_lr_power", weight_lr_power)


class ScheduleFreeSgdBuilder(Builder[ScheduleFreeSgd], builds=ScheduleFreeSgd):
    """Builds `ScheduleFreeSgd`, with a setter for each of its options."""

    def __init__(self, lr: Scalar = ScheduleFreeSgd.DEFAULT_LR) -> None:
        super().__init__(lr)

    @classmethod
    def new(cls, lr: Scalar = ScheduleFreeSgd.DEFAULT_LR) -> Self:
        return cls(lr)

    @setter
    def lr(self, lr: Scalar) -> Self:
        return self._set("lr", lr)

    @setter
    def momentum(self, momentum: Scalar) -> Self:
        return self._set("momentum", momentum)

    @setter
    def weight_decay(self, weight_decay: Scalar) -> Self:
        return self._set("weight_decay", weight_decay)

    @setter
    def cautious_decay(self, cautious_decay: bool) -> Self:
        return self._set("cautious_decay", cautious_decay)

    @setter
    def warmup_steps(self, warmup_steps: int) -> Self:
        return self._set("warmup_steps", warmup_steps)

    @setter
    def r(self, r: Scalar) -> Self:
        return self._set("r", r)

    @setter
    def weight_lr_power(self, weight_lr_power: Scalar) -> Self:
        return self._set("weight_lr_power", weight_lr_power)


class SgdBuilder(Builder[Sgd], builds=Sgd):
    """Builds `Sgd`, with a setter for each of its options."""

    def __init__(self, lr: Scalar) -> None:
        super().__init__(lr)

    @classmethod
    def new(cls, lr: Scalar) -> Self:
        return cls(lr)

    @setter
    def lr(self, lr: Scalar) -> Self:
        return self._set("lr", lr)

    @setter
    def momentum(self, momentum: Scalar) -> Self:
        return self._set("momentum", momentum)

    @setter
    def weight_decay(self, weight_decay: Scalar) -> Self:
        return self._set("weight_decay", weight_decay)

    @setter
    def dampening(self, dampening: Scalar) -> Self:
        return self._set("dampening", dampening)

    @setter
    def nesterov(self, nesterov: bool) -> Self:
        return self._set("nesterov", nesterov)

    @setter
    def cautious(self, cautious: bool) -> Self:
        return self._set("cautious", cautious)


class SGLDBuilder(Builder[SGLD], builds=SGLD):
    """Builds `SGLD`, with a setter for each of its options."""

    def __init__(self, lr: Scalar) -> None:
        super().__init__(lr)

    @classmethod
    def new(cls, lr: Scalar) -> Self:
        return cls(lr)

    @setter
    def lr(self, lr: Scalar) -> Self:
        return self._set("lr", lr)

    @setter
    def weight_decay(self, weight_decay: Scalar) -> Self:
        return self._set("weight_decay", weight_decay)


class SOAPBuilder(Builder[SOAP], builds=SOAP):
    """Builds `SOAP`, with a setter for each of its options."""

    def __init__(self, lr: Scalar = SOAP.DEFAULT_LR) -> None:
        super().__init__(lr)

    @classmethod
    def new(cls, lr: Scalar = SOAP.DEFAULT_LR) -> Self:
        return cls(lr)

    @setter
    def lr(self, lr: Scalar) -> Self:
        return self._set("lr", lr)

    @setter
    def betas(self, betas: Sequence[Scalar]) -> Self:
        return self._set("betas", betas)

    @setter
    def shampoo_beta(self, shampoo_beta: Scalar | None) -> Self:
        return self._set("shampoo_beta", shampoo_beta)

    @setter
    def eps(self, eps: Scalar) -> Self:
        return self._set("eps", eps)

    @setter
    def weight_decay(self, weight_decay: Scalar) -> Self:
        return self._set("weight_decay", weight_decay)

    @setter
    def precondition_frequency(self, precondition_frequency: int) -> Self:
        return self._set("precondition_frequency", precondition_frequency)

    @setter
    def max_precond_dim(self, max_precond_dim: int) -> Self:
        return self._set("max_precond_dim", max_precond_dim)

    @setter
    def precondition_1d(self, precondition_1d: bool) -> Self:
        return self._set("precondition_1d", precondition_1d)

    @setter
    def bias_correction(self, bias_correction: bool) -> Self:
        return self._set("bias_correction", bias_correction)

    @setter
    def cautious_decay(self, cautious_decay: bool) -> Self:
        return self._set("cautious_decay", cautious_decay)


class SparseAdamBuilder(Builder[SparseAdam], builds=SparseAdam):
    """Builds `SparseAdam`, with a setter for each of its options."""

    def __init__(self, lr: Scalar = SparseAdam.DEFAULT_LR) -> None:
        super().__init__(lr)

    @classmethod
    def new(cls, lr: Scalar = SparseAdam.DEFAULT_LR) -> Self:
        return cls(lr)

    @setter
    def lr(self, lr: Scalar) -> Self:
        return self._set("lr", lr)

    @setter
    def betas(self, betas: Sequence[Scalar]) -> Self:
        return self._set("betas", betas)

    @setter
    def eps(self, eps: Scalar) -> Self:
        return self._set("eps", eps)


if TYPE_CHECKING:

    class BuilderOf:
        """Tells a type checker which builder `X.builder` is."""

        @overload
        def __get__(
            self, instance: Any, owner: type[ScheduleFreeAdamW]
        ) -> type[ScheduleFreeAdamWBuilder]: ...
        @overload
        def __get__(
            self, instance: Any, owner: type[ScheduleFreeSgd]
        ) -> type[ScheduleFreeSgdBuilder]: ...
        @overload
        def __get__(self, instance: Any, owner: type[AdamW]) -> type[AdamWBuilder]: ...
        @overload
        def __get__(self, instance: Any, owner: type[NorMuon]) -> type[NorMuonBuilder]: ...
        @overload
        def __get__(self, instance: Any, owner: type[AdamP]) -> type[AdamPBuilder]: ...
        @overload
        def __get__(self, instance: Any, owner: type[AdEMAMix]) -> type[AdEMAMixBuilder]: ...
        @overload
        def __get__(self, instance: Any, owner: type[ASGD]) -> type[ASGDBuilder]: ...
        @overload
        def __get__(self, instance: Any, owner: type[LAMB]) -> type[LAMBBuilder]: ...
        @overload
        def __get__(self, instance: Any, owner: type[Lion]) -> type[LionBuilder]: ...
        @overload
        def __get__(self, instance: Any, owner: type[Muon]) -> type[MuonBuilder]: ...
        @overload
        def __get__(self, instance: Any, owner: type[NAdam]) -> type[NAdamBuilder]: ...
        @overload
        def __get__(self, instance: Any, owner: type[RAdam]) -> type[RAdamBuilder]: ...
        @overload
        def __get__(self, instance: Any, owner: type[Adafactor]) -> type[AdafactorBuilder]: ...
        @overload
        def __get__(self, instance: Any, owner: type[Adam]) -> type[AdamBuilder]: ...
        @overload
        def __get__(self, instance: Any, owner: type[Adamax]) -> type[AdamaxBuilder]: ...
        @overload
        def __get__(self, instance: Any, owner: type[Novograd]) -> type[NovogradBuilder]: ...
        @overload
        def __get__(self, instance: Any, owner: type[Prodigy]) -> type[ProdigyBuilder]: ...
        @overload
        def __get__(self, instance: Any, owner: type[PSGLD]) -> type[PSGLDBuilder]: ...
        @overload
        def __get__(self, instance: Any, owner: type[Sgd]) -> type[SgdBuilder]: ...
        @overload
        def __get__(self, instance: Any, owner: type[SOAP]) -> type[SOAPBuilder]: ...
        @overload
        def __get__(self, instance: Any, owner: type[AdaDelta]) -> type[AdaDeltaBuilder]: ...
        @overload
        def __get__(self, instance: Any, owner: type[AdaGrad]) -> type[AdaGradBuilder]: ...
        @overload
        def __get__(self, instance: Any, owner: type[LBFGS]) -> type[LBFGSBuilder]: ...
        @overload
        def __get__(self, instance: Any, owner: type[RmsProp]) -> type[RmsPropBuilder]: ...
        @overload
        def __get__(self, instance: Any, owner: type[Rprop]) -> type[RpropBuilder]: ...
        @overload
        def __get__(self, instance: Any, owner: type[SGLD]) -> type[SGLDBuilder]: ...
        @overload
        def __get__(self, instance: Any, owner: type[SparseAdam]) -> type[SparseAdamBuilder]: ...
        @overload
        def __get__(self, instance: Any, owner: type) -> Any: ...
        def __get__(self, instance: Any, owner: Any) -> Any: ...
