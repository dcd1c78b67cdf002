"""The base class of every optimizer that runs a rule."""

import warnings
import weakref
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import KW_ONLY, replace
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

import mlx.core as mx

from mlx_optim.core.builder import FindsBuilder
from mlx_optim.core.updatable import Updatable
from mlx_optim.engine import update
from mlx_optim.engine.plan import find_plan
from mlx_optim.engine.reconcile import NOT_PER_TENSOR, restoring, scalars_for
from mlx_optim.engine.request import Proposal, Request
from mlx_optim.errors import BuildError, CheckpointError, suggest
from mlx_optim.kernels.rule import Rule
from mlx_optim.options import checks
from mlx_optim.options.checks import Guard
from mlx_optim.options.declaration import Declared
from mlx_optim.options.scalars import Scalar, traced_as_schedule
from mlx_optim.options.settings import ANCHORS, COMMON, Groups, Settings, describe
from mlx_optim.options.types import canonical, canonical_names
from mlx_optim.precision.slots import Precision
from mlx_optim.quirks.tracing import is_placeholder
from mlx_optim.state.counters import clocks_rewound
from mlx_optim.state.resuming import check_slot_names, resumed_options
from mlx_optim.state.store import Commit, Store
from mlx_optim.storage.snapshot import Snapshot
from mlx_optim.transforms.base import Transforms, check_transforms

if TYPE_CHECKING:
    from mlx_optim.builders import BuilderOf

__all__ = ["Optimizer"]


class Optimizer(Declared, Rule, Updatable):
    """A dataclass of options, with the class methods `slots` and `rule` that say what it does.

    Every option can be read and assigned, and a numeric one takes a number or a schedule.

    Args:
        transforms: Applied to the gradients in order.
        groups: Other options, and `lr_scale`, for the parameters that a selector matches.
        skip_nonfinite: Leave out a step whose gradients hold NaN or infinity, or would overflow.
            With "per_tensor", leave out only those tensors, which needs less memory.
        precision: How slots are stored: "float32", "bfloat16", "int8" or "int4".
    """

    DEFAULT_TRANSFORMS = ()
    DEFAULT_GROUPS = ()
    DEFAULT_SKIP_NONFINITE = False
    DEFAULT_PRECISION: ClassVar[Precision] = "float32"

    BUILD_ERROR: ClassVar[type[BuildError]] = BuildError
    """What a bad option raises."""
    builder: ClassVar["BuilderOf"] = FindsBuilder()  # type: ignore[assignment]

    _ADDED_OPTIONS: ClassVar[tuple[str, ...]] = ()
    """Options that the first release lacks.

    Files omit them at their default values, so that the first release can still read those files.
    """
    _is_guard_assigned = False
    """The user has assigned `skip_nonfinite`, so a driver such as `Updater` must not reset it."""

    _: KW_ONLY
    transforms: Annotated[Transforms, check_transforms] = DEFAULT_TRANSFORMS
    groups: Groups = DEFAULT_GROUPS
    skip_nonfinite: Annotated[Guard, checks.guard] = DEFAULT_SKIP_NONFINITE
    precision: Precision = DEFAULT_PRECISION

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        with self._own_errors():
            self.__dict__.update(self._bind(args, kwargs))
        self.__post_init__()

    def __post_init__(self) -> None:
        values = {name: getattr(self, name) for name in self._options}
        numeric = [name for name, value in values.items() if self._options[name].is_numeric(value)]
        settings = self._checked(
            values | {name: traced_as_schedule(values[name]) for name in numeric}
        )
        settings.warn_of_unscheduled_groups()
        self._store = Store(self.KIND, self.RUNNING)
        self._settings = settings
        self._adopt(settings, assigned=settings.values)

    @classmethod
    def new(cls, *args: Any, **kwargs: Any) -> Self:
        """The constructor under its Rust name."""
        return cls(*args, **kwargs)

    def configure(self, **options: Any) -> None:
        """Assign several options at once. If one is bad, none changes."""
        with self._own_errors():
            assigned = canonical_names(options, self._options, type(self).__name__)
        settings = self._checked(self._settings.values | assigned)
        if "groups" in assigned or ("lr" in assigned and ANCHORS not in self._store.scalars()):
            settings.warn_of_unscheduled_groups()
        self._adopt(settings, assigned)
        self._is_guard_assigned = "skip_nonfinite" in assigned or self._is_guard_assigned

    def _adopt(self, settings: Settings, assigned: Mapping[str, Any]) -> None:
        """Switch to new settings. A compiled step reads numbers as inputs; the rest retrace it."""
        store, old = self._store, self._settings
        store.require()
        if store.is_baked_in and settings.values != old.values:
            warnings.warn(
                "A step that was compiled without `optimizer.state` ignores this.", stacklevel=4
            )
        existing = store.scalars()
        scalars = scalars_for(type(self), settings, existing)
        if ANCHORS in existing:
            scalars[ANCHORS] = settings.carried_anchors(old, existing[ANCHORS])
        if "lr" not in assigned:
            scalars["learning_rate"] = existing["learning_rate"]
        if "groups" not in assigned:
            settings.unchecked_selectors = old.unchecked_selectors
        if not any(is_placeholder(scalars[name]) for name in ("step", "learning_rate")):
            # Evaluate the new scalars, so that any thread can use them. Skip the existing ones,
            # which may be left over from a trace.
            mx.eval([array for name, array in scalars.items() if array is not existing.get(name)])
        # A reassigned schedule may be the same object with changed attributes, so always retrace.
        changes_code = any(at == 0 and name in assigned for at, name in settings.scheduled)
        changes_code |= settings.structure() != old.structure()
        store.configure(scalars, settings.constants(), changes_code=changes_code)
        self.__dict__.update(settings.values, _settings=settings)

    def _checked(self, values: Mapping[str, Any]) -> Settings:
        with self._own_errors():
            settings = Settings(self._options, values, type(self).__name__)
            for at in range(len(settings.option_sets)):
                self.validate(settings.merged((0, at)))
            if self.TOTALS and settings.values["skip_nonfinite"] == checks.PER_TENSOR:
                raise BuildError(f"{type(self).__name__} {NOT_PER_TENSOR}")
        return settings

    @classmethod
    @contextmanager
    def _own_errors(cls) -> Iterator[None]:
        try:
            yield
        except BuildError as error:
            raise cls.BUILD_ERROR(*error.args) from None

    if not TYPE_CHECKING:  # or mypy would accept every misspelt option

        def __getattr__(self, name):
            option = canonical(name, self._options)
            if option in self.__dict__ and name != "learning_rate":
                return self.__dict__[option]
            return super().__getattribute__(name)

        def __setattr__(self, name, value):
            option = canonical(name, self._options)
            if name == "learning_rate" or "_settings" not in self.__dict__:
                return super().__setattr__(name, value)
            if option is not None:
                return self.configure(**{option: value})
            is_ours = type(self).__module__.startswith("mlx_optim.")
            if is_ours and not name.startswith("_") and not hasattr(self, name):
                raise self.BUILD_ERROR(
                    f"{type(self).__name__} has no option {name!r}. {suggest(name, self._options)}"
                )
            return super().__setattr__(name, value)

    def __repr__(self) -> str:
        shown = (
            f"{name}={value!r}"
            for name, value in self._settings.values.items()
            if (name not in COMMON or (value and value != "float32"))
            and (name, describe(value)) not in self._omitted_defaults().items()
        )
        return f"{type(self).__name__}({', '.join(shown)})"

    @property
    def learning_rate(self) -> mx.array:
        return self._store.scalars_to_read()["learning_rate"]

    @learning_rate.setter
    def learning_rate(self, value: Scalar | mx.array) -> None:
        if isinstance(value, mx.array) and is_placeholder(value):
            if callable(self._settings.values["lr"]):
                self.configure(lr=0.0)
            self._store.write({"learning_rate": value.astype(mx.float32).reshape(())})
        else:
            self.configure(lr=value)

    def _guard(self) -> Guard:
        return self.skip_nonfinite

    def _compiled_call(self) -> AbstractContextManager[None]:  # type: ignore[override]
        has_clocks = self.period.__func__ is not Rule.period.__func__  # type: ignore[attr-defined]
        return clocks_rewound(self._store.entries.values()) if has_clocks else nullcontext()

    def _is_shardable(self) -> bool:
        return type(self)._propose is Optimizer._propose

    def _propose(self, request: Request) -> Proposal:
        return update.propose(type(self), self._settings, self._store, request)

    def _initialize(self, request: Request) -> list[Commit]:
        self._store.begin_step()
        return find_plan(type(self), self._settings, self._store, request)[1]

    def _tree(self) -> dict[str, Any]:
        tree = self._store.tree
        tree.owner = weakref.ref(self)
        return tree

    def _snapshot_header(self) -> Snapshot:
        options = {name: describe(value) for name, value in self._settings.values.items()}
        # The first release would silently drop the anchors. This option makes it reject the file.
        if ANCHORS in self._store.scalars():
            options[ANCHORS] = True
        return Snapshot(
            self.KIND,
            {n: x for n, x in options.items() if (n, x) not in self._omitted_defaults().items()},
        )

    @classmethod
    def _omitted_defaults(cls) -> dict[str, Any]:
        """The values of the options that a file may omit."""
        names = [name for base in cls.__mro__ for name in vars(base).get("_ADDED_OPTIONS", ())]
        return {name: describe(cls._signature.parameters[name].default) for name in names}

    def _prepare(self, snapshot: Snapshot) -> list[Commit]:
        self._store.check(snapshot, has_step=False)
        if snapshot.options:
            snapshot = replace(snapshot, options=self._omitted_defaults() | snapshot.options)
        try:
            settings = self._checked(resumed_options(self._settings, snapshot))
        except BuildError as error:
            raise CheckpointError(f"The saved options are not valid: {error}") from None
        if snapshot.kind is None:
            check_slot_names(type(self), settings, snapshot)
        if snapshot.options.get("groups", groups := describe(self.groups)) != groups:
            snapshot = replace(
                snapshot, scalars={n: x for n, x in snapshot.scalars.items() if n != ANCHORS}
            )
        restore = restoring(type(self), settings, self._store, snapshot)
        return [restore, lambda: self._adopt(settings, assigned={})]
