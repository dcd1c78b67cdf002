"""How long a run is, where it is kept, and how often it reports, validates and saves."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from os import PathLike
from typing import Annotated, Any, get_type_hints

from mlx_optim.errors import BuildError
from mlx_optim.options.checks import Choice, count, flag, optional, positive_count


def _services(name: str, value: Any) -> str:
    """Take a list or names with commas, and return the latter."""
    listed = value if isinstance(value, list | tuple) else str(value).split(",")
    wanted = [item for item in listed if str(item).strip().lower() not in ("", "none")]
    service = Choice(("tensorboard", "wandb", "swanlab"))
    return ",".join(service(name, item) for item in wanted)


def _name(name: str, value: Any) -> str:
    if isinstance(value, Mapping | list | bool):
        raise BuildError(f"{name} must be a name, but is {value!r}.")
    return str(value).strip()


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """Each annotation has the field's check and its meaning. An iteration is one batch."""

    folder: str | PathLike[str]
    """Holds the checkpoints, the weights, the log and the plot."""

    iters: Annotated[int, count, "The number of iterations in the whole run"] = 1000
    save_every: Annotated[int, positive_count, "Iterations between saves"] = 100
    steps_per_report: Annotated[int, positive_count, "Iterations between lines of the log"] = 10
    steps_per_eval: Annotated[int, positive_count, "Iterations between validations"] = 200
    keep_checkpoints: Annotated[int, positive_count, "How many recent checkpoints to keep"] = 1
    max_skipped_steps: Annotated[
        int, positive_count, "Stop once the guard has skipped this many updates in a row"
    ] = 10
    early_stopping_patience: Annotated[
        int | None, optional(positive_count), "Stop after this many validations without a new best"
    ] = None
    report_to: Annotated[
        str | None, optional(_services), "Any of `tensorboard`, `wandb` and `swanlab`, with commas"
    ] = None
    project_name: Annotated[str | None, optional(_name), "The project in wandb or SwanLab"] = None
    resume: Annotated[bool, flag, "Go on with the folder's run, from its last save"] = False
    resume_from: Annotated[
        int | None, optional(count), "Go back to the checkpoint of this iteration, and resume"
    ] = None
    overwrite: Annotated[bool, flag, "Replace the folder's run"] = False

    def __post_init__(self) -> None:
        for name, hint in get_type_hints(RunConfig, include_extras=True).items():
            if name != "folder":
                check, _ = hint.__metadata__
                object.__setattr__(self, name, check(name, getattr(self, name)))
        if self.resume_from is not None:
            object.__setattr__(self, "resume", True)
        if self.resume and self.overwrite:
            raise BuildError("Choose either resume or overwrite.")


def values_of(config: RunConfig) -> dict[str, Any]:
    return {x.name: getattr(config, x.name) for x in fields(config) if x.name != "folder"}
