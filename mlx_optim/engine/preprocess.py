"""What happens to gradients before a rule sees them: transforms, and the non-finite guard."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import mlx.core as mx

from mlx_optim.engine.request import Request
from mlx_optim.kernels.paths import global_norm
from mlx_optim.quirks.fusion import both, boundary, choose
from mlx_optim.transforms.base import Context, Transform, run, steps_of
from mlx_optim.transforms.clipping import clip_by_global_norm
from mlx_optim.transforms.noise import gradient_noise, new_key

METRICS = ("grad_norm", "skipped_steps")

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
    def __init__(self, transforms: Sequence[Transform], guard: bool) -> None:
        self.steps = steps_of(transforms)
        self.guard = guard
        self.measures = guard or any(isinstance(s, clip_by_global_norm) for s in self.steps)

    def scalars(
        self, existing: Mapping[str, mx.array], needs_key: bool = False
    ) -> dict[str, mx.array]:
        """The state that screening needs, as it starts. A key is drawn only if there is none."""
        scalars = {"grad_norm": mx.array(0.0)} if self.measures else {}
        if self.guard:
            scalars["skipped_steps"] = mx.array(0, mx.uint32)
        if needs_key or any(isinstance(step, gradient_noise) for step in self.steps):
            scalars["key"] = existing["key"] if "key" in existing else new_key()
        return scalars

    def __call__(
        self, request: Request, scalars: Mapping[str, mx.array], is_captured: bool
    ) -> Preprocessed:
        result = Preprocessed(request.gradients, request.when)
        steps = self.steps if request.model is not None and request.paths else []
        if not (steps or self.guard):
            return result
        step = scalars["step"].astype(mx.int32)
        context = Context(request.paths, request.parameters, step, scalars.get("key"))
        incoming = size = global_norm(request.gradients, is_captured) if self.measures else None
        for transform in steps:
            result.gradients, result.factor = result.clipped(), None
            if isinstance(transform, clip_by_global_norm):
                size = global_norm(result.gradients, is_captured) if size is None else size
                factor = transform._factor(size, context)
                result.factor, size = boundary(factor), size * factor
            else:
                result.gradients, size = run(transform, result.gradients, context), None
        if incoming is None:
            return result
        result.metrics["grad_norm"] = choose(request.when, incoming, scalars["grad_norm"])
        if self.guard:
            # Clipping by value would hide an infinity, and a user's transform may make a NaN.
            size = global_norm(result.gradients, is_captured) if size is None else size
            sound = boundary((incoming < mx.inf) & (size < LARGEST_SAFE_NORM))
            result.applied = both(request.when, sound)
            skipped = ~sound if request.when is None else request.when & ~sound
            result.metrics["skipped_steps"] = scalars["skipped_steps"] + skipped
        return result
