"""Verify a checkpoint, and show its optimizers, options, sizes and non-finite values."""

import argparse
import json
import textwrap
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlx_optim.errors import printable
from mlx_optim.kernels.norms import norm
from mlx_optim.precision.slots import decode, slot_of
from mlx_optim.storage import files, native
from mlx_optim.storage.snapshot import Snapshot
from mlx_optim.tree.arrays import bytes_of, size_text, tensors_text
from mlx_optim.tree.paths import dotted

_MOST_LISTED = 20
_WIDEST_VALUE = 200


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="a safetensors file")
    parser.add_argument(
        "--magnitudes", action="store_true", help="list each tensor's RMS and largest magnitude"
    )


def run(file: Path, magnitudes: bool = False) -> int:
    """The status is 1 if weights or state hold a NaN or an infinity."""
    with files.opened(file) as reader:
        if native.is_native(reader):
            saved = native.unpack(reader, {}, model=True, optimizer=True)
            verdict, lines = "a checkpoint, and its checksum is right", list(_describe(saved))
            arrays, measured = dict(_arrays(saved)), _arrays(saved, decoded=True)
        else:
            verdict, arrays = "plain tensors, which have no checksum", reader.tensors()
            lines, measured = [f"Tensors: {_size_summary(arrays.values())}"], iter(arrays.items())
    if magnitudes:
        lines += _magnitudes(measured)
    faults = [f"  {name}: {fault}" for name, x in arrays.items() if (fault := _nonfinite(x))]
    lines.append(f"Non-finite values: {f'in {tensors_text(len(faults))}' if faults else 'none'}")
    lines += [*faults[:_MOST_LISTED], "  ..."] if faults[_MOST_LISTED:] else faults
    title = f"{file} ({size_text(file.stat().st_size)}) holds {verdict}."
    print(printable("\n".join([title, *lines])))
    return int(bool(faults))


def _describe(run: native.Checkpoint) -> Iterator[str]:
    yield f"Model: {_size_summary(run.model.weights.values()) if run.model else 'none'}"
    if run.model and run.model.left_out:
        yield f"  left out as frozen: {tensors_text(len(run.model.left_out))}"
    yield from _optimizer(run.optimizer) if run.optimizer else ["Optimizer: none"]
    yield f"Random state: {'none' if run.random is None else 'saved'}"
    for title, value in (("Drivers", run.drivers), ("Helpers", run.helpers)):
        if value:
            yield f"{title}: {_shown(value)}"
    if run.extra is not None:
        yield f"Extra: {_shown(run.extra)}"


def _optimizer(snapshot: Snapshot) -> Iterator[str]:
    yield f"Optimizer: {snapshot.kind}"
    scalars = {name: x.item() for name, x in snapshot.scalars.items() if x.shape == ()}
    for name, value in scalars.items():
        yield f"  {name}: {value:.6g}" if isinstance(value, float) else f"  {name}: {value}"
    if options := [f"{name}={_shown(value)}" for name, value in snapshot.options.items()]:
        yield f"  options: {', '.join(options)}"
    if snapshot.slots:
        slots: dict[str, list[mx.array]] = {}
        for stored in snapshot.slots.values():
            for key, array in stored.items():
                slots.setdefault(slot_of(key), []).append(array)
        size = size_text(sum(map(bytes_of, slots.values())))
        yield f"  state: {size} for {tensors_text(len(snapshot.slots))}"
        yield from (f"    {name}: {_by_dtype(arrays)}" for name, arrays in slots.items())
    for part in snapshot.parts:
        yield from (f"  {line}" for line in _optimizer(part))


def _shown(value: Any) -> str:
    return textwrap.shorten(_as_text(value), _WIDEST_VALUE, placeholder=" ...")


def _as_text(value: Any) -> str:
    """Format as JSON, but show code, such as a schedule, by its description."""
    if isinstance(value, list):
        return f"[{', '.join(map(_as_text, value))}]"
    if isinstance(value, Mapping):
        if value.keys() == {"code"}:
            return json.dumps(value["code"])[1:-1]
        return f"{{{', '.join(f'{json.dumps(key)}: {_as_text(x)}' for key, x in value.items())}}}"
    return json.dumps(value, default=lambda array: array.tolist())  # NumPy's


def _size_summary(arrays: Collection[mx.array]) -> str:
    values = sum(array.size for array in arrays)
    return f"{values:,} values in {tensors_text(len(arrays))}; {_by_dtype(arrays) or '0 B'}"


def _by_dtype(arrays: Collection[mx.array]) -> str:
    sizes: Counter[str] = Counter()
    for array in arrays:
        sizes[str(array.dtype).rpartition(".")[2]] += array.nbytes
    return ", ".join(f"{size_text(size)} of {dtype}" for dtype, size in sizes.most_common())


def _arrays(run: native.Checkpoint, decoded: bool = False) -> Iterator[tuple[str, mx.array]]:
    for path, weight in run.model.weights.items() if run.model else ():
        yield f"weight {dotted(path)}", weight
    for number, part in enumerate(run.optimizer.walk() if run.optimizer else (), start=1):
        owner = f"{part.kind} (optimizer {number})"
        # A non-finite `grad_norm` only records a skipped step, and does not affect later steps.
        scalars = {} if decoded else {n: x for n, x in part.scalars.items() if n != "grad_norm"}
        yield from ((f"{name} of {owner}", x) for name, x in scalars.items())
        for path, stored in part.slots.items():
            slots = _dequantized(stored) if decoded else stored
            yield from ((f"{key} of {owner} for {dotted(path)}", x) for key, x in slots.items())


def _dequantized(stored: Mapping[str, mx.array]) -> dict[str, mx.array]:
    """Decode the quantized slots. Check dtypes too, as a custom slot may have a similar name."""
    quantized = {slot_of(key) for key, x in stored.items() if x.dtype in (mx.int8, mx.uint8)}
    quantized = {name for name in quantized - stored.keys() if f"{name}_scale" in stored}
    plain = {key: x for key, x in stored.items() if slot_of(key) not in quantized}
    return {name: decode(stored, name) for name in sorted(quantized)} | plain


def _magnitudes(named: Iterator[tuple[str, mx.array]]) -> Iterator[str]:
    yield f"Magnitudes:\n  {'RMS':>9}  {'largest':>9}"
    for name, array in named:
        if mx.issubdtype(array.dtype, mx.inexact) and array.size:
            with mx.stream(mx.cpu):  # a GPU has no float64
                sizes = mx.abs(array).astype(mx.float32)
                rms, largest = float(norm(sizes)) / array.size**0.5, float(mx.max(sizes))
            yield f"  {rms:9.3g}  {largest:9.3g}  {name}"


def _nonfinite(array: mx.array) -> str:
    if not mx.issubdtype(array.dtype, mx.inexact):
        return ""
    with mx.stream(mx.cpu):  # a GPU has no float64
        counts = {"NaN": int(mx.isnan(array).sum()), "infinite": int(mx.isinf(array).sum())}
    found = " and ".join(f"{count:,} {kind}" for kind, count in counts.items() if count)
    return found and f"{found} of {array.size:,}"
