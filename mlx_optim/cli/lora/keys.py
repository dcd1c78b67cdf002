"""Every key of a config: how it is checked, and for those that mlx-lm lacks, a default and help."""

import re
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple, get_args

from mlx_lm.lora import CONFIG_DEFAULTS
from mlx_lm.tuner.callbacks import SUPPORT_CALLBACK

from mlx_optim.errors import BuildError, suggest
from mlx_optim.options import checks
from mlx_optim.options.checks import Check, count, flag, positive_count
from mlx_optim.precision.slots import Precision

_UNITS = {"": 1, "b": 1} | {
    f"{prefix}{suffix}": base**power
    for power, prefix in enumerate("kmg", start=1)
    for suffix, base in (("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024))
}
_FEWEST_BARE_BYTES = 100_000
_BELOW_ONE = checks.Number(0, 1, "[)")
_COUNT_OR_ALL = checks.Integer(-1)


class Key(NamedTuple):
    check: Check
    default: Any = None
    help: str | None = None
    """A key with help text gets our own flag, which replaces any flag of mlx-lm's."""


def key_of(spelling: Any) -> str:
    """Normalize a key, which may be spelt like its flag: `--batch-size` becomes `batch_size`."""
    return re.sub(r"[\s-]+", "_", str(spelling).strip().lstrip("-").lower())


def _text(name: str, value: Any) -> str:
    if isinstance(value, Mapping | list | bool):
        raise BuildError(f"{name} must be a name or a path, but is {value!r}.")
    return str(value).strip()


def mapping(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise BuildError(f"{name} must be keys with values, as in {{key: 1}}, but is {value!r}.")
    return {str(key).strip(): item for key, item in value.items()}


def _schedule(name: str, value: Any) -> dict[str, Any] | None:
    if isinstance(value, str):
        raise BuildError(
            f"{name} must be a schedule's name with its arguments, as in "
            f"{{name: cosine_decay, init: 1e-4, decay_steps: 1000}}, but is {value!r}. "
            "For a name alone, such as cosine, use lr_scheduler_type."
        )
    return mapping(name, value) or None


def _size(name: str, value: Any) -> int:
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*([a-z]*)", str(value).strip().lower())
    if match is None or match[2] not in _UNITS:
        raise BuildError(f"{name} must be a size such as 500MB or 2GB, but is {value!r}.")
    return round(float(match[1]) * _UNITS[match[2]])


def _memory_limit(name: str, value: Any) -> int:
    if not 0 < (size := _size(name, value)) < 2**63:
        raise BuildError(f"{name} must be a size such as 12GB, but is {value!r}.")
    if size < _FEWEST_BARE_BYTES and not (text := str(value).strip())[-1].isalpha():
        raise BuildError(f"{name} is {text}, which needs a unit, as in {text}GB or {text}MB.")
    return size


def _seed(name: str, value: Any) -> int:
    if (seed := checks.Integer()(name, value)) >= 2**32:
        raise BuildError(f"{name} must be below 2**32, NumPy's limit, but is {value!r}.")
    return seed


def _steps_or_share(name: str, value: Any) -> float:
    number = checks.non_negative(name, value)
    return number if 0 < number < 1 else count(name, value)


def _services(name: str, value: Any) -> str:
    listed = value if isinstance(value, list) else str(value).split(",")
    wanted = [item for item in listed if str(item).strip().lower() not in ("", "none")]
    return ",".join(checks.Choice(tuple(SUPPORT_CALLBACK))(name, item) for item in wanted)


LORA_KEYS: dict[str, Check] = {
    "rank": positive_count,
    "scale": checks.finite,
    "dropout": _BELOW_ONE,
    "keys": lambda name, value: list(checks.list_of(_text)(name, value)),
}


def _lora_parameters(name: str, value: Any) -> dict[str, Any]:
    given = {key_of(key): x for key, x in mapping(name, value).items() if x is not None}
    if given.pop("alpha", None) is not None:
        if "scale" not in given:
            raise BuildError(f"{name} takes a scale and no alpha. Set scale to alpha / rank.")
        warnings.warn(f"{name}.alpha does nothing, as in mlx-lm: scale is used.", stacklevel=1)
    checks.reject_unknown(name, given, LORA_KEYS)
    clean = {key: LORA_KEYS[key](f"{name}.{key}", item) for key, item in given.items()}
    return {**CONFIG_DEFAULTS[name], **clean}


_FEATURES = ("prompt_feature", "completion_feature", "text_feature", "chat_feature")
HUB_KEYS = ("path", "config", "train_split", "valid_split", "test_split", *_FEATURES, "mask_prompt")


def _hub_datasets(name: str, value: Any) -> list[dict[str, Any]] | None:
    if value in (False, {}):
        return None
    datasets = [mapping(name, each) for each in (value if isinstance(value, list) else [value])]
    for dataset in datasets:
        for key in dataset.keys() - HUB_KEYS:
            raise BuildError(f"{name} has no key {key!r}. {suggest(key, HUB_KEYS)}")
        if "path" not in dataset:
            raise BuildError(f"{name} needs a path, which is the dataset's name on the hub.")
    return datasets


MLX_LM_KEYS = {
    **dict.fromkeys(("model", "data", "adapter_path", "resume_adapter_file"), Key(_text)),
    **dict.fromkeys(("config", "project_name", *_FEATURES), Key(_text)),
    **dict.fromkeys(("train", "test", "mask_prompt"), Key(flag)),
    "grad_checkpoint": Key(
        flag,
        help="Compute each layer again in the backward pass, to hold fewer activations. Unless you "
        "choose, it is on only if the run needs it to fit.",
    ),
    **dict.fromkeys(("batch_size", "grad_accumulation_steps", "save_every"), Key(positive_count)),
    **dict.fromkeys(("steps_per_report", "steps_per_eval"), Key(positive_count)),
    **dict.fromkeys(("num_layers", "val_batches", "test_batches"), Key(_COUNT_OR_ALL)),
    "iters": Key(count),
    "max_seq_length": Key(checks.Integer(2)),
    "learning_rate": Key(checks.non_negative),
    "seed": Key(_seed),
    "trust_remote_code": Key(flag),
    "report_to": Key(_services),
    "hf_dataset": Key(_hub_datasets),
    "fine_tune_type": Key(checks.Choice(("lora", "dora", "full")), help="lora, dora or full."),
    "lora_parameters": Key(_lora_parameters, help="As in '{rank: 16, scale: 2, dropout: 0.05}'."),
    "optimizer": Key(
        _text,
        help="adam, adamw, muon, sgd or adafactor, as in mlx-lm; any other of mlx_optim's, such as "
        "lion or muon_with_adamw; a name of Hugging Face's, such as adamw_8bit; or the "
        "import path of your own.",
    ),
    "optimizer_config": Key(mapping, help="The optimizer's options, as in '{weight_decay: 0.1}'."),
    "lr_schedule": Key(
        _schedule, help="Any schedule, as in '{name: cosine_decay, init: 1e-4, decay_steps: 500}'."
    ),
}

KEYS: dict[str, Key] = {
    **{name: key._replace(default=CONFIG_DEFAULTS.get(name)) for name, key in MLX_LM_KEYS.items()},
    "clear_cache_threshold": Key(
        _size,
        help="Clear MLX's cache when it exceeds this size, as in 2GB. By default the cache may use "
        "the memory limit minus the run's predicted peak.",
    ),
    "lr_scheduler_type": Key(
        _text, help="A schedule of Hugging Face's, such as cosine, that peaks at the learning rate."
    ),
    "lr_scheduler_kwargs": Key(mapping, help="That schedule's options, as in '{num_cycles: 3}'."),
    "warmup_steps": Key(
        _steps_or_share,
        help="Updates over which the learning rate rises from 0. Below 1, a share of all updates.",
    ),
    "warmup_ratio": Key(checks.fraction, help="The warm-up, as a share of all the updates."),
    "precision": Key(
        checks.Choice(get_args(Precision)),
        help="How the optimizer's state is stored: float32 (the default), bfloat16, int8 or int4.",
    ),
    "max_grad_norm": Key(checks.non_negative, 0.0, "Clip the gradients to this global norm."),
    "lora_plus_ratio": Key(
        checks.positive, help="LoRA+: multiply the B matrices' learning rate by this."
    ),
    "ema_decay": Key(_BELOW_ONE, 0.0, "Validate and save a moving average of the weights."),
    "skip_nonfinite": Key(
        flag,
        True,
        "Skip an update with NaN or infinite gradients (the default). This and clipping hold all "
        "the gradients at once: with both off, peak memory falls by up to the gradients' size.",
    ),
    "per_tensor": Key(
        flag,
        False,
        "Apply --skip-nonfinite and --max-grad-norm to each tensor separately, so that no step "
        "holds all the gradients at once.",
    ),
    "chunked_loss": Key(
        flag,
        True,
        "Compute the loss without holding all the logits (the default), where possible.",
    ),
    "train_embeddings": Key(flag, False, "Also train the embedding, the last norm and the head."),
    "batches": Key(
        checks.Choice(("mlx_lm", "by_length")),
        "mlx_lm",
        "mlx_lm (the default), or by_length: every row once an epoch, in batches of similar length "
        "that are weighted by their number of target tokens.",
    ),
    "assistant_only": Key(flag, False, "Train on every assistant turn, and on nothing else."),
    "shard_weights": Key(
        flag, False, "Under mlx.launch, divide the weights, gradients and state between the ranks."
    ),
    "plan": Key(flag, False, "Print the memory plan, and stop."),
    "memory_limit": Key(
        _memory_limit,
        help="The limit on peak memory, as in 12GB. The default is what the device recommends.",
    ),
    "max_skipped_steps": Key(
        positive_count, 10, "Stop after this many skipped updates in a row (10 by default)."
    ),
    "resume": Key(flag, False, "Resume the run in the adapter path, exactly where it stopped."),
    "keep_checkpoints": Key(
        positive_count, 1, "How many recent checkpoints to keep (1 by default)."
    ),
    "resume_from": Key(
        count, help="Go back to the checkpoint of this iteration, and resume from there."
    ),
    "overwrite": Key(flag, False, "Replace the run in the adapter path."),
}


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def cleaned(given: Mapping[Any, Any]) -> dict[str, Any]:
    """Validate the values and normalize their keys. As in mlx-lm, null means unset."""
    values: dict[str, Any] = {}
    for spelling, value in given.items():
        name = key_of(spelling)
        if name.startswith("no_") and name[3:] in KEYS and KEYS[name[3:]].check is flag:
            name, value = name[3:], None if value is None else not flag(name, value)
        if name in CONFIG_DEFAULTS and name not in KEYS:
            raise BuildError(f"{name} is newer than this release of mlx_optim. Upgrade mlx_optim.")
        if name not in KEYS:
            raise BuildError(f"There is no key {spelling!r}. {suggest(name, KEYS)}")
        if name in values:
            raise BuildError(f"{name} is given twice, once as {spelling!r}.")
        values[name] = None if value is None else KEYS[name].check(name, value)
    return {name: value for name, value in values.items() if value is not None}
