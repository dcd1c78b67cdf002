"""Checks that all ranks have the same settings, rows and model, wherever each keeps its files."""

import json
import zlib
from typing import Any

from mlx_optim.cli.lora.examples import Sets
from mlx_optim.cli.lora.model import weights_of
from mlx_optim.cli.lora.settings import Values
from mlx_optim.run import Ranks

_OF_ONE_MACHINE = (
    *("config", "model", "data", "hf_dataset", "adapter_path", "resume_adapter_file"),
    *("memory_limit", "clear_cache_threshold", "trust_remote_code"),
)


def require_same_settings(given: Values) -> None:
    Ranks().require_same({key: _text(x) for key, x in given.items() if key not in _OF_ONE_MACHINE})


def require_same_inputs(examples: Sets, model: Any) -> None:
    """This reads no weight. Their values are compared once the model is complete."""
    if (ranks := Ranks()).size == 1:
        return
    facts = {}
    for split, rows in examples.items():
        checksum = 0
        for row in rows:
            checksum = zlib.crc32(row.tokens.tobytes() + _text(row.spans).encode(), checksum)
        facts[f"the {split} set"] = f"{len(rows):,} rows with hash {rows.fingerprint:.12}"
        facts[f"the checksum of the {split} set's tokens"] = f"{checksum:08x}"
    config = vars(model.args) if hasattr(model, "args") else {}
    facts |= {f"the model's {name}": _text(x) for name, x in config.items()}
    facts |= {f"the shape of {name}": str(x.shape) for name, x in weights_of(model).items()}
    ranks.require_same(facts)


def _text(value: Any) -> str:
    return json.dumps(value, sort_keys=True, default=str)
