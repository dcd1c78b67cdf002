"""The base class of every optimizer that runs a rule."""

import weakref
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import KW_ONLY, replace
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

import mlx.core as mx

from mlx_optim.core.builder_of import BuilderOf
from mlx_optim.core.updatable import Updatable
from mlx_optim.engine import reconcile, unfused, update
from mlx_optim.engine.plan import find_plan
from mlx_optim.engine.request import Proposal, Request
from mlx_optim.errors import BuildError, CheckpointError, raised_as
from mlx_optim.kernels.rule import Rule
from mlx_optim.old_checkpoints import omitted_options
from mlx_optim.options import checks
from mlx_optim.options.checks import Guard
from mlx_optim.options.scalars import Scalar, traced_as_schedule
from mlx_optim.options.settings import ANCHORS, COMMON, Groups, Settings, describe
from mlx_optim.options.types import Declared, canonical, canonical_names
from mlx_optim.precision.slots import Precision
from mlx_optim.quirks.tracing import is_placeholder
from mlx_optim.state.counters import clocks_rewound
from mlx_optim.state.open_store import OpenStore
from mlx_optim.state.store import Commit, Store
from mlx_optim.storage.snapshot import COUNT, Snapshot
from mlx_optim.transforms.base import Transforms, check_transforms


class Optimizer(Declared, Rule, Updatable):
    """A dataclass of options, with the class methods `slots` and `rule` that say what it does.

    Every option can be read and assigned, and a numeric one takes a number or a schedule.

    Args:
        transforms: Applied to the gradients in order.
        groups: Other options, and `lr_scale`, for the parameters that a selector matches.
        skip_nonfinite: Leave out a step whose gradients hold NaN or infinity, or would overflow.
            With "per_tensor", leave out only those tensors, which needs less memory.
        precision: How slots are stored: "float32", "bfloat16", "int8" or "int4". Unset, it is
            "bfloat16" for half-precision weights and "float32" for others, or as a load finds it.
    """

    BUILD_ERROR: ClassVar[type[BuildError]] = BuildError
    """What a bad option raises."""
    builder: ClassVar[BuilderOf] = BuilderOf()

    _is_precision_loaded = False
    """`precision` was unset and came from a file, so it counts as unset in the next load."""

    _: KW_ONLY
    transforms: Annotated[Transforms, check_transforms] = ()
    groups: Groups = ()
    skip_nonfinite: Annotated[Guard, checks.guard] = False
    precision: Precision | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        with self._own_errors():
            self.__dict__.update(self._bind(args, kwargs))
        self.__post_init__()

    def __post_init__(self) -> None:
        values = {name: getattr(self, name) for name in self._options}
        numeric = [name for name, value in values.items() if self._options[name].is_numeric(value)]
        values |= {name: traced_as_schedule(values[name]) for name in numeric}
        settings = self._checked(values)
        settings.refuse_unscheduled_groups()
        is_open = self._walks() and not self._has_rule()
        self._store = OpenStore(self.KIND, False) if is_open else Store(self.KIND, self.RUNNING)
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
        if "groups" in assigned:
            settings.refuse_unscheduled_groups()
        elif "lr" in assigned:
            settings.refuse_unscheduled_groups(self._store.scalars().get(ANCHORS))
        self._require_reachable(settings)
        self._adopt(settings, assigned)
        self._is_guard_assigned |= "skip_nonfinite" in assigned
        self._is_precision_loaded &= "precision" not in assigned

    def _require_reachable(self, settings: Settings) -> None:
        if self._store.is_baked_in and settings.values != self._settings.values:
            raise self.BUILD_ERROR(
                "A step that was compiled without `optimizer.state` would ignore this change. Add "
                "`optimizer.state` to the `inputs` and `outputs` of `mx.compile`."
            )

    def _adopt(self, settings: Settings, assigned: Mapping[str, Any]) -> None:
        """Switch to new settings. A compiled step reads numbers as inputs; the rest retrace it."""
        store, old = self._store, self._settings
        store.require()
        existing = store.scalars()
        scalars = reconcile.scalars_for(type(self), settings, existing)
        if ANCHORS in existing:
            scalars[ANCHORS] = settings.carried_anchors(old, existing[ANCHORS])
        if "lr" not in assigned and "learning_rate" in existing:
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
        if self._walks():  # an override reads every number but `lr` as a Python value
            changes_code |= settings.values | {"lr": None} != old.values | {"lr": None}
        store.configure(scalars, settings.constants(), changes_code=changes_code)
        self.__dict__.update(settings.values, _settings=settings)

    def _checked(self, values: Mapping[str, Any]) -> Settings:
        with self._own_errors():
            settings = Settings(self._options, values, type(self).__name__)
            for at in range(len(settings.option_sets)):
                self.validate(settings.merged((0, at)))
            if COUNT in values and self._has_rule():
                raise TypeError(f"An option cannot be called {COUNT!r}, which counts the updates.")
            if self.TOTALS and settings.values["skip_nonfinite"] == checks.PER_TENSOR:
                raise BuildError(f"{type(self).__name__} {reconcile.NOT_PER_TENSOR}")
            for name in ("groups", "precision") if self._walks() and not self._has_rule() else ():
                if settings.values[name]:
                    raise BuildError(f"{type(self).__name__} has no `rule`, so takes no {name}.")
        return settings

    @classmethod
    def _walks(cls) -> bool:
        """Whether `update` must call `update_single` for each parameter, in place of batches."""
        return cls.update_single is not Updatable.update_single

    @classmethod
    def _has_rule(cls) -> bool:
        return cls.rule.__func__ is not Rule.rule.__func__  # type: ignore[attr-defined]

    @classmethod
    def _own_errors(cls) -> AbstractContextManager[None]:
        return raised_as(cls.BUILD_ERROR, BuildError)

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
            is_ours = type(self).__module__.startswith("mlx_optim.")
            if option or (is_ours and not name.startswith("_") and not hasattr(self, name)):
                return self.configure(**{option or name: value})  # which refuses a misspelling
            return super().__setattr__(name, value)

    def __repr__(self) -> str:
        values = self._settings.values.items()
        shown = (f"{name}={value!r}" for name, value in values if name not in COMMON or value)
        return f"{type(self).__name__}({', '.join(shown)})"

    @property
    def learning_rate(self) -> mx.array:
        return self._store.scalars_to_read()["learning_rate"]

    @learning_rate.setter
    def learning_rate(self, value: Scalar | mx.array) -> None:
        if isinstance(value, mx.array) and is_placeholder(value):
            if not isinstance(self._settings.values["lr"], float):
                self.configure(lr=0.0)
            self._store.write({"learning_rate": value.astype(mx.float32).reshape(())})
        else:
            self.configure(lr=value)

    def _guard(self) -> Guard:
        return self.skip_nonfinite

    def _compiled_call(self) -> AbstractContextManager[None]:
        has_clocks = self.period.__func__ is not Rule.period.__func__  # type: ignore[attr-defined]
        return clocks_rewound(self._store.entries.values()) if has_clocks else nullcontext()

    def _is_shardable(self) -> bool:
        return type(self)._propose is Optimizer._propose and not self._walks()

    def _propose(self, request: Request) -> Proposal:
        if self._walks() and self._store.draft is None and not request.is_single:
            rule = type(self) if self._has_rule() else None
            if any(isinstance(value, Updatable) for value in vars(self).values()):
                raise BuildError(
                    f"{type(self).__name__} holds another optimizer, whose state it could neither "
                    "guard nor save. Subclass that one, or use a MultiOptimizer."
                )
            return unfused.walk(self, rule, self._settings, self._store, request)
        return update.propose(type(self), self._settings, self._store, request)

    def _initialize(self, request: Request) -> list[Commit]:
        self._store.begin_step()
        arguments = type(self), self._settings, self._store, request
        if not self._walks():
            return find_plan(*arguments)[1]
        return unfused.prepare(*arguments) if self._has_rule() else []

    def _tree(self) -> dict[str, Any]:
        tree = self._store.tree
        tree.owner = weakref.ref(self) if self._store.draft is None else None
        return tree

    def _snapshot_header(self) -> Snapshot:
        options = {name: describe(value) for name, value in self._settings.values.items()}
        return Snapshot(self.KIND, options)

    def _prepare(self, snapshot: Snapshot) -> list[Commit]:
        self._store.check(snapshot, has_step=False)
        if snapshot.options:
            declared = self._signature.parameters
            defaults = {n: describe(declared[n].default) for n in omitted_options(type(self))}
            snapshot = replace(snapshot, options=defaults | snapshot.options)
        try:
            values = reconcile.resumed_options(self._settings, snapshot)
            if is_unset := self.precision is None or self._is_precision_loaded:
                values["precision"] = snapshot.options.get("precision")
            settings = self._checked(values)
        except BuildError as error:
            raise CheckpointError(f"The saved options are not valid: {error}") from None
        self._require_reachable(settings)
        if snapshot.kind is None and self._has_rule():
            reconcile.check_slot_names(type(self), settings, snapshot)
        if snapshot.options.get("groups", groups := describe(self.groups)) != groups:
            untied = {name: x for name, x in snapshot.scalars.items() if name != ANCHORS}
            snapshot = replace(snapshot, scalars=untied)
        restore = reconcile.restoring(type(self), settings, self._store, snapshot)
        mark = partial(setattr, self, "_is_precision_loaded", is_unset)
        return [restore, mark, partial(self._adopt, settings, assigned={})]
