"""Optimizers by name, from configs that were written for PyTorch or Hugging Face."""

import pkgutil
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from mlx_optim import optimizers
from mlx_optim.core.optimizer import Optimizer
from mlx_optim.errors import BuildError, suggest
from mlx_optim.registry import huggingface
from mlx_optim.registry.pytorch import from_pytorch
from mlx_optim.tree.paths import Tree

NAMES = (*optimizers.__all__, *huggingface.NAMES)

OptimizerName = str | type | Callable[[], type]

_PORTED_PACKAGES = (
    "torch.optim.",
    "returnn.torch.optim.",
    "kospeech.optim.",
    "yamle.",
    "prodigyopt.",
)


def get_optimizer_class(class_name: OptimizerName) -> type[Optimizer]:
    """The optimizer class for a name, a dotted path, a class, or a function that returns one.

    Letter case, spaces and underscores in a name do not matter. The classes of PyTorch, RETURNN,
    kospeech, yamle and prodigyopt give their counterparts here, and nothing is imported for them.
    Any other dotted path is imported, so a config is as trusted as code.
    """
    found: Any = class_name
    if callable(found) and not isinstance(found, type):
        found = found()
    if isinstance(found, type) and (path := _path(found)).startswith(_PORTED_PACKAGES):
        found = path
    if isinstance(found, str):
        name = found.strip()
        is_ours = "." not in name or name.lower().startswith(_PORTED_PACKAGES)
        found = _look_up(name.rpartition(".")[2]) if is_ours else _import(name)
    if not (isinstance(found, type) and issubclass(found, Optimizer)):
        raise BuildError(
            f"Expected an optimizer's name or a subclass of mlx_optim.Optimizer, not {found!r}."
        )
    return found


def get_optimizer(
    name: OptimizerName, parameters: Tree = None, optimizer_config: Mapping[str, Any] | None = None
) -> Optimizer:
    """An optimizer with PyTorch's defaults, its state made for `parameters` unless that is None.

    `optimizer_config` holds options, as Python values or as YAML spells them. PyTorch's
    implementation switches, such as `foreach` and `fused`, are ignored. A name of Hugging Face's,
    such as "paged_adamw_8bit", brings its precision and the defaults of that library's `Trainer`,
    which the class alone does not.
    """
    config = {} if optimizer_config is None else optimizer_config
    if not isinstance(config, Mapping):
        raise BuildError(f"optimizer_config must be a dict, but is {config!r}.")
    if isinstance(parameters, list) and any(_is_param_group(item) for item in parameters):
        raise BuildError("Pass the model, and PyTorch's parameter groups as the option `groups`.")
    if isinstance(name, str) and (theirs := match_name(name, huggingface.NAMES)):
        config = huggingface.from_huggingface(theirs, config)
    kind, options = from_pytorch(get_optimizer_class(name), config)
    optimizer = kind(**options)
    if parameters is not None:
        optimizer.init(parameters)
    return optimizer


def match_name(name: str, known: Iterable[str]) -> str | None:
    """The known name that equals `name`, ignoring letter case, spaces, hyphens and underscores."""
    return next((each for each in known if _letters(each) == _letters(name)), None)


def _letters(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).lower()


def _look_up(name: str) -> Any:
    if (known := match_name(name, NAMES)) is None:
        raise BuildError(f"There is no optimizer {name!r}. {suggest(name, NAMES)}")
    return huggingface.NAMES[known][0] if known in huggingface.NAMES else getattr(optimizers, known)


def _import(path: str) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        hint = ". Is its folder on PYTHONPATH?" * isinstance(error, ModuleNotFoundError)
        raise BuildError(f"Cannot import the optimizer {path!r}: {error}{hint}") from error


def _path(kind: type) -> str:
    return f"{kind.__module__}.{kind.__name__}"


def _is_param_group(item: Any) -> bool:
    return isinstance(item, dict) and isinstance(item.get("params"), list)
