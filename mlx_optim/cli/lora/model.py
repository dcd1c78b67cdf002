"""Loads the model, and chooses what is trained."""

import hashlib
import json
import warnings
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx_lm
from mlx.utils import tree_flatten
from mlx_lm.tuner.utils import linear_to_lora_layers, load_adapters

from mlx_optim.cli.lora.head import used_parameters
from mlx_optim.cli.lora.settings import Settings
from mlx_optim.errors import BuildError, suggest
from mlx_optim.training.recompute import checkpointed
from mlx_optim.tree.model import index_model
from mlx_optim.tree.paths import dotted
from mlx_optim.tree.shards import shardings_of

_SAMPLED = 256


def load(settings: Settings) -> tuple[Any, Any]:
    """The model and its tokenizer. No weight is read until it is used."""
    trust = {"trust_remote_code": settings.trust_remote_code}
    try:
        model, tokenizer = mlx_lm.load(settings.model, tokenizer_config=trust, lazy=True, **trust)
    except (OSError, ValueError) as error:
        raise BuildError(f"Cannot load the model {settings.model!r}: {error}") from None
    return model, tokenizer


def add_trained_adapters(model: Any, folder: str) -> None:
    try:
        config = json.loads(Path(folder, "adapter_config.json").read_bytes())
        if isinstance(config, dict) and config.get("train_embeddings"):
            _load_with_embeddings(model, config, folder)
        else:
            load_adapters(model, folder)
    except (OSError, ValueError, RuntimeError) as error:
        raise BuildError(
            f"Cannot load the adapters in {folder!r}: {error}\n"
            "To test the model without any, pass --adapter-path ''."
        ) from None


def _load_with_embeddings(model: Any, config: dict[str, Any], folder: str) -> None:
    """mlx-lm's loader refuses other weights beside adapters."""
    if (kind := config["fine_tune_type"]) != "full":
        linear_to_lora_layers(
            model, config["num_layers"], config["lora_parameters"], kind == "dora"
        )
    saved: Any = mx.load(str(Path(folder, "adapters.safetensors")))
    model.load_weights(list((_named(model.parameters()) | saved).items()), strict=True)


def adapt(model: Any, settings: Settings) -> None:
    """Freeze the model, except its last layers or the adapters that this adds to them."""
    if settings.num_layers > len(model.layers):
        raise BuildError(
            f"num_layers is {settings.num_layers}, but the model has only {len(model.layers)}. "
            "Use -1 for all of them."
        )
    mx.random.seed(settings.seed)
    model.freeze()
    if settings.fine_tune_type == "full":
        for layer in (
            model.layers[-settings.num_layers :] if settings.num_layers > 0 else model.layers
        ):
            layer.unfreeze()
        if packed := [name for name, x in trainable(model).items() if x.dtype == mx.uint32]:
            raise BuildError(
                f"fine_tune_type full cannot train {packed[0]}, which is quantized. Use lora or "
                "dora, or a model that is not quantized."
            )
    else:
        _warn_of_unknown_layers(model, settings.lora_parameters.get("keys", ()))
        is_dora = settings.fine_tune_type == "dora"
        try:
            linear_to_lora_layers(model, settings.num_layers, settings.lora_parameters, is_dora)
        except ValueError as error:
            raise BuildError(f"Cannot add the adapters: {error}") from None
    if not trainable(model):
        raise BuildError("Nothing would be trained: lora_parameters.keys names no layer.")
    if settings.train_embeddings:
        _unfreeze_embeddings(model)
    if settings.grad_checkpoint and not settings.shard_weights:  # sharding already checkpoints
        for kind in set(map(type, model.layers)):
            _checkpoint_calls(kind)


def _checkpoint_calls(kind: Any) -> None:
    call = kind.__call__
    kind.__call__ = lambda layer, *given, **options: checkpointed(layer, call, *given, **options)


def _unfreeze_embeddings(model: Any) -> None:
    """Unfreeze the weights outside the layers that a text input uses, whatever their names."""
    inside = {id(module) for layer in model.layers for module in layer.modules()}
    modules = {path: module for path, module in model.named_modules() if id(module) not in inside}
    if quantized := sorted(path for path, module in modules.items() if "scales" in module):
        raise BuildError(
            f"--train-embeddings cannot train {quantized[0]}, which is quantized. Leave the flag "
            "out, or use a model whose embedding and head are not quantized."
        )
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


def _warn_of_unknown_layers(model: Any, keys: list[str]) -> None:
    names = dict.fromkeys(
        name for part in (*model.layers, model) for name, _ in part.named_modules()
    )
    for key in keys:
        if key not in names:
            warnings.warn(f"The model has no layer {key!r}. {suggest(key, names)}", stacklevel=1)


def start_from(model: Any, file: str) -> None:
    """Load an earlier run's weights, and report mismatches, which mlx-lm silently ignores."""
    try:
        saved: Any = mx.load(file)
    except (ValueError, RuntimeError) as error:
        raise BuildError(f"Cannot read resume_adapter_file {file!r}: {error}") from None
    own = _named(model.parameters())
    fitting = {name: weight for name, weight in saved.items() if name in own}
    for name, weight in fitting.items():
        if weight.shape != own[name].shape:
            raise BuildError(
                f"{file} has {name} as {weight.shape}, but this run as {own[name].shape}."
            )
    if not fitting:
        raise BuildError(
            f"{file} has none of this model's weights. If it is a checkpoint, use --resume."
        )
    if unused := sorted(saved.keys() - own.keys()):
        warnings.warn(
            f"This run has no place for {len(unused)} weights of {file}, such as {unused[0]}.",
            stacklevel=1,
        )
    if unsaved := sorted(fitting.keys() - trainable(model).keys()):
        warnings.warn(
            f"This run starts from {len(unsaved)} weights of {file} that it neither trains nor "
            f"saves, such as {unsaved[0]}, so its adapters alone will give another model. Give it "
            "the earlier run's --fine-tune-type, --num-layers and --train-embeddings, or fuse that "
            "run first.",
            stacklevel=1,
        )
    model.load_weights(list(fitting.items()), strict=False)


def trainable(model: Any) -> dict[str, mx.array]:
    return _named(model.trainable_parameters())


def frozen(model: Any) -> dict[str, mx.array]:
    trained = trainable(model)
    return {name: x for name, x in _named(model.parameters()).items() if name not in trained}


def fingerprint(model: Any) -> str:
    """Identify the base model by a hash of the first values of each frozen weight."""
    digest = hashlib.sha256()
    shardings = {dotted(path): x for path, x in shardings_of(index_model(model)).items()}
    for name, own in sorted(frozen(model).items()):
        weight = shardings[name].gather(own) if name in shardings else own
        start = weight.reshape(-1)[:_SAMPLED].tolist()
        digest.update(repr((name, weight.shape, start)).encode())
    return digest.hexdigest()


def _named(tree: Any) -> dict[str, mx.array]:
    return dict(tree_flatten(tree))
