"""Gives our optimizers the constructors and subclass hooks of their MLX counterparts."""

import copy
import functools
import inspect
from abc import ABCMeta
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, cast

import mlx.core as mx
from mlx.nn.layers.base import Module

from mlx_optim.compat import ranges
from mlx_optim.compat.unfused import ApplySingle, InitSingle, Unfused
from mlx_optim.core.optimizer import Optimizer
from mlx_optim.errors import BuildError, nearest
from mlx_optim.kernels.rule import Slots
from mlx_optim.kernels.step import CHANGE, GRADIENT, NEW, PARAMETER, RuleStep, coefficients
from mlx_optim.options.scalars import traced_as_schedule
from mlx_optim.options.settings import COMMON, variant_of
from mlx_optim.options.types import Declared, canonical
from mlx_optim.options.values import Values
from mlx_optim.quirks.private import OPTIMIZER_ARITHMETIC
from mlx_optim.quirks.tracing import is_traced
from mlx_optim.state.counters import signed
from mlx_optim.state.layout import TOP_LEVEL, StateDict
from mlx_optim.state.open_store import OpenStore
from mlx_optim.tree.model import index_model
from mlx_optim.tree.paths import Tree, flatten, replace_leaves

_BARE = "parameter"
"""The path of an array that is not in a tree."""
_HOOKS = frozenset(("init", "init_single", "update", "apply_gradients", "apply_single"))


def _is_ours(cls: type) -> bool:
    # Until a class has its MRO, `cls.__module__` finds the metaclass's.
    return str(vars(cls).get("__module__")).startswith("mlx_optim.")


class _Subclassable(ABCMeta):
    """Puts `Unfused` in the MRO of a subclass with hooks, which the fused engine never calls."""

    def mro(cls) -> list[type]:
        order = super().mro()
        first = next(index for index, base in enumerate(order) if _is_ours(base))
        overridden = {name for base in order[:first] for name in vars(base)}
        if (private := overridden & OPTIMIZER_ARITHMETIC) and "apply_single" not in overridden:
            raise TypeError(
                f"{cls.__name__} overrides MLX's private {min(private)}, which nothing here calls. "
                "Override apply_single instead."
            )
        if overridden & _HOOKS and Unfused not in order:
            order.insert(first, Unfused)
        return order


class DropIn(Optimizer, metaclass=_Subclassable):
    """A subclass in this package declares MLX's signature as an `__init__` with no body."""

    _spellings: ClassVar[dict[str, str]]
    """The options that MLX's class has, in its order, each with its name there."""
    _ranges: ClassVar[dict[str, ranges.Real]] = {}
    """The range of each option that does not simply accept any finite number."""
    init_single: ClassVar[InitSingle]
    apply_single: ClassVar[ApplySingle]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        if not _is_ours(cls):  # its annotations are not options
            return super(Declared, cls).__init_subclass__(**kwargs)
        super().__init_subclass__(**kwargs)
        declared = cls.__init__
        _, *names, _ = inspect.signature(declared).parameters
        cls._spellings = {canonical(name, cls._options) or name: name for name in names}
        for name in cls._spellings:
            accepted = cls._ranges.get(name, ranges.ANY)
            cls._options[name] = ranges.widened(cls._options[name], accepted)

        # These close over `cls`, so that `Adam.apply_single(self, ...)` runs Adam in an AdamW.
        @functools.wraps(declared)
        def __init__(self: DropIn, *args: Any, **kwargs: Any) -> None:
            _construct(cls, self, args, kwargs)

        def init_single(self: DropIn, parameter: mx.array, state: dict[str, Any]) -> None:
            """Put the parameter's first slots in `state`, in float32."""
            variant = variant_of(cls._options, _current(cls, self))
            slots = cls.slots(parameter.shape, Values(variant))
            state.update({name: mx.zeros(slot.shape) for name, slot in slots.items()})

        def apply_single(
            self: DropIn, gradient: mx.array, parameter: mx.array, state: dict[str, Any]
        ) -> mx.array:
            """The parameter after the rule's step number `self.step`. `state` is updated."""
            return _apply(cls, self, gradient, parameter, state)

        for method in (__init__, init_single, apply_single):
            setattr(cls, method.__name__, method)

    def _check_arguments(self, values: Mapping[str, Any]) -> None:
        """Reject what MLX's constructor rejects. Later assignments do not get this check."""

    def apply_gradients(self, gradients: Tree, parameters: Tree) -> Tree:
        """The new parameters, in a tree like `gradients`. `parameters` is not changed."""
        if isinstance(gradients, mx.array):
            return DropIn.apply_gradients(self, {_BARE: gradients}, {_BARE: parameters})[_BARE]
        return super().apply_gradients(gradients, _with_arrays(parameters))

    @property
    def state(self) -> StateDict:
        """Every array that changes between steps. As in MLX, it keeps entries of your own."""
        return super().state

    @state.setter
    def state(self, state: Tree) -> None:
        restore = cast(Any, Optimizer.state).fset
        if isinstance(self._store, OpenStore) or not isinstance(state, dict):
            return restore(self, state)  # type: ignore[no-any-return]
        user_entries, rest = _user_entries(state), copy.copy(state)
        for key in user_entries:
            del rest[key]
        restore(self, rest)
        for key in _user_entries(tree := self._store.tree).keys() - user_entries.keys():
            del tree[key]
        dict.update(tree, user_entries)

    def _maybe_schedule(self, name: str, param: Any) -> None:
        self.configure(**{name: param})

    if not TYPE_CHECKING:

        def __setattr__(self, name, value):
            if name in ("init_single", "apply_single"):
                raise BuildError(f"A fused step never calls {name}. Override it in a subclass.")
            if hasattr(self, name) or nearest(name, self._options, 0.8):
                return super().__setattr__(name, value)
            return object.__setattr__(self, name, value)  # scripts may set their own attributes


def _user_entries(state: dict[Any, Any]) -> dict[Any, Any]:
    """The entries that a script has added to the optimizer's state, such as the epoch."""
    return {
        key: value
        for key, value in state.items()
        if key not in TOP_LEVEL and not isinstance(value, dict | list | tuple)
    }


def _with_arrays(parameters: Tree) -> Tree:
    """MLX's arithmetic also takes floats and NumPy's arrays for parameters."""
    leaves = [] if isinstance(parameters, Module) else [leaf for _, leaf in flatten(parameters)]
    if not any(map(_needs_conversion, leaves)) or index_model(parameters).modules:
        return parameters
    return replace_leaves(parameters, (mx.array(x) if _needs_conversion(x) else x for x in leaves))


def _needs_conversion(leaf: Any) -> bool:
    return isinstance(leaf, float) or getattr(getattr(leaf, "dtype", None), "kind", None) == "f"


def _has_tracer(value: Any) -> bool:
    return any(isinstance(leaf, mx.array) and is_traced(leaf) for _, leaf in flatten(value))


def _construct(cls: type[DropIn], self: DropIn, args: Any, kwargs: dict[str, Any]) -> None:
    with cls._own_errors():
        values = cls._bind(args, kwargs, positional=list(cls._spellings), keywords=COMMON)
    if Unfused not in type(self).__mro__:  # `isinstance` holds for all, to mirror MLX
        self.__dict__.update(values)
        self.__post_init__()
        return self._check_arguments(vars(self))
    traced = {name: x for name, x in values.items() if name not in COMMON and _has_tracer(x)}
    values |= {name: traced_as_schedule(x) for name, x in traced.items()}
    values = self._checked(values).values
    self._check_arguments(values)
    values |= traced
    cast(Unfused, self)._start({}, {name: values[name] for name in COMMON})
    for option, name in cls._spellings.items():
        if values[option] is not None or option != "lr":
            setattr(self, name, values[option])


def _current(cls: type[DropIn], self: DropIn) -> dict[str, Any]:
    """The options as they are now. A subclass may have put anything there, even an array."""
    values = {name: parameter.default for name, parameter in cls._signature.parameters.items()}
    values |= {option: getattr(self, n) for option, n in cls._spellings.items() if option != "lr"}
    values["precision"] = "float32"  # as `init_single` makes the slots
    values["lr"] = self._store.scalars_to_read().get("learning_rate")
    return {
        name: (lambda _, array=value: array) if isinstance(value, mx.array) else value
        for name, value in values.items()
    }


def _apply(
    cls: type[DropIn], self: DropIn, gradient: mx.array, parameter: mx.array, state: Slots
) -> mx.array:
    values, count = _current(cls, self), signed(self.step)
    variant = variant_of(cls._options, values)
    numbers = {
        name: cls._options[name].on_device(value, count - 1)
        for name, value in values.items()
        if cls._options[name].is_numeric(value)
    }
    numbers |= {"count": count, "lr_scale": 1.0}
    numbers |= coefficients(cls, variant, numbers)
    step = RuleStep(cls, variant, parameter.shape, mx.float32)
    new = step.apply.function({**state, GRADIENT: gradient, PARAMETER: parameter}, numbers)
    change = new.pop(CHANGE)
    state.update({name.removeprefix(NEW): value for name, value in new.items()})
    return (parameter.astype(mx.float32) + change).astype(parameter.dtype)
