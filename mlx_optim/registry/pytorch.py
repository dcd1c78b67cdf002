"""Where PyTorch's optimizers have other defaults, spellings and options than this package's."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import mlx.core as mx

from mlx_optim import optimizers as ours
from mlx_optim.core.optimizer import Optimizer
from mlx_optim.errors import BuildError
from mlx_optim.options import checks
from mlx_optim.options.types import canonical, canonical_names
from mlx_optim.registry import pytorch_rules as rules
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
    rules.TorchAdafactor: {"lr": 1e-2, "eps": (None, 1e-3)},
    rules.TorchMuon: {"eps": 1e-7, "ns_dtype": "bfloat16"},
    rules.TorchRAdam: {DECOUPLED: False},
}

SPELLINGS: dict[type[Optimizer], dict[str, str]] = {
    ours.Adafactor: {"beta2_decay": "decay_rate", "d": "clip_threshold"},
    ours.Muon: {"adjust_lr_fn": "scale_by"},
    ours.NorMuon: {"adjust_lr_fn": "scale_by"},
    ours.Prodigy: {"decouple": DECOUPLED, "use_bias_correction": "bias_correction"},  # prodigyopt
}

_SCALES = {"none": "matrix", "original": "matrix", "match_rms_adamw": "adamw_rms"}

_SWITCHES = ("foreach", "fused", "capturable", "differentiable", "use_triton", "fsdp_in_use")
"""Options that only choose an implementation, and change no result."""


class maximize(Builtin):
    """Negate the gradients, for gradient ascent."""

    def _apply(self, gradients: Sequence[mx.array], context: Context) -> list[mx.array]:
        return [-gradient for gradient in gradients]


def is_pytorchs(name: str, kind: type[Optimizer], config: Mapping[str, Any]) -> bool:
    """Whether the name means PyTorch's class. A bare one does, unless an option rules it out."""
    # These show that a config is for transformers' or kospeech's class of the same name.
    telltale = dict.fromkeys(kind._options.keys() & {*rules.FIXED_FLAGS, "degenerated_to_sgd"})
    foreign = [option for option in config if canonical(str(option).strip(), telltale)]
    if not name.lower().startswith("torch.optim."):
        return "." not in name and not foreign
    if foreign:
        raise BuildError(f"{name} has no option {foreign[0]!r}. mlx_optim.{kind.__name__} has.")
    return True


def from_pytorch(
    kind: type[Optimizer], config: Mapping[str, Any], *, with_its_rule: bool
) -> tuple[type[Optimizer], dict[str, Any]]:
    """The class and the options for a config with PyTorch's spellings and defaults.

    The class has PyTorch's arithmetic if `with_its_rule`, and otherwise that of `kind`.
    """
    accepted, spellings = inspect.signature(kind).parameters, SPELLINGS.get(kind, {})
    extra = [*_SWITCHES, *spellings, "maximize"]
    extra += {ours.Adam: [DECOUPLED], ours.Prodigy: ["slice_p"]}.get(kind, [])
    as_adamw = ["cautious_decay"] if kind is ours.Adam else []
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
    if given.get("slice_p") is not None and checks.finite("slice_p", given["slice_p"]) != 1:
        raise BuildError(f"Prodigy here always has slice_p=1, not {given['slice_p']!r}.")
    if checks.flag("maximize", given.get("maximize", False)):
        later = check_transforms("transforms", options.get("transforms"))
        options["transforms"] = (maximize(), *later)
    if kind is ours.Adam and checks.flag(DECOUPLED, given.get(DECOUPLED, False)):
        kind, options = ours.AdamW, {"weight_decay": 0.0} | options
    growth = str(options.get("growth_rate")).strip().lower().lstrip("+.")  # YAML spells it .inf
    if kind is ours.Prodigy and growth in ("inf", "infinity"):
        options["growth_rate"] = None

    defaults = {"bias_correction": True} if "bias_correction" in accepted else {}
    built = rules.RULES.get(kind, kind) if with_its_rule else kind
    options = defaults | _DEFAULTS.get(kind, {}) | _DEFAULTS.get(built, {}) | options
    if kind is ours.Adafactor:
        options = _adafactor(built, options)
    return built, {canonical(name, accepted) or name: value for name, value in options.items()}


def first_eps(kind: type[Optimizer]) -> float:
    """What None means as the first `eps` of an Adafactor."""
    is_pytorchs = issubclass(kind, rules.TorchAdafactor)
    return rules.TorchAdafactor.FLOAT32_EPS if is_pytorchs else ours.Adafactor.DEFAULT_EPS[0]


def _adafactor(kind: type[Optimizer], options: dict[str, Any]) -> dict[str, Any]:
    """PyTorch's Adafactor always uses a given `lr`, and accepts None as the first `eps`."""
    if kind is rules.TorchAdafactor and checks.is_none(options["lr"]):
        options = options | {"lr": _DEFAULTS[kind]["lr"]}
    eps = options.get("eps")
    if isinstance(eps, list | tuple) and len(eps) == 2 and checks.is_none(eps[0]):
        options = options | {"eps": (first_eps(kind), eps[1])}
    return {"relative_step": options.get("lr") is None} | options
