"""Turns Ctrl-C and SIGTERM into a request to stop after the current iteration."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from mlx_optim.quirks import compiler

_NOTICE = b"\nStopping after this iteration, to save the run. Press Ctrl-C again to quit at once.\n"


@contextmanager
def deferred() -> Iterator[list[int]]:
    """Defer SIGINT and SIGTERM, and yield the list of the signals received so far."""
    received: list[int] = []

    def note(number: int, _: Any) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)
        with suppress(OSError):  # `print` is not reentrant, and the signal may have interrupted it
            os.write(2, _NOTICE)

    can_listen = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if can_listen else ()
    before = {number: signal.signal(number, note) for number in numbers}
    for number in numbers:
        signal.siginterrupt(number, False)  # or MLX would stop waiting for its compiler
    try:
        with compiler.shielded():
            yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
