"""Chooses the settings that the user left unset, so that a run stays under its memory limit."""

import re
import warnings
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from mlx_optim.cli.lora.batches import padded_length
from mlx_optim.cli.lora.keys import KEYS, flag_of
from mlx_optim.cli.lora.memory.limit import Limit
from mlx_optim.cli.lora.memory.plan import FROZEN, Plan, Planner
from mlx_optim.cli.lora.settings import Settings, changed
from mlx_optim.cli.tensors import size_text
from mlx_optim.errors import BuildError

_REMEDIES = {  # first those that leave results unchanged, then those that change them least
    ("grad_checkpoint", True): "--grad-checkpoint, which is slower and gives the same results",
    ("shard_weights", True): "--shard-weights, which sends more and gives the same results",
    ("precision", "bfloat16"): "--precision bfloat16, which rounds the optimizer's state",
    ("per_tensor", True): "--per-tensor, which guards and clips each tensor alone",
    ("precision", "int8"): "--precision int8, which quantizes the optimizer's state",
    ("precision", "int4"): "--precision int4, which quantizes the optimizer's state",
}
_WORTHWHILE = 0.98
"""A remedy that is not needed to fit is used only if it lowers the peak to this fraction."""
_WORTH_ADVISING = 1.2
_SHORTEST = 64
_RANKS = (2, 4, 8)


class Fit(NamedTuple):
    chosen: dict[str, Any]
    plan: Plan


def fitted(
    planner: Planner, settings: Settings, limit: Limit, fixed: Collection[str] | None
) -> Fit:
    """Choose settings that fit the limit, and print the plan.

    No key in `fixed` is changed. It is None for a resumed run, which keeps all its settings.
    """
    is_resumed, fixed = fixed is None, KEYS if fixed is None else fixed
    if re.search(r"\dbit$", settings.optimizer):  # a name such as adamw_8bit sets the precision
        fixed = {*fixed, "precision"}
    if planner.ranks == 1:
        fixed = {*fixed, "shard_weights"}
    candidates = _candidates(planner, settings, limit.size, fixed)
    lowest = min(each.plan.peak for each in candidates)
    target = limit.size if lowest <= limit.size else round(lowest / _WORTHWHILE)
    fit = smallest = _first_under(target, candidates, planner, settings)
    if limit.size < lowest <= limit.capacity and not limit.is_given:
        # The run exceeds the default limit anyway, so change its results only to fit the device.
        checkpointed = [each for each in candidates if "grad_checkpoint" in each.chosen]
        fit = _first_under(limit.capacity, [*checkpointed, *candidates], planner, settings)

    lines = [f"Training {fit.plan.trained_values:,} parameters with {settings.optimizer}."]
    if fit.chosen:
        lines.append(f"As given, the run would peak at {size_text(candidates[0].plan.peak)}.")
        lines.append(f"That is above {limit}, so it uses:")
        lines += [f"  {text}" for item, text in _REMEDIES.items() if item in fit.chosen.items()]
    if "precision" not in {*fixed, *fit.chosen}:
        lines += _precision_advice(planner, changed(settings, **fit.chosen), fit.plan)
    if settings.plan and settings.shard_weights and planner.ranks == 1:
        peaks = ((n, planner.on(n).plan(changed(settings, **fit.chosen)).peak) for n in _RANKS)
        lines += [f"On {n} ranks, each would peak at {size_text(peak)}." for n, peak in peaks]
    print(*lines, *fit.plan.caveats, *fit.plan.table(), sep="\n", flush=True)

    if fit.plan.peak > limit.size:
        advice = _what_would_fit(
            planner, changed(settings, **smallest.chosen), limit.size, is_resumed
        )
        advice += " A rank is one Mac." * (" ranks" in advice)
        problem = f"The run would peak at {size_text(fit.plan.peak)}, above {limit}. {advice}"
        if not settings.plan and (limit.is_given or fit.plan.peak > limit.capacity):
            raise BuildError(problem)
        warnings.warn(problem, stacklevel=1)
    return fit


def _candidates(
    planner: Planner, settings: Settings, limit: int, fixed: Collection[str]
) -> list[Fit]:
    """Plan the run as given, then add one remedy at a time until it fits or none is left."""
    candidates = [Fit({}, planner.plan(settings))]
    for key, value in _REMEDIES:
        if candidates[-1].plan.peak > limit and key not in fixed:
            chosen = candidates[-1].chosen | {key: value}
            with suppress(BuildError):  # this optimizer does not support it
                candidates.append(Fit(chosen, planner.plan(changed(settings, **chosen))))
    return candidates


def _first_under(target: int, candidates: list[Fit], planner: Planner, settings: Settings) -> Fit:
    """Return the first candidate whose peak is within `target`.

    Remedies that a later one made unnecessary are dropped, except gradient checkpointing if it
    still lowers the peak.
    """
    fit = next(each for each in candidates if each.plan.peak <= target)
    for key in reversed(fit.chosen):
        others = {name: value for name, value in fit.chosen.items() if name != key}
        plan = planner.plan(changed(settings, **others))
        is_helpful = key == "grad_checkpoint" and fit.plan.peak < _WORTHWHILE * plan.peak
        if plan.peak <= target and not is_helpful:
            fit = Fit(others, plan)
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


def _what_would_fit(planner: Planner, settings: Settings, limit: int, is_resumed: bool) -> str:
    sharded = list(_with_more_ranks(planner, settings, limit))
    frozen = planner.plan(settings).sizes[FROZEN]
    if frozen >= limit and settings.fine_tune_type != "full":
        others = "".join(f", or {way}" for way in sharded)
        return (
            f"The model alone takes {size_text(frozen)}: use a smaller or a quantized one{others}."
        )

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
    can_checkpoint = not settings.grad_checkpoint
    ways = ["--grad-checkpoint"] if can_checkpoint and fits(grad_checkpoint=True) else []
    for key, sizes in smaller.items():
        if sizes and fits(**{key: sizes[-1]}):
            size = next(size for size in sizes if fits(**{key: size}))
            is_refused = is_resumed and key != "batch_size"
            ways.append(_flags({key: size}) + " in a new run" * is_refused)
            if key == "batch_size":
                ways.append(f"this batch on {_ranks_for(settings, size // planner.ranks)} ranks")
    if ways := ways + sharded:
        return f"It would fit with {', or with '.join(ways)}."
    least = {key: sizes[-1] for key, sizes in smaller.items() if sizes}
    if least and fits(**least):
        return f"It would fit with {_flags(least)}{' in a new run' * is_resumed}."
    lower = "" if settings.fine_tune_type == "full" else "a lower lora_parameters.rank, or "
    return (
        "No smaller batch, length or number of layers would fit, and nor would more ranks. "
        f"Use {lower}a smaller or a quantized model."
    )


def _with_more_ranks(planner: Planner, settings: Settings, limit: int) -> Iterator[str]:
    sharded = changed(settings, shard_weights=True)
    with suppress(BuildError):  # this optimizer does not support it
        for ranks in (n for n in _RANKS if n > planner.ranks):
            if planner.on(ranks).plan(sharded).peak <= limit:
                batch = f" --batch-size {ranks}" * (settings.batch_size < ranks)
                yield f"--shard-weights{batch} on {ranks} ranks"
                return


def _halves(size: int, least: int) -> list[int]:
    return [size >> shift for shift in range(1, size.bit_length()) if size >> shift >= least]


def _ranks_for(settings: Settings, rows: int) -> int:
    """Return the fewest ranks that divide the batch evenly, with at most `rows` rows each."""
    batch: int = settings.batch_size
    return next(n for n in range(1, batch + 1) if batch % n == 0 and batch // n <= rows)


def _flags(sizes: dict[str, int]) -> str:
    return " ".join(f"{flag_of(key)} {size}" for key, size in sizes.items())
