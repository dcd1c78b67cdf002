"""Builds the optimizer that the settings describe, with its wrappers."""

import inspect
from collections.abc import Mapping
from typing import Any

from mlx_optim import compat
from mlx_optim.cli.lora.learning_rates import learning_rate
from mlx_optim.cli.lora.settings import Settings
from mlx_optim.cli.lora.values import mapping
from mlx_optim.core.averaging import AveragingOptimizer
from mlx_optim.core.updatable import Updatable
from mlx_optim.errors import BuildError, suggest
from mlx_optim.multi import muon_with_adamw
from mlx_optim.optimizers import LBFGS, SOAP
from mlx_optim.options.checks import PER_TENSOR
from mlx_optim.options.scalars import scaled
from mlx_optim.registry.lookup import NAMES, get_optimizer, match_name
from mlx_optim.run import Ranks
from mlx_optim.training import Accumulate, Ema
from mlx_optim.transforms import clip_by_global_norm, clip_by_norm
from mlx_optim.tree.paths import Tree

_OF_MLX_LM: dict[str, Any] = {
    name.lower(): getattr(compat, name) for name in ("Adam", "AdamW", "Muon", "SGD", "Adafactor")
}
"""These keep MLX's defaults, so that an mlx-lm config gives the same result here."""

_MUON_WITH_ADAMW = "muon_with_adamw"
_NAMES = (*_OF_MLX_LM, _MUON_WITH_ADAMW, *(x for x in NAMES if x.lower() not in _OF_MLX_LM))


def proper_name(name: str) -> str:
    if "." in name:  # the import path of a custom class
        return name
    if (known := match_name(name, _NAMES)) is None:
        raise BuildError(f"There is no optimizer {name!r}. {suggest(name, _NAMES)}")
    return known


def own_options(name: str, config: Mapping[str, Any]) -> dict[str, Any]:
    """This optimizer's options. mlx-lm puts them under its name; they may also stand alone."""
    own: dict[str, Any] = {}
    options, others = {}, []
    for key, value in config.items():
        is_section = isinstance(value, Mapping) and key != "groups" and "name" not in value
        if not (is_section or (value is None and match_name(key, _NAMES))):
            options[key] = value
        elif proper_name(key) == name:
            own |= mapping(f"optimizer_config.{key}", value or {})
        elif value:
            others.append(key)
    if others and not own:
        raise BuildError(f"optimizer_config is for {others[0]}, but the optimizer is {name}.")
    if others:  # one config for several optimizers, which mlx-lm's form is made for
        Ranks().say(f"Using the options for {name}, and not those for {', '.join(others)}.")
    for key in options.keys() & own.keys():
        raise BuildError(f"optimizer_config has {key} both alone and under {name}.")
    return options | own


def build(settings: Settings, model: Tree) -> Updatable:
    inner = _base_optimizer(settings, model)
    precision = settings.precision or getattr(inner, "precision", None)  # adamw_8bit has its own
    storage: dict[str, Any] = {"precision": precision} if precision else {}
    if isinstance(inner, LBFGS) and (settings.ema_decay or settings.grad_accumulation_steps > 1):
        raise BuildError("LBFGS searches on each batch, so takes no ema_decay or accumulation.")
    if isinstance(inner, LBFGS | SOAP) and settings.shard_weights:
        raise BuildError(f"{inner.KIND} needs whole tensors, so cannot run with --shard-weights.")
    if settings.shard_weights and settings.train_embeddings and not settings.is_full:
        raise BuildError("With --shard-weights, --train-embeddings needs --fine-tune-type full.")
    if settings.ema_decay:
        inner = Ema(inner, settings.ema_decay, **storage)
    if settings.grad_accumulation_steps > 1:
        inner = Accumulate(inner, settings.grad_accumulation_steps, **storage)
    return inner


def is_averaged(optimizer: Updatable) -> bool:
    inner = optimizer.optimizer if isinstance(optimizer, Accumulate) else optimizer
    return isinstance(inner, Ema | AveragingOptimizer)


def _base_optimizer(settings: Settings, model: Tree) -> Updatable:
    name, lr, options = settings.optimizer, learning_rate(settings), _options(settings)
    if name == _MUON_WITH_ADAMW:
        # With this scaling, Muon's updates already match AdamW's.
        is_matched = options.get("scale_by") == "adamw_rms"
        defaults = inspect.signature(muon_with_adamw).parameters
        ratio = defaults["adamw_lr"].default / defaults["lr"].default
        options.setdefault("adamw_lr", lr if is_matched else scaled(lr, ratio))
        return muon_with_adamw(model, lr, **options)
    if name not in _OF_MLX_LM:
        return get_optimizer(name, None, {"lr": lr} | options)
    in_mlx = inspect.signature(_OF_MLX_LM[name].__init__).parameters
    given = None if name == "adafactor" and options["relative_step"] else lr
    optimizer = _OF_MLX_LM[name](given, **{key: x for key, x in options.items() if key in in_mlx})
    optimizer.configure(**{key: x for key, x in options.items() if key not in in_mlx})
    return optimizer  # type: ignore[no-any-return]


def _options(settings: Settings) -> dict[str, Any]:
    options = dict(settings.optimizer_config)
    for key in options.keys() & {"lr", "learning_rate", "skip_nonfinite", "precision"}:
        raise BuildError(f"Move {key} out of optimizer_config, to the top level.")
    guard = PER_TENSOR if settings.per_tensor else True
    options["skip_nonfinite"] = settings.skip_nonfinite and guard
    if settings.precision:
        options["precision"] = settings.precision
    if settings.max_grad_norm:
        earlier = options.get("transforms") or []
        listed = earlier if isinstance(earlier, list) else [earlier]
        clip = clip_by_norm if settings.per_tensor else clip_by_global_norm
        options["transforms"] = [*listed, clip(settings.max_grad_norm)]
    if settings.lora_plus_ratio:
        if settings.is_full:
            raise BuildError("lora_plus_ratio needs LoRA or DoRA, but fine_tune_type is full.")
        groups = options.get("groups") or []
        pairs = groups if isinstance(groups, list) else mapping("groups", groups).items()
        options["groups"] = [("*.lora_b", {"lr_scale": settings.lora_plus_ratio}), *pairs]
    return options
