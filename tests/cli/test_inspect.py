"""`inspect` on sound, spoilt and foreign files."""

from pathlib import Path

import mlx.core as mx
import pytest

import mlx_optim as optim
from mlx_optim import checkpoint, cli, schedules

DATA = Path(__file__).parents[1] / "data"


@pytest.fixture
def shown(capsys):
    def run(file, *flags, status=0):
        assert cli.main(["inspect", str(file), *flags]) == status
        return "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize("version", [1, 2])
def test_a_released_file_is_described(version, shown):
    lines = shown(DATA / f"format{version}.safetensors").splitlines()
    assert lines[0].endswith("its checksum is right.")
    assert "Model: 1,122 values in 4 tensors; 2.11 kB of bfloat16, 264 B of float32" in lines
    kinds = ["Optimizer: Ema", "  Optimizer: MultiOptimizer", "    Optimizer: AdamW"]
    assert [line for line in lines if "Optimizer:" in line] == [*kinds, "    Optimizer: Sgd"]
    assert lines.count("      step: 3") == 2 and "  options: decay=0.9" in lines
    assert any('precision="int8"' in line for line in lines)
    assert "      state: 264 B for 2 tensors" in lines
    assert lines[-2:] == ['Extra: {"epoch": 3}', "Non-finite values: none"]


def test_an_optimizer_alone_shows_its_schedule(shown, tmp_path):
    optim.Adam(schedules.cosine_decay(0.1, 50)).save(tmp_path / "file")
    text = shown(tmp_path / "file")
    assert "Model: none" in text and "lr=cosine_decay(init=0.1, decay_steps=50)" in text


@pytest.mark.parametrize("guard", [False, True])
def test_non_finite_values_are_found_but_a_skipped_step_is_no_fault(guard, shown, tmp_path):
    model, optimizer = {"w": mx.ones(3)}, optim.Sgd(0.1, momentum=0.5, skip_nonfinite=guard)
    optimizer.update(model, {"w": mx.array([mx.nan, mx.inf, 1.0])})
    checkpoint.save(tmp_path / "file", model, optimizer)
    text = shown(tmp_path / "file", status=int(not guard))
    assert ("skipped_steps: 1" in text) == guard
    assert ("  weight w: 1 NaN and 1 infinite of 3" in text) != guard
    assert ("  v of Sgd (optimizer 1) for w: 1 NaN and 1 infinite of 3" in text) != guard


def test_plain_weights_are_checked_too(shown, tmp_path):
    weights = {f"w{i}": mx.array([mx.nan, 1], mx.bfloat16) for i in range(30)}
    mx.save_safetensors(tmp_path / "w.safetensors", weights | {"codes": mx.arange(4)})
    text = shown(tmp_path / "w.safetensors", status=1)
    assert "no checksum" in text and "64 values in 31 tensors" in text
    assert "in 30 tensors" in text and text.count("1 NaN of 2") == 20


@pytest.mark.parametrize("precision", ["float32", "int8", "int4"])
def test_magnitudes_are_listed_on_request(precision, shown, tmp_path):
    model = {"w": mx.zeros(1024), "huge": mx.array([3e30, -4e30]), "ids": mx.arange(3)}
    optimizer = optim.Sgd(0.25, momentum=0.5, precision=precision)
    optimizer.update(model, {"w": mx.full(1024, 2.0)})
    checkpoint.save(tmp_path / "run", model, optimizer)
    assert "RMS" not in shown(tmp_path / "run")
    table = shown(tmp_path / "run", "--magnitudes").split("largest\n")[1].splitlines()[:-1]
    rows = {name: [float(a), float(b)] for a, b, name in (x.split(maxsplit=2) for x in table)}
    assert rows == {
        "weight w": [0.5, 0.5],
        "weight huge": [3.54e30, 4e30],
        "v of Sgd (optimizer 1) for w": pytest.approx([2, 2], rel=0.02),
    }
    mx.save_safetensors(tmp_path / "plain.safetensors", model)
    assert "4e+30  huge" in shown(tmp_path / "plain.safetensors", "--magnitudes")


def test_damage_is_named(shown, tmp_path):
    whole = (DATA / "format2.safetensors").read_bytes()
    for data, message in [
        (whole[:-1] + bytes([whole[-1] ^ 1]), "checksum does not match"),
        (whole[:-9], "cut short"),
        (b"PK\x03\x04" * 9, "a zip archive"),
        (b"", "It is empty"),
    ]:
        (tmp_path / "file").write_bytes(data)
        assert message in shown(tmp_path / "file", status=2)
    assert "not a regular file" in shown(tmp_path, status=2)
    assert "No such file" in shown(tmp_path / "missing", status=2)
