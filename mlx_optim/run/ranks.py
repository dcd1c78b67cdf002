"""The processes of a run under `mlx.launch`. Only rank 0 needs access to the run's folder.

Collectives carry no labels, so ranks that make different calls hang, or read each other's bytes
wrongly. Outside `in_step` they therefore talk only through `_exchange`, where a rank that has
failed can answer any call with its error.
"""

import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, TextIO, TypeVar

import mlx.core as mx

from mlx_optim.distributed.collectives import Collectives
from mlx_optim.errors import BuildError, CheckpointError, GradientError, printable
from mlx_optim.run import signals
from mlx_optim.run.links import Links, is_lost
from mlx_optim.tree.paths import Tree
from mlx_optim.tree.shards import weight_facts

T = TypeVar("T")

_CHUNK_BYTES = 1 << 24
_MOST_DIFFERENCES = 8
_INPUT_ERRORS = (BuildError, CheckpointError, GradientError, OSError)
_links = cache(Links)


class _SharedError(BuildError):
    """Every rank raises this at the same call."""


class Ranks:
    """This process among those of a run. Every rank must make the same calls, in one order."""

    _is_together = _is_out_of_step = False
    """The process is within `together`; it has left collectives that the others may be in."""

    def __init__(self) -> None:
        _links()  # connect first, since `init` would wait for ever
        self.group = mx.distributed.init()
        self.size, self.rank = self.group.size(), self.group.rank()
        self.is_first = self.rank == 0

    def say(self, text: str, file: TextIO | None = None) -> None:
        """Print a line on rank 0, above any progress bar."""
        from tqdm import tqdm

        if self.is_first:
            with suppress(BrokenPipeError):  # Ctrl-C kills a `tee`, and the run must still be saved
                tqdm.write(printable(text), file=file)
                sys.stdout.flush()

    def total(self, values: mx.array) -> mx.array:
        """Sum over the ranks. Call this only within `in_step`."""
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
            except _INPUT_ERRORS as error:
                outcome["error"] = str(error)
        outcome = self._of_all(outcome)[0]
        if "error" in outcome:
            raise _SharedError(outcome["error"])
        return outcome["result"]  # type: ignore[no-any-return]

    def require_same(self, facts: Mapping[str, str], model: Tree | None = None) -> None:
        """Raise `BuildError` on all ranks unless they have the same facts and the same weights."""
        if self.size == 1:
            return
        every = self._of_all({**facts, **({} if model is None else weight_facts(model))})
        lines = []
        for name in dict.fromkeys(name for own in every for name in own):
            holders: dict[str, list[int]] = {}
            for rank, own in enumerate(every):
                if (value := own.get(name, "none")) is not None:  # a rank may be unable to tell
                    holders.setdefault(value, []).append(rank)
            if len(holders) > 1:
                values = (f"{value:.200} on {_named(ranks)}" for value, ranks in holders.items())
                lines.append(f"{name}: {'; '.join(values)}")
        if more := lines[_MOST_DIFFERENCES:]:
            lines[_MOST_DIFFERENCES:] = [f"and {len(more):,} more"]
        if lines:
            advice = "The ranks differ. Give each the same files, settings and seed."
            raise _SharedError("\n  ".join([advice, *lines]))

    def wait(self) -> None:
        """Wait for all ranks, and raise if one has failed, before a call that has collectives."""
        self._of_all(None)

    @contextmanager
    def in_step(self) -> Iterator[None]:
        """Wait for all ranks, then allow any collective. To the others, a failing rank is lost."""
        self.wait()
        with self._out_of_step_on_error():
            yield

    @contextmanager
    def _out_of_step_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            Ranks._is_out_of_step |= not isinstance(error, _SharedError)
            raise

    def _joined(self, numbers: list[int]) -> list[int]:
        """Return the lists of all ranks, end to end."""
        return [number for own in self._of_all(numbers) for number in own]

    def _of_all(self, value: Any) -> list[Any]:
        """Return every rank's JSON value. Raise if a rank has ended, and so has none."""
        messages = self._exchange({"value": value})
        if any("ending" in message for message in messages):
            raise _SharedError(_failures_in(messages) or "Another rank has ended early.")
        return [message["value"] for message in messages]

    def _exchange(self, message: dict[str, Any]) -> list[dict[str, Any]]:
        if self.size == 1:
            return [message]
        with self._out_of_step_on_error(), mx.stream(mx.cpu):
            return Collectives.unchained(self.group).exchange(message)

    def _end(self, error: BaseException | None) -> str | None:
        """Wait until all ranks have ended. Return what went wrong, if on only some of them."""
        is_worded = isinstance(error, _INPUT_ERRORS) and str(error)
        own = {"ending": error and (str(error) if is_worded else repr(error))}
        messages = first = self._exchange(own)
        while not all("ending" in message for message in messages):
            messages = self._exchange(own)
        if isinstance(error, _SharedError) or all(message.get("ending") for message in first):
            return None
        return _failures_in(first)

    @contextmanager
    def _copy_of(self, path: Path) -> Iterator[Path]:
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
        if not (size := self._of_all(len(data))[0]):
            return b""
        view: Any = memoryview(data)
        received: Any = self.total(mx.array(view) if self.is_first else mx.zeros(size, mx.uint8))
        return bytes(memoryview(received))


@contextmanager
def together(resume: str = "resume=True") -> Iterator[None]:
    """Make all ranks end this block, however one of them does. It may be nested.

    Args:
        resume: How a message tells the user to resume.

    Raises:
        BuildError: Some rank has failed outside `Ranks.in_step`. The message says which, and why.
        SystemExit: A rank is lost, and the code is a message. If that has left MLX stuck, the
            process exits with 1 by itself.
    """
    ranks = Ranks()
    if ranks.size == 1 or Ranks._is_together:
        yield
        return
    lost = (
        "mlx_optim: Another rank has stopped, or cannot be reached. To go on from the last save, "
        f"launch the same command on all ranks with {resume}."
    )
    Ranks._is_together, error = True, None
    try:
        with signals.watched(), _links().watched(lost):
            try:
                yield
            except (Exception, SystemExit) as own:
                if Ranks._is_out_of_step or is_lost(own):
                    raise
                error = own
            failures = ranks._end(error)
        mx.eval(ranks.total(mx.array(0)))  # so that no rank exits while another is watching
    except BaseException as own:
        _links().hang_up()
        if is_lost(own):
            raise SystemExit(lost) from None
        raise
    finally:
        Ranks._is_together = False
    if failures:
        raise BuildError(failures) from error
    if error is not None:
        raise error


def _failures_in(messages: list[dict[str, Any]]) -> str:
    endings = (message.get("ending") for message in messages)
    return "\n".join(f"Rank {rank} has failed: {x}" for rank, x in enumerate(endings) if x)


def _named(ranks: list[int]) -> str:
    return f"{'ranks' if ranks[1:] else 'rank'} {', '.join(map(str, ranks))}"
