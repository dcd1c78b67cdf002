"""Turns Ctrl-C and SIGTERM into a request to stop after the current iteration.

Python cannot run a handler inside `mx.eval`, which may never return. So a thread hears of each
signal too, and ends the process if the main thread takes too long.
"""

import os
import signal
import socket
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from math import inf
from statistics import median_low
from typing import Any

import mlx.core as mx

from mlx_optim.quirks import compiler

_NOTICE = "Stopping after this iteration, to save the run. Press Ctrl-C again to quit at once."
_STOPS = (signal.SIGINT, signal.SIGTERM)
_POLL_SECONDS, _QUIT_SECONDS = 0.25, 2
_PATIENCE_SECONDS, _PATIENCE_ITERATIONS = 20, 30
"""After SIGTERM, a run that shows no progress for the sum of these is stuck."""


class Signals:
    """The signals that have arrived within `deferred` or `watched`."""

    def __init__(self) -> None:
        self._received: list[int] = []
        self._interrupts, self._has_raised = 0, False
        self._durations, self._usual_seconds = deque[float](maxlen=9), 0.0
        self._iterated_at = self._active_at = time.monotonic()
        self._memory: int | None = None

    def after_iteration(self) -> list[int]:
        """Note that the run is making progress, and return the signals so far."""
        self._durations.append((now := time.monotonic()) - self._iterated_at)
        self._iterated_at, self._usual_seconds = now, median_low(self._durations)
        return self._received.copy()

    def _defer(self, number: int, _: Any) -> None:
        # Python calls this only once for all the Ctrl-Cs during one `mx.eval`.
        if number == signal.SIGINT and (number in self._received or self._interrupts > 1):
            self._has_raised = True
            signal.signal(number, signal.SIG_DFL)  # in case the cleanup hangs
            raise KeyboardInterrupt
        self._received.append(number)

    def _is_stuck(self) -> bool:
        """Within a long step or validation, MLX's memory in use shows the progress."""
        now, memory = time.monotonic(), mx.get_active_memory()
        if memory != self._memory:
            self._active_at, self._memory = now, memory
        patience = _PATIENCE_SECONDS + _PATIENCE_ITERATIONS * self._usual_seconds
        return now > max(self._active_at, self._iterated_at) + patience

    def _listen(self, reader: socket.socket, former: int, notice: str | None) -> None:
        quit_at, is_terminated = inf, False
        reader.settimeout(_POLL_SECONDS)
        while True:
            with suppress(TimeoutError):
                if not (byte := reader.recv(1)):
                    return
                is_terminated |= byte[0] == signal.SIGTERM and notice is not None
                self._interrupts += byte[0] == signal.SIGINT
                if self._interrupts > 1:
                    quit_at = min(quit_at, time.monotonic() + _QUIT_SECONDS)
                elif byte[0] in _STOPS and notice:
                    _write(2, f"\n{notice}\n".encode())
                if byte[0] not in _STOPS and former != -1:  # as for an event loop
                    _write(former, byte)
            if time.monotonic() > quit_at and not self._has_raised:
                os._exit(128 + signal.SIGINT)
            if is_terminated and self._is_stuck():
                _write(2, b"mlx_optim: The run is stuck, so it ends without another save.\n")
                os._exit(128 + signal.SIGTERM)


@contextmanager
def watched(notice: str | None = None) -> Iterator[Signals]:
    """Let a second Ctrl-C end the process, even inside `mx.eval`."""
    signals = Signals()
    with ExitStack() as stack:
        if _can_listen():
            reader, writer = map(stack.enter_context, socket.socketpair())
            writer.setblocking(False)
            former = signal.set_wakeup_fd(writer.fileno())
            _wakeups.append(writer)
            stack.callback(_wakeups.pop)
            arguments = (reader, former, notice)
            thread = threading.Thread(target=signals._listen, args=arguments, daemon=True)
            thread.start()
            stack.callback(thread.join)
            stack.callback(writer.shutdown, socket.SHUT_WR)
            stack.callback(signal.set_wakeup_fd, former)
        yield signals


@contextmanager
def deferred() -> Iterator[Signals]:
    """Defer SIGTERM and a first Ctrl-C, for the caller to act on after each iteration."""
    with watched(_NOTICE) as signals, compiler.shielded(), ExitStack() as stack:
        for number in _STOPS if _can_listen() else ():
            stack.callback(signal.signal, number, signal.signal(number, signals._defer))
            signal.siginterrupt(number, False)  # or MLX would stop waiting for its compiler
        yield signals


def _can_listen() -> bool:
    return threading.current_thread() is threading.main_thread()


def _write(descriptor: int, data: bytes) -> None:
    with suppress(OSError):  # not `print`, whose lock the main thread may hold
        os.write(descriptor, data)


# Ctrl-C also reaches a loader's forked workers, and must not be counted once for each.
_wakeups: list[socket.socket] = []
os.register_at_fork(after_in_child=lambda: _wakeups and signal.set_wakeup_fd(-1))
