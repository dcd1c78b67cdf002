"""Cut, flipped, crafted and foreign files give `CheckpointError`, and change nothing."""

import copy
import hashlib
import io
import json
import os
import pickle
import random
import tracemalloc
import zipfile

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

import mlx_optim as optim
from mlx_optim import CheckpointError, checkpoint, parameters, training
from mlx_optim.storage.container import Reader
from support import as_numpy, assert_identical

CONTENTS, CHECKSUM = "mlx_optim.contents", "mlx_optim.sha256"


def new_run():
    model, optimizer = nn.Sequential(nn.Linear(2, 2, bias=False)), training.Ema(optim.Adam(0.1))
    parameters.freeze_weights(model, "*", {"layers.0.weight": [1, 0, 0, 0]})
    parameters.set_optimizer_id(model, "*", 1)
    optimizer.update(model, model.parameters())
    return model, optimizer


@pytest.fixture
def path(tmp_path):
    checkpoint.save(tmp_path / "run", *new_run())
    return tmp_path / "run"


def split(raw):
    """The header, the table of contents and the data, by the documented layout alone."""
    end = 8 + int.from_bytes(raw[:8], "little")
    header = json.loads(raw[8:end])
    return header, json.loads(header["__metadata__"][CONTENTS]), raw[end:]


def frame(text, data=b""):
    return len(text).to_bytes(8, "little") + text + data


def signed(header, contents, data):
    """A file with a right checksum, whatever it says."""
    metadata = header["__metadata__"] | {CHECKSUM: "0" * 64, CONTENTS: json.dumps(contents)}
    raw = frame(json.dumps(header | {"__metadata__": metadata}).encode(), data)
    return raw.replace(b"0" * 64, hashlib.sha256(raw).hexdigest().encode(), 1)


def assert_all_refused(path, files, message=None):
    model, optimizer = new_run()
    before = as_numpy([model, optimizer.state])
    with path.open("r+b", buffering=0) as file:
        for raw in files:
            file.seek(0)
            file.write(raw)
            file.truncate()
            with pytest.raises(CheckpointError, match=message):
                optimizer.load(path)
    with pytest.raises(CheckpointError, match=message):
        checkpoint.load(path, model, optimizer)
    assert_identical(as_numpy([model, optimizer.state]), before)


def test_the_documented_layout_is_enough_to_write_a_file(path):
    header, contents, data = split(path.read_bytes())
    path.write_bytes(signed(header, contents | {"extra": "by hand"}, data))
    assert checkpoint.load(path, *new_run()) == "by hand"


def test_a_cut_anywhere_is_noticed(path):
    raw = path.read_bytes()
    assert_all_refused(path, (raw[:length] for length in range(len(raw))))


def test_a_flipped_bit_in_any_byte_is_noticed(path):
    raw, bits = path.read_bytes(), random.Random(0)
    flips = (bytes([byte ^ 1 << bits.randrange(8)]) for byte in raw)
    assert_all_refused(path, (raw[:at] + flip + raw[at + 1 :] for at, flip in enumerate(flips)))


def test_a_zeroed_or_added_tail_is_noticed(path):
    raw = path.read_bytes()
    assert_all_refused(path, [raw[:-16] + bytes(16), raw + b"\0"], "damaged")


def tensor_file(*names, dtype="U32", shape=(), size=4):
    entries = {
        name: {"dtype": dtype, "shape": shape, "data_offsets": [i * size, (i + 1) * size]}
        for i, name in enumerate(names)
    }
    return frame(json.dumps(entries).encode(), bytes(min(size, 4) * len(names)))


def with_slot_paths(path, *slot_paths):
    header, contents, data = split(path.read_bytes())
    contents["optimizer"]["slots"] = [[slot_path, {}] for slot_path in slot_paths]
    return signed(header, contents, data)


CRAFTED = {
    "over 100,000,000": lambda _: (2**62).to_bytes(8, "little") + b"{}",
    "cut short.* 99,999,999 header": lambda _: (99_999_999).to_bytes(8, "little") + b"{}",
    "cut short.* not 4,": lambda _: tensor_file("step", shape=[10**9], size=4 * 10**9),
    "describes 'huge'": lambda _: tensor_file("huge", shape=[2**30, 2**30]),
    "describes 'empty'": lambda _: tensor_file("empty", shape=[0, 2**30, 2**30], size=0),
    "describes 'negative'": lambda _: tensor_file("negative", shape=[-1, -1]),
    "describes 'axes'": lambda _: tensor_file("axes", shape=[1] * 33),
    "F8_E4M3.*MLX lacks": lambda _: tensor_file("step", dtype="F8_E4M3"),
    "overlaps": lambda _: tensor_file("a", "b").replace(b"[4, 8]", b"[0, 4]"),
    "128 levels": lambda _: frame(b'{"a":' + b"[" * 100_000),
    "not JSON.*digits": lambda _: frame(b'{"a":' + b"9" * 10_000 + b"}"),
    "not JSON.*utf-8": lambda _: frame(b'{"\xff":1}'),
    "no tensors": lambda _: frame(b'{"__metadata__":{"format":"mlx"}}'),
    "list indices pass over": lambda path: with_slot_paths(path, ["a", 10**12]),
    "indices pass over 100,000": lambda path: with_slot_paths(
        path, *([str(i), 60_000] for i in range(100))
    ),
    "200 parts": lambda path: with_slot_paths(path, ["a"] * 200),
    "0 parts": lambda path: with_slot_paths(path, []),
    "'a.b' clashes": lambda path: with_slot_paths(path, ["a"], ["a", "b"]),
    "'a.0' clashes": lambda path: with_slot_paths(path, ["a", 0], ["a", "0"]),
    "negative list index": lambda path: with_slot_paths(path, ["a", -1]),
    "pass over": lambda _: tensor_file("step", "a" + ".9999" * 100),
    "'step.m' clashes": lambda _: tensor_file("step", "step.m"),
}


@pytest.mark.parametrize(("message", "craft"), CRAFTED.items(), ids=CRAFTED)
def test_a_crafted_file_is_refused_without_a_large_allocation(message, craft, path):
    path.write_bytes(craft(path))
    optimizer = optim.Adam(0.1)
    mx.reset_peak_memory()
    held = mx.get_active_memory()
    tracemalloc.start()
    try:
        with pytest.raises(CheckpointError, match=message):
            optimizer.load(path)
        assert tracemalloc.get_traced_memory()[1] + mx.get_peak_memory() - held < 1 << 20
    finally:
        tracemalloc.stop()


def places(node):
    for key, child in node.items() if isinstance(node, dict) else enumerate(node):
        yield node, key
        if isinstance(child, dict | list):
            yield from places(child)


JUNK = [None, True, -1, 10**30, float("nan"), "", "random", "BOOL", "I32", [], [[]], {}, {"a": 1}]


@pytest.mark.filterwarnings("ignore:The file was saved with")
def test_junk_anywhere_under_a_right_checksum_loads_or_changes_nothing(path):
    header, contents, data = split(path.read_bytes())
    tensors = {name: entry for name, entry in header.items() if name != "__metadata__"}
    model, optimizer = new_run()
    before, refusals, choices = as_numpy([model, optimizer.state]), 0, random.Random(0)
    for node, key in [*places(contents), *(p for entry in tensors.values() for p in places(entry))]:
        original = node[key]
        for junk in choices.sample(JUNK, 4):
            node[key] = copy.deepcopy(junk)
            path.write_bytes(signed(header, contents, data))
            try:
                checkpoint.load(path, model, optimizer)
            except CheckpointError:
                refusals += 1
                assert_identical(as_numpy([model, optimizer.state]), before)
            else:
                model, optimizer = new_run()
                before = as_numpy([model, optimizer.state])
        node[key] = original
    assert refusals > 400


class LeavesATrace:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_pickles_are_named_and_never_run(path):
    trace, archive = path.with_name("trace"), io.BytesIO()
    pickles = [pickle.dumps(LeavesATrace(trace), protocol) for protocol in (2, 4, 5)]
    with zipfile.ZipFile(archive, "w") as file:
        file.writestr("archive/data.pkl", pickles[0])
    assert_all_refused(path, pickles, "a pickle")
    assert_all_refused(path, [archive.getvalue()], "zip archive, such as a PyTorch checkpoint")
    assert not trace.exists()


def test_other_files_are_named(path):
    raw, array = path.read_bytes(), io.BytesIO()
    np.save(array, np.ones(3))
    newer = raw.replace(b'version":"2"', b'version":"3"')
    assert_all_refused(path, [newer], "version, 3, is newer")
    assert_all_refused(path, [array.getvalue()], "NumPy")
    assert_all_refused(path, [b""], "empty")
    assert_all_refused(path, [b"lr: 0.001\n"], "not a safetensors file")
    with pytest.raises(CheckpointError, match="not a regular file"):
        checkpoint.load(path.parent)
    with pytest.raises(FileNotFoundError):
        checkpoint.load(path.with_name("absent"))


def test_a_header_whose_length_looks_like_a_pickle_is_still_read(path):
    raw = tensor_file("step")
    path.write_bytes(frame(raw[8:-4].ljust(0x0280), (7).to_bytes(4, "little")))
    (optimizer := optim.Adam(0.1)).load(path)
    assert optimizer.step == 7


def test_a_file_that_is_overwritten_after_it_was_verified_is_refused(tmp_path, monkeypatch):
    optimizer, weights, file = optim.Adam(0.1), {"w": mx.ones(3)}, tmp_path / "state"
    optimizer.update(weights, {"w": mx.ones(3)})
    optimizer.save(file)
    os.utime(file, (0, 0))  # clocks are coarse

    def verify_and_overwrite(reader, verify=Reader.verify):
        verify(reader)
        file.write_bytes(file.read_bytes()[:-4] + b"\xff" * 4)

    monkeypatch.setattr(Reader, "verify", verify_and_overwrite)
    with pytest.raises(optim.CheckpointError, match="overwritten while it was being read"):
        (fresh := optim.Adam(0.1)).load(file)
    assert int(fresh.step) == 0
