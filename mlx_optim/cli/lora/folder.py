"""The files of a run. Only the first rank uses this."""

import errno
import fcntl
import json
import math
import os
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlx_optim.cli.tensors import save_weights
from mlx_optim.errors import BuildError
from mlx_optim.storage.atomic import destination, replacing

_MARK, _LAYOUT = "mlx_optim_run", 2
_IN_LAYOUT_1 = {
    "chunked_loss": False,
    "per_tensor": False,
    "train_embeddings": False,
    "batches": "mlx_lm",
    "assistant_only": False,
}
"""The release that wrote layout 1 trains like this, whatever a config says of these keys."""
_NUMBERED = f"{'[0-9]' * 7}*_adapters.safetensors"


class Folder(ExitStack):
    """Leaving it as a context lets other processes in again."""

    def __init__(self, location: str) -> None:
        super().__init__()
        self.path = Path(location)
        self.adapters = self.path / "adapters.safetensors"
        self.config = self.path / "adapter_config.json"
        self.checkpoint = self.path / "checkpoint.safetensors"
        self.log = self.path / "log.jsonl"
        self.plot = self.path / "losses.png"
        self._is_locked = False

    def earlier_settings(self, resume: bool, overwrite: bool) -> dict[str, Any] | None:
        """Those of the run to resume, if there is one. Nothing is changed."""
        if self.path.exists():
            self._lock()
        return self.saved_settings(resume, overwrite)

    def saved_settings(self, resume: bool, overwrite: bool) -> dict[str, Any] | None:
        """The same without a lock, for a call that will write nothing."""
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
            layout = saved.get(_MARK) if isinstance(saved, dict) else None
        if layout in (1, _LAYOUT):
            self._require_checkpoint(saved)
            return dict(saved | _IN_LAYOUT_1 if layout == 1 else saved)
        if isinstance(layout, int) and layout > _LAYOUT:
            raise BuildError(f"A newer mlx_optim wrote the run in {self.path}. Upgrade mlx_optim.")
        raise BuildError(
            f"{self.path} holds no run of `mlx_optim lora` that can be resumed. To start from its "
            f"weights, pass --resume-adapter-file {self.adapters} and another --adapter-path."
        )

    def _require_checkpoint(self, saved: Mapping[str, Any]) -> None:
        """It is written before any adapters, so adapters without one mean that it was removed."""
        weights = [file for file in self._files() if file.suffix == ".safetensors"]
        start = saved.get("resume_adapter_file")
        if not self.checkpoint.exists() and not all(_is_same(file, start) for file in weights):
            raise FileExistsError(
                f"{self.checkpoint} is gone, so the run cannot be resumed. To start from its "
                f"weights, pass --resume-adapter-file {self.adapters} and another --adapter-path."
            )

    def begin(self, settings: Mapping[str, Any], is_resumed: bool) -> None:
        """From here on the folder is this run's."""
        self.path.mkdir(parents=True, exist_ok=True)
        if not self._is_locked:  # another run may have come while the model was loading
            self.earlier_settings(resume=False, overwrite=settings["overwrite"])
        for file in () if is_resumed else self._files():
            if not _is_same(file, settings["resume_adapter_file"]):
                file.unlink()
        layout = 1 if _IN_LAYOUT_1.items() <= settings.items() else _LAYOUT
        text = json.dumps({**settings, _MARK: layout}, indent=4, default=str)
        _replace(self.config, f"{text}\n".encode())

    def _files(self) -> list[Path]:
        """The checkpoint is first, so that none is left beside the files of another run."""
        named = (self.checkpoint, self.adapters, self.log, self.plot, self.config)
        return [file for file in (*named, *sorted(self.path.glob(_NUMBERED))) if file.exists()]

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
            save_weights(self.path / f"{number:07d}_adapters.safetensors", weights)
        save_weights(self.adapters, weights)

    def append(self, record: Mapping[str, Any]) -> None:
        with self.log.open("ab", buffering=0) as file:
            file.write(_line(record))

    def records(self) -> list[dict[str, Any]]:
        """A line that a crash cut short is left out."""
        records = []
        for line in self.log.read_bytes().splitlines() if self.log.exists() else ():
            with suppress(ValueError):
                records.append(json.loads(line))
        return records

    def keep_records(self, count: int) -> None:
        """Forget the iterations that a resumed run will repeat."""
        _replace(self.log, b"".join(map(_line, self.records()[:count])))


def _is_same(file: Path, other: str | None) -> bool:
    return other is not None and os.path.realpath(file) == os.path.realpath(other)


def _line(record: Mapping[str, Any]) -> bytes:
    """JSON has no NaN, so that is null."""
    clean = {key: x if x is None or math.isfinite(x) else None for key, x in record.items()}
    return f"{json.dumps(clean)}\n".encode()


def _replace(path: Path, data: bytes) -> None:
    with replacing(destination(path)) as file:
        file.write(data)
