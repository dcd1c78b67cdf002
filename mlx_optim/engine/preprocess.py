"""What happens to gradients before a rule sees them: transforms, and the non-finite guard."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import mlx.core as mx

from mlx_optim.engine import shards
from mlx_optim.engine.request import Request
from mlx_optim.kernels import global_norm
from mlx_optim.options import checks
from mlx_optim.options.checks import PER_TENSOR
from mlx_optim.options.settings import Settings
from mlx_optim.quirks.fusion import both, boundary, choose
from mlx_optim.quirks.tracing import Trace, after
from mlx_optim.state.counters import signed
from mlx_optim.transforms.base import Builtin, Context, check_transforms, run, steps_of
from mlx_optim.transforms.standard import (
    clip_by_global_norm,
    clip_by_norm,
    clip_factor,
    gradient_noise,
    new_key,
)
from mlx_optim.tree.paths import pick

LARGEST_SAFE_NORM = 1e18
"""Squares overflow float32 from 1.8e19, and a second moment never recovers from that."""


@dataclass
class Preprocessed:
    gradients: list[mx.array]
    applied: mx.array | None
    """False on the device if the whole step is skipped."""
    applied_each: list[mx.array] | None = None
    """`applied` for each tensor, with a per-tensor guard. No kernel then waits for `applied`."""
    factor: mx.array | None = None
    """The clipping that is still to be applied to every gradient."""
    factors: list[mx.array] | None = None
    """The clipping factor that is still to be applied to each gradient separately."""
    norms_and_flags: tuple[list[mx.array], ...] = ()
    """With a per-tensor guard: each gradient's norm, and whether each is safe to apply."""
    metrics: dict[str, mx.array] = field(default_factory=dict)

    def conclude(
        self, request: Request, scalars: Mapping[str, mx.array], updated: list[mx.array]
    ) -> None:
        """Combine the per-tensor guards' results, once the parameters are `updated`.

        MLX orders a graph from its outputs backwards. If it came to these sums only late, it would
        compute every norm, and so every gradient, before any update.
        """
        if not (self.norms_and_flags or request.when_any):
            return
        done = after([scalars["step"]], updated) if updated else []

        def stacked(arrays: list[mx.array]) -> mx.array:
            return mx.stack(after(arrays, done) if done else arrays)

        when = both(request.when, mx.any(stacked(request.when_any)) if request.when_any else None)
        if not self.norms_and_flags:
            self.applied = both(self.applied, when)
            return
        norms, flags = map(stacked, self.norms_and_flags)
        skipped = mx.sum(~flags).astype(mx.uint32)
        counted = choose(when, skipped, mx.zeros_like(skipped))
        self.metrics["skipped_tensors"] = scalars["skipped_tensors"] + counted
        self.record(when, scalars, mx.linalg.norm(norms), mx.any(flags))

    def record(
        self,
        when: mx.array | None,
        scalars: Mapping[str, mx.array],
        norm: mx.array,
        is_safe: mx.array | None,
    ) -> None:
        self.metrics["grad_norm"] = choose(when, norm, scalars["grad_norm"])
        if is_safe is not None:
            self.applied = both(when, is_safe)
            is_skipped = ~is_safe if when is None else when & ~is_safe
            self.metrics["skipped_steps"] = scalars["skipped_steps"] + is_skipped

    def clipped(self) -> list[mx.array]:
        if self.factors is not None:
            return [g * factor for g, factor in zip(self.gradients, self.factors)]
        return self.gradients if self.factor is None else [g * self.factor for g in self.gradients]


class Preprocessor:
    def __init__(self, transforms: Any, skip_nonfinite: Any) -> None:
        self.transforms = check_transforms("transforms", transforms)
        self.guard = checks.guard("skip_nonfinite", skip_nonfinite)
        self.steps = steps_of(self.transforms)
        self.measures = self.guard or any(isinstance(s, clip_by_global_norm) for s in self.steps)

    def scalars(
        self, existing: Mapping[str, mx.array], needs_key: bool = False
    ) -> dict[str, mx.array]:
        """The state scalars for the transforms and the guard: existing values, or initial ones."""
        scalars = {"grad_norm": mx.array(0.0)} if self.measures else {}
        if self.guard:
            scalars["skipped_steps"] = mx.array(0, mx.uint32)
        if self.guard == PER_TENSOR:
            scalars["skipped_tensors"] = mx.array(0, mx.uint32)
        if needs_key or any(isinstance(step, gradient_noise) for step in self.steps):
            scalars["key"] = existing["key"] if "key" in existing else new_key()
        return {name: existing.get(name, first) for name, first in scalars.items()}

    def __call__(
        self, request: Request, scalars: Mapping[str, mx.array], trace: Trace
    ) -> Preprocessed:
        result = Preprocessed(request.gradients, request.when, request.when_each)
        if any(request.tags):  # the gradient of a frozen element is in no norm
            result.gradients = request.unmasked_gradients()
        steps = self.steps if request.paths else []
        for transform in steps if request.is_single else ():
            if isinstance(transform, clip_by_global_norm) or not isinstance(transform, Builtin):
                request.require_whole(f"The transform {transform!r} takes all the gradients")
        if not (steps or self.guard):
            return result
        is_per_tensor = self.guard == PER_TENSOR and bool(request.paths)
        step = signed(scalars["step"])
        context = Context(request.paths, request.parameters, step, scalars.get("key"))
        if request.when_each and steps and not is_per_tensor:
            # An outer guard skips single tensors, whose NaNs must not reach the others.
            result.gradients = replace(request, gradients=result.gradients).applied_gradients()

        def each() -> list[mx.array]:
            return _norms(request, result.gradients, trace.is_captured)

        def total(norms: list[mx.array]) -> mx.array:
            if norms:
                return global_norm(norms, trace.is_captured)
            return _norm(request, result.gradients, trace.is_captured)

        # Clipping rescales `norm` and `norms` too, so that each gradient is read only once.
        norms = each() if is_per_tensor or (steps and isinstance(steps[0], clip_by_norm)) else []
        norm = total(norms) if self.measures and not is_per_tensor else None
        incoming, incoming_each = norm, norms
        for transform in steps:
            result.gradients, result.factor, result.factors = result.clipped(), None, None
            if isinstance(transform, clip_by_global_norm):
                if is_per_tensor:  # a skipped tensor must not affect the others' factor
                    norms = norms or each()
                    norm = total([mx.where(x < mx.inf, x, 0.0) for x in norms])
                norm = total(norms) if norm is None else norm
                limit = context.read(transform.max_norm)
                result.factor = factor = boundary(clip_factor(norm, limit))
                norm, norms = norm * factor, [x * factor for x in norms]
            elif isinstance(transform, clip_by_norm):
                limit, norms = context.read(transform.max_norm), norms or each()
                result.factors = [boundary(clip_factor(x, limit)) for x in norms]
                norm, norms = None, [x * factor for x, factor in zip(norms, result.factors)]
            elif request.shardings:
                result.gradients = shards.transformed(transform, result.gradients, context, request)
                norm, norms = None, []
            else:
                result.gradients, norm, norms = run(transform, result.gradients, context), None, []

        if is_per_tensor:
            flags = list(map(_is_safe, incoming_each, norms or each()))
            allowed: Sequence[mx.array | None] = request.when_each or [request.when] * len(flags)
            result.norms_and_flags = incoming_each, flags
            result.applied_each = [x if y is None else x & y for x, y in zip(flags, allowed)]
        elif incoming is not None:
            is_safe = None
            if self.guard:
                norm = total(norms) if norm is None else norm
                is_safe = boundary(_is_safe(incoming, norm))
                result.applied_each = request.when_each and [x & is_safe for x in request.when_each]
            result.record(request.when, scalars, incoming, is_safe)
        return result


@mx.compile
def _is_safe(incoming: mx.array, outgoing: mx.array) -> mx.array:
    """Check the norm before and after the transforms.

    Clipping by value would hide an infinity, and a user's transform may produce a NaN.
    """
    return (incoming < mx.inf) & (outgoing < LARGEST_SAFE_NORM)


def _norm(request: Request, gradients: list[mx.array], is_captured: bool) -> mx.array:
    if request.shardings and gradients:
        return shards.norm_over_ranks(request, range(len(gradients)), gradients, is_captured)
    if request.share is None or not request.share.is_scattered:
        return global_norm(gradients, is_captured)
    own = global_norm(pick(gradients, request.owned()), is_captured)
    return global_norm([request.share.of_all_ranks(own)], is_captured)


def _norms(request: Request, gradients: list[mx.array], is_captured: bool) -> list[mx.array]:
    every = range(len(gradients))
    if request.shardings:
        return [shards.norm_over_ranks(request, [at], gradients, is_captured) for at in every]
    if request.share is None or not request.share.is_scattered:
        return [global_norm([gradient], is_captured) for gradient in gradients]
    owned = {at: global_norm([gradients[at]], is_captured) for at in request.owned()}
    return list(request.share.total(mx.stack([owned.get(at, mx.array(0.0)) for at in every])))


def preprocessor_of(settings: Settings) -> Preprocessor:
    return Preprocessor(settings.values["transforms"], settings.values["skip_nonfinite"])
