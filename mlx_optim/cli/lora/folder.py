"""The files of a run. Only the first rank uses this."""

import errno
import fcntl
import itertools
import json
import math
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlx_optim.cli.lora import merged, run_config
from mlx_optim.cli.tensors import save_weights
from mlx_optim.errors import BuildError
from mlx_optim.storage.atomic import destination, replacing

_ADAPTERS, _CHECKPOINT = "adapters.safetensors", "checkpoint.safetensors"
CHANGED = "changed"
"""The field of a line in the log that records changed settings."""


class Folder(ExitStack):
    """A run's folder. Exiting the context releases the lock that keeps other processes out."""

    def __init__(self, location: str) -> None:
        super().__init__()
        self.path = Path(location)
        self.adapters = self.path / _ADAPTERS
        self.config = self.path / "adapter_config.json"
        self.checkpoint = self.path / _CHECKPOINT
        self.log = self.path / "log.jsonl"
        self.plot = self.path / "losses.png"
        self._merged = self.path / merged.FOLDER / _ADAPTERS
        self._is_locked = False
        self._latest: int | None = None
        """The iteration saved in `checkpoint`. It is not set before `begin`."""

    def earlier_settings(self, resume: bool, overwrite: bool) -> dict[str, Any] | None:
        """Lock the folder, and return the settings of any run to resume. No file is changed."""
        if self.path.exists():
            self._lock()
        return self.saved_settings(resume, overwrite)

    def saved_settings(self, resume: bool, overwrite: bool) -> dict[str, Any] | None:
        """Like `earlier_settings` but without the lock, for a caller that writes nothing."""
        if overwrite or not (files := self._files()):
            return None
        if not resume:
            raise BuildError(
                f"{self.path} already holds a run ({files[0].name}). Add --resume to go on with "
                "it or --overwrite to replace it, or choose another --adapter-path."
            )
        layout = None
        with suppress(FileNotFoundError, ValueError):
            saved = json.loads(self.config.read_bytes())
            layout = run_config.layout_of(saved)
        if layout in run_config.LAYOUTS:
            self._require_checkpoint(saved)
            return run_config.upgraded(saved)
        if isinstance(layout, int) and layout > run_config.LATEST_LAYOUT:
            raise BuildError(f"A newer mlx_optim wrote the run in {self.path}. Upgrade mlx_optim.")
        raise BuildError(
            f"{self.path} holds no run of `mlx_optim lora` that can be resumed. To start from its "
            f"weights, pass --resume-adapter-file {self.adapters} and another --adapter-path."
        )

    def _require_checkpoint(self, saved: Mapping[str, Any]) -> None:
        """Raise if there are adapters but no checkpoint.

        The checkpoint is written before any adapters, so it must have been removed.
        """
        weights = [file for file in self._files() if file.suffix == ".safetensors"]
        start = saved.get("resume_adapter_file")
        has_any = self.checkpoint.exists() or self.numbered_checkpoints()
        if not has_any and not all(_is_same(file, start) for file in weights):
            raise FileExistsError(
                f"{self.checkpoint} is gone, so the run cannot be resumed. To start from its "
                f"weights, pass --resume-adapter-file {self.adapters} and another --adapter-path."
            )

    def begin(
        self,
        settings: Mapping[str, Any],
        resumed_at: int | None,
        records: Sequence[Mapping[str, Any]],
    ) -> None:
        """Take over the folder for this run, and replace its log with these records."""
        self.path.mkdir(parents=True, exist_ok=True)
        if not self._is_locked:  # another run may have started while the model was loading
            self.earlier_settings(resume=False, overwrite=settings["overwrite"])
        self._latest, lines = resumed_at, b"".join(map(_line, records))
        has_changes = any(CHANGED in record for record in records)
        config = run_config.serialized(settings, has_changes)
        if resumed_at is not None:  # the log first, since it records the config's old values
            _replace(self.log, lines)
            _replace(self.config, config)
            return
        for file in self._files():
            if file != self.config and not _is_same(file, settings["resume_adapter_file"]):
                file.unlink()
        if not _is_same(self._merged, settings["resume_adapter_file"]):
            merged.remove(self.path)
        _replace(self.config, config)
        _replace(self.log, lines)

    def holds(self, file: str | None) -> bool:
        """Whether a run here would replace this file."""
        return any(_is_same(own, file) for own in (*self._files(), self._merged))

    def _files(self) -> list[Path]:
        """List the run's files, checkpoints first, so that a partial deletion leaves none stale."""
        checkpoints = (*self.numbered_checkpoints().values(), self.checkpoint)
        named = (*checkpoints, self.adapters, self.log, self.plot, self.config)
        return [file for file in (*named, *self._numbered(_ADAPTERS).values()) if file.exists()]

    def _numbered(self, name: str) -> dict[int, Path]:
        files = sorted(self.path.glob(f"{'[0-9]' * 7}*_{name}"))
        numbers = (file.name.removesuffix(f"_{name}") for file in files)
        return {int(number): file for number, file in zip(numbers, files) if number.isdecimal()}

    def numbered_checkpoints(self) -> dict[int, Path]:
        """Return the checkpoints that are kept beside the latest, by iteration."""
        return self._numbered(_CHECKPOINT)

    def last_checkpoint_until(self, iteration: int) -> int | None:
        saved = (*self.numbered_checkpoints(), self._latest)
        return max((at for at in saved if at is not None and at <= iteration), default=None)

    @contextmanager
    def new_checkpoint(self, iteration: int, count: int, good: int | None) -> Iterator[Path]:
        """Yield the path for a new checkpoint, and afterwards delete the old ones.

        The last `count` checkpoints are kept, and so is the last one at or before iteration `good`.
        """
        latest = () if self._latest is None else (self._latest,)
        earlier = sorted({*self.numbered_checkpoints(), *latest} - {iteration}, reverse=True)
        kept = {*earlier[: count - 1], None if good is None else self.last_checkpoint_until(good)}
        for at in kept.intersection(latest) - {iteration}:
            _link(self.checkpoint, self.path / f"{at:07d}_{_CHECKPOINT}")
        yield self.checkpoint
        self._latest = iteration
        for at, file in self.numbered_checkpoints().items():
            if at <= iteration and at not in kept:
                file.unlink()

    def go_back(self, checkpoint: Path | None, iteration: int, records: int) -> Path | None:
        """Make `checkpoint` the latest one, or rewind to the start if it is None.

        Returns the folder that keeps the abandoned run, or None if nothing is abandoned. The latest
        checkpoint is replaced last, so a killed run resumes from either the old or the new one.
        """
        is_latest = checkpoint == self.checkpoint or not (checkpoint or self.checkpoint.exists())
        later = [
            file
            for name in (_CHECKPOINT, _ADAPTERS)
            for at, file in self._numbered(name).items()
            if at > iteration
        ]
        if is_latest and not later and len(self.records()) <= records:
            return None
        named = (self.checkpoint, self.adapters, self.log, self.plot, self.config)
        aside = self._set_aside([*later, *named, *(self.path / merged.FOLDER).glob("adapter*")])
        for file in later:
            file.unlink()
        if checkpoint is None:
            self.adapters.unlink(missing_ok=True)
            self.checkpoint.unlink(missing_ok=True)
        elif not is_latest:
            _link(checkpoint, destination(self.checkpoint))
        return aside

    def _set_aside(self, files: Sequence[Path]) -> Path:
        """Copy the files atomically to a new `abandoned_N` folder, which is itself a run."""
        shutil.rmtree(draft := self.path / ".abandoned.partial", ignore_errors=True)
        for file in filter(Path.exists, files):
            (copy := draft / file.relative_to(self.path)).parent.mkdir(parents=True, exist_ok=True)
            # Copy the log: it alone is changed in place, and a link would share the changes.
            (_copy if file == self.log else _link)(file, copy)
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

    def save_adapters(self, weights: Mapping[str, mx.array], number: int | None) -> None:
        if number is not None:
            save_weights(self.path / f"{number:07d}_{_ADAPTERS}", weights)
        save_weights(self.adapters, weights)

    def append(self, record: Mapping[str, Any]) -> None:
        with self.log.open("ab") as file:  # a buffered file finishes a short write, or raises
            file.write(_line(record))

    def former_values(self, name: str, since: int = 0) -> list[Any]:
        """The values that a setting was changed from, at iteration `since` or later."""
        changes = (x[CHANGED] for x in self.records() if CHANGED in x and x["iteration"] >= since)
        return [change[name]["from"] for change in changes if name in change]

    def records(self) -> list[dict[str, Any]]:
        """Read the log, skipping any line that a crash cut short."""
        records = []
        for line in self.log.read_bytes().splitlines() if self.log.exists() else ():
            with suppress(ValueError):
                records.append(json.loads(line))
        return records


def _link(source: Path, target: Path) -> None:
    """Hard-link `source` to `target` atomically, or copy it where there are no links."""
    draft = target.with_name(".link.partial")
    try:
        draft.unlink(missing_ok=True)
        os.link(source.resolve(), draft)
    except OSError:  # some file systems have no links
        return _copy(source, target)
    draft.replace(target)
    draft.unlink(missing_ok=True)  # the rename does nothing if both names link to one file


def _copy(source: Path, target: Path) -> None:
    with source.open("rb") as original, replacing(target) as copy:
        shutil.copyfileobj(original, copy)


def _is_same(file: Path, other: str | None) -> bool:
    return other is not None and os.path.realpath(file) == os.path.realpath(other)


def _line(record: Mapping[str, Any]) -> bytes:
    """Encode a log record. Non-finite numbers become null, since JSON lacks them."""
    clean = {
        key: None if isinstance(x, float) and not math.isfinite(x) else x
        for key, x in record.items()
    }
    return f"{json.dumps(clean)}\n".encode()


def _replace(path: Path, data: bytes) -> None:
    with replacing(destination(path)) as file:
        file.write(data)
