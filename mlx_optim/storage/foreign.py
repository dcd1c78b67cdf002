"""The optimizer state files of MLX and of mlx-rs. Neither format names its optimizer."""

import warnings
from collections.abc import Callable, Iterable
from typing import NoReturn

import mlx.core as mx

from mlx_optim.errors import CheckpointError
from mlx_optim.options.checks import MAX_STEP
from mlx_optim.options.settings import ANCHORS
from mlx_optim.precision.residual import RESIDUAL
from mlx_optim.precision.slots import decode, slot_of
from mlx_optim.storage.container import Reader, Tensors, Writer
from mlx_optim.storage.limits import check_tree
from mlx_optim.storage.snapshot import CLOCK, COUNT, Snapshot
from mlx_optim.tree.paths import Path, Tree, dotted, flatten, nest, undotted

_Named = Iterable[tuple[str, mx.array]]

_MLX_SCALARS = ("step", "learning_rate")
_STEP = "mlx_optim.step"
"""A key of an mlx-rs file's metadata, which mlx-rs passes over."""
_BOOKKEEPING = (RESIDUAL, COUNT, CLOCK)

_MOMENTS = {".0": "m", ".1": "v"}
_FACTORS = ("exp_avg_sq_row", "exp_avg_sq_col", "exp_avg_sq", "exp_avg")
_RUST_SLOTS = {
    "sgd": {"": "v"},
    "rmsprop": {"": "v"},
    "adagrad": {"": "v"},
    "lion": {"": "m"},
    "adadelta": {".0": "v", ".1": "u"},
    "adam": _MOMENTS,
    "adamw": _MOMENTS,
    "adamax": _MOMENTS,
    "adafactor": {".step": COUNT} | {f".{name}": name for name in _FACTORS},
}
"""For each optimizer of mlx-rs: what it appends to a parameter's key, and that slot's name here."""


# Writing


def pack_mlx(snapshot: Snapshot) -> Writer:
    """What `tree_flatten(optimizer.state)` gives in `mlx.optimizers`."""
    dropped = _dropped_state(snapshot, misses_counts=True)
    paths = [path for part in snapshot.walk() for path in part.slots]
    if odd := next((path for path in paths if undotted(dotted(path)) != path), None):
        dropped.add(f"the nesting of {odd}, as MLX splits keys at dots and reads digits as indices")
    return _pack("mlx", _mlx_tensors(snapshot), dropped, {})


def _mlx_tensors(snapshot: Snapshot) -> _Named:
    if snapshot.parts and snapshot.kind != "MultiOptimizer":
        _refuse("mlx", f"the state of {snapshot.kind}. Save the optimizer inside it")
    for index, part in enumerate(snapshot.parts):
        yield from ((f"states.{index}.{name}", array) for name, array in _mlx_tensors(part))
    yield from ((name, snapshot.scalars[name]) for name in _MLX_SCALARS if name in snapshot.scalars)
    for path, stored in snapshot.slots.items():
        if path[0] in _MLX_SCALARS:
            _refuse("mlx", f"a parameter called {path[0]!r}")
        yield from ((dotted((*path, n)), x) for n, x in _decoded("mlx", path, stored).items())


def pack_rust(snapshot: Snapshot) -> Writer:
    tensors, is_adafactor = list(rust_tensors(snapshot)), _rust_kind(snapshot) == "adafactor"
    dropped = _dropped_state(snapshot, misses_counts=_reads_step(snapshot) and not is_adafactor)
    writer = _pack("mlx-rs", tensors, dropped, {_STEP: str(int(snapshot.scalars["step"]))})
    nested = [name for name in map(dotted, snapshot.slots) if "." in name]
    if is_adafactor and nested:
        warnings.warn(
            f"mlx-rs's Adafactor keeps only the last part of a key such as {nested[0]!r} when it "
            "loads, so those parameters start again in mlx-rs. mlx_optim loads the whole file.",
            stacklevel=4,
        )
    return writer


def rust_tensors(snapshot: Snapshot) -> _Named:
    """What `state.flatten()` gives in mlx-rs."""
    kind = _rust_kind(snapshot) or _refuse("mlx-rs", f"{snapshot.kind}, which mlx-rs lacks")
    suffixes = {slot: suffix for suffix, slot in _RUST_SLOTS[kind].items()}
    for path, stored in snapshot.slots.items():
        slots = _decoded("mlx-rs", path, stored)
        if kind == "sgd":
            slots.setdefault("v", mx.array(0.0))
        if kind == "adafactor":
            slots[COUNT] = stored.get(COUNT, snapshot.scalars["step"]).astype(mx.int32)
        for name, array in slots.items():
            if name not in suffixes:
                _refuse("mlx-rs", f"the slot {name!r} that {snapshot.kind} has with these options")
            yield dotted(path) + suffixes[name], array


def _decoded(format: str, path: Path, stored: Tensors) -> Tensors:
    """The rule's own slots. Quantized ones become float32, lazily."""
    if len({stored[name].shape[:-1] for name in _FACTORS[:2] if name in stored}) > 1:
        _refuse(format, f"factors of {dotted(path)!r} that are not over its last two axes")
    names = [name for name in map(slot_of, stored) if name not in _BOOKKEEPING]
    return {name: stored[name] if name in stored else decode(stored, name) for name in names}


def _dropped_state(snapshot: Snapshot, misses_counts: bool) -> set[str]:
    dropped = {item for part in snapshot.parts for item in _dropped_state(part, misses_counts)}
    if "key" in snapshot.scalars:
        dropped.add("the random key")
    if ANCHORS in snapshot.scalars:
        dropped.add("a scheduler's changes to the learning rates of groups")
    for stored in snapshot.slots.values():
        if RESIDUAL in stored:
            dropped.add("the residuals of half-precision weights")
        if misses_counts and COUNT in stored and stored[COUNT] != snapshot.scalars["step"]:
            dropped.add("the counts of parameters that missed some steps")
    return dropped


def _pack(format: str, named: _Named, dropped: set[str], metadata: dict[str, str]) -> Writer:
    tensors: Tensors = {}
    for name, array in named:
        if tensors.setdefault(name, array) is not array:
            _refuse(format, f"two paths that are both spelt {name!r}")
    if dropped:
        warnings.warn(f"The format {format!r} drops {'; '.join(sorted(dropped))}.", stacklevel=5)
    return Writer(tensors, metadata)


def _refuse(format: str, what: str) -> NoReturn:
    raise CheckpointError(f"The format {format!r} cannot hold {what}.")


# Reading


def unpack(
    reader: Reader, header: Snapshot, read: Callable[[Tree], Snapshot], given_step: int | None
) -> Snapshot:
    """`header` describes the optimizer that is loading, and `read` understands its state tree."""
    kind = None if "format" in reader.metadata else _rust_kind(header)
    if not reader.entries and kind is None:  # in mlx-rs, a fresh optimizer's state is empty
        raise CheckpointError("It holds no tensors.")
    tensors = reader.tensors()
    steps = (name for name in tensors if name.rpartition(".")[2] == "step")
    step = next(steps, None) if header.parts else "step"
    if step in tensors and not _is_rust_slot(step, tensors, kind):
        leaves = [(undotted(name), array) for name, array in tensors.items()]
        check_tree([path for path, _ in leaves])
        return read(nest(leaves))
    if "states.0.step" in tensors and not _is_rust_slot("states.0.step", tensors, kind):
        raise CheckpointError(f"It holds the state of a MultiOptimizer, not of {header.kind}.")
    if "format" in reader.metadata:
        raise _not_state(header, "its metadata has a 'format', as files of weights do")
    if kind is None:
        raise _not_state(header, "it has no 'step'")
    snapshot = _unpack_rust(tensors, header, kind)
    if kind != "adafactor":
        snapshot.scalars["step"] = mx.array(_rust_step(reader, header, given_step))
    return snapshot


def _is_rust_slot(name: str, tensors: Tensors, kind: str | None) -> bool:
    """Whether a key that looks like MLX's step counter is really an mlx-rs parameter's slot."""
    prefix = name.removesuffix("step")
    if kind == "adafactor":
        return bool(prefix) and any(prefix + factor in tensors for factor in _FACTORS)
    slot = _RUST_SLOTS[kind].get("") if kind else None
    if slot is None or not mx.issubdtype(tensors[name].dtype, mx.floating):
        return False
    # Casting MLX's whole state turns its step counter into a float too.
    others = tensors.keys() - {name, lr_key := f"{prefix}learning_rate"}
    is_cast = lr_key in tensors and others and all(key.endswith(f".{slot}") for key in others)
    return not is_cast or tensors[name].ndim > 0


def _unpack_rust(tensors: Tensors, header: Snapshot, kind: str) -> Snapshot:
    places = {name: _rust_place(name, header, kind) for name in tensors}
    check_tree({path for path, _ in places.values()})
    slots: dict[Path, Tensors] = {}
    for name, array in tensors.items():
        path, slot = places[name]
        is_count = slot == COUNT
        is_signed = kind == "sgd" or slot in ("m", "exp_avg")
        if not mx.issubdtype(array.dtype, mx.integer if is_count else mx.floating):
            raise _not_state(header, f"{name!r} has the type {array.dtype}")
        if (is_count and array.shape) or (not is_signed and (array < 0).any()):
            raise _not_state(header, f"{name!r} has values that its {slot!r} cannot have")
        if kind != "sgd" or array.any():  # zeros stand in for a velocity that is not kept
            slots.setdefault(path, {})[slot] = array.astype(mx.int32) if is_count else array
    if kind == "sgd" and slots and not any(map(header.options.get, ("momentum", "groups"))):
        raise _not_state(header, "without momentum that is all zeros")
    step = mx.stack([mx.array(0), *(s[COUNT] for s in slots.values() if COUNT in s)]).max()
    for entry in slots.values():
        if COUNT in entry and entry[COUNT] == step:
            del entry[COUNT]
    return Snapshot(scalars={"step": step}, slots=slots)


def _rust_place(name: str, header: Snapshot, kind: str) -> tuple[Path, str]:
    for suffix, slot in _RUST_SLOTS[kind].items():
        if name.endswith(suffix):
            return undotted(name.removesuffix(suffix)), slot
    raise _not_state(header, f"{name!r} is not named like one of its slots")


def _rust_step(reader: Reader, header: Snapshot, given: int | None) -> int:
    """mlx-rs saves no step, so only a file that was written here has one."""
    if (saved := reader.metadata.get(_STEP)) is not None:
        if not (saved.isdecimal() and len(saved) <= 10 and int(saved) <= MAX_STEP):
            raise CheckpointError(f"It is damaged: its step is {saved!r:.20}.")
        return int(saved)
    if given is None and reader.entries and _reads_step(header):
        raise CheckpointError(
            f"It is the state of mlx-rs's {header.kind}, which has no step, so a schedule or bias "
            "correction would start again. Pass step=, the number of updates made."
        )
    return given or 0


def _not_state(header: Snapshot, reason: str) -> CheckpointError:
    return CheckpointError(
        f"It holds model weights or other tensors, not the state of {header.kind}: {reason}."
    )


def _rust_kind(snapshot: Snapshot) -> str | None:
    kind = str(snapshot.kind).lower()
    return kind if kind in _RUST_SLOTS else None


def _reads_step(snapshot: Snapshot) -> bool:
    """Whether an option, the optimizer's own or a group's, depends on the step."""
    groups = [dict(options) for _, options in snapshot.options.get("groups", [])]
    return any(
        (name in ("bias_correction", "lr_decay") and value)
        or any("code" in path for path, _ in flatten(value))
        for options in (snapshot.options, *groups)
        for name, value in options.items()
        if name not in ("groups", "transforms")
    )
