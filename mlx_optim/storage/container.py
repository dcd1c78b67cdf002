"""The safetensors container, streamed one tensor at a time, with an optional checksum.

A file is the header's length in eight bytes, the header in JSON, and then the tensors' bytes.
"""

import hashlib
import math
import os
from collections.abc import Mapping
from io import BufferedReader
from typing import Any, BinaryIO, Literal, NamedTuple

import mlx.core as mx

from mlx_optim.errors import CheckpointError
from mlx_optim.storage.limits import MAX_AXES, MAX_HEADER_BYTES, dump_json, expect, parse_json
from mlx_optim.storage.snapshot import Remote

Tensors = dict[str, mx.array]

CHECKSUM = "mlx_optim.sha256"
BLANK_CHECKSUM = "0" * 64
"""The placeholder for the checksum while the file is hashed."""

_METADATA = "__metadata__"
_DTYPES = {
    "BOOL": mx.bool_,
    "U8": mx.uint8,
    "U16": mx.uint16,
    "U32": mx.uint32,
    "U64": mx.uint64,
    "I8": mx.int8,
    "I16": mx.int16,
    "I32": mx.int32,
    "I64": mx.int64,
    "F16": mx.float16,
    "BF16": mx.bfloat16,
    "F32": mx.float32,
    "F64": mx.float64,
    "C64": mx.complex64,
}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_UNSIGNED: dict[int, Literal["B", "H", "I", "Q"]] = {1: "B", 2: "H", 4: "I", 8: "Q"}
_SIGNATURES = {
    b"PK\x03\x04": "a zip archive, such as a PyTorch checkpoint or an .npz file",
    b"\x93NUMPY": "a NumPy .npy file",
    b"GGUF": "a GGUF file of model weights",
    b"version https://git-lfs": "a Git LFS pointer, whose file was not fetched",
    **{bytes([0x80, n]): "a pickle, such as an old PyTorch checkpoint" for n in range(2, 6)},
}


class Writer:
    """Validates when created, and writes later. Each array is released once it is written."""

    def __init__(self, tensors: Mapping[str, mx.array | Remote], metadata: dict[str, str]) -> None:
        if _METADATA in tensors:
            raise CheckpointError(f"safetensors cannot hold a tensor called {_METADATA!r}.")
        header: dict[str, Any] = {_METADATA: metadata} if metadata else {}
        self.arrays: list[mx.array | Remote] = []
        end = 0
        # With the widest elements first, every tensor is aligned for a reader that maps the file.
        for name, array in sorted(tensors.items(), key=lambda item: -item[1].dtype.size):
            if len(array.shape) > MAX_AXES:
                raise CheckpointError(f"{name!r} has over {MAX_AXES} axes.")
            start, end = end, end + math.prod(array.shape) * array.dtype.size
            dtype = _DTYPE_NAMES[array.dtype]
            header[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": [start, end]}
            self.arrays.append(array)
        text = dump_json(header, "the header").encode()
        text += b" " * (-len(text) % 8)
        _check_header_size(len(text))
        self._head = len(text).to_bytes(8, "little") + text
        self._is_summed = CHECKSUM in metadata

    def write(self, file: BinaryIO) -> None:
        digest = hashlib.sha256(self._head)
        file.write(self._head)
        self.arrays.reverse()
        while self.arrays:
            array = self.arrays.pop()
            for piece in array.pieces() if isinstance(array, Remote) else [array]:
                view = memoryview(piece)  # type: ignore[arg-type]
                data = view if view.c_contiguous else view.tobytes()
                digest.update(data)
                file.write(data)
        if self._is_summed:
            file.seek(self._head.index(BLANK_CHECKSUM.encode()))
            file.write(digest.hexdigest().encode())


class _Entry(NamedTuple):
    start: int
    end: int
    name: str
    dtype: mx.Dtype
    shape: list[int]


class Reader:
    """Opening reads the header, and checks that it accounts for every byte of the file."""

    def __init__(self, file: BufferedReader) -> None:
        self._file = file
        size = os.fstat(file.fileno()).st_size
        self._head = _read_head(file, size)
        header = parse_json(self._head[8:], "the header")
        metadata = expect(header.pop(_METADATA, None) or {}, dict, "the metadata")
        self.metadata = {key: expect(text, str, key) for key, text in metadata.items()}
        self.entries: dict[str, _Entry] = {}
        end = 0
        for entry in sorted(_entry(name, fields) for name, fields in header.items()):
            if entry.start != end:
                raise CheckpointError(f"It is damaged: {entry.name!r} overlaps or leaves a gap.")
            self.entries[entry.name], end = entry, entry.end
        if size != (described := len(self._head) + end):
            fault = "cut short" if size < described else "damaged"
            raise CheckpointError(f"It is {fault}: it has {size:,} bytes, not {described:,}.")

    def verify(self) -> None:
        checksum = self.metadata[CHECKSUM]
        head = self._head.replace(checksum.encode(errors="replace"), BLANK_CHECKSUM.encode(), 1)
        self._file.seek(len(self._head))
        if hashlib.file_digest(self._file, lambda: hashlib.sha256(head)).hexdigest() != checksum:
            raise CheckpointError("It is damaged: its checksum does not match its contents.")

    def tensors(self) -> Tensors:
        return {name: self.tensor(name) for name in self.entries}

    def tensor(self, name: str) -> mx.array:
        start, end, _, dtype, shape = self.entries[name]
        self._file.seek(len(self._head) + start)
        if len(data := self._file.read(end - start)) < end - start:
            raise CheckpointError("It was cut short while it was being read.")
        if data:
            bits = mx.array(memoryview(data).cast(_UNSIGNED[dtype.size], shape))  # type: ignore[arg-type]
            array = bits != 0 if dtype == mx.bool_ else mx.view(bits, dtype, stream=mx.cpu)
        else:
            array = mx.zeros(shape, dtype, stream=mx.cpu)
        mx.eval(array)
        return array


def _read_head(file: BinaryIO, size: int) -> bytes:
    start = file.read(32)
    if not start:
        raise CheckpointError("It is empty.")
    length = int.from_bytes(start[:8], "little")
    if start[8:9] != b"{" or length > MAX_HEADER_BYTES:  # a length can look like a signature
        for signature, description in _SIGNATURES.items():
            if start.startswith(signature):
                raise CheckpointError(f"It is {description}. Only safetensors files are read.")
    if start[8:9] != b"{":
        raise CheckpointError(f"It is damaged, or not a safetensors file: it starts {start!r}.")
    _check_header_size(length)
    if 8 + length > size:
        raise CheckpointError(f"It is cut short: it has {size:,} bytes, and a {length:,} header.")
    file.seek(0)
    return file.read(8 + length)


def _check_header_size(length: int) -> None:
    if length > MAX_HEADER_BYTES:
        raise CheckpointError(f"The header has {length:,} bytes, over {MAX_HEADER_BYTES:,}.")


def _entry(name: str, fields: Any) -> _Entry:
    match fields:
        case {"dtype": str(kind), "shape": list(shape), "data_offsets": [int(start), int(end)]}:
            if kind not in _DTYPES:
                raise CheckpointError(f"{name!r} has the type {kind!r:.20}, which MLX lacks.")
            if _is_shape(shape) and math.prod(shape) * _DTYPES[kind].size == end - start:
                return _Entry(start, end, name, _DTYPES[kind], shape)
    raise CheckpointError(f"It is damaged: the header describes {name!r} as {fields!r:.120}.")


def _is_shape(shape: list[Any]) -> bool:
    return (
        len(shape) <= MAX_AXES
        and all(type(length) is int and 0 <= length < 2**31 for length in shape)
        and math.prod(filter(None, shape)) < 2**48  # an empty tensor has no bytes to bound it
    )
