"""What a run shows: a progress bar, a log and a plot. Only the first rank uses this."""

import math
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from mlx_lm.tuner.callbacks import get_reporting_callbacks
from tqdm import tqdm

from mlx_optim.cli.lora import ratios
from mlx_optim.cli.lora.folder import Folder
from mlx_optim.cli.lora.settings import Settings
from mlx_optim.errors import BuildError
from mlx_optim.storage.atomic import destination, replacing

_SHOWN = {
    "train_loss": "loss {:.3f}",
    "learning_rate": "lr {:.2e}",
    "grad_norm": "norm {:.3g}",
    "skipped_steps": "skipped {}",
    "skipped_tensors": "tensors skipped {}",
    "peak_memory": "peak {:.2f} GB",
}


def services(settings: Settings) -> Any:
    """mlx-lm's callback for `report_to`, or None."""
    try:
        return get_reporting_callbacks(
            settings.report_to, settings.project_name, settings.adapter_path, vars(settings)
        )
    except ImportError as error:
        raise BuildError(str(error)) from None


class Report:
    """The bar is drawn only on a terminal. The lines are printed anywhere."""

    def __init__(self, settings: Settings, folder: Folder, iteration: int) -> None:
        self._folder, self._services = folder, services(settings)
        self._bar = tqdm(
            total=settings.iters,
            initial=iteration,
            disable=None,
            leave=False,
            dynamic_ncols=True,
            bar_format="{n}/{total} {bar} {remaining}{postfix}",  # just fits 80 columns
        )

    def say(self, text: str) -> None:
        # Ctrl-C kills a `tee` first, and the run must still be saved
        with suppress(BrokenPipeError):
            self._bar.write(text)
            sys.stdout.flush()

    def warn(self, text: str) -> None:
        with suppress(BrokenPipeError):
            self._bar.write(text, file=sys.stderr)

    def advance(self, latest: Mapping[str, Any]) -> None:
        self._bar.set_postfix_str(_figures(latest), refresh=False)
        self._bar.update()

    def validating(self) -> None:
        self._bar.set_postfix_str("validating")

    def record(self, record: dict[str, Any]) -> None:
        self._folder.append(record)
        if "val_loss" in record:
            loss = f"validation loss {record['val_loss']:.3f}"
            self.say(f"Iteration {record['iteration']}: {loss}{_largest_ratio(record)}")
        else:
            speed = f"{record['tokens_per_second']:.0f} tokens/s"
            self.say(f"Iteration {record['iteration']}: {_figures(record)}, {speed}")
        if self._services is not None and "val_loss" in record:
            self._services.on_val_loss_report(record)
        elif self._services is not None:
            self._services.on_train_loss_report(record)

    def close(self) -> None:
        self._bar.close()
        if find_spec("matplotlib") and (records := self._folder.records()):
            _plot(records, self._folder.plot)


def _figures(record: Mapping[str, Any]) -> str:
    return ", ".join(form.format(record[key]) for key, form in _SHOWN.items() if key in record)


def _largest_ratio(record: Mapping[str, Any]) -> str:
    if (key := next((key for key in record if key.startswith(ratios.PREFIX)), None)) is None:
        return ""
    return f", largest update/weight {record[key]:.2g} in {key.removeprefix(ratios.PREFIX)}"


def _plot(records: Sequence[Mapping[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for key, label, style in (("train_loss", "training", ".-"), ("val_loss", "validation", "o-")):
        if rows := [record for record in records if key in record]:
            losses = [math.nan if row[key] is None else row[key] for row in rows]
            axes.plot([row["iteration"] for row in rows], losses, style, label=label)
    axes.set(xlabel="Iteration", ylabel="Loss")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(alpha=0.3)
    axes.legend()
    with replacing(destination(path)) as file:
        figure.savefig(file, format="png", dpi=120)
