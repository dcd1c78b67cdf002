"""Builds the learning rate from a number, an `lr_schedule`, or Hugging Face's schedule keys."""

import inspect
import math
import warnings

import mlx.core as mx

from mlx_optim.cli.lora.settings import Settings, Values
from mlx_optim.errors import BuildError, suggest
from mlx_optim.options import checks
from mlx_optim.options.scalars import SCHEDULES, Scalar, Schedule, as_schedule
from mlx_optim.schedules.huggingface import from_scheduler_type

OF_HUGGING_FACE = ("lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps", "warmup_ratio")
_BY_POSITION = ("name", "arguments", "warmup", "warmup_init")
_PHASES = (
    *("warmup_steps", "stable_steps", "hold_steps", "decay_steps", "steps"),
    *("num_stable_steps", "num_decay_steps", "period", "step_size", "steps_up"),
)
"""The arguments whose sum is the length of a schedule, or of its first cycle."""
_OVERRUN = 1.25
"""A schedule may be this much longer than its run: mlx-lm's example adds its warm-up on top."""
_SEARCHED_FOR_PEAK = 100_000


def _updates(settings: Settings) -> int:
    """Schedules count updates, not iterations. The last update may have fewer batches."""
    return math.ceil(settings.iters / settings.grad_accumulation_steps)


def learning_rate(settings: Settings) -> Scalar:
    given = [name for name in OF_HUGGING_FACE if getattr(settings, name)]
    if settings.lr_schedule:
        if given:
            raise BuildError(f"lr_schedule is the whole schedule, so leave out {given[0]}.")
        schedule: Schedule = as_schedule("lr_schedule", _by_keyword(settings.lr_schedule))
        return schedule
    if not given:
        return settings.learning_rate
    if settings.warmup_steps and settings.warmup_ratio:
        raise BuildError("Choose either warmup_steps or warmup_ratio.")
    total = max(_updates(settings), 1)
    steps = settings.warmup_steps or 0
    warmup = int(steps) if steps >= 1 else math.ceil(total * (steps or settings.warmup_ratio or 0))
    name = settings.lr_scheduler_type or "constant_with_warmup"
    if warmup and name.lower() == "constant":
        raise BuildError("lr_scheduler_type constant has no warm-up: use constant_with_warmup.")
    kwargs = settings.lr_scheduler_kwargs or {}
    return from_scheduler_type(name, settings.learning_rate, warmup, total, kwargs)


def stretches_with_run(settings: Settings) -> bool:
    kind = (settings.lr_scheduler_type or "constant").lower()
    has_end = not kind.startswith(("constant", "inverse_sqrt"))
    return has_end or bool(settings.warmup_ratio) or 0 < (settings.warmup_steps or 0) < 1


def peak_of(lr_schedule: Values) -> float:
    schedule = as_schedule("lr_schedule", _by_keyword(lr_schedule))
    return float(mx.max(mx.array(schedule(mx.arange(_SEARCHED_FOR_PEAK)))))


def check_length(settings: Settings, is_resumed: bool) -> None:
    """Refuse a schedule that was counted in iterations, and so would never finish."""
    data = settings.lr_schedule or settings.lr_scheduler_kwargs or {}
    given = settings.warmup_steps or data.get("warmup_steps") or data.get("warmup") or 0
    warmup = int(float(given))
    length = _length(_by_keyword(data) if settings.lr_schedule else data | {"warmup_steps": warmup})

    def fits(updates: int) -> bool:
        return warmup <= updates and length <= _OVERRUN * updates

    if not (updates := _updates(settings)) or fits(updates):
        return
    problem = f"The schedule takes {length} updates, but the run has only {updates}"
    if fits(settings.iters) and not is_resumed:
        steps = settings.grad_accumulation_steps
        raise BuildError(
            f"{problem}: {settings.iters} iterations, {steps} to an update. Divide the schedule's "
            f"steps by {steps}, or use --iters {length * steps}."
        )
    warnings.warn(f"{problem}.", stacklevel=1)  # as in a short trial of a long run's config


def _length(data: Values) -> int:
    if "total_steps" in data:
        return checks.count("total_steps", data["total_steps"])
    phases = [*(data.get(key) or 0 for key in _PHASES), *data.get("boundaries", [])[-1:]]
    last = data.get("schedule") or data.get("schedules", [None])[-1]
    return sum(checks.count("steps", x) for x in phases) + (_length(last) if last else 0)


def _by_keyword(config: Values) -> Values:
    """Rewrite mlx-lm's form, which has positional `arguments`, as a schedule given as data.

    Its warm-up rises to the first argument, and holds that value for one more update.
    """
    if config.get("name") is None:
        raise BuildError("lr_schedule needs a name, such as cosine_decay.")
    if "arguments" not in config and config.keys() - _BY_POSITION:
        return config
    checks.reject_unknown("lr_schedule with arguments", config, _BY_POSITION)
    if (name := str(config["name"]).strip().lower()) not in SCHEDULES:
        raise BuildError(f"lr_schedule has no schedule {name!r}. {suggest(name, SCHEDULES)}")
    accepted, arguments = inspect.signature(SCHEDULES[name]).parameters, config.get("arguments")
    if not (isinstance(arguments, list) and 0 < len(arguments) <= len(accepted)):
        raise BuildError(f"lr_schedule.arguments must be a list of {name}'s {', '.join(accepted)}.")
    decay = {"name": name, **dict(zip(accepted, arguments))}
    if not (warmup := checks.count("lr_schedule.warmup", config.get("warmup") or 0)):
        return decay
    start = checks.non_negative("lr_schedule.warmup_init", config.get("warmup_init") or 0)
    rising = {"name": "linear_schedule", "init": start, "end": arguments[0], "steps": warmup}
    return {"name": "join_schedules", "schedules": [rising, decay], "boundaries": [warmup + 1]}
