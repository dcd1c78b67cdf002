"""The format of a run's adapter_config.json: its settings, and the version of its layout."""

import json
from collections.abc import Mapping
from typing import Any

from mlx_optim.errors import BuildError

LATEST_LAYOUT = 2
LAYOUTS = range(1, LATEST_LAYOUT + 1)
_LAYOUT_KEY = "mlx_optim_run"
_LAYOUT_1_SETTINGS = {
    "chunked_loss": False,
    "per_tensor": False,
    "train_embeddings": False,
    "keep_checkpoints": 1,
    "batches": "mlx_lm",
    "assistant_only": False,
}
"""The release that wrote layout 1 always trains with these values, whatever the file says."""
_NOT_REPEATED = ("resume", "resume_from", "overwrite", "trust_remote_code")


def layout_of(config: Any) -> Any:
    """Return the layout version, or None if `mlx_optim lora` did not write this config."""
    return config.get(_LAYOUT_KEY) if isinstance(config, dict) else None


def upgraded(config: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that the run trained with, including those that its layout implies."""
    return config | (_LAYOUT_1_SETTINGS if layout_of(config) == 1 else {})


def for_new_run(config: dict[str, Any]) -> dict[str, Any]:
    """Prepare a `--config` file. If a run saved it, drop the flags of that run's last command."""
    dropped = [_LAYOUT_KEY]
    if (layout := layout_of(config)) is not None:
        if layout not in LAYOUTS:
            raise BuildError("A newer mlx_optim wrote this file. Upgrade mlx_optim.")
        dropped += _NOT_REPEATED
    return {name: value for name, value in upgraded(config).items() if name not in dropped}


def serialized(settings: Mapping[str, Any], has_changes: bool) -> bytes:
    """Return the file's contents, in layout 1 if that release could resume the run."""
    fits_layout_1 = _LAYOUT_1_SETTINGS.items() <= settings.items() and not has_changes
    values = {**settings, "resume_from": None, _LAYOUT_KEY: 1 if fits_layout_1 else LATEST_LAYOUT}
    if values["clear_cache_threshold"] is None:  # the release that wrote layout 1 fails on a null
        del values["clear_cache_threshold"]
    return f"{json.dumps(values, indent=4, default=str)}\n".encode()
