"""What happens to gradients before a rule sees them: transforms, and the non-finite guard."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import mlx.core as mx

from mlx_optim.engine.request import Request
from mlx_optim.kernels import global_norm
from mlx_optim.options import checks
from mlx_optim.options.settings import Settings
from mlx_optim.quirks.fusion import both, boundary, choose
from mlx_optim.quirks.tracing import Trace
from mlx_optim.state.counters import signed
from mlx_optim.transforms.base import Context, check_transforms, run, steps_of
from mlx_optim.transforms.clipping import clip_by_global_norm, clip_factor
from mlx_optim.transforms.noise import gradient_noise, new_key
from mlx_optim.tree.paths import pick

LARGEST_SAFE_NORM = 1e18
"""Squares overflow float32 from 1.8e19, and a second moment never recovers from that."""


@dataclass
class Preprocessed:
    gradients: list[mx.array]
    applied: mx.array | None
    factor: mx.array | None = None
    """The clipping that is still to be applied to every gradient."""
    metrics: dict[str, mx.array] = field(default_factory=dict)

    def clipped(self) -> list[mx.array]:
        factor = self.factor
        return self.gradients if factor is None else [g * factor for g in self.gradients]


class Preprocessor:
    def __init__(self, transforms: Any, skip_nonfinite: Any) -> None:
        self.transforms = check_transforms("transforms", transforms)
        self.guard = checks.flag("skip_nonfinite", skip_nonfinite)
        self.steps = steps_of(self.transforms)
        self.measures = self.guard or any(isinstance(s, clip_by_global_norm) for s in self.steps)

    def scalars(
        self, existing: Mapping[str, mx.array], needs_key: bool = False
    ) -> dict[str, mx.array]:
        """The state that it needs: what exists, and the rest as it starts."""
        scalars = {"grad_norm": mx.array(0.0)} if self.measures else {}
        if self.guard:
            scalars["skipped_steps"] = mx.array(0, mx.uint32)
        if needs_key or any(isinstance(step, gradient_noise) for step in self.steps):
            scalars["key"] = existing["key"] if "key" in existing else new_key()
        return {name: existing.get(name, first) for name, first in scalars.items()}

    def __call__(
        self, request: Request, scalars: Mapping[str, mx.array], trace: Trace
    ) -> Preprocessed:
        result = Preprocessed(request.gradients, request.when)
        steps = self.steps if request.paths and not request.is_single else []
        if not (steps or self.guard):
            return result
        step = signed(scalars["step"])
        context = Context(request.paths, request.parameters, step, scalars.get("key"))
        norm = partial(_norm, request, trace.is_captured)
        incoming = size = norm(request.gradients) if self.measures else None
        for transform in steps:
            result.gradients, result.factor = result.clipped(), None
            if isinstance(transform, clip_by_global_norm):
                size = norm(result.gradients) if size is None else size
                factor = clip_factor(size, context.read(transform.max_norm))
                result.factor, size = boundary(factor), size * factor
            else:
                result.gradients, size = run(transform, result.gradients, context), None
        if incoming is None:
            return result
        result.metrics["grad_norm"] = choose(request.when, incoming, scalars["grad_norm"])
        if self.guard:
            # Clipping by value would hide an infinity, and a user's transform may make a NaN.
            size = norm(result.gradients) if size is None else size
            sound = boundary((incoming < mx.inf) & (size < LARGEST_SAFE_NORM))
            result.applied = both(request.when, sound)
            skipped = ~sound if request.when is None else request.when & ~sound
            result.metrics["skipped_steps"] = scalars["skipped_steps"] + skipped
        return result


def _norm(request: Request, is_captured: bool, gradients: list[mx.array]) -> mx.array:
    if request.share is None or not request.share.is_scattered:
        return global_norm(gradients, is_captured)
    return request.share.norm(global_norm(pick(gradients, request.owned()), is_captured))


def preprocessor_of(settings: Settings) -> Preprocessor:
    return Preprocessor(settings.values["transforms"], settings.values["skip_nonfinite"])
