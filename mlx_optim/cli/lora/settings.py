"""Every setting of the command, declared once.

An annotation has the setting's check and its meaning. From these come the flags, the YAML keys,
`--help` and the manual's tables. The class that declares a setting says what a resume does with it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Annotated, Any, NamedTuple, get_args, get_type_hints

from mlx_optim.cli.lora import values
from mlx_optim.cli.lora.values import below_one, count_or_all, mapping, path, size, text
from mlx_optim.options import checks
from mlx_optim.options.checks import Check, Choice, count, flag, non_negative, positive_count
from mlx_optim.precision.slots import Precision
from mlx_optim.run import RunConfig

Options = dict[str, Any]
Values = Mapping[str, Any]
STARTS = ("resume", "resume_from", "overwrite")


@dataclass(frozen=True, kw_only=True)
class Action:
    """What to do. A resumed run does not inherit these."""

    train: Annotated[bool, flag, "Train"] = False
    test: Annotated[bool, flag, "Print the test loss, after any training"] = False
    plan: Annotated[bool, flag, "Print the [memory plan](memory.md), and stop"] = False
    show_data: Annotated[int | None, count, "[Show this many rows](data.md), and stop"] = None
    config: Annotated[str | None, path, "A YAML or JSON file of keys, also `-c`"] = None
    adapter_path: Annotated[str, path, "The run's folder"] = "adapters"
    trust_remote_code: Annotated[bool, flag, "Run any code that comes with the model"] = False


@dataclass(frozen=True, kw_only=True)
class Free:
    """A resume may change these. The model and the data may move, but must stay the same."""

    model: Annotated[str, path, "A folder, or a name on the hub"] = "Qwen/Qwen3-0.6b"
    data: Annotated[str, path, "A [folder](data.md), or a hub name"] = "mlx-community/WikiSQL"
    hf_dataset: Annotated[list[Options] | None, values.datasets, "mlx-lm's hub datasets"] = None
    resume_adapter_file: Annotated[str | None, path, "Weights for a new run to start from"] = None
    epochs: Annotated[float | None, checks.positive, "The length, in place of `iters`"] = None
    val_batches: Annotated[int, count_or_all, "Batches in a validation, or -1 for all"] = 25
    test_batches: Annotated[int, count_or_all, "Batches in the test, or -1 for all"] = -1
    micro_batch_size: Annotated[int | None, positive_count, "Rows that a rank runs at once"] = None
    grad_checkpoint: Annotated[bool, flag, "Recompute each layer in the backward pass"] = False
    shard_weights: Annotated[bool, flag, "Divide the model between [Macs](distributed.md)"] = False
    memory_limit: Annotated[int | None, values.memory_limit, "The most to use, as in `12GB`"] = None
    clear_cache_threshold: Annotated[int | None, size, "Free MLX's cache above this size"] = None


@dataclass(frozen=True, kw_only=True)
class Changeable:
    """These affect the updates, so a resume logs any change."""

    batch_size: Annotated[int, positive_count, "Rows in a batch, over all ranks"] = 4
    grad_accumulation_steps: Annotated[int, checks.Integer(1, 100_000), "Batches in an update"] = 1
    learning_rate: Annotated[float, non_negative, "Unset, it is 1 for `prodigy`"] = 1e-5
    lr_schedule: Annotated[Options | None, values.schedule, "Any schedule, as data"] = None
    lr_scheduler_type: Annotated[str | None, text, "Hugging Face's, such as `cosine`"] = None
    lr_scheduler_kwargs: Annotated[Options | None, mapping, "That schedule's options"] = None
    warmup_steps: Annotated[float | None, values.warmup, "In updates; below 1, a share"] = None
    warmup_ratio: Annotated[float | None, checks.fraction, "The warm-up's share of the run"] = None
    optimizer_config: Annotated[
        Options, mapping, "The optimizer's [options](optimizers.md), alone or under its name"
    ] = field(default_factory=dict)
    precision: Annotated[
        Precision | None, Choice(get_args(Precision)), "[How the state is stored](precision.md)"
    ] = None
    max_grad_norm: Annotated[float, non_negative, "Clip to this global norm, unless 0"] = 0.0
    lora_plus_ratio: Annotated[float | None, checks.positive, "LoRA+'s factor, commonly 16"] = None
    skip_nonfinite: Annotated[bool, flag, "Use [the guard](troubleshooting.md#the-guard)"] = True


@dataclass(frozen=True, kw_only=True)
class Fixed:
    """A resume may not change these."""

    fine_tune_type: Annotated[str, Choice(("lora", "dora", "full")), "Or `dora` or `full`"] = "lora"
    num_layers: Annotated[int, values.layers, "Last layers, or -1 for all (`full`'s default)"] = 16
    lora_parameters: Annotated[
        Options, values.lora_parameters, "Each keeps its default. `keys` names the layers to adapt"
    ] = field(default_factory=values.LORA_DEFAULTS.copy)
    train_embeddings: Annotated[bool, flag, "Train the embedding, last norm and head too"] = False
    optimizer: Annotated[str, text, "A [name](#optimizer-names), or an import path"] = "adam"
    ema_decay: Annotated[float, below_one, "Keep a moving average of the weights, unless 0"] = 0.0
    per_tensor: Annotated[bool, flag, "Guard and clip each tensor alone, in less memory"] = False
    chunked_loss: Annotated[bool, flag, "Never hold all the logits, if that saves memory"] = True
    batches: Annotated[str, Choice(("by_length", "mlx_lm")), "Or as in `mlx_lm`"] = "by_length"
    max_seq_length: Annotated[int, checks.Integer(2), "Cut longer rows. Unset, it grows"] = 2048
    chat_template: Annotated[bool, flag, "Off, `prompt` and `completion` are just joined"] = True
    add_eos: Annotated[bool, flag, "End answers with EOS, if the template does not stop"] = True
    mask_prompt: Annotated[bool, flag, "Train only on the completion, or the last turn"] = False
    assistant_only: Annotated[bool, flag, "Train only on the assistant's turns"] = False
    prompt_feature: Annotated[str, text, "The key of a row's prompt"] = "prompt"
    completion_feature: Annotated[str, text, "The completion's key"] = "completion"
    chat_feature: Annotated[str, text, "The chat's key"] = "messages"
    text_feature: Annotated[str, text, "The plain text's key"] = "text"
    seed: Annotated[int, values.seed, "Seeds the adapters, dropout and the data's order"] = 0


@dataclass(frozen=True, kw_only=True)
class Settings(Fixed, Changeable, Free, RunConfig, Action):
    folder: str = field(init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "folder", self.adapter_path)
        super().__post_init__()

    @property
    def is_full(self) -> bool:
        return self.fine_tune_type == "full"


class Key(NamedTuple):
    check: Check
    meaning: str
    default: Any


_DEFAULTS = Settings()
KEYS = {
    name: Key._make([*hint.__metadata__, getattr(_DEFAULTS, name)])
    for name, hint in get_type_hints(Settings, include_extras=True).items()
    if name != "folder"
}
GROUPS = (Action, RunConfig, Free, Changeable, Fixed)


def keys_of(*groups: Any) -> list[str]:
    return [each.name for group in groups for each in fields(group) if each.name in KEYS]


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"
