"""Finds the models that a loss reads beside the trained one, such as a discriminator or a teacher.

A compiled step must capture them too, or `mx.compile` takes their first weights for constants.
"""

import inspect
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import mlx.core as mx
from mlx.nn.layers.base import Module

from mlx_optim.engine.unfused import Result, with_cleanup
from mlx_optim.quirks.capture import containers
from mlx_optim.quirks.tracing import is_placeholder
from mlx_optim.tree.paths import Tree

_watching = threading.RLock()


class FoundOtherModel(Exception):
    """A trace has read a model that it did not capture, so it must start again."""


class OtherModels:
    """Modules are found by watching a trace, and plain trees among the loss's own variables."""

    def __init__(self, model: Tree, loss_fn: Callable[..., Any]) -> None:
        self._loss_fn, own = loss_fn, containers(model)
        variables = _variables(loss_fn).items()
        self._names = [name for name, x in variables if id(x) not in own and _is_tree(x)]
        # Held weakly, so that a module which the user has replaced drops out.
        self._modules: WeakValueDictionary[int, Module] = WeakValueDictionary()
        self._has_restarted = False

    def current(self) -> list[Tree]:
        variables = _variables(self._loss_fn) if self._names else {}
        return [*self._modules.values(), *(variables.get(name) for name in self._names)]

    def watch(self, run: Callable[[], Result], captured: list[Tree]) -> Result:
        """Call `run`, and add the modules that it reads, unless it made them or they are known."""
        read: WeakValueDictionary[int, Module] = WeakValueDictionary()
        arrays_before: dict[int, dict[str, mx.array]] = {}
        known, thread = containers(captured), threading.get_ident()

        def note(method: Callable[..., Any]) -> Callable[..., Any]:
            def noting(module: Module, name: str) -> Any:
                key = id(module)
                if key not in known and key not in read and threading.get_ident() == thread:
                    read[key] = module
                    arrays = {n: x for n, x in dict.items(module) if isinstance(x, mx.array)}
                    # A module that captures itself in an inner `mx.compile` is restored by that.
                    arrays_before[key] = {n: x for n, x in arrays.items() if not is_placeholder(x)}
                return method(module, name)

            return noting

        def ignore(initialize: Callable[..., None]) -> Callable[..., None]:
            def ignoring(module: Module) -> None:
                known[id(module)] = None
                read.pop(id(module), None)
                initialize(module)

            return ignoring

        wrappers = {"__getattribute__": note, "__getitem__": note, "__init__": ignore}
        may_restart, self._has_restarted = not self._has_restarted, False
        try:
            with _watching:
                result = _with_methods_wrapped(run, wrappers)
        finally:  # a BatchNorm that was not captured now holds placeholders
            for key, module in read.items():
                dict.update(module, arrays_before[key])
        for key, module in read.items():
            if key not in known:
                self._modules[key] = module
                known |= containers(module)
        if read and may_restart:
            self._has_restarted = True
            raise FoundOtherModel
        return result


def _with_methods_wrapped(run: Callable[[], Result], wrappers: dict[str, Any]) -> Result:
    """Ctrl-C could skip a context manager's exit, and leave every module wrapped for good."""
    originals = {name: vars(Module).get(name) for name in wrappers}

    def wrapped() -> Result:
        for name, wrap in wrappers.items():
            setattr(Module, name, wrap(getattr(Module, name)))
        return run()

    def unwrap() -> None:
        for name, original in originals.items():
            if original is not None:
                setattr(Module, name, original)
            elif name in vars(Module):
                delattr(Module, name)

    return with_cleanup(wrapped, unwrap)


def _variables(function: Callable[..., Any]) -> dict[Any, Any]:
    if isinstance(function, partial):
        return _variables(function.func) | dict(enumerate(function.args)) | function.keywords
    with suppress(TypeError, ValueError):  # a callable object, or a variable not yet assigned
        found = inspect.getclosurevars(inspect.unwrap(function))
        return {**found.globals, **found.nonlocals}
    return {}


def _is_tree(value: Any) -> bool:
    nodes = containers(value).values()
    contents = (dict.values(node) if isinstance(node, dict) else node for node in nodes)
    return any(isinstance(item, mx.array) for items in contents for item in items)
