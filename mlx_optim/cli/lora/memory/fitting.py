"""Chooses the settings that the user left unset, so that a run stays under its memory limit."""

import re
import warnings
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from mlx_optim.cli.lora.data import padded_length
from mlx_optim.cli.lora.memory.limit import Limit
from mlx_optim.cli.lora.memory.plan import FROZEN, Plan, Planner
from mlx_optim.cli.lora.settings import Settings, changed
from mlx_optim.cli.tensors import size_text
from mlx_optim.errors import BuildError

_REMEDIES = {  # those that keep the numbers, and then those that change them least
    ("grad_checkpoint", True): "--grad-checkpoint, which is slower and keeps the numbers",
    ("precision", "bfloat16"): "--precision bfloat16, which rounds the optimizer's state",
    ("per_tensor", True): "--per-tensor, which guards and clips each tensor alone",
    ("precision", "int8"): "--precision int8, which quantizes the optimizer's state",
    ("precision", "int4"): "--precision int4, which quantizes the optimizer's state",
}
_WORTHWHILE = 0.98
"""A remedy that does not make the run fit must at least take its peak down to this share."""
_WORTH_ADVISING = 1.2
_SHORTEST = 64


class Fit(NamedTuple):
    chosen: dict[str, Any]
    plan: Plan


def fitted(planner: Planner, settings: Settings, limit: Limit, fixed: Collection[str]) -> Fit:
    """Shows the plan, with what was chosen for it. No key in `fixed` is changed."""
    if re.search(r"\dbit$", settings.optimizer):  # a name such as adamw_8bit sets it
        fixed = {*fixed, "precision"}
    ladder = _ladder(planner, settings, limit.size, fixed)
    fit = smallest = ladder[-1]
    if fit.plan.peak <= limit.size:
        fit = _without_needless(planner, settings, limit.size, fit)
    elif not limit.is_given:  # it cannot be met, so the numbers change only if the run needs that
        least = int(len(ladder) > 1 and "grad_checkpoint" in ladder[1].chosen)
        fit = next((x for x in ladder[least:] if x.plan.peak <= limit.capacity), smallest)

    lines = [f"Training {fit.plan.trained_values:,} values with {settings.optimizer}."]
    if fit.chosen:
        lines.append(f"As given, the run would peak at {size_text(ladder[0].plan.peak)}.")
        lines.append(f"That is above {limit}, so it uses:")
        lines += [f"  {text}" for item, text in _REMEDIES.items() if item in fit.chosen.items()]
    if "precision" not in {*fixed, *fit.chosen}:
        lines += _precision_advice(planner, changed(settings, **fit.chosen), fit.plan)
    print(*lines, *fit.plan.caveats, *fit.plan.table(), sep="\n", flush=True)

    if fit.plan.peak > min(limit.size, limit.capacity):
        if fit.plan.peak <= limit.size:
            limit = Limit(limit.capacity, limit.capacity, is_given=False)
        advice = _what_would_fit(planner, changed(settings, **smallest.chosen), limit.size)
        problem = f"The run would peak at {size_text(fit.plan.peak)}, above {limit}. {advice}"
        if not settings.plan and (limit.is_given or fit.plan.peak > limit.capacity):
            raise BuildError(problem)
        warnings.warn(problem, stacklevel=1)
    return fit


def _ladder(planner: Planner, settings: Settings, limit: int, fixed: Collection[str]) -> list[Fit]:
    """The run as given, and with one more remedy at a time, until it fits or none is left."""
    ladder = [Fit({}, planner.plan(settings))]
    for key, value in _REMEDIES:
        chosen, plan = ladder[-1]
        if plan.peak <= limit or key in fixed:
            continue
        try:
            lower = planner.plan(changed(settings, **(chosen := chosen | {key: value})))
        except BuildError:  # this optimizer does not support it
            continue
        if lower.peak <= max(limit, _WORTHWHILE * plan.peak):
            ladder.append(Fit(chosen, lower))
    return ladder


def _without_needless(planner: Planner, settings: Settings, limit: int, fit: Fit) -> Fit:
    """A later remedy may be enough by itself, and each but checkpointing changes the numbers."""
    for key in ("per_tensor", "precision"):
        if fit.chosen.keys() >= {"per_tensor", "precision"}:
            others = {name: value for name, value in fit.chosen.items() if name != key}
            if (plan := planner.plan(changed(settings, **others))).peak <= limit:
                return Fit(others, plan)
    return fit


def _precision_advice(planner: Planner, settings: Settings, plan: Plan) -> Iterator[str]:
    if not plan.has_half_weights:
        return
    try:
        halved = planner.plan(changed(settings, precision="bfloat16"))
    except BuildError:
        return
    if plan.peak >= _WORTH_ADVISING * halved.peak:
        yield (
            "The weights are in half precision, and their state in float32. --precision bfloat16 "
            f"is recommended: it would peak at {size_text(halved.peak)}."
        )


def _what_would_fit(planner: Planner, settings: Settings, limit: int) -> str:
    if (
        frozen := planner.plan(settings).sizes[FROZEN]
    ) >= limit and settings.fine_tune_type != "full":
        return f"The model alone takes {size_text(frozen)}: use a smaller or a quantized one."

    def fits(**sizes: int) -> bool:
        return planner.plan(changed(settings, **sizes)).peak <= limit

    rows = settings.batch_size // planner.ranks
    smaller = {
        "batch_size": [planner.ranks * n for n in _halves(rows, 1)],
        "max_seq_length": _halves(
            padded_length(max(planner.longest.values()), settings), _SHORTEST
        ),
        "num_layers": _halves(
            settings.num_layers if settings.num_layers > 0 else planner.layers, 1
        ),
    }
    ways = []
    for key, sizes in smaller.items():
        if sizes and fits(**{key: sizes[-1]}):
            size = next(size for size in sizes if fits(**{key: size}))
            ways.append(_flags({key: size}))
            if key == "batch_size":
                ways.append(f"this batch on {_ranks_for(settings, size // planner.ranks)} ranks")
    if ways:
        return f"It would fit with {', or with '.join(ways)}."
    least = {key: sizes[-1] for key, sizes in smaller.items() if sizes}
    if least and fits(**least):
        return f"It would fit with {_flags(least)}."
    lower = "" if settings.fine_tune_type == "full" else "a lower lora_parameters.rank, or "
    return (
        "No smaller batch, length or number of layers would fit, and nor would more ranks. "
        f"Use {lower}a smaller or a quantized model."
    )


def _halves(size: int, least: int) -> list[int]:
    return [size >> shift for shift in range(1, size.bit_length()) if size >> shift >= least]


def _ranks_for(settings: Settings, rows: int) -> int:
    """The fewest that share the batch evenly, with at most so many rows each."""
    batch: int = settings.batch_size
    return next(n for n in range(1, batch + 1) if batch % n == 0 and batch // n <= rows)


def _flags(sizes: dict[str, int]) -> str:
    return " ".join(f"--{key.replace('_', '-')} {size}" for key, size in sizes.items())
