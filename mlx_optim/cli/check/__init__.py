"""Check this device's kernels, and time whole steps against mlx.optimizers.

The report is Markdown, so that it can be pasted into a bug report.
"""

import platform
import warnings
from collections.abc import Sequence

import mlx.core as mx

from mlx_optim import __version__
from mlx_optim.cli.check import agreement, costs, transformer


def run() -> int:
    """Prints the report. Returns 1 if any kernel was wrong, and otherwise 0."""
    _table("mlx_optim check", [_machine()])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the table already reports these problems
        _table("Kernels", verdicts := agreement.verdicts())
        size, bandwidth = transformer.size_for_device(), costs.bandwidth()
        _table(
            f"AdamW's update of {size.parameters(costs.UPDATED_LAYERS) / 1e6:.0f} million "
            f"parameters, on a device that copies {bandwidth / 1e9:.0f} GB/s",
            list(costs.updates(size, bandwidth)),
        )
        _table(
            f"Whole steps of a bfloat16 transformer with {size.parameters(size.layers) / 1e6:.0f} "
            f"million parameters, on {size.tokens} tokens",
            list(costs.steps(size)),
        )
    return int(any(row[agreement.AGREES] != "yes" for row in verdicts))


def _machine() -> dict[str, str]:
    device = mx.default_device()
    name = mx.device_info(device).get("device_name", platform.machine())
    return {
        "Device": f"{name} ({device.type.name.upper()})",
        "System": platform.platform(),
        "Python": platform.python_version(),
        "MLX": mx.__version__,  # type: ignore[attr-defined]
        "mlx_optim": __version__,
    }


def _table(title: str, rows: Sequence[dict[str, str]]) -> None:
    cells = [rows[0], ["---"] * len(rows[0]), *(row.values() for row in rows)]
    lines = (" | ".join(x.replace("|", r"\|") for x in row) for row in cells)
    print(f"### {title}\n", *(f"| {line} |" for line in lines), "", sep="\n", flush=True)
