"""Our own format: a JSON table of contents that gives each tensor its exact place in a run."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx

from mlx_optim.errors import CheckpointError
from mlx_optim.storage.container import BLANK_CHECKSUM, CHECKSUM, Reader, Tensors, Writer
from mlx_optim.storage.limits import check_tree, dump_json, expect, parse_json
from mlx_optim.storage.shards import ShardCutter
from mlx_optim.storage.snapshot import Snapshot
from mlx_optim.storage.tagged import tagged
from mlx_optim.tree.model import Tag
from mlx_optim.tree.paths import Path, dotted
from mlx_optim.tree.shards import Shardings

FORMAT_VERSION = 2
"""Version 1 differs only in how quantized state is encoded."""

_VERSION, _CONTENTS = "mlx_optim.version", "mlx_optim.contents"


@dataclass
class ModuleMarks:
    """What an `nn.Module` knows about its parameters, by their local names."""

    frozen: list[str]
    tags: dict[str, Tag]


@dataclass
class ModelState:
    weights: dict[Path, mx.array]
    left_out: list[Path]
    """The paths of the frozen weights that were not saved."""
    modules: dict[Path, ModuleMarks]
    values: dict[Path, Any] = field(default_factory=dict)
    """What a dict or list holds beside MLX's arrays: JSON values, and copies of NumPy's arrays."""


@dataclass
class Checkpoint:
    """Everything that a file can hold."""

    optimizer: Snapshot | None = None
    model: ModelState | None = None
    random: mx.array | None = None
    """MLX's key, or a row for each rank if theirs differ."""
    drivers: list[Any] = field(default_factory=list)
    helpers: dict[str, Any] = field(default_factory=dict)
    extra: Any = None
    averaging: list[str] = field(default_factory=list)
    """The kinds of those optimizers that keep an average of the weights."""


def is_native(reader: Reader) -> bool:
    """Check for any of our keys, so that one damaged key does not make the file look foreign."""
    return any(key in reader.metadata for key in (CHECKSUM, _VERSION, _CONTENTS))


def pack(run: Checkpoint) -> Writer:
    packer = _Packer()
    contents = vars(run) | {
        "optimizer": run.optimizer and packer.optimizer(run.optimizer, "optimizer"),
        "model": run.model and packer.model(run.model),
        "random": None if run.random is None else packer.tensor("random", run.random),
        "helpers": tagged(run.helpers),
        "extra": tagged(run.extra),
    }
    text = dump_json(contents, "the extras, options and helpers' states")
    metadata = {CHECKSUM: BLANK_CHECKSUM, _VERSION: str(FORMAT_VERSION), _CONTENTS: text}
    return Writer(packer.tensors, metadata)


def unpack(reader: Reader, shardings: Shardings, *, model: bool, optimizer: bool) -> Checkpoint:
    """The whole file is verified, but only the wanted parts, and shards, take memory."""
    _check_version(reader)
    reader.verify()
    unpacker = _Unpacker(reader, ShardCutter(shardings))
    contents = parse_json(reader.metadata[_CONTENTS], "the table of contents")
    run = Checkpoint(
        drivers=_get(contents, "drivers", list),
        helpers=_get(contents, "helpers", dict),
        extra=contents.get("extra"),
        averaging=expect(contents.get("averaging", []), list, "'averaging'"),
    )
    if optimizer and contents.get("optimizer") is not None:
        run.optimizer = unpacker.optimizer(contents["optimizer"])
    if model and contents.get("model") is not None:
        run.model = unpacker.model(contents["model"])
    if contents.get("random") is not None:
        run.random = unpacker.tensor(contents["random"])
        is_shaped = run.random.ndim <= 2 and run.random.shape[-1:] == (2,) and run.random.size
        if not is_shaped or run.random.dtype != mx.uint32:
            raise CheckpointError("It is damaged: the random state is not a key.")
    return run


def optimizer_kinds(reader: Reader) -> list[str]:
    """The kinds of the file's optimizers, outermost first. No tensor is read."""
    _check_version(reader)
    outermost = parse_json(reader.metadata[_CONTENTS], "the table of contents").get("optimizer")
    records = [] if outermost is None else [outermost]
    for record in records:
        records += _get(record, "parts", list)
    return [str(record.get("kind")) for record in records]


def _check_version(reader: Reader) -> None:
    if not is_native(reader):
        raise CheckpointError(
            "It is a safetensors file, but not a checkpoint of mlx_optim. Load weights with "
            "`model.load_weights`, and a state from MLX or mlx-rs with `optimizer.load`."
        )
    if (version := reader.metadata.get(_VERSION, "")) not in map(str, range(1, FORMAT_VERSION + 1)):
        if version.isdecimal() and version != "0":
            raise CheckpointError(f"Its version, {version:.20}, is newer. Upgrade mlx_optim.")
        raise CheckpointError(f"It is damaged: its format version is {version!r:.20}.")
    if missing := {CHECKSUM, _CONTENTS} - reader.metadata.keys():
        raise CheckpointError(f"It is damaged: its metadata lacks {max(missing)!r}.")


class _Packer:
    """Each method returns JSON, in which names stand for the tensors that it has collected."""

    def __init__(self) -> None:
        self.tensors: Tensors = {}

    def tensor(self, name: str, array: mx.array) -> str:
        name = name.encode(errors="backslashreplace").decode()
        while name in self.tensors:
            name += f"#{len(self.tensors)}"
        self.tensors[name] = copy.copy(array)  # a new handle, so `+=` cannot change it
        return name

    def named(self, prefix: str, values: Mapping[str, Any]) -> dict[str, Any]:
        return {
            key: value if isinstance(value, int) else self.tensor(f"{prefix}.{key}", value)
            for key, value in values.items()
        }

    def optimizer(self, snapshot: Snapshot, prefix: str) -> dict[str, Any]:
        check_tree(snapshot.slots)
        slots = snapshot.slots.items()
        return {
            "kind": snapshot.kind,
            "options": snapshot.options,
            "scalars": self.named(prefix, snapshot.scalars),
            "slots": [[path, self.named(f"{prefix}.{dotted(path)}", x)] for path, x in slots],
            "parts": [self.optimizer(p, f"{prefix}.{i}") for i, p in enumerate(snapshot.parts)],
        }

    def model(self, model: ModelState) -> dict[str, Any]:
        record: dict[str, Any] = {
            "weights": [[path, self._in_model(path, x)] for path, x in model.weights.items()],
            "left_out": model.left_out,
            "modules": [[path, self._marks(path, marks)] for path, marks in model.modules.items()],
        }
        for path, value in model.values.items():
            saved = {"tensor": self._in_model(path, value)} if type(value) is mx.array else value
            record.setdefault("values", []).append([path, saved])
        return record

    def _in_model(self, path: Path, array: mx.array) -> str:
        return self.tensor(f"model.{dotted(path)}", array)

    def _marks(self, path: Path, marks: ModuleMarks) -> dict[str, Any]:
        tags = {n: self.named(dotted(("model", *path, n)), tag) for n, tag in marks.tags.items()}
        return {"frozen": marks.frozen, "tags": tags}


class _Unpacker:
    """Validates every field: a correct checksum shows that a file is intact, not well formed."""

    def __init__(self, reader: Reader, cutter: ShardCutter) -> None:
        self._reader, self._cutter, self._unused = reader, cutter, set(reader.entries)

    def tensor(self, name: Any) -> mx.array:
        if expect(name, str, "a tensor's name") not in self._unused:
            raise CheckpointError(f"It is damaged: the tensor {name!r} is missing or used twice.")
        self._unused.remove(name)
        return self._reader.tensor(name)

    def named(self, names: Any) -> Tensors:
        return {key: self.tensor(name) for key, name in expect(names, dict, "an entry").items()}

    def optimizer(self, record: Any) -> Snapshot:
        slots = [self._cutter.entry(p, self.named(names)) for p, names in _by_path(record, "slots")]
        check_tree([path for path, _ in slots])
        return Snapshot(
            kind=None if record.get("kind", "") is None else _get(record, "kind", str),
            options=_get(record, "options", dict),
            scalars=self.named(record.get("scalars")),
            slots=dict(slots),
            parts=[self.optimizer(part) for part in _get(record, "parts", list)],
        )

    def model(self, record: Any) -> ModelState:
        weights = [self._cutter.weight(p, self.tensor(x)) for p, x in _by_path(record, "weights")]
        check_tree(values := dict(_by_path(record, "values")) if "values" in record else {})
        return ModelState(
            weights=dict(weights),
            left_out=[self._cutter.path(_path(path)) for path in _get(record, "left_out", list)],
            modules={path: self._marks(marks) for path, marks in _by_path(record, "modules")},
            values={path: self._value(saved) for path, saved in values.items()},
        )

    def _value(self, saved: Any) -> Any:
        return self.tensor(saved.get("tensor")) if isinstance(saved, dict) else saved

    def _marks(self, record: Any) -> ModuleMarks:
        frozen = [expect(name, str, "a frozen name") for name in _get(record, "frozen", list)]
        return ModuleMarks(frozen, {n: self._tag(t) for n, t in _get(record, "tags", dict).items()})

    def _tag(self, record: Any) -> Tag:
        return {
            key: expect(value, int, key) if key == "optimizer_id" else self.tensor(value)
            for key, value in expect(record, dict, "a tag").items()
        }


def _get(record: Any, key: str, kind: type) -> Any:
    return expect(expect(record, dict, f"the record with {key!r}").get(key), kind, repr(key))


def _by_path(record: Any, key: str) -> Iterator[tuple[Path, Any]]:
    for pair in _get(record, key, list):
        if len(expect(pair, list, f"an entry of {key!r}")) != 2:
            raise CheckpointError(f"It is damaged: an entry of {key!r} is not a path and a value.")
        yield _path(pair[0]), pair[1]


def _path(parts: Any) -> Path:
    for part in expect(parts, list, "a path"):
        if type(part) is not str and expect(part, int, "a list index") < 0:
            raise CheckpointError("It is damaged: a path has a negative list index.")
    return tuple(parts)
