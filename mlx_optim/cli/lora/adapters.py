"""A run's folder in mlx-lm's format.

mlx-lm refuses an adapter file that has other weights beside the adapters, as it has after
`--train-embeddings`. Such a run also saves its adapters merged into their layers.
"""

import json
import shlex
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlx_optim.cli.lora.model import weights_of
from mlx_optim.cli.lora.rescue import words_to_go_back
from mlx_optim.cli.lora.settings import flag_of
from mlx_optim.quirks.random import same_random_state
from mlx_optim.run import Folder
from mlx_optim.storage.atomic import destination, replacing
from mlx_optim.storage.container import Writer
from mlx_optim.training.recompute import trainable

MERGED = "merged"
MERGED_CONFIG = {"fine_tune_type": "full", "merged_by": "mlx_optim"}
_MERGED_BYTES = json.dumps(MERGED_CONFIG).encode()


class AdapterFolder(Folder):
    WEIGHTS, CONFIG = "adapters.safetensors", "adapter_config.json"
    SUBFOLDERS = (*Folder.SUBFOLDERS, MERGED)

    def spelling(self, key: str) -> str:
        return flag_of("adapter_path" if key == "folder" else key)

    def way_out(self) -> str:
        return f"To start a new run from its weights, pass --resume-adapter-file {self.weights}."

    def how_to_resume(self, iteration: int) -> str:
        command = shlex.join(words_to_go_back(str(self.path), iteration))
        return f"To go on from iteration {iteration}:\n  {command}"

    def other_files(self) -> list[Path]:
        """The merged weights, but nothing in an unrelated folder of the same name."""
        weights, config = self.path / MERGED / self.WEIGHTS, self.path / MERGED / self.CONFIG
        is_ours = config.is_file() and config.read_bytes() == _MERGED_BYTES
        return [file for file in (weights, config) if file.exists()] if is_ours else []


def save_merged(model: Any, run: Path) -> None:
    (run / MERGED).mkdir(exist_ok=True)
    with replacing(destination(run / MERGED / AdapterFolder.CONFIG)) as file:
        file.write(_MERGED_BYTES)
    # Only the writer holds the lazy weights, so each is freed once it is written.
    writer = Writer(merged_weights(model), {"format": "mlx"})
    with replacing(destination(run / MERGED / AdapterFolder.WEIGHTS)) as file:
        writer.write(file)


def merged_weights(model: Any) -> dict[str, mx.array]:
    with same_random_state():  # each merged layer is first initialized at random
        layers = {f"{path}.": x.fuse() for path, x in model.named_modules() if "lora_a" in x}
    weights = {n: x for n, x in trainable(model).items() if not n.startswith(tuple(layers))}
    for prefix, layer in layers.items():
        weights |= {prefix + name: x for name, x in weights_of(layer).items()}
    return weights
