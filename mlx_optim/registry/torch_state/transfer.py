"""`from_torch` and `to_torch`: checking everything first, and then moving the state."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import islice
from typing import Any

import mlx.core as mx

from mlx_optim.core.optimizer import Optimizer
from mlx_optim.errors import BuildError, CheckpointError, GradientError, raised_as
from mlx_optim.kernels.rule import Slots
from mlx_optim.multi import MultiOptimizer
from mlx_optim.optimizers import LBFGS, AdaGrad
from mlx_optim.options.checks import MAX_STEP, Integer
from mlx_optim.options.values import Values
from mlx_optim.precision.slots import Shape, decode, mismatch_of, slot_of
from mlx_optim.registry.pytorch_rules import TorchSgd
from mlx_optim.registry.torch_state import groups, lbfgs
from mlx_optim.registry.torch_state import parameters as torch_side
from mlx_optim.registry.torch_state.classes import BY_KIND, Options, State, TorchClass
from mlx_optim.registry.torch_state.parameters import Names, Parameter, as_python, look_up
from mlx_optim.state.store import commit
from mlx_optim.storage.snapshot import COUNT
from mlx_optim.tree.model import ModelIndex, index_model
from mlx_optim.tree.paths import Path, Tree, dotted


def from_torch(
    state_dict: Mapping[str, Any],
    model: Tree,
    optimizer: Any,
    names: Names = None,
    *,
    step: int | None = None,
) -> None:
    """Continue from the `state_dict()` of the optimizer's counterpart in `torch.optim`.

    The optimizer takes the state, the step counts and each group's options, and keeps its
    schedules. If anything does not fit, this raises `CheckpointError` and nothing has changed.

    Args:
        state_dict: Its tensors may also be NumPy's or MLX's arrays.
        model: It gives names, shapes and axis orders. Its weights are not changed.
        names: The model's names in PyTorch's order, or a dict from PyTorch's `param_names` to the
            model's. It is needed if there are no `param_names`, or they differ.
        step: The number of updates made. PyTorch's `SGD` and `Muon` do not save it, so it is needed
            for them if the optimizer has a schedule.
    """
    optimizer, torch_class = _unwrapped(optimizer)
    param_groups = _param_groups(state_dict)
    parameters = look_up(_indexed(model), torch_side.names_in(param_groups, names))
    checked = [groups.checked_group(torch_class, optimizer, group) for group in param_groups]
    listed = [(key, own) for group, own in zip(param_groups, checked) for key in group["params"]]
    options = {p: own for p, (_, own) in zip(parameters, listed)}
    states = {p: state_dict["state"].get(key, {}) for p, (key, _) in zip(parameters, listed)}

    old = optimizer._snapshot()
    counts = {p: _count(torch_class, p, state) for p, state in states.items()}
    step = _step(torch_class, optimizer, step, max(counts.values(), default=0))
    try:
        changes = groups.adopted(torch_class, optimizer, options, step)
    except BuildError as error:
        raise CheckpointError(f"The state dict's options are not valid: {error}") from None
    (configured := optimizer.clone()).configure(**changes)

    slots: dict[Path, Slots] = {}
    if isinstance(configured, LBFGS) and parameters:
        slots = lbfgs.slots_from(states[parameters[0]], parameters, configured.history_size)
    else:
        for p in filter(counts.get, parameters):
            needed = [*_slot_shapes(configured, p, {}), *optimizer.RUNNING]
            slots[p.path] = torch_class.slots_from(states[p], needed, p, options[p])
            if any(str(getattr(x, "dtype", "")).endswith("bfloat16") for x in states[p].values()):
                # An unset `precision` follows what is loaded, so undo the cast to float32.
                moments = (n for n, x in slots[p.path].items() if x.shape == p.array.shape != ())
                slots[p.path] |= {n: slots[p.path][n].astype(mx.bfloat16) for n in moments}
            would_seem_new = step == 0 and isinstance(optimizer, TorchSgd)
            if (torch_class.has_step and counts[p] != step) or would_seem_new:
                slots[p.path][COUNT] = mx.array(counts[p], mx.int32)
    new = replace(old, options={}, scalars=old.scalars | {"step": mx.array(step)}, slots=slots)
    commit([*optimizer._prepare(new), partial(optimizer.configure, **changes)])


def to_torch(model: Tree, optimizer: Any, names: Names = None) -> dict[str, Any]:
    """A copy of the state and options, for `load_state_dict` of the counterpart in `torch.optim`.

    PyTorch pairs parameters by their position. By default these are the model's trainable ones in
    its own order, with a group for each set of options.

    Args:
        names: The model's names in PyTorch's order, as one list or a list for each group; or a
            dict from PyTorch's names to the model's.
    """
    return torch_side.with_tensors(state_dict_of(model, optimizer, names))  # type: ignore[no-any-return]


def state_dict_of(model: Tree, optimizer: Any, names: Names = None) -> dict[str, Any]:
    """What `to_torch` returns, but with lazy arrays for tensors."""
    optimizer, torch_class = _unwrapped(optimizer)
    index, snapshot = _indexed(model), optimizer._snapshot()
    stored = {dotted(path): slots for path, slots in snapshot.slots.items()}
    if strays := stored.keys() - set(map(dotted, index.routes())):
        raise CheckpointError(f"There is state for {min(strays)!r}, which the model lacks.")
    our_names, their_names, sizes = torch_side.names_out(index, names)
    parameters, step = look_up(index, our_names), int(snapshot.scalars["step"])
    group_for = cache(lambda ids: groups.param_group(torch_class, optimizer, ids, step))
    options = {p: group_for(groups.option_ids(optimizer, p)) for p in parameters}
    grouped = _grouped(options, sizes)
    numbers = {p: at for at, p in enumerate(p for members in grouped for p in members)}

    state: dict[int, State] = {}
    if isinstance(optimizer, LBFGS) and parameters:
        slots = {p: _decoded(optimizer, p, stored.get(p.name, {})) for p in numbers}
        if history := lbfgs.state_from(slots, optimizer.history_size, step):
            state[0] = history
    else:
        for p, number in numbers.items():
            entry = stored.get(p.name, {})
            count = int(entry.get(COUNT, step)) if entry else 0
            # PyTorch's Adagrad makes its state before the first step.
            if (count if torch_class.has_step else entry) or torch_class.kind is AdaGrad:
                own = torch_class.state_from(_decoded(optimizer, p, entry), count, p, options[p])
                state |= {number: own} if own else {}
    spelt = dict(zip(parameters, their_names))
    param_groups = [
        (options[members[0]] if members else group_for((0,)))
        | {"params": [numbers[p] for p in members], "param_names": [spelt[p] for p in members]}
        for members in grouped
    ]
    return {"state": state, "param_groups": param_groups}


def _unwrapped(optimizer: Any) -> tuple[Optimizer, TorchClass]:
    """The optimizer inside any wrappers and drivers, and its PyTorch counterpart."""
    while (inner := getattr(optimizer, "optimizer", None)) is not None:
        if getattr(optimizer, "_is_divided", False):
            raise CheckpointError(
                "A Sharded holds only this rank's state. Use the plain optimizer, whose files "
                "a Sharded loads and saves."
            )
        optimizer = inner
    if isinstance(optimizer, MultiOptimizer):
        raise CheckpointError("PyTorch has no MultiOptimizer. Pass each of its `optimizers`.")
    # A subclass with its own `apply_single` has no settings, and may keep any state.
    if not (hasattr(optimizer, "_settings") and optimizer.KIND in BY_KIND):
        raise CheckpointError(
            f"Expected one of this package's {', '.join(BY_KIND)}, which have counterparts in "
            f"PyTorch, but got {type(optimizer).__module__}.{type(optimizer).__name__}."
        )
    return optimizer, BY_KIND[optimizer.KIND]


def _indexed(model: Tree) -> ModelIndex:
    with raised_as(CheckpointError, GradientError):
        (index := index_model(model)).routes()
    if index.has_shards:
        raise CheckpointError("This model's weights are sharded. Load its checkpoint unsharded.")
    return index


def _param_groups(state_dict: Any) -> Sequence[Mapping[str, Any]]:
    given = state_dict if isinstance(state_dict, Mapping) else {}
    state, param_groups = given.get("state"), given.get("param_groups")
    if not (
        isinstance(state, Mapping)
        and all(isinstance(entry, Mapping) for entry in state.values())
        and isinstance(param_groups, list | tuple)
        and all(isinstance(g, Mapping) and isinstance(g.get("params"), list) for g in param_groups)
    ):
        raise CheckpointError(
            "Expected the `state_dict()` of a PyTorch optimizer, with 'state' and 'param_groups', "
            f"but got {f'the keys {list(islice(given, 5))}' if given else type(state_dict)}."
        )
    if strays := state.keys() - {key for group in param_groups for key in group["params"]}:
        raise CheckpointError(f"The state dict has state for {strays.pop()!r}, which no group has.")
    return param_groups


def _count(torch_class: TorchClass, parameter: Parameter, state: State) -> int:
    """The parameter's update count. If PyTorch keeps none, 1 if there is state and 0 if not."""
    has_state = any(value is not None for value in state.values())
    if not (has_state and torch_class.has_step):
        return int(has_state)
    count = as_python(state.get("n_iter" if torch_class.kind is LBFGS else "step"))
    if not (isinstance(count, int | float) and 0 <= count <= MAX_STEP and count == int(count)):
        raise CheckpointError(f"The step of {parameter.name!r} is {count!r}, not a count.")
    return int(count)


def _step(torch_class: TorchClass, optimizer: Optimizer, given: int | None, saved: int) -> int:
    """The step to go on from. `saved` is the largest of the parameters' counts."""
    given = None if given is None else Integer(0, MAX_STEP)("step", given)
    if torch_class.has_step:
        if given not in (None, saved):
            raise CheckpointError(f"The state dict is at step {saved}, but step={given} was given.")
        return saved
    if given is None and optimizer._settings.scheduled:
        raise CheckpointError(
            f"PyTorch's {torch_class.name} saves no step, so this optimizer's schedule would not "
            "go on where it stopped. Pass step=, the number of updates made."
        )
    return int(optimizer.step) if given is None else given


def _slot_shapes(optimizer: Optimizer, parameter: Parameter, entry: Slots) -> dict[str, Shape]:
    variant = optimizer._settings.variant(groups.option_ids(optimizer, parameter))
    shape = parameter.array.shape
    slots = optimizer.slots(shape, Values(variant.with_flags(optimizer._flags_for(shape, entry))))
    return {name: slot.shape for name, slot in slots.items() if slot.kind != "unused"}


def _decoded(optimizer: Optimizer, parameter: Parameter, entry: Slots) -> Slots:
    """The slots in float32. A slot that is not stored yet, as after an option change, is zero."""
    slots, held = {n: entry[n] for n in optimizer.RUNNING if n in entry}, set(map(slot_of, entry))
    for name, shape in _slot_shapes(optimizer, parameter, entry).items():
        if name not in held:
            slots[name] = mx.zeros(shape)
            continue
        if isinstance(optimizer, LBFGS) and name in ("s", "y"):  # `history_size` may have changed
            shape = (len(entry[name]), *shape[1:])
        if problem := mismatch_of(entry, name, shape):
            raise CheckpointError(f"The state does not fit {parameter.name!r}: {problem}.")
        slots[name] = decode(entry, name, shape)
    return slots


def _grouped(
    options: Mapping[Parameter, Options], sizes: list[int] | None
) -> list[list[Parameter]]:
    if sizes is None:
        by_options: dict[object, list[Parameter]] = {}
        for parameter, own in options.items():
            by_options.setdefault(tuple(own.items()), []).append(parameter)
        return list(by_options.values())
    remaining = iter(options)
    grouped = [list(islice(remaining, size)) for size in sizes]
    for first, other in ((members[0], p) for members in grouped for p in members):
        if differing := [name for name, x in options[other].items() if x != options[first][name]]:
            both = f"{first.name!r} and {other.name!r}"
            raise CheckpointError(f"{both} differ in {differing[0]}, so cannot share a group.")
    return grouped
