"""Tables, JSON and charts, each with the hardware that it came from."""

import argparse
import json
import os
import platform
from pathlib import Path

import matplotlib
import mlx.core as mx

matplotlib.use("Agg")


def parser_for(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--out", type=Path, default=Path("runs"), help="the folder for the results")
    return parser


def hardware():
    device = mx.default_device()
    name = mx.device_info(device).get("device_name", platform.machine())
    preloaded = Path(os.environ.get("LD_PRELOAD", "")).name
    return (
        f"{name} ({device.type.name.upper()} back end), {os.cpu_count()} cores, "
        f"{platform.system()}, MLX {mx.__version__}, Python {platform.python_version()}"
        + (f", with {preloaded}" if preloaded else "")
    )


def table(rows):
    """Markdown from dicts with the same keys."""

    def cell(value):
        if isinstance(value, float):
            return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"
        return "" if value is None else str(value)

    lines = [list(rows[0]), ["---"] * len(rows[0]), *([*map(cell, row.values())] for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def publish(folder, name, tables, data, figure=None):
    folder.mkdir(parents=True, exist_ok=True)
    text = "\n".join([hardware() + "\n", *(table(rows) for rows in tables if rows)])
    (folder / f"{name}.md").write_text(text)
    (folder / f"{name}.json").write_text(
        json.dumps({"hardware": hardware(), "results": data}, indent=1)
    )
    if figure is not None:
        figure.savefig(folder / f"{name}.png", dpi=100, bbox_inches="tight")
    print(text)
