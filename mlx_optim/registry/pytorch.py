"""Where PyTorch's optimizers have other defaults, spellings and options than this package's."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from mlx_optim import optimizers as ours
from mlx_optim.core.optimizer import Optimizer
from mlx_optim.errors import BuildError
from mlx_optim.options import checks
from mlx_optim.options.types import canonical, canonical_names
from mlx_optim.transforms.base import Builtin, Context, check_transforms

DECOUPLED = "decoupled_weight_decay"

_DEFAULTS: dict[type[Optimizer], dict[str, Any]] = {
    ours.AdaDelta: {"lr": 1.0, "rho": 0.9},
    ours.AdaGrad: {"lr": 1e-2, "eps": 1e-10},
    ours.Adam: {"lr": 1e-3},
    ours.AdamW: {"lr": 1e-3},
    ours.Adamax: {"lr": 2e-3},
    ours.LBFGS: {"line_search_fn": None},
    ours.Lion: {"lr": 1e-4, "betas": (0.9, 0.99)},  # RETURNN's, since PyTorch has none
    ours.Muon: {"lr": 1e-3, "weight_decay": 0.1},
    ours.NorMuon: {"lr": 1e-3, "weight_decay": 0.1},
    ours.RmsProp: {"lr": 1e-2},
    ours.Sgd: {"lr": 1e-3},
}

SPELLINGS: dict[type[Optimizer], dict[str, str]] = {
    ours.Adafactor: {"beta2_decay": "decay_rate", "d": "clip_threshold"},
    ours.Muon: {"adjust_lr_fn": "scale_by"},
    ours.NorMuon: {"adjust_lr_fn": "scale_by"},
    ours.Prodigy: {"decouple": DECOUPLED, "use_bias_correction": "bias_correction"},  # prodigyopt
}

_SCALES = {"none": "matrix", "original": "matrix", "match_rms_adamw": "adamw_rms"}

_FIXED: dict[type[Optimizer], dict[str, Any]] = {
    ours.Prodigy: {"slice_p": 1},
    ours.RAdam: {DECOUPLED: True},
}
"""Options of which only one value has a counterpart."""

_SWITCHES = ("foreach", "fused", "capturable", "differentiable", "use_triton", "fsdp_in_use")
"""Options that only choose an implementation, and change no result."""


@dataclass(frozen=True)
class maximize(Builtin):
    """Negate the gradients, for gradient ascent."""

    def _apply(self, gradients: Sequence[mx.array], context: Context) -> list[mx.array]:
        return [-gradient for gradient in gradients]


def from_pytorch(
    kind: type[Optimizer], config: Mapping[str, Any]
) -> tuple[type[Optimizer], dict[str, Any]]:
    """The class and the options that do what PyTorch does with this config."""
    accepted, spellings = inspect.signature(kind).parameters, SPELLINGS.get(kind, {})
    extra = [*_SWITCHES, *spellings, *_FIXED.get(kind, {}), "maximize"]
    extra += [DECOUPLED] * (kind is ours.Adam)
    as_adamw = ["cautious_decay"] * (kind is ours.Adam)
    known = dict.fromkeys([*kind._options, *accepted, *extra, *as_adamw])
    given = canonical_names(config, known, kind.__name__)
    if "adjust_lr_fn" in spellings.keys() & given.keys():
        word = checks.Choice(tuple(_SCALES))("adjust_lr_fn", given["adjust_lr_fn"])
        given["adjust_lr_fn"] = _SCALES[word]

    options = {name: value for name, value in given.items() if name not in extra}
    for theirs in spellings.keys() & given.keys():
        if spellings[theirs] in options:
            raise BuildError(f"{kind.__name__} was given both {theirs} and {spellings[theirs]}.")
        options[spellings[theirs]] = given[theirs]
    _require_fixed(kind, given)
    if checks.flag("maximize", given.get("maximize", False)):
        later = check_transforms("transforms", options.get("transforms"))
        options["transforms"] = (maximize(), *later)
    if kind is ours.Adam and checks.flag(DECOUPLED, given.get(DECOUPLED, False)):
        kind, options = ours.AdamW, {"weight_decay": 0.0} | options
    if kind is ours.Adafactor:
        options = _adafactor(options)
    if kind is ours.Prodigy and _is_infinity(options.get("growth_rate")):
        options["growth_rate"] = None

    defaults = {"bias_correction": True} if "bias_correction" in accepted else {}
    options = defaults | _DEFAULTS.get(kind, {}) | options
    return kind, {canonical(name, accepted) or name: value for name, value in options.items()}


def _require_fixed(kind: type[Optimizer], given: Mapping[str, Any]) -> None:
    for name, only in _FIXED.get(kind, {}).items():
        tidy = checks.flag if isinstance(only, bool) else checks.finite
        if given.get(name) is not None and tidy(name, given[name]) != only:
            raise BuildError(
                f"{kind.__name__} here always has {name}={only!r}, not {given[name]!r}."
            )


def _is_infinity(value: Any) -> bool:
    """Whether the value is infinity, as Python, JSON or YAML spells it."""
    return str(value).strip().lower().lstrip("+.") in ("inf", "infinity")


def _adafactor(options: dict[str, Any]) -> dict[str, Any]:
    """PyTorch's Adafactor always uses a given `lr`, and accepts None as the first `eps`."""
    eps = options.get("eps")
    if isinstance(eps, list | tuple) and len(eps) == 2 and eps[0] is None:
        options = options | {"eps": (ours.Adafactor.DEFAULT_EPS[0], eps[1])}
    return {"relative_step": options.get("lr") is None} | options
