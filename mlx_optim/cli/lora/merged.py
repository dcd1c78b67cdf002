"""A run's adapters merged into their layers, as a full fine-tune that mlx-lm can load.

mlx-lm refuses an adapter file that has other weights beside the adapters, as it has after
`--train-embeddings`.
"""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

from mlx_optim.cli.lora.head import same_random_state
from mlx_optim.cli.lora.settings import Settings
from mlx_optim.storage.atomic import destination, replacing
from mlx_optim.storage.container import Writer
from mlx_optim.training.cross_entropy import trainable

FOLDER = "merged"
_WEIGHTS, _CONFIG = "adapters.safetensors", "adapter_config.json"
_CONTENTS = json.dumps({"fine_tune_type": "full", "merged_by": "mlx_optim"}).encode()


def is_needed(settings: Settings) -> bool:
    return bool(settings.train_embeddings and settings.fine_tune_type != "full")


def save(model: Any, run: Path) -> None:
    (run / FOLDER).mkdir(exist_ok=True)
    with replacing(destination(run / FOLDER / _CONFIG)) as file:
        file.write(_CONTENTS)
    # Only the writer holds the lazy weights, so each is freed once it is written.
    writer = Writer(_weights(model), {"format": "mlx"})
    with replacing(destination(run / FOLDER / _WEIGHTS)) as file:
        writer.write(file)


def remove(run: Path) -> None:
    """Remove an earlier run's merged weights, but not an unrelated folder of the same name."""
    with suppress(OSError):
        if (run / FOLDER / _CONFIG).read_bytes() == _CONTENTS:
            for name in (_WEIGHTS, _CONFIG):
                (run / FOLDER / name).unlink(missing_ok=True)
            (run / FOLDER).rmdir()


def _weights(model: Any) -> dict[str, mx.array]:
    with same_random_state():  # each merged layer is first initialized at random
        layers = {f"{path}.": x.fuse() for path, x in model.named_modules() if "lora_a" in x}
    weights = {n: x for n, x in trainable(model).items() if not n.startswith(tuple(layers))}
    for prefix, layer in layers.items():
        named: dict[str, mx.array] = dict(tree_flatten(layer.parameters()))
        weights |= {prefix + name: x for name, x in named.items()}
    return weights
