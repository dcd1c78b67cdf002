"""The processes of a run under `mlx.launch`. Only the first has to reach the run's folder."""

import json
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import mlx.core as mx

from mlx_optim.errors import BuildError, CheckpointError

T = TypeVar("T")

_CHUNK_BYTES = 1 << 24
_LOST = re.compile(r"\[(ring|jaccl|mpi|nccl)\].*\b(lost|peer)\b", re.IGNORECASE)


def is_lost_rank(error: RuntimeError) -> bool:
    """MLX has no class for this error. No collective may follow it: the next would never return."""
    return _LOST.match(str(error)) is not None


class Ranks:
    def __init__(self) -> None:
        self.group = mx.distributed.init()
        self.size = self.group.size()
        self.rank = self.group.rank()
        self.is_first = self.rank == 0

    def say(self, text: str) -> None:
        if self.is_first:
            print(text, flush=True)

    def total(self, values: mx.array) -> mx.array:
        # Another rank may be long in coming, and Metal gives up on a command buffer that waits.
        return mx.distributed.all_sum(values, stream=mx.cpu)

    def on_first(self, action: Callable[[], T]) -> T:
        """Run it on the first rank. All wait, and all get its JSON result or its error."""
        if self.size == 1:
            return action()
        outcome: dict[str, Any] = {}
        if self.is_first:
            try:
                outcome["result"] = action()
            except (BuildError, CheckpointError, OSError) as error:
                outcome["error"] = str(error)
        outcome = json.loads(self._broadcast(json.dumps(outcome).encode()))
        if "error" in outcome:
            raise BuildError(outcome["error"])
        return outcome["result"]  # type: ignore[no-any-return]

    @contextmanager
    def copy_of(self, path: Path) -> Iterator[Path]:
        """Where this rank can read the first rank's file."""
        if self.is_first:
            with path.open("rb") as file:
                while self.size > 1 and self._broadcast(file.read(_CHUNK_BYTES)):
                    pass
            yield path
            return
        with tempfile.NamedTemporaryFile(suffix=path.name) as copy:
            while chunk := self._broadcast(b""):
                copy.write(chunk)
            copy.flush()
            yield Path(copy.name)

    def _broadcast(self, data: bytes) -> bytes:
        size = int(self.total(mx.array(len(data) if self.is_first else 0)))
        if not size:
            return b""
        view: Any = memoryview(data)
        received: Any = self.total(mx.array(view) if self.is_first else mx.zeros(size, mx.uint8))
        return bytes(memoryview(received))
