"""Converts options between PyTorch's `param_groups`, which list parameters, and our `groups`."""

import glob
import math
import warnings
from collections.abc import Mapping
from typing import Any

import mlx.core as mx

from mlx_optim import optimizers as ours
from mlx_optim.core.optimizer import Optimizer
from mlx_optim.engine.update import merge_options, options_at
from mlx_optim.errors import CheckpointError
from mlx_optim.optimizers.newton_schulz import ORIGINAL, is_table
from mlx_optim.options.scalars import read
from mlx_optim.options.settings import OptionIds, Settings
from mlx_optim.options.types import canonical
from mlx_optim.registry.pytorch import DECOUPLED, SPELLINGS, first_eps, from_pytorch, maximize
from mlx_optim.registry.pytorch_rules import RULES
from mlx_optim.registry.torch_state.classes import BY_KIND, Options, TorchClass
from mlx_optim.registry.torch_state.parameters import Parameter, as_python
from mlx_optim.transforms.base import steps_of

_IS_DECOUPLED = {"Adam": False, "AdamW": True}
"""In PyTorch this is an option, and here it is fixed."""
_ANY_OPTION = {name for each in BY_KIND.values() for name in each.options} - {DECOUPLED}
_OFF_IN_PYTORCH = {"cautious": False, "cautious_decay": False}
_RELATIVE_STEP_LR = 0.01
"""At this `lr`, PyTorch's Adafactor matches ours with `relative_step`."""


def option_ids(optimizer: Optimizer, parameter: Parameter) -> OptionIds:
    return optimizer._settings.match(parameter.names, parameter.array)


def _learning_rate(optimizer: Optimizer, ids: OptionIds, step: int) -> tuple[float, float]:
    """The learning rate of an update at this step, and the `lr_scale` that is part of it."""
    settings = optimizer._settings
    options = options_at(mx.array(step), settings, optimizer._store)
    numbers = merge_options(options, ids, settings.variant(ids))
    scale = float(numbers["lr_scale"])
    is_relative = settings.merged(ids).get("relative_step")
    lr = _RELATIVE_STEP_LR * scale if is_relative else float(numbers["lr"])
    return float(f"{lr:.7g}"), scale  # 0.001, not float32's 0.0010000000475


def _decays_unlike_pytorch(optimizer: Optimizer, weight_decay: float) -> bool:
    """Whether the weight decay is that of the paper's Adafactor, which scales it by the weights."""
    is_pytorchs = getattr(optimizer, "as_in_pytorch", False)
    return bool(weight_decay) and isinstance(optimizer, ours.Adafactor) and not is_pytorchs


def _maximizes(optimizer: Optimizer) -> bool:
    return any(isinstance(step, maximize) for step in steps_of(optimizer.transforms))  # type: ignore[arg-type]


def param_group(
    torch_class: TorchClass, optimizer: Optimizer, ids: OptionIds, step: int
) -> dict[str, Any]:
    """PyTorch's options for the parameters with option sets `ids`. Schedules are read at `step`."""
    own, spellings = optimizer._settings.merged(ids), SPELLINGS.get(torch_class.kind, {})
    group = {
        name: _at_step(own[spellings.get(name) or canonical(name, own) or name], step)
        for name in torch_class.options
    }
    group |= {"lr": _learning_rate(optimizer, ids, step)[0], "maximize": _maximizes(optimizer)}
    fixed = _OFF_IN_PYTORCH | dict(torch_class.implied)
    if _decays_unlike_pytorch(optimizer, group.get("weight_decay", 0)):
        fixed["weight_decay"] = 0.0
    if torch_class.name in _IS_DECOUPLED:
        group[DECOUPLED] = _IS_DECOUPLED[torch_class.name]
    elif torch_class.kind is ours.LBFGS:
        group["max_eval"] = own["max_eval"] or own["max_iter"] * 5 // 4
    elif torch_class.kind is ours.Adafactor:
        first, second = group["eps"]
        group["eps"] = (None if first == first_eps(type(optimizer)) else first, second)
        group["foreach"] = None  # the one switch that PyTorch does not fill in when it loads
    elif torch_class.kind is ours.Muon:
        group["adjust_lr_fn"] = "match_rms_adamw" if own["scale_by"] == "adamw_rms" else None
        group["eps"] = group["eps"] or 1e-7  # at 0, PyTorch's would make NaN of a zero gradient
        if isinstance(own["ns_coefficients"], str) or is_table(own["ns_coefficients"]):
            fixed["ns_coefficients"] = ORIGINAL
    if lost := [name for name, only in fixed.items() if own.get(name, only) != only]:
        listed, needed = (", ".join(f"{n}={x[n]!r}" for n in lost) for x in (own, fixed))
        raise CheckpointError(
            f"PyTorch's {torch_class.name} cannot take the steps that this one takes with "
            f"{listed}. To go on there all the same, first call optimizer.configure({needed})."
        )
    return group


def _at_step(value: Any, step: int) -> Any:
    if isinstance(value, list | tuple):
        return tuple(_at_step(item, step) for item in value)
    return float(read(value, mx.array(step))) if callable(value) else value


def checked_group(torch_class: TorchClass, optimizer: Optimizer, group: Options) -> dict[str, Any]:
    """Check that a PyTorch param group fits this optimizer, and return the group's options."""
    names = torch_class.options
    if DECOUPLED in names:
        group = {DECOUPLED: False, **group}  # as before PyTorch had the option
    if odd := sorted(set(names) ^ (group.keys() & {*_ANY_OPTION, *names})):
        raise CheckpointError(
            f"The state dict is not that of PyTorch's {torch_class.name}: a group "
            f"{'has' if odd[0] in group else 'lacks'} the option {odd[0]!r}."
        )
    is_decoupled = _IS_DECOUPLED.get(torch_class.name)
    if is_decoupled not in (None, group.get(DECOUPLED, is_decoupled)) and group["weight_decay"]:
        raise CheckpointError(
            f"The state dict has {DECOUPLED}={group[DECOUPLED]}, but {optimizer.KIND}'s weight "
            f"decay is {'decoupled' if is_decoupled else 'an L2 penalty. Load it into an AdamW'}."
        )
    if _decays_unlike_pytorch(optimizer, group.get("weight_decay", 0)):
        raise CheckpointError(
            "The state dict has weight decay, which this Adafactor would multiply by each "
            "parameter's root mean square. Build it with get_optimizer('torch.optim.Adafactor')."
        )
    if (maximizes := bool(group.get("maximize"))) != _maximizes(optimizer):
        raise CheckpointError(
            f"The state dict has maximize={maximizes}, and this optimizer does not. Build it with "
            f"get_optimizer({torch_class.name!r}, None, {{'maximize': {maximizes}}})."
        )
    return {name: as_python(group[name]) for name in [*names, "initial_lr"] if name in group}


def adopted(
    torch_class: TorchClass, optimizer: Optimizer, theirs: Mapping[Parameter, Options], step: int
) -> dict[str, Any]:
    """What to pass to `configure` so that each parameter has these options. Schedules stay."""
    settings, trial = optimizer._settings, optimizer.clone()
    ids = {parameter: option_ids(optimizer, parameter) for parameter in theirs}
    wanted = {p: _our_options(torch_class, optimizer, group) for p, group in theirs.items()}
    rates = {group["lr"] for group in theirs.values()}
    if settings.values.get("relative_step") and rates == {_RELATIVE_STEP_LR}:
        wanted = {p: own | {"lr": None, "relative_step": True} for p, own in wanted.items()}

    # The optimizer's own options are those of the first parameter for which no group sets them.
    changes, sources = {}, {}
    in_groups = {p: settings.merged(ids[p][1:]).keys() for p in theirs}
    for name in next(iter(wanted.values()), ()):
        setters = {"lr", "lr_scale"} if name == "lr" else {name}
        free = (p for p in theirs if setters.isdisjoint(in_groups[p]))
        sources[name] = next(free, next(iter(theirs)) if settings.values[name] is None else None)
        if (source := sources[name]) and not _is_scheduled(settings, (0,), name):
            changes[name] = wanted[source][name]
    trial.configure(**changes)
    base = theirs[source] if (source := sources.get("lr")) else None

    # Parameters that still differ get groups that name them.
    members: dict[tuple[tuple[str, Any], ...], list[str]] = {}
    for p, options in wanted.items():
        own = trial._settings.merged(ids[p])
        differing = {
            name: value
            for name, value in options.items()
            if name != "lr" and own[name] != value and not _is_scheduled(settings, ids[p], name)
        }
        differing |= _lr_correction(trial, ids[p], theirs[p], base, step)
        if differing:
            members.setdefault(tuple(differing.items()), []).append(glob.escape(p.name))
    if members:
        added = [(names, dict(options)) for options, names in members.items()]
        changes["groups"] = [*settings.values["groups"].items(), *added]
        trial.configure(groups=changes["groups"])
    _warn_if_schedule_differs(trial, theirs, step)
    return changes


def _our_options(torch_class: TorchClass, optimizer: Optimizer, group: Options) -> dict[str, Any]:
    config = {name: group[name] for name in torch_class.options}
    has_its_rule = type(optimizer) in RULES.values()
    _, options = from_pytorch(torch_class.kind, config, with_its_rule=has_its_rule)
    declared = optimizer._settings.declared
    return {n: declared[n].clean(n, x) for n, x in {**options, **torch_class.implied}.items()}


def _is_scheduled(settings: Settings, ids: OptionIds, name: str) -> bool:
    return settings.declared[name].is_scheduled(settings.merged(ids).get(name))


def _lr_correction(
    optimizer: Optimizer, ids: OptionIds, group: Options, base: Options | None, step: int
) -> dict[str, float]:
    """Where possible an `lr_scale`, so that the group follows later changes of learning rate."""
    settings = optimizer._settings
    lr, scale = _learning_rate(optimizer, ids, step)
    if _is_scheduled(settings, ids, "lr_scale"):
        return {}
    if not _is_scheduled(settings, ids, "lr"):
        if math.isclose(lr, group["lr"], rel_tol=1e-6):
            return {}
        return {"lr_scale": scale * group["lr"] / lr} if lr else {"lr": group["lr"], "lr_scale": 1}
    # Under our schedule only the groups' ratios carry over. In a warm-up their `lr` may be 0.
    key = "initial_lr" if base and "initial_lr" in base and "initial_lr" in group else "lr"
    if "lr" in settings.merged(ids[1:]) or not base or not base[key]:
        return {}
    ratio = group[key] / base[key]
    return {} if math.isclose(scale, ratio, rel_tol=1e-6) else {"lr_scale": ratio}


def _warn_if_schedule_differs(
    optimizer: Optimizer, theirs: Mapping[Parameter, Options], step: int
) -> None:
    rates = {(option_ids(optimizer, p), group["lr"]) for p, group in theirs.items()}
    for ids, saved in sorted(rates):
        if not math.isclose(lr := _learning_rate(optimizer, ids, step)[0], saved, rel_tol=0.01):
            return warnings.warn(
                f"The state dict has lr={saved:g}, but this optimizer's schedule gives {lr:g} at "
                f"step {step}. Going on with the schedule.",
                stacklevel=4,
            )
