"""Work that is ready is stored in one go, which Ctrl-C cannot cut in half."""

from collections.abc import Callable, Sequence

Commit = Callable[[], None]
"""Writes results that are already computed. It cannot fail, and may be called twice."""


def commit(commits: Sequence[Commit]) -> None:
    """Run all the commits, even if Ctrl-C arrives among them."""
    done = 0
    try:
        for done in range(len(commits)):
            commits[done]()
    except KeyboardInterrupt:
        commit(commits[done:])
        raise
