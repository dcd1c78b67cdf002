"""The processes of a run under `mlx.launch`. Only rank 0 needs access to the run's folder."""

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
    """Whether the error means that another rank was lost. MLX has no exception class for that.

    Run no collective after such an error: it would never return.
    """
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
        # Use the CPU: another rank may be late, and Metal times out a waiting command buffer.
        return mx.distributed.all_sum(values, stream=mx.cpu)

    def on_first(self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0. Every rank waits, and gets its JSON result or its error."""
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
        """Yield a local path with the contents of rank 0's file."""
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
