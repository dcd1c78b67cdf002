"""A contender in a process of its own, where no other library's threads or heap disturb it."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

_contender = None


def _make(environment, maker, *arguments):
    global _contender
    os.environ.update(environment)
    _contender = maker(*arguments)


def _call(method):
    return getattr(_contender, method)()


class Isolated:
    def __init__(self, maker, *arguments, **environment):
        self._process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._made = self._process.submit(_make, environment, maker, *arguments)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.shutdown()

    def wait_until_made(self):
        self._made.result()

    def timed(self):
        self.wait_until_made()
        return self._process.submit(_call, "timed").result()

    def details(self):
        return self._process.submit(_call, "details").result()
