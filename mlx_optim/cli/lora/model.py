"""Loads the model, and chooses what is trained."""

import copy
import hashlib
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx_lm
from mlx.utils import tree_flatten
from mlx_lm.tuner.utils import linear_to_lora_layers
from mlx_lm.utils import get_total_parameters

from mlx_optim.cli.lora.head import used_parameters
from mlx_optim.cli.lora.layers import drop_activations
from mlx_optim.cli.lora.settings import Settings
from mlx_optim.errors import BuildError, suggest
from mlx_optim.quirks.random import same_random_state
from mlx_optim.training.recompute import trainable
from mlx_optim.tree.model import index_model
from mlx_optim.tree.paths import dotted
from mlx_optim.tree.shards import shardings_of

_SAMPLED = 256


def load(settings: Settings) -> Any:
    """The model and its tokenizer. No weight is read until it is used."""
    trust = {"trust_remote_code": settings.trust_remote_code}
    try:
        return mlx_lm.load(settings.model, tokenizer_config=trust, lazy=True, **trust)
    except (OSError, ValueError) as error:
        raise BuildError(f"Cannot load the model {settings.model!r}: {error}") from None


def context_of(model: Any, tokenizer: Any) -> int:
    """The most tokens that the model was made for. A tokenizer that knows no limit gives 1e30."""
    parts = (model, getattr(model, "language_model", None))
    names = ("max_position_embeddings", "n_positions")
    limits = (getattr(getattr(x, "args", None), name, None) for x in parts for name in names)
    return int(next(filter(None, limits), tokenizer.model_max_length))


def parameter_counts(model: Any, settings: Settings) -> tuple[int, int]:
    """How many parameters the run trains, and how many the model has without adapters."""
    with same_random_state():
        adapt(twin := copy.deepcopy(model), replace(settings, grad_checkpoint=False))
    return sum(x.size for x in trainable(twin).values()), get_total_parameters(model)


def add_trained_adapters(model: Any, folder: str) -> None:
    """Unlike mlx-lm's loader, this takes trained embeddings beside the adapters."""
    try:
        config = json.loads(Path(folder, "adapter_config.json").read_bytes())
        if (kind := config.get("fine_tune_type", "lora")) != "full":
            layers, parameters = config["num_layers"], config["lora_parameters"]
            linear_to_lora_layers(model, layers, parameters, kind == "dora")
        saved: Any = mx.load(str(Path(folder, "adapters.safetensors")))
        model.load_weights(list((weights_of(model) | saved).items()), strict=True)
    except (OSError, ValueError, RuntimeError, KeyError, TypeError, AttributeError) as error:
        raise BuildError(
            f"Cannot load the adapters in {folder!r}: {error}\n"
            "To test the model without any, pass --adapter-path ''."
        ) from None


def with_layers_checked(model: Any, settings: Settings, is_default: bool) -> Settings:
    """Check the layers that a new run names. A default `num_layers` shrinks to the model's."""
    wanted, count = settings.num_layers, len(model.layers)
    if wanted > count and not is_default:
        raise BuildError(f"num_layers is {wanted}, but the model has only {count}. -1 means all.")
    settings = replace(settings, num_layers=min(wanted, count))
    # Beside trained embeddings mlx-lm takes only merged adapters, which quantizing would lose.
    quantized = sorted(path for path, module in model.named_modules() if "scales" in module)
    if settings.train_embeddings and quantized:
        raise BuildError(
            f"--train-embeddings needs a model that is not quantized, as {quantized[0]} is."
        )
    if not settings.is_full:
        parts = (*model.layers[-max(wanted, 0) :], model)
        names = [name for part in parts for name, _ in part.named_modules() if name]
        for key in (key for key in settings.lora_parameters.get("keys", ()) if key not in names):
            whole = next((name for name in names if name.endswith(f".{key}")), key)
            raise BuildError(f"No trained layer has the key {key!r}. {suggest(whole, names)}")
    return settings


def adapt(model: Any, settings: Settings) -> None:
    """Freeze the model, except its last layers or the adapters that this adds to them."""
    mx.random.seed(settings.seed)
    model.freeze()
    if settings.is_full:
        for layer in model.layers[-max(settings.num_layers, 0) :]:
            layer.unfreeze()
        if packed := [name for name, x in trainable(model).items() if x.dtype == mx.uint32]:
            raise BuildError(f"Cannot train {packed[0]}, which is quantized. Use lora or dora.")
    else:
        is_dora = settings.fine_tune_type == "dora"
        try:
            linear_to_lora_layers(model, settings.num_layers, settings.lora_parameters, is_dora)
        except ValueError as error:
            raise BuildError(f"Cannot add the adapters: {error}") from None
    if not trainable(model):
        raise BuildError("Nothing would be trained: lora_parameters.keys names no layer.")
    if settings.train_embeddings:
        _unfreeze_embeddings(model)
    drop_activations(model, settings)


def _unfreeze_embeddings(model: Any) -> None:
    """Unfreeze the weights outside the layers that a text input uses, whatever their names."""
    inside = {id(module) for layer in model.layers for module in layer.modules()}
    modules = {path: module for path, module in model.named_modules() if id(module) not in inside}
    outside = {
        f"{path}.{key}".lstrip("."): (module, key)
        for path, module in modules.items()
        for key, value in module.items()
        if isinstance(value, mx.array) and mx.issubdtype(value.dtype, mx.floating)
    }
    for module, key in outside.values():
        module.unfreeze(recurse=False, keys=key)
    used = used_parameters(model, lambda: model(mx.array([[0, 1]])))
    for name, (module, key) in outside.items():
        if name not in used:
            module.freeze(recurse=False, keys=key)


def start_from(model: Any, file: str, is_resumed: bool) -> None:
    """Load an earlier run's weights. A new run must train, and so save, every one of them."""
    try:
        saved: Any = mx.load(file)
    except (ValueError, RuntimeError) as error:
        raise BuildError(f"Cannot read resume_adapter_file {file!r}: {error}") from None
    own = weights_of(model)
    fitting = {name: weight for name, weight in saved.items() if name in own}
    for name, weight in fitting.items():
        if weight.shape != (shape := own[name].shape):
            raise BuildError(f"{file} has {name} as {weight.shape}, but this run as {shape}.")
    if not fitting:
        raise BuildError(f"{file} has none of this model's weights. A checkpoint needs --resume.")
    model.load_weights(list(fitting.items()), strict=False)
    if is_resumed:
        return
    if lost := sorted(saved.keys() - trainable(model).keys()):
        raise BuildError(
            f"This run would not train or save {len(lost)} weights of {file}, such as {lost[0]}, "
            "so its adapters would give another model. Use the earlier run's --fine-tune-type, "
            "--num-layers, keys and --train-embeddings, or fuse that run and pass it as --model."
        )
    try:  # adapters do not hold their scale, but the config beside them does
        config = json.loads(Path(file).with_name("adapter_config.json").read_bytes())
        scale = float(config["lora_parameters"]["scale"])
    except (OSError, ValueError, KeyError, TypeError):
        return
    for own in {layer.scale for layer in model.modules() if "lora_a" in layer} - {scale}:
        raise BuildError(f"{file} had a scale of {scale}, and would give another model with {own}.")


def fingerprint(model: Any) -> str:
    """Identify the base model by a hash of the first values of each frozen weight."""
    digest, weights = hashlib.sha256(), weights_of(model)
    shardings = {dotted(path): x for path, x in shardings_of(index_model(model)).items()}
    for name in sorted(weights.keys() - trainable(model).keys()):
        weight = shardings[name].gather(weights[name]) if name in shardings else weights[name]
        start = weight.reshape(-1)[:_SAMPLED].tolist()
        digest.update(repr((name, weight.shape, start)).encode())
    return digest.hexdigest()


def weights_of(module: Any) -> dict[str, mx.array]:
    return dict(tree_flatten(module.parameters()))
