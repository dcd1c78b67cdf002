"""Where a run's records go: the terminal, the log, a plot, TensorBoard, wandb and SwanLab."""

import importlib
import math
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from importlib.util import find_spec
from typing import Any

from mlx_optim.errors import BuildError
from mlx_optim.run import log
from mlx_optim.run.config import RunConfig
from mlx_optim.run.folder import WANDB_KEY, Folder
from mlx_optim.run.health import RATIO
from mlx_optim.run.log import CHANGED, Record
from mlx_optim.storage.atomic import destination, naming, replacing

_SHOWN = {
    "train_loss": "loss {:.3f}",
    "learning_rate": "lr {:.2e}",
    "grad_norm": "norm {:.3g}",
    "skipped_steps": "skipped {}",
    "skipped_tensors": "tensors skipped {}",
    "peak_memory": "peak {:.3g} GB",
}


class Report(ExitStack):
    """Only rank 0 reports. Exiting the context draws the plot, and closes the services."""

    def __init__(self, config: RunConfig, folder: Folder, unit: str) -> None:
        from tqdm import tqdm

        super().__init__()
        self._folder, self._unit, self._project = folder, unit, config.project_name
        self._names = config.report_to.split(",") if config.report_to else []
        self._services: list[Callable[..., Any]] = []
        """Each takes a record, and its iteration as `step`."""
        self._has_records, self._resumed_service = False, None
        self._bar = tqdm(
            total=config.iters,
            initial=folder.start.iteration,
            disable=None if folder.ranks.is_first else True,  # None draws only on a terminal
            leave=False,
            dynamic_ncols=True,
            bar_format="{n}/{total} {bar} {remaining}{postfix}",  # just fits 80 columns
        )

    def connect(self, settings: dict[str, Any], goes_back: bool) -> str | None:
        """Do what may be refused, which changes no file of the run. Return the wandb run's id."""
        modules = {name: _imported(name) for name in self._names}
        path, common = self._folder.path, {"project": self._project, "config": settings}
        # wandb cannot take back what it was sent, so a run that goes back is a new one there.
        wandb_id = None if goes_back else (self._folder.earlier or {}).get(WANDB_KEY)
        if wandb := modules.get("wandb"):
            is_new, wandb_id = not wandb_id, wandb_id or secrets.token_hex(8)
            resuming = {"id": wandb_id, "resume": "allow", "allow_val_change": True}
            wandb.init(name=path.name, dir=str(path), **common, **resuming)
            self.callback(wandb.finish)
            self._services.append(wandb.log)
            self._resumed_service = None if is_new else wandb.log
        if swanlab := modules.get("swanlab"):
            swanlab.init(experiment_name=path.name, logdir=str(path / "swanlog"), **common)
            self.callback(swanlab.finish)
            self._services.append(swanlab.log)
        return wandb_id

    def catch_up(self, records: Sequence[Record]) -> None:
        """Send the log so far to each service that starts empty."""
        if "tensorboard" in self._names:
            self._services.append(self._new_event_file())
        for send in self._services:
            for record in () if send == self._resumed_service else records:
                if CHANGED not in record:
                    known = {key: x for key, x in record.items() if x is not None}
                    send(known, step=record["iteration"])

    def advance(self, latest: Mapping[str, Any]) -> None:
        self._bar.set_postfix_str(_figures(latest), refresh=False)
        self._bar.update()

    def validating(self) -> None:
        self._bar.set_postfix_str("validating")

    def record(self, record: Record) -> None:
        """Publish a report, or a validation if it has a `val_loss`."""
        if not self._folder.ranks.is_first:
            return
        log.append(self._folder.log, record)
        self._has_records = True
        if "val_loss" in record:
            text = f"validation loss {record['val_loss']:.3f}"
            if key := next((key for key in record if key.startswith(RATIO)), None):
                text += f", largest update/weight {record[key]:.2g} in {key.removeprefix(RATIO)}"
        else:
            text = f"{_figures(record)}, {record[f'{self._unit}_per_second']:.0f} {self._unit}/s"
        self._folder.ranks.say(f"Iteration {record['iteration']}: {text}")
        for send in self._services:
            send(record, step=record["iteration"])

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        self._bar.close()
        if self._has_records and find_spec("matplotlib") and not isinstance(error, OSError):
            self.callback(_plot, self._folder)
        super().__exit__(kind, error, trace)

    def _new_event_file(self) -> Callable[..., None]:
        """Replace the run's events. `SummaryWriter` would hide a failed write in its thread."""
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto.event_pb2 import Event

        folder = self._folder
        for file in folder._event_files():
            file.unlink()
        folder.tensorboard.mkdir(exist_ok=True)
        writer = EventsWriter(str(folder.tensorboard.absolute() / "events"), folder.EVENTS_SUFFIX)
        (file,) = folder._event_files()
        self.callback(naming(file)(writer.close))

        def send(record: Record, step: int) -> None:
            event = Event(wall_time=time.time(), step=step)
            for tag, value in record.items():
                if tag != "iteration" and isinstance(value, int | float):
                    event.summary.value.add(tag=tag, simple_value=value)
            with naming(file):
                writer.write_event(event)
                writer.flush()

        return send


def _imported(service: str) -> Any:
    package = "tensorboardX" if service == "tensorboard" else service
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise BuildError(f"Reporting to {service} needs `pip install {package}`: {error}") from None


def _figures(record: Mapping[str, Any]) -> str:
    return ", ".join(form.format(record[key]) for key, form in _SHOWN.items() if key in record)


def _plot(folder: Folder) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure, records = Figure(figsize=(7, 4), layout="constrained"), log.read(folder.log)
    axes = figure.subplots()
    for key, label, style in (("train_loss", "training", ".-"), ("val_loss", "validation", "o-")):
        if rows := [record for record in records if key in record]:
            losses = [math.nan if row[key] is None else row[key] for row in rows]
            axes.plot([row["iteration"] for row in rows], losses, style, label=label)
    axes.set(xlabel="Iteration", ylabel="Loss")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(alpha=0.3)
    axes.legend()
    with replacing(destination(folder.plot)) as file:
        figure.savefig(file, format="png", dpi=120)
