"""Writes on one other thread, so that files land in the order in which they were saved."""

import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path

_WRITER = ThreadPoolExecutor(1, "mlx_optim-save")  # Python lets it finish before it exits
_PENDING: set[Future[None]] = set()


def wait_for_saves() -> None:
    """Block until every background save has finished."""
    wait(_PENDING.copy())


def submit(write: Callable[[], None], path: Path) -> Future[None]:
    def write_or_report() -> None:
        try:
            write()
        except Exception as error:  # log it, since the caller may never check the future
            logging.getLogger("mlx_optim").error("Could not save %s: %s", path, error)
            raise

    future = _WRITER.submit(write_or_report)
    _PENDING.add(future)
    future.add_done_callback(_PENDING.discard)
    return future
