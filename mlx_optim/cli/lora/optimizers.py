"""Builds the optimizer that the settings describe, with its wrappers."""

import inspect
import warnings
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from mlx_optim import compat
from mlx_optim.cli.lora.keys import mapping
from mlx_optim.cli.lora.learning_rates import learning_rate
from mlx_optim.core.averaging import AveragingOptimizer
from mlx_optim.core.updatable import Updatable
from mlx_optim.errors import BuildError, suggest
from mlx_optim.multi import muon_with_adamw
from mlx_optim.optimizers import LBFGS, SOAP
from mlx_optim.options.checks import PER_TENSOR
from mlx_optim.options.scalars import Scalar, scaled
from mlx_optim.registry.lookup import NAMES, get_optimizer, match_name
from mlx_optim.training import Accumulate, Ema
from mlx_optim.transforms import clip_by_global_norm, clip_by_norm
from mlx_optim.tree.paths import Tree

_OF_MLX_LM: dict[str, Any] = {
    name.lower(): getattr(compat, name) for name in ("Adam", "AdamW", "Muon", "SGD", "Adafactor")
}
"""These keep MLX's defaults, so that an mlx-lm config gives the same result here."""

_MUON_WITH_ADAMW = "muon_with_adamw"
_NAMES = (
    *_OF_MLX_LM,
    _MUON_WITH_ADAMW,
    *(name for name in NAMES if name.lower() not in _OF_MLX_LM),
)
_TOP_LEVEL_KEYS = {
    "lr": "learning_rate",
    "learning_rate": "learning_rate",
    "skip_nonfinite": "skip_nonfinite",
    "precision": "precision",
}


@dataclass(frozen=True)
class Built:
    optimizer: Updatable
    averaging: Any
    """The optimizer or wrapper whose averaged weights are the run's result, or None."""

    def result(self, model: Tree) -> AbstractContextManager[None]:
        """Return a context in which the model holds the weights to validate and to save."""
        return nullcontext() if self.averaging is None else self.averaging.averaged(model)


def proper_name(name: str) -> str:
    if "." in name:  # the import path of a custom class
        return name
    if (known := match_name(name, _NAMES)) is None:
        raise BuildError(f"There is no optimizer {name!r}. {suggest(name, _NAMES)}")
    return known


def own_options(name: str, config: Mapping[str, Any]) -> dict[str, Any]:
    """This optimizer's options. mlx-lm puts them under its name; they may also stand alone."""
    options, others = {}, []
    for key, value in config.items():
        is_section = isinstance(value, Mapping) and key != "groups" and "name" not in value
        if not (is_section or (match_name(key, _NAMES) and not isinstance(value, str))):
            options[key] = value
        elif proper_name(key) == name:
            options |= mapping(f"optimizer_config.{key}", value or {})
        elif value:
            others.append(key)
    if others and not options:
        warnings.warn(
            f"optimizer_config has options for {others[0]}, but the optimizer is {name}.",
            stacklevel=1,
        )
    return options


def build(settings: SimpleNamespace, model: Tree, accumulate: Any = Accumulate) -> Built:
    inner: Any = _base_optimizer(settings, model)
    precision: Any = getattr(inner, "precision", settings.precision or "float32")
    is_wrapped = settings.ema_decay or settings.grad_accumulation_steps > 1
    if isinstance(inner, LBFGS) and is_wrapped:
        raise BuildError(
            "LBFGS evaluates each batch several times, so it takes neither ema_decay nor "
            "grad_accumulation_steps."
        )
    if isinstance(inner, LBFGS | SOAP) and settings.shard_weights:
        raise BuildError(f"{inner.KIND} needs whole tensors, so cannot run with --shard-weights.")
    if settings.shard_weights and settings.train_embeddings and settings.fine_tune_type != "full":
        raise BuildError("With --shard-weights, --train-embeddings needs --fine-tune-type full.")
    if settings.ema_decay:
        inner = Ema(inner, settings.ema_decay, precision=precision)
    averaging = inner if isinstance(inner, Ema | AveragingOptimizer) else None
    if settings.grad_accumulation_steps > 1:
        inner = accumulate(inner, settings.grad_accumulation_steps, precision=precision)
    return Built(inner, averaging)


def _base_optimizer(settings: SimpleNamespace, model: Tree) -> Updatable:
    name, lr, options = settings.optimizer, learning_rate(settings), _options(settings)
    if name == _MUON_WITH_ADAMW:
        options.setdefault("adamw_lr", _adamw_learning_rate(lr, options))
        return muon_with_adamw(model, lr, **options)
    if name not in _OF_MLX_LM:
        return get_optimizer(name, None, {"lr": lr} | options)
    in_mlx = inspect.signature(_OF_MLX_LM[name].__init__).parameters
    optimizer = _OF_MLX_LM[name](lr, **{key: x for key, x in options.items() if key in in_mlx})
    optimizer.configure(**{key: x for key, x in options.items() if key not in in_mlx})
    return optimizer  # type: ignore[no-any-return]


def _options(settings: SimpleNamespace) -> dict[str, Any]:
    options = dict(settings.optimizer_config)
    for key in options.keys() & _TOP_LEVEL_KEYS.keys():
        raise BuildError(f"Move {key} out of optimizer_config, to the key {_TOP_LEVEL_KEYS[key]}.")
    options["skip_nonfinite"] = settings.skip_nonfinite and (
        PER_TENSOR if settings.per_tensor else True
    )
    if settings.precision:
        options["precision"] = settings.precision
    if settings.max_grad_norm:
        earlier = options.get("transforms") or []
        listed = earlier if isinstance(earlier, list) else [earlier]
        clip = clip_by_norm if settings.per_tensor else clip_by_global_norm
        options["transforms"] = [*listed, clip(settings.max_grad_norm)]
    if settings.lora_plus_ratio:
        if settings.fine_tune_type == "full":
            raise BuildError("lora_plus_ratio needs LoRA or DoRA, but fine_tune_type is full.")
        groups = options.get("groups") or []
        pairs = groups if isinstance(groups, list) else mapping("groups", groups).items()
        options["groups"] = [("*.lora_b", {"lr_scale": settings.lora_plus_ratio}), *pairs]
    return options


def _adamw_learning_rate(lr: Scalar, options: Mapping[str, Any]) -> Scalar:
    """Scale Muon's learning rate by the ratio of the two defaults, to get AdamW's.

    With `scale_by="adamw_rms"`, Muon's updates already match AdamW's, so both use the same one.
    """
    if options.get("scale_by") == "adamw_rms":
        return lr
    defaults = inspect.signature(muon_with_adamw).parameters
    ratio = defaults["adamw_lr"].default / defaults["lr"].default
    return scaled(lr, ratio)  # type: ignore[no-any-return]
