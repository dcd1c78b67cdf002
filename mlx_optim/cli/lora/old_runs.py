"""All that it takes to open the folders of earlier releases."""

from typing import Any

from mlx_optim.cli.lora.learning_rates import OF_HUGGING_FACE
from mlx_optim.cli.lora.settings import Values
from mlx_optim.cli.lora.values import mapping
from mlx_optim.errors import BuildError
from mlx_optim.run import Folder

LAYOUT_KEY = "mlx_optim_run"
_OFF_IN_LAYOUT_1 = ("chunked_loss", "per_tensor", "train_embeddings", "assistant_only")
_LAYOUT_1 = {"keep_checkpoints": 1, "batches": "mlx_lm", **dict.fromkeys(_OFF_IN_LAYOUT_1, False)}
"""Layout 1 always trained with these values, whatever its file says."""
_MLX_ADAFACTOR = {"relative_step": True, "scale_parameter": True}
"""What a run with Adafactor trained with, if it saved neither."""


def settings_in(config: Values) -> dict[str, Any]:
    """Return the settings that a run trained with, from its config or its checkpoint."""
    settings = {key: x for key, x in config.items() if key not in Folder.OWN_KEYS}
    if (layout := config.get(LAYOUT_KEY, Folder.LAYOUT)) > Folder.LAYOUT:
        raise BuildError("A newer mlx_optim wrote this run. Upgrade mlx_optim.")
    if settings:  # layouts 1 and 2 have no such keys
        settings = {"add_eos": False, "chat_template": True} | settings
    if layout == 1:
        settings |= _LAYOUT_1
    if settings.get("optimizer") == "adafactor":
        options = mapping("optimizer_config", settings.get("optimizer_config", {}))
        settings["optimizer_config"] = _MLX_ADAFACTOR | options
    if isinstance(schedule := settings.get("lr_schedule"), dict) and "arguments" in schedule:
        settings |= dict.fromkeys(OF_HUGGING_FACE)  # saved beside mlx-lm's form, but never used
    if settings.get("num_layers") == 0:
        settings["num_layers"] = -1
    return settings


def settings_at_start(folder: Folder) -> dict[str, Any]:
    """Return the settings of the checkpoint that a run resumes from, or else of its config."""
    start, settings = folder.start, settings_in(folder.earlier or {})
    if start.file is not None and "settings" in start.extra:
        return settings | settings_in(start.extra["settings"])
    if start.file is not None:  # layout 1 saved none, so undo the changes that were logged since
        for iteration, name, old, _ in reversed([*folder.changes_in(folder.config)]):
            if iteration >= start.iteration:
                settings[name] = old
    return settings
