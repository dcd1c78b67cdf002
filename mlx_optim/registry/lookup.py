"""Optimizers by name, from configs that were written for PyTorch or Hugging Face."""

import pkgutil
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from mlx_optim import optimizers
from mlx_optim.core.optimizer import Optimizer
from mlx_optim.errors import BuildError, suggest
from mlx_optim.options.checks import letters
from mlx_optim.options.types import canonical
from mlx_optim.registry.pytorch import from_pytorch, is_pytorchs
from mlx_optim.tree.paths import Tree

# In Hugging Face's names, "torch", "bnb", "fused" and "paged" only choose an implementation.
_UNPAGED = {
    "adamw_torch": ("AdamW", None),  # PyTorch's state follows the weights, as ours does
    "adamw_torch_fused": ("AdamW", None),
    "adamw_32bit": ("AdamW", "float32"),
    "adamw_8bit": ("AdamW", "int8"),
    "adamw_bnb_8bit": ("AdamW", "int8"),
    "adamw_torch_8bit": ("AdamW", "int8"),
    "adamw_torch_4bit": ("AdamW", "int4"),
    "lion_32bit": ("Lion", "float32"),
    "lion_8bit": ("Lion", "int8"),
    "ademamix_32bit": ("AdEMAMix", "float32"),
    "ademamix_8bit": ("AdEMAMix", "int8"),
}
_HUGGING_FACE = {prefix + name: x for prefix in ("", "paged_") for name, x in _UNPAGED.items()}
"""The class and the precision for each value of `optim` in a config for that library's `Trainer`.
`schedule_free_adamw` and the like are our own spellings."""

NAMES = (*optimizers.__all__, *_HUGGING_FACE)

OptimizerName = str | type | Callable[[], type]

_PORTED = ("torch.optim.", "returnn.torch.optim.", "kospeech.optim.", "yamle.", "prodigyopt.")


def get_optimizer_class(class_name: OptimizerName) -> type[Optimizer]:
    """The optimizer class for a name, a dotted path, a class, or a function that returns one.

    Letter case, spaces and underscores in a name do not matter. The classes of PyTorch, RETURNN,
    kospeech, yamle and prodigyopt give their counterparts here, and nothing is imported for them.
    Any other dotted path is imported, so a config is as trusted as code.
    """
    found = _name_or_class(class_name)
    if isinstance(found, str):
        is_ours = "." not in found or found.lower().startswith(_PORTED)
        found = _look_up(found.rpartition(".")[2]) if is_ours else _import(found)
    if not (isinstance(found, type) and issubclass(found, Optimizer)):
        raise BuildError(f"Expected a name or a subclass of mlx_optim.Optimizer, not {found!r}.")
    return found


def get_optimizer(
    name: OptimizerName, parameters: Tree = None, optimizer_config: Mapping[str, Any] | None = None
) -> Optimizer:
    """An optimizer with PyTorch's defaults, its state made for `parameters` unless that is None.

    The name of a class of `torch.optim` also brings PyTorch's arithmetic, where that differs.
    `optimizer_config` holds options, as Python values or as YAML spells them. PyTorch's
    implementation switches, such as `foreach` and `fused`, are ignored. A name of Hugging Face's,
    such as "paged_adamw_8bit", brings its precision and the defaults of that library's `Trainer`,
    which the class alone does not.
    """
    config = {} if optimizer_config is None else optimizer_config
    if not isinstance(config, Mapping):
        raise BuildError(f"optimizer_config must be a dict, but is {config!r}.")
    items = parameters if isinstance(parameters, list) else ()
    if any(isinstance(item, dict) and isinstance(item.get("params"), list) for item in items):
        raise BuildError("Pass the model, and PyTorch's parameter groups as the option `groups`.")
    name = _name_or_class(name)
    if isinstance(name, str) and (theirs := match_name(name, _HUGGING_FACE)):
        config = _with_trainers_defaults(theirs, config)
    kind = get_optimizer_class(name)
    with_its_rule = isinstance(name, str) and is_pytorchs(name, kind, config)
    kind, options = from_pytorch(kind, config, with_its_rule=with_its_rule)
    optimizer = kind(**options)
    if parameters is not None:
        optimizer.init(parameters)
    return optimizer


def _with_trainers_defaults(name: str, config: Mapping[str, Any]) -> dict[str, Any]:
    """The config, with missing options filled in from what Hugging Face's `name` implies."""
    kind, precision = _HUGGING_FACE[name]
    implied: dict[str, Any] = {"lr": 5e-5, "weight_decay": 0.0, "precision": precision}
    if kind == "Lion":
        implied["betas"] = (0.9, 0.999)  # `Trainer` passes Adam's
    given = dict.fromkeys(str(option).strip() for option in config)
    return {option: x for option, x in implied.items() if not canonical(option, given)} | {**config}


def _name_or_class(given: OptimizerName) -> Any:
    """Call a function, and replace another library's class with its path."""
    found = given() if callable(given) and not isinstance(given, type) else given
    if isinstance(found, type):
        path = f"{found.__module__}.{found.__name__}"
        return path if path.startswith(_PORTED) else found
    return found.strip() if isinstance(found, str) else found


def match_name(name: str, known: Iterable[str]) -> str | None:
    """The known name that equals `name`, ignoring letter case, spaces, hyphens and underscores."""
    return next((each for each in known if letters(each) == letters(name)), None)


def _look_up(name: str) -> Any:
    if (known := match_name(name, NAMES)) is None:
        raise BuildError(f"There is no optimizer {name!r}. {suggest(name, NAMES)}")
    return getattr(optimizers, _HUGGING_FACE[known][0] if known in _HUGGING_FACE else known)


def _import(path: str) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        hint = ". Is its folder on PYTHONPATH?" if isinstance(error, ModuleNotFoundError) else ""
        raise BuildError(f"Cannot import the optimizer {path!r}: {error}{hint}") from error
