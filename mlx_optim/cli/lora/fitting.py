"""Chooses the settings that the user left unset so that a run fits, or says what would fit."""

import re
import warnings
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import chain
from typing import Any

from mlx_optim.cli.lora.batches import padded_length
from mlx_optim.cli.lora.examples import Sets, named
from mlx_optim.cli.lora.planning import Planner, needs_small_buffers
from mlx_optim.cli.lora.settings import Options, Settings, flag_of
from mlx_optim.errors import BuildError
from mlx_optim.memory import Limit, Plan, fit
from mlx_optim.run import Ranks
from mlx_optim.tree.arrays import size_text

_SMALL_BUFFERS, _SPLIT = "has_small_buffers", "micro_batch_size"
_HARMLESS = {"grad_checkpoint": True, _SMALL_BUFFERS: True, "shard_weights": True, _SPLIT: 1}
_CHANGING_RESULTS = [("precision", "bfloat16"), ("per_tensor", True), ("precision", "int8")]
_COSTS = {
    "grad_checkpoint": "is slower and gives the same updates",
    _SMALL_BUFFERS: "may be slower and give the same results",
    "shard_weights": "sends more and gives the same results",
    _SPLIT: "runs a batch in parts and gives the same updates",
    "precision": "rounds the optimizer's state",
    "per_tensor": "guards and clips each tensor alone",
}
_SHORTEST, _RANKS = 64, (2, 4, 8)


class Fitter:
    def __init__(self, model: Any, sets: Sets, settings: Settings, limit: Limit, is_new: bool):
        self.sets, self.settings, self.limit, self.is_new = sets, settings, limit, is_new
        longest = {split: each.most_tokens for split, each in sets.items()}
        self._planner = Planner(model, longest, Ranks().size)
        self._plan = cache(self._plan_with)
        self._names_precision = bool(re.search(r"\dbit$", settings.optimizer))  # as in adamw_8bit

    def _plan_with(self, has_small_buffers: bool = False, **values: Any) -> Plan:
        return self._planner.plan(replace(self.settings, **values), has_small_buffers)

    def fit(self, given: Collection[str]) -> tuple[Options, bool]:
        """Print the plan. Return the choices for keys not `given`, and if buffers are small."""
        settings, limit, remedies = self.settings, self.limit, self._remedies(given)
        with warnings.catch_warnings(action="ignore"):  # the real run repeats them
            if chosen := self._chosen(remedies, limit):
                print(f"As given, the run would peak at {size_text(self._plan().peak)}.")
                print(f"That is above {limit}, so it uses:")
            for key, value in chosen.items():
                name = "small command buffers" if key == _SMALL_BUFFERS else _flags({key: value})
                print(f"  {name}, which {_COSTS[key]}")
            plan = self._plan(**chosen)
            is_small = chosen.pop(_SMALL_BUFFERS, needs_small_buffers(settings))
            if settings.plan and settings.shard_weights and self._planner.ranks == 1:
                for ranks in _RANKS:
                    peak = self._planner.peak_on(ranks, replace(settings, **chosen), is_small)
                    print(f"On {ranks} ranks, each would peak at {size_text(peak)}.")
            print(plan, flush=True)
            if plan.peak <= limit.size:
                return chosen, is_small
            advice = self._advice(self._chosen(remedies, replace(limit, is_given=True)))

        problem = f"The run would peak at {size_text(plan.peak)}, above {limit}. {advice}"
        if "--max-seq-length" in advice:
            rows = sorted(chain(*self.sets.values()), key=lambda row: -len(row.tokens))
            problem += f" The longest rows are {named(rows[:3])}."
        if settings.plan:
            Ranks().say(problem)
        elif limit.is_given or plan.peak > limit.capacity:
            raise BuildError(problem)
        else:  # a Mac can swap, and the plan errs on the high side
            warnings.warn(problem, stacklevel=1)
        return chosen, is_small

    def _remedies(self, given: Collection[str]) -> list[tuple[str, Any]]:
        is_excluded = {
            _SMALL_BUFFERS: needs_small_buffers(self.settings),
            "shard_weights": self._planner.ranks == 1,
            _SPLIT: self._planner.rows(self.settings) == 1,
            "precision": self._names_precision,
        }
        # A resumed run keeps its other settings, which may have been given when it started.
        free = (_COSTS.keys() if self.is_new else {_SMALL_BUFFERS, _SPLIT}) - set(given)
        remedies = (*_HARMLESS.items(), *_CHANGING_RESULTS)
        return [(key, x) for key, x in remedies if key in free and not is_excluded.get(key)]

    def _chosen(self, remedies: list[tuple[str, Any]], limit: Limit) -> Options:
        def fits(size: int) -> bool:
            return self._plan(**chosen | {_SPLIT: size}).peak <= limit.size

        chosen = fit(self._lowest_peak, remedies, limit, preferred="grad_checkpoint")
        if self._plan(**chosen).peak > limit.size and not limit.is_given:  # swap little, then
            harmless = [(key, x) for key, x in remedies if key in _HARMLESS]
            more = fit(self._lowest_peak, harmless, replace(limit, is_given=True)) | chosen
            chosen = min(chosen, more, key=lambda values: self._plan(**values).peak)
        if _SPLIT in chosen:
            sizes = range(self._planner.rows(self.settings) - 1, 0, -1)
            chosen[_SPLIT] = _first_that(fits, sizes) or 1
        return chosen

    def _lowest_peak(self, **values: Any) -> int:
        """Splitting is only an option, since its sum of gradients may take more than it saves."""
        whole = {key: value for key, value in values.items() if key != _SPLIT}
        return min(self._plan(**values).peak, self._plan(**whole).peak)

    def _advice(self, lowest: Options) -> str:
        """Say what would fit, beside the choice that gives the `lowest` peak."""
        lowest.pop(_SMALL_BUFFERS, None)
        settings, planner = replace(self.settings, **lowest), self._planner
        frozen, is_full = self._plan(**lowest).sizes["Frozen weights"], self.settings.is_full
        sharded = list(self._with_more_ranks(settings))
        if frozen >= self.limit.size and not is_full:
            ways = ["use a smaller or a quantized one", *sharded]
            return f"The model alone takes {size_text(frozen)}: {', or '.join(ways)}."

        def fits(values: Options) -> bool:
            with suppress(BuildError):  # the optimizer does not support them
                return self._plan(True, **lowest | values).peak <= self.limit.size
            return False

        def ways_with(options: Options) -> list[str]:
            ladders = ([{key: x} for x in values] for key, values in options.items())
            return [_flags(way) for ladder in ladders if (way := _first_that(fits, ladder))]

        precisions = () if self._names_precision else ("bfloat16", "int8", "int4")
        splits = range(planner.rows(settings) - 1, 0, -1)
        ways = ways_with({"grad_checkpoint": [True], _SPLIT: splits, "precision": precisions})
        length = padded_length(max(planner.longest.values()), settings)
        layers = settings.num_layers if settings.num_layers > 0 else len(planner.model.layers)
        smaller = {"max_seq_length": _halves(length, _SHORTEST), "num_layers": _halves(layers, 1)}
        least = {key: sizes[-1] for key, sizes in smaller.items() if sizes}
        if fits(least):  # if not, none of them is worth tracing alone
            shrunk = ways_with(smaller) or ([] if ways or sharded else [_flags(least)])
            ways += [way if self.is_new else f"{way} in a new run" for way in shrunk]
        if ways := ways + sharded:
            return f"It would fit with {', or with '.join(ways)}."
        lower = "" if is_full else "a lower lora_parameters.rank, or "
        return (
            "No smaller length or number of layers would fit, and nor would more Macs. "
            f"Use {lower}a smaller or a quantized model."
        )

    def _with_more_ranks(self, settings: Settings) -> Iterator[str]:
        def fits(ranks: int) -> bool:
            sharded = replace(settings, shard_weights=True)
            return self._planner.peak_on(ranks, sharded, True) <= self.limit.size

        with suppress(BuildError):  # this optimizer does not support it
            if ranks := _first_that(fits, [n for n in _RANKS if n > self._planner.ranks]):
                batch = f" --batch-size {ranks}" if settings.batch_size < ranks else ""
                yield f"--shard-weights{batch} on {ranks} Macs"


def _first_that(fits: Callable[..., bool], values: Sequence[Any]) -> Any:
    """Each value needs less memory than the one before. Each call of `fits` traces the model."""
    if not values or not fits(values[-1]):
        return None
    return values[bisect_left(values[:-1], True, key=fits)]


def _halves(size: int, least: int) -> list[int]:
    return [size >> shift for shift in range(1, size.bit_length()) if size >> shift >= least]


def _flags(values: Options) -> str:
    return " ".join(flag_of(k) if x is True else f"{flag_of(k)} {x}" for k, x in values.items())
