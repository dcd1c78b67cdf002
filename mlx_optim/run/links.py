"""MLX's TCP connections to the other ranks, which show when one of them has died.

After a connection fails, MLX's ring never finishes the later collectives of that `mx.eval`. So a
thread watches the connections, and ends the process. It needs no heartbeat: the kernel keeps a
slow rank's connections open, and closes a dead one's.
"""

import json
import os
import re
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any

import mlx.core as mx

CONNECT_SECONDS = 120
_POLL_SECONDS, _GRACE_SECONDS = 0.25, 3
_FAILED = re.compile(r"\[(ring|jaccl|mpi|nccl)\].*\b(lost|peer)\b", re.IGNORECASE)

if sys.platform == "darwin":
    _TCP_INFO, _TCP_KEEPIDLE = socket.TCP_CONNECTION_INFO, socket.TCP_KEEPALIVE
else:
    _TCP_INFO, _TCP_KEEPIDLE = socket.TCP_INFO, socket.TCP_KEEPIDLE
_KEEPALIVE = {_TCP_KEEPIDLE: 60, socket.TCP_KEEPINTVL: 10, socket.TCP_KEEPCNT: 6}
"""A machine that loses power closes nothing. Its silence ends a connection in two minutes."""


def is_lost(error: BaseException) -> bool:
    """Whether the error means that a rank is lost. MLX has no exception class for that."""
    return isinstance(error, RuntimeError) and _FAILED.match(str(error)) is not None


class Links:
    """Connects to the other ranks, unless the program has done so."""

    def __init__(self) -> None:
        addresses = _addresses()
        if "MLX_RANK" in os.environ and addresses and not _connections(addresses):
            _connect()
        self._sockets = {x: socket.socket(fileno=os.dup(x)) for x in _connections(addresses)}
        self._first_states = list(map(_state, self._sockets.values()))
        for link in self._sockets.values():
            with suppress(OSError):  # it may be closed already
                link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                for option, value in _KEEPALIVE.items():
                    link.setsockopt(socket.IPPROTO_TCP, option, value)
        # A child that outlived this process would keep the connections open.
        for descriptor in self._sockets:
            os.set_inheritable(descriptor, False)
        os.register_at_fork(after_in_child=self._close)

    def _close(self) -> None:
        while self._sockets:
            descriptor, link = self._sockets.popitem()
            link.close()
            os.close(descriptor)

    def hang_up(self) -> None:
        """Let the other ranks see this one as lost, even if its process goes on."""
        for link in self._sockets.values():
            with suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)

    @contextmanager
    def watched(self, message: str) -> Iterator[None]:
        """If a connection closes, and the block does not end by itself soon after, exit with 1."""
        is_over = threading.Event()

        def watch() -> None:
            while list(map(_state, self._sockets.values())) == self._first_states:
                if is_over.wait(_POLL_SECONDS):
                    return
            self.hang_up()  # for the ranks further round the ring
            if not is_over.wait(_GRACE_SECONDS):
                with suppress(OSError):
                    os.write(2, f"\n{message}\n".encode())
                os._exit(1)

        (thread := threading.Thread(target=watch, daemon=True)).start()
        try:
            yield
        finally:
            is_over.set()
            thread.join()


def _addresses() -> set[tuple[str, int]]:
    """Where the ranks listen, as `mlx.launch` tells the ring and JACCL."""
    names = os.environ.get("MLX_JACCL_COORDINATOR", "").split()
    if hostfile := os.environ.get("MLX_HOSTFILE"):
        names += chain.from_iterable(json.loads(Path(hostfile).read_text().strip() or "[]"))
    pairs = (name.rpartition(":") for name in names)
    return {(socket.gethostbyname(host), int(port)) for host, _, port in pairs}


def _connections(addresses: set[tuple[str, int]]) -> list[int]:
    """The descriptors of this process's sockets that have an end at one of the addresses."""
    found = []
    for descriptor in map(int, os.listdir("/dev/fd") if addresses else ()):
        with suppress(OSError):  # it may be a file, or not connected
            is_blocking = os.get_blocking(descriptor)  # a default timeout would change this
            link = socket.socket(fileno=descriptor)
            try:
                if addresses & {link.getsockname(), link.getpeername()}:
                    found.append(descriptor)
            finally:
                os.set_blocking(link.detach(), is_blocking)
    return found


def _state(link: socket.socket) -> bytes | None:
    """The connection's TCP state. Unlike a read, this shows a close behind unread data."""
    with suppress(OSError):
        return link.getsockopt(socket.IPPROTO_TCP, _TCP_INFO, 1)
    return None


def _connect() -> None:
    """MLX would wait for ever, and holds the GIL meanwhile. Only a signal can interrupt it."""
    rank = f"Rank {os.environ['MLX_RANK']}"
    print(f"{rank} is waiting for the other ranks to connect.", file=sys.stderr, flush=True)
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            handlers: Any = {signal.SIGINT: signal.SIG_DFL, signal.SIGALRM: lambda *_: None}
            for number, handler in handlers.items():
                stack.callback(signal.signal, number, signal.signal(number, handler))
            timer = signal.setitimer(signal.ITIMER_REAL, CONNECT_SECONDS, 1)
            stack.callback(signal.setitimer, signal.ITIMER_REAL, *timer)
        try:
            mx.distributed.init()
        except RuntimeError as error:
            raise SystemExit(
                f"mlx_optim: {rank} has given up on connecting to the other ranks. Check that all "
                f"were started, at the hostfile's addresses. MLX said: {error}"
            ) from None
