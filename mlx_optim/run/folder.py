"""The files of a run, and the checkpoint that it starts from."""

import errno
import fcntl
import itertools
import json
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from mlx_optim import checkpoint
from mlx_optim.errors import BuildError, CheckpointError
from mlx_optim.run import log
from mlx_optim.run.best import Best
from mlx_optim.run.files import copy, last_until, link, numbered, numbered_file
from mlx_optim.run.log import CHANGED, Record
from mlx_optim.run.ranks import Ranks
from mlx_optim.run.tally import Tally
from mlx_optim.storage.atomic import destination, replacing

_CHECKPOINT, _LOG = "checkpoint.safetensors", "log.jsonl"
LAYOUT_KEY, CHANGES_KEY, WANDB_KEY = "mlx_optim_run", "mlx_optim_changes", "mlx_optim_wandb_id"
"""What a run's config holds beside its settings. The first is in its checkpoints too."""


@dataclass(frozen=True)
class Start:
    """Where a run starts. The fields are JSON values, since rank 0 sends them to the others."""

    file: str | None = None
    """The checkpoint, or None for a run that starts at the beginning."""
    iteration: int = 0
    extra: dict[str, Any] = field(default_factory=dict)
    """What the checkpoint saved. For a run that goes back to the beginning, the latest one's."""

    @property
    def was_validated_early(self) -> bool:
        """Layouts 1 and 2 validated one iteration sooner, before the iteration's update."""
        return self.iteration > 0 and LAYOUT_KEY not in self.extra


class Folder(ExitStack):
    """A run's folder. Exiting the context releases the lock that keeps other processes out.

    Every rank calls `open` and `find_start`, which change nothing. Only rank 0 touches the files.
    The private methods are the trainer's.
    """

    WEIGHTS, CONFIG = "weights.safetensors", "run_config.json"
    SUBFOLDERS: tuple[str, ...] = ("best", "tensorboard")
    EVENTS_SUFFIX = ".mlx_optim"
    LAYOUT = 3
    """The version of the files' format, which the config holds."""
    OWN_KEYS = (LAYOUT_KEY, CHANGES_KEY, WANDB_KEY)
    """The keys of the config that are no settings."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        super().__init__()
        self.path, self.ranks = Path(location), Ranks()
        self.weights, self.config = self.path / self.WEIGHTS, self.path / self.CONFIG
        self.checkpoint = self.path / _CHECKPOINT
        self.log, self.plot = self.path / _LOG, self.path / "losses.png"
        self.best = Best(self.path, self.WEIGHTS, self.CONFIG)
        self.tensorboard = self.path / "tensorboard"
        self.earlier: dict[str, Any] | None = None
        """The config of the run that is being resumed."""
        self.start, self.has_start = Start(), False
        self.start_file: str | None = None
        """A file of weights that the run starts from. It may lie here, and is never deleted."""
        self._is_locked = False
        self._latest: int | None = None
        """The iteration that the run has saved in `checkpoint`, on every rank."""

    def spelling(self, key: str) -> str:
        """How a message tells the user to set this field of `RunConfig`."""
        return f"{key}=True" if key in ("resume", "overwrite") else key

    def how_to_resume(self, iteration: int) -> str:
        return f"To go on from iteration {iteration}, pass resume_from={iteration}."

    def open(self, resume: bool, overwrite: bool, lock: bool = True) -> None:
        """Set `earlier`, or refuse a run that is neither resumed nor overwritten."""
        if resume and overwrite:
            flags = " or ".join(map(self.spelling, ("resume", "overwrite")))
            raise BuildError(f"Choose either {flags}.")
        self.earlier = self.ranks.on_first(lambda: self._earlier_config(resume, overwrite, lock))

    def _earlier_config(self, resume: bool, overwrite: bool, lock: bool) -> dict[str, Any] | None:
        if lock and self.path.exists():
            self._lock()
        if overwrite or not (files := self._files()):
            return None
        if not resume:
            raise BuildError(
                f"{self.path} already holds a run ({files[0].name}). Add {self.spelling('resume')} "
                f"to go on with it or {self.spelling('overwrite')} to replace it, or choose "
                f"another {self.spelling('folder')}."
            )
        if (saved := _config_in(self.config)) is None:
            raise BuildError(f"{self.path} holds no run that can be resumed. {self.way_out()}")
        if saved[LAYOUT_KEY] > self.LAYOUT:
            raise BuildError(f"A newer mlx_optim wrote the run in {self.path}. Upgrade mlx_optim.")
        return saved

    def way_out(self) -> str:
        """What to do with a folder that cannot be resumed."""
        return f"To start from its weights, load {self.weights} and choose another folder."

    def find_start(self, resume_from: int | None) -> None:
        """Set `start` to the latest checkpoint, or to that of an iteration."""
        self.start = Start(**self.ranks.on_first(lambda: asdict(self._start_at(resume_from))))
        self.has_start, self._latest = True, self.start.iteration if self.start.file else None
        self.callback(setattr, self, "has_start", False)

    def _start_at(self, wanted: int | None) -> Start:
        if self.earlier is None:
            if wanted:
                raise BuildError(f"{self.path} holds no run to take back to iteration {wanted}.")
            return Start()
        files, extra = self._numbered(_CHECKPOINT), {}
        iterations, lack = set(files), f"{self.path} has no checkpoint of iteration {wanted}."
        try:
            if wanted in files:
                return _start_in(files[wanted])
            if self.checkpoint.exists():
                latest = _start_in(self.checkpoint)
                if wanted in (None, latest.iteration):
                    return latest
                iterations, extra = {*iterations, latest.iteration}, latest.extra
            elif wanted is None:
                lack = f"{self.checkpoint} is gone."
        except CheckpointError as damage:
            return self._start_despite(damage, wanted)
        weights = [self.weights, *self._numbered(self.WEIGHTS).values()]  # saved after it
        if not (iterations or all(self._is_start_file(x) for x in weights if x.exists())):
            raise FileExistsError(
                f"{self.checkpoint} is gone, so the run cannot be resumed. {self.way_out()}"
            )
        if not (iterations and self.holds_start_file()):
            if wanted == 0 or (wanted is None and not iterations):
                return Start(extra=extra)
            iterations.add(0)
        raise BuildError(
            f"{lack} {self.spelling('resume_from')} can go back to "
            f"{' or '.join(map(str, sorted(iterations)))}. "
            f"With {self.spelling('keep_checkpoints')}, a run keeps more."
        )

    def _start_despite(self, damage: CheckpointError, wanted: int | None) -> Start:
        """Go back to the beginning if that is wanted, or else name the last whole checkpoint."""
        whole, can_restart = Start(), not self.holds_start_file()
        for file in (self.checkpoint, *reversed(self._numbered(_CHECKPOINT).values())):
            with suppress(CheckpointError, FileNotFoundError):
                whole = _start_in(file)
                break
        if wanted == 0 and can_restart:
            return Start(extra=whole.extra)
        if whole.file:
            raise CheckpointError(f"{damage}\n{self.how_to_resume(whole.iteration)}")
        restart = f"\n{self.how_to_resume(0)}" if can_restart else ""
        raise CheckpointError(f"{damage}\nNo other checkpoint is whole. {self.way_out()}{restart}")

    def _begin(self, config: Record, changed: Record, kept: list[Record], goes_back: bool) -> None:
        """Take over the folder. Its log becomes the `kept` records, and any `changed` settings."""
        done, say = self.start.iteration, self.ranks.say
        new = [{"iteration": done, CHANGED: changed}] if changed else []
        changes = [x for x in _changes_of(self.config) if x["iteration"] < done] + new
        if goes_back:
            say(f"The run as it was, with all its later files, is now in {self._go_back()}.")
        self.path.mkdir(parents=True, exist_ok=True)
        if not self._is_locked:  # another run may have started while the model was loading
            self._earlier_config(resume=False, overwrite=config["overwrite"], lock=True)
        config = config | {CHANGES_KEY: changes, LAYOUT_KEY: self.LAYOUT}
        contents = [  # a resume writes the log first, since it records the config's old values
            (self.log, b"".join(map(log.line_of, kept + new))),
            (self.config, f"{json.dumps(config, indent=4, default=str)}\n".encode()),
        ]
        if self.start.file is None:
            contents.reverse()
            for files in self._groups_of_files():
                if files != [self.config] and not any(map(self._is_start_file, files)):
                    for file in files:
                        file.unlink()
        else:
            self.best.rewind(done)
        for path, content in contents:
            with replacing(destination(path)) as stream:
                stream.write(content)
        for name, change in changed.items():
            say(f"Changed {name} from {json.dumps(change['from'])} to {json.dumps(change['to'])}.")
        for part in self.SUBFOLDERS:
            with suppress(OSError):  # unless it is empty now
                (self.path / part).rmdir()

    def other_files(self) -> list[Path]:
        """Any further files that this run has written, to be deleted or set aside with it."""
        return []

    def _event_files(self) -> list[Path]:
        return list(self.tensorboard.glob(f"*.tfevents.*{self.EVENTS_SUFFIX}"))

    def holds_start_file(self) -> bool:
        """Whether a run here would replace its own starting weights."""
        return any(map(self._is_start_file, [*self._files(), *self.other_files()]))

    def _is_start_file(self, file: Path) -> bool:
        """Names cannot tell: a Mac's file system ignores letter case and Unicode normalization."""
        with suppress(OSError):
            return self.start_file is not None and os.path.samefile(file, self.start_file)
        return False

    def _files(self) -> list[Path]:
        """The checkpoints come first, so that a partial deletion leaves none stale."""
        checkpoints = (*self._numbered(_CHECKPOINT).values(), self.checkpoint)
        named = filter(Path.exists, (*checkpoints, self.weights, self.log, self.plot, self.config))
        numbered = (*self._numbered(self.WEIGHTS).values(), *self.best.earlier().values())
        return [*named, *numbered, *self.best.files()]

    def _groups_of_files(self) -> list[list[Path]]:
        """All of the run's files, with those together that are of use only together."""
        best = self.best.files()
        alone = ([file] for file in self._files() if file not in best)
        return [*alone, best, self._event_files(), self.other_files()]

    def _numbered(self, name: str) -> dict[int, Path]:
        return numbered(self.path, name)

    def _checkpoints(self) -> set[int]:
        return {*self._numbered(_CHECKPOINT), *(() if self._latest is None else (self._latest,))}

    def _kept(self, iteration: int, count: int | None, good: int | None) -> set[int | None]:
        """The earlier checkpoints that stay beside that of this iteration.

        They are the last `count` with it, or all for None, and the last one until iteration `good`.
        """
        earlier = sorted(self._checkpoints() - {iteration}, reverse=True)
        recent = earlier if count is None else earlier[: count - 1]
        return {*recent, None if good is None else last_until(good, self._checkpoints())}

    def _next_checkpoint(self, iteration: int, count: int | None, good: int | None) -> str:
        """Return the path for a new checkpoint, after numbering the latest one if it is kept."""
        if self._latest is not None and self._latest in self._kept(iteration, count, good):
            link(self.checkpoint, numbered_file(self.path, self._latest, _CHECKPOINT))
        return str(self.checkpoint)

    def _prune(self, iteration: int, count: int, good: int | None) -> None:
        kept = self._kept(iteration, count, good)
        for at, file in self._numbered(_CHECKPOINT).items():
            if at <= iteration and at not in kept:
                file.unlink()
        self.best.prune(self._checkpoints())

    def _later_files(self) -> list[Path]:
        """The numbered files of the iterations after `start`."""
        files = (*self._numbered(_CHECKPOINT).items(), *self._numbered(self.WEIGHTS).items())
        return [file for at, file in files if at > self.start.iteration]

    def _must_go_back(self, is_asked: bool) -> bool:
        """Whether the run must be set aside, since the folder has later files than `start`."""
        start, best = self.start, self.best.score()
        if not is_asked:  # with no checkpoint, `best/` may be all that is left of a run
            return bool(self.earlier and not start.file and best and best.iteration)
        is_latest = start.file == (str(self.checkpoint) if self.checkpoint.exists() else None)
        reached = [best.iteration if best else 0, *(x["iteration"] for x in log.read(self.log))]
        return not is_latest or max(reached) > start.iteration or bool(self._later_files())

    def _go_back(self) -> Path:
        """Make the checkpoint of `start` the latest one, or rewind to the beginning.

        Returns the folder that keeps the abandoned run. The latest checkpoint is replaced last, so
        a killed run resumes from either the old or the new one.
        """
        later, events = self._later_files(), self._event_files()
        named = (self.checkpoint, self.weights, self.log, self.plot, self.config)
        groups = (self.best.earlier().values(), self.best.files(), self.other_files(), events)
        aside = self._set_aside([*later, *named, *itertools.chain(*groups)])
        for file in (*later, *events):
            file.unlink()
        if self.start.file is None:
            self.weights.unlink(missing_ok=True)
            self.checkpoint.unlink(missing_ok=True)
        elif self.start.file != str(self.checkpoint):
            link(Path(self.start.file), destination(self.checkpoint))
        return aside

    def _set_aside(self, files: Sequence[Path]) -> Path:
        """Copy the files atomically to a new `abandoned_N` folder, which is itself a run."""
        shutil.rmtree(draft := self.path / ".abandoned.partial", ignore_errors=True)
        for file in filter(Path.exists, files):
            target = draft / file.relative_to(self.path)
            target.parent.mkdir(parents=True, exist_ok=True)
            # Copy the log: it is changed in place, and a link would share the changes.
            (copy if file == self.log else link)(file, target)
        names = (self.path / f"abandoned_{number}" for number in itertools.count(1))
        return draft.rename(next(name for name in names if not os.path.lexists(name)))

    def _lock(self) -> None:
        if self._is_locked:
            return
        descriptor = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        self.callback(os.close, descriptor)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:  # some file systems have no locks
            if error.errno == errno.EWOULDBLOCK:
                raise BuildError(f"Another process is training in {self.path}.") from None
        self._is_locked = True
        self.callback(setattr, self, "_is_locked", False)

    def former_values(self, name: str, since: int = 0) -> list[Any]:
        """The values that a setting was changed from, at iteration `since` or later."""
        changes = self.changes_in(self.config)
        return [old for at, key, old, _ in changes if key == name and at >= since]

    @staticmethod
    def changes_in(config: Path) -> Iterator[tuple[int, str, Any, Any]]:
        """Yield the iteration, name, old value and new value of each change to a run's settings."""
        for record in _changes_of(config):
            for name, change in record[CHANGED].items():
                yield record["iteration"], name, change["from"], change["to"]


def _changes_of(config: Path) -> list[Record]:
    """The records of each change to the settings of the run that wrote this config, if any did.

    The config has them since layout 3. The log beside it is written first, so it may have more.
    """
    saved = _config_in(config)
    if saved is None:
        return []
    listed = saved.get(CHANGES_KEY)
    records = [*(listed if isinstance(listed, list) else ()), *log.read(config.with_name(_LOG))]
    by_iteration = {x["iteration"]: x for x in records if log.is_record(x) and CHANGED in x}
    return [by_iteration[iteration] for iteration in sorted(by_iteration)]


def _config_in(file: Path) -> dict[str, Any] | None:
    """None if no run wrote this file."""
    with suppress(ValueError, RecursionError):
        saved = json.loads(file.read_bytes()) if file.is_file() else None
        if isinstance(saved, dict) and isinstance(saved.get(LAYOUT_KEY), int):
            return saved
    return None


def _start_in(file: Path) -> Start:
    extra = checkpoint.load(file, helpers={"progress": (tally := Tally())}, random_state=False)
    if not isinstance(extra, dict):
        raise CheckpointError(f"{file} is not the checkpoint of a run.")
    return Start(str(file), tally.iteration, extra)
