"""A typed builder for each optimizer.

Written by tools/generate_builders.py; run `make builders` rather than editing it.
"""

# Each default is a bare value, until `Builder` wraps it in a `Field`.
# mypy: disable-error-code="assignment"
# ruff: noqa: F403, F405

from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import TYPE_CHECKING, Literal

from mlx.core import Dtype

from mlx_optim import optimizers
from mlx_optim.core.builder import Builder, Built, Field
from mlx_optim.optimizers import *
from mlx_optim.optimizers.newton_schulz import Coefficients
from mlx_optim.options.checks import Guard
from mlx_optim.options.scalars import Scalar
from mlx_optim.options.settings import Groups
from mlx_optim.transforms.base import Transforms

if not TYPE_CHECKING:  # a type checker cannot read this, and exports every class below
    __all__ = [f"{name}Builder" for name in optimizers.__all__]


class OptimizerBuilder(Builder[Built]):
    _: KW_ONLY
    transforms: Field[Transforms] = ()
    groups: Field[Groups] = ()
    skip_nonfinite: Field[Guard] = False
    precision: Field[Literal["float32", "bfloat16", "int8", "int4"] | None] = None


class DecoupledDecayBuilder(OptimizerBuilder[Built]):
    _: KW_ONLY
    cautious_decay: Field[bool] = False


class MomentumOptimizerBuilder(OptimizerBuilder[Built]):
    _: KW_ONLY
    cautious: Field[bool] = False


class AdamFamilyBuilder(MomentumOptimizerBuilder[Built]):
    lr: Field[Scalar]
    betas: Field[Sequence[Scalar]] = (0.9, 0.999)
    eps: Field[Scalar] = 1e-08
    weight_decay: Field[Scalar] = 0.0


class ScheduleFreeBuilder(DecoupledDecayBuilder[Built]):
    _: KW_ONLY
    warmup_steps: Field[int] = 0
    r: Field[Scalar] = 0.0
    weight_lr_power: Field[Scalar] = 2.0


class AdaDeltaBuilder(OptimizerBuilder[AdaDelta], builds=AdaDelta):
    lr: Field[Scalar]
    rho: Field[Scalar] = 0.99
    eps: Field[Scalar] = 1e-06
    weight_decay: Field[Scalar] = 0.0


class AdafactorBuilder(DecoupledDecayBuilder[Adafactor], builds=Adafactor):
    lr: Field[Scalar | None] = None
    eps: Field[Sequence[Scalar]] = (1e-30, 0.001)
    clip_threshold: Field[Scalar] = 1.0
    decay_rate: Field[Scalar] = -0.8
    beta1: Field[Scalar | None] = None
    weight_decay: Field[Scalar] = 0.0
    scale_parameter: Field[bool] = True
    relative_step: Field[bool] = True
    warmup_init: Field[bool] = False


class AdaGradBuilder(OptimizerBuilder[AdaGrad], builds=AdaGrad):
    lr: Field[Scalar]
    eps: Field[Scalar] = 1e-08
    weight_decay: Field[Scalar] = 0.0
    lr_decay: Field[Scalar] = 0.0
    initial_accumulator_value: Field[Scalar] = 0.0


class AdamBuilder(AdamFamilyBuilder[Adam], builds=Adam):
    bias_correction: Field[bool] = False
    amsgrad: Field[bool] = False


class AdamaxBuilder(AdamFamilyBuilder[Adamax], builds=Adamax):
    bias_correction: Field[bool] = False


class AdamPBuilder(DecoupledDecayBuilder[AdamP], AdamFamilyBuilder[AdamP], builds=AdamP):
    lr: Field[Scalar] = 0.001
    delta: Field[Scalar] = 0.1
    wd_ratio: Field[Scalar] = 0.1
    nesterov: Field[bool] = False


class AdamWBuilder(DecoupledDecayBuilder[AdamW], AdamFamilyBuilder[AdamW], builds=AdamW):
    weight_decay: Field[Scalar] = 0.01
    bias_correction: Field[bool] = False
    amsgrad: Field[bool] = False


class AdEMAMixBuilder(
    DecoupledDecayBuilder[AdEMAMix], MomentumOptimizerBuilder[AdEMAMix], builds=AdEMAMix
):
    lr: Field[Scalar] = 0.001
    betas: Field[Sequence[Scalar]] = (0.9, 0.999, 0.9999)
    alpha: Field[Scalar] = 5.0
    eps: Field[Scalar] = 1e-08
    weight_decay: Field[Scalar] = 0.0
    alpha_warmup: Field[int] = 0
    beta3_warmup: Field[int] = 0


class ASGDBuilder(OptimizerBuilder[ASGD], builds=ASGD):
    lr: Field[Scalar] = 0.01
    lambd: Field[Scalar] = 0.0001
    alpha: Field[Scalar] = 0.75
    t0: Field[Scalar] = 1000000.0
    weight_decay: Field[Scalar] = 0.0


class LAMBBuilder(DecoupledDecayBuilder[LAMB], AdamFamilyBuilder[LAMB], builds=LAMB):
    lr: Field[Scalar] = 0.001
    eps: Field[Scalar] = 1e-06
    weight_decay: Field[Scalar] = 0.01
    bias_correction: Field[bool] = True


class LBFGSBuilder(OptimizerBuilder[LBFGS], builds=LBFGS):
    lr: Field[Scalar] = 1.0
    max_iter: Field[int] = 20
    max_eval: Field[int | None] = None
    tolerance_grad: Field[float] = 1e-07
    tolerance_change: Field[float] = 1e-09
    history_size: Field[int] = 100
    line_search_fn: Field[Literal["strong_wolfe"] | None] = "strong_wolfe"


class LionBuilder(DecoupledDecayBuilder[Lion], MomentumOptimizerBuilder[Lion], builds=Lion):
    lr: Field[Scalar]
    betas: Field[Sequence[Scalar]] = (0.9, 0.999)
    weight_decay: Field[Scalar] = 0.0


class MuonBuilder(DecoupledDecayBuilder[Muon], MomentumOptimizerBuilder[Muon], builds=Muon):
    lr: Field[Scalar]
    momentum: Field[Scalar] = 0.95
    weight_decay: Field[Scalar] = 0.01
    nesterov: Field[bool] = True
    ns_steps: Field[int] = 5
    decoupled_weight_decay: Field[bool] = True
    scale_by: Field[Literal["matrix", "last_axes", "adamw_rms"]] = "matrix"
    _: KW_ONLY
    batch_axes: Field[int] = 0
    ns_coefficients: Field[Coefficients] = (3.4445, -4.775, 2.0315)
    ns_dtype: Field[str | Dtype] = "float32"
    eps: Field[Scalar] = 0.0


class NAdamBuilder(DecoupledDecayBuilder[NAdam], AdamFamilyBuilder[NAdam], builds=NAdam):
    lr: Field[Scalar] = 0.002
    momentum_decay: Field[Scalar] = 0.004
    decoupled_weight_decay: Field[bool] = False


class NorMuonBuilder(
    DecoupledDecayBuilder[NorMuon], MomentumOptimizerBuilder[NorMuon], builds=NorMuon
):
    lr: Field[Scalar]
    momentum: Field[Scalar] = 0.95
    weight_decay: Field[Scalar] = 0.01
    nesterov: Field[bool] = True
    ns_steps: Field[int] = 5
    decoupled_weight_decay: Field[bool] = True
    scale_by: Field[Literal["matrix", "last_axes", "adamw_rms"]] = "matrix"
    _: KW_ONLY
    batch_axes: Field[int] = 0
    ns_coefficients: Field[Coefficients] = (3.4445, -4.775, 2.0315)
    ns_dtype: Field[str | Dtype] = "float32"
    eps: Field[Scalar] = 0.0
    beta2: Field[Scalar] = 0.95


class NovogradBuilder(MomentumOptimizerBuilder[Novograd], builds=Novograd):
    lr: Field[Scalar] = 0.001
    betas: Field[Sequence[Scalar]] = (0.95, 0.0)
    eps: Field[Scalar] = 1e-08
    weight_decay: Field[Scalar] = 0.0
    grad_averaging: Field[bool] = False
    amsgrad: Field[bool] = False


class ProdigyBuilder(DecoupledDecayBuilder[Prodigy], builds=Prodigy):
    lr: Field[Scalar] = 1.0
    betas: Field[Sequence[Scalar]] = (0.9, 0.999)
    beta3: Field[Scalar | None] = None
    eps: Field[Scalar] = 1e-08
    weight_decay: Field[Scalar] = 0.0
    decoupled_weight_decay: Field[bool] = True
    bias_correction: Field[bool] = False
    safeguard_warmup: Field[bool] = False
    d0: Field[Scalar] = 1e-06
    d_coef: Field[Scalar] = 1.0
    growth_rate: Field[Scalar | None] = None


class PSGLDBuilder(OptimizerBuilder[PSGLD], builds=PSGLD):
    lr: Field[Scalar]
    weight_decay: Field[Scalar] = 0.0
    alpha: Field[Scalar] = 0.99
    eps: Field[Scalar] = 1e-05


class RAdamBuilder(DecoupledDecayBuilder[RAdam], AdamFamilyBuilder[RAdam], builds=RAdam):
    lr: Field[Scalar] = 0.001
    degenerated_to_sgd: Field[bool] = True
    _: KW_ONLY
    decoupled_weight_decay: Field[bool] = True


class RmsPropBuilder(OptimizerBuilder[RmsProp], builds=RmsProp):
    lr: Field[Scalar]
    alpha: Field[Scalar] = 0.99
    epsilon: Field[Scalar] = 1e-08
    weight_decay: Field[Scalar] = 0.0
    momentum: Field[Scalar] = 0.0
    centered: Field[bool] = False


class RpropBuilder(OptimizerBuilder[Rprop], builds=Rprop):
    lr: Field[Scalar] = 0.01
    etas: Field[Sequence[Scalar]] = (0.5, 1.2)
    step_sizes: Field[Sequence[Scalar]] = (1e-06, 50.0)


class ScheduleFreeAdamWBuilder(ScheduleFreeBuilder[ScheduleFreeAdamW], builds=ScheduleFreeAdamW):
    lr: Field[Scalar] = 0.0025
    betas: Field[Sequence[Scalar]] = (0.9, 0.999)
    eps: Field[Scalar] = 1e-08
    weight_decay: Field[Scalar] = 0.0


class ScheduleFreeSgdBuilder(ScheduleFreeBuilder[ScheduleFreeSgd], builds=ScheduleFreeSgd):
    lr: Field[Scalar] = 1.0
    momentum: Field[Scalar] = 0.9
    weight_decay: Field[Scalar] = 0.0


class SgdBuilder(MomentumOptimizerBuilder[Sgd], builds=Sgd):
    lr: Field[Scalar]
    momentum: Field[Scalar] = 0.0
    weight_decay: Field[Scalar] = 0.0
    dampening: Field[Scalar] = 0.0
    nesterov: Field[bool] = False


class SGLDBuilder(OptimizerBuilder[SGLD], builds=SGLD):
    lr: Field[Scalar]
    weight_decay: Field[Scalar] = 0.0


class SOAPBuilder(DecoupledDecayBuilder[SOAP], builds=SOAP):
    lr: Field[Scalar] = 0.003
    betas: Field[Sequence[Scalar]] = (0.95, 0.95)
    shampoo_beta: Field[Scalar | None] = None
    eps: Field[Scalar] = 1e-08
    weight_decay: Field[Scalar] = 0.01
    precondition_frequency: Field[int] = 10
    max_precond_dim: Field[int] = 10000
    precondition_1d: Field[bool] = False
    bias_correction: Field[bool] = True


class SparseAdamBuilder(OptimizerBuilder[SparseAdam], builds=SparseAdam):
    lr: Field[Scalar] = 0.001
    betas: Field[Sequence[Scalar]] = (0.9, 0.999)
    eps: Field[Scalar] = 1e-08
