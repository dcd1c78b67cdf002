"""`export` against the optimizers that wrote the file."""

from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.utils import tree_flatten, tree_map

import mlx_optim as optim
from mlx_optim import checkpoint, cli, parameters, schedules
from mlx_optim.distributed import Sharded
from mlx_optim.training import Accumulate, Ema, Lookahead
from support import NAMES, assert_identical
from tools.record_checkpoint import new_run

DATA = Path(__file__).parents[1] / "data"


def new_model(dtype=mx.float32):
    model = nn.Sequential(nn.Linear(32, 33), nn.ReLU(), nn.Linear(33, 2))
    model.set_dtype(dtype)
    return model


def advance(model, optimizer, steps=4):
    for _ in range(steps):
        optimizer.update(model, tree_map(mx.sigmoid, model.trainable_parameters()))


@pytest.fixture
def export(tmp_path):
    def run(file, *flags, status=0, out="out.safetensors"):
        assert cli.main(["export", str(file), str(tmp_path / out), *flags]) == status
        return str(tmp_path / out)

    return run


@pytest.fixture
def saved(tmp_path):
    def save(*run, **options):
        checkpoint.save(tmp_path / "run.safetensors", *run, **options)
        return tmp_path / "run.safetensors"

    return save


def assert_holds(file, expected):
    loaded = new_model().load_weights(file).parameters()
    assert_identical(loaded, expected)
    assert tree_map(lambda x: x.dtype, loaded) == tree_map(lambda x: x.dtype, expected)


def test_the_training_weights_are_written_on_request_or_if_there_are_no_others(export, saved):
    model, optimizer = new_model(mx.bfloat16), Ema(optim.AdamW(0.1), 0.5)
    advance(model, optimizer)
    assert_holds(export(saved(model, optimizer), "--no-averaged"), model.parameters())
    assert_holds(export(saved(model, optimizer.optimizer), "--overwrite"), model.parameters())


def test_the_average_is_the_default(export, saved):
    model, optimizer = {"w": mx.zeros(1)}, optim.ScheduleFreeSgd(1.0, momentum=0.5)
    for _ in range(3):
        optimizer.update(model, {"w": mx.ones(1)})
    assert model["w"].item() == pytest.approx(-2.5)
    assert mx.load(export(saved(model, optimizer)))["w"].item() == pytest.approx((-1 - 2 - 3) / 3)


AVERAGING = {
    **{
        f"Ema {precision}": lambda precision=precision: Ema(
            optim.Adam(0.1), 0.7, precision=precision
        )
        for precision in ("float32", "bfloat16", "int8", "int4")
    },
    "Ema of an average": lambda: Ema(optim.ScheduleFreeSgd(0.1), schedules.constant(0.7)),
    "ASGD": lambda: optim.ASGD(0.1, t0=1),
    "ScheduleFreeSgd": lambda: optim.ScheduleFreeSgd(0.1, momentum=0.6),
    "ScheduleFreeAdamW": lambda: optim.ScheduleFreeAdamW(
        schedules.constant(0.1),
        precision="int8",
        groups={
            "*.bias": {"betas": (0.5, 0.9)},
            ("layers.2.*",): {"betas": (0.7, 0.9)},
            (lambda name, array: True): {"weight_decay": 0.1},
        },
    ),
}
AROUND = {
    "alone": lambda inner: inner,
    "wrapped": lambda inner: Accumulate(inner, 2),
    "among others": lambda inner: optim.MultiOptimizer([optim.Sgd(0.1), inner], ["layers.0.bias"]),
}


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16], ids=["float32", "bfloat16"])
@pytest.mark.parametrize("around", AROUND)
@pytest.mark.parametrize("name", AVERAGING)
def test_the_average_is_the_optimizer_s(name, around, dtype, export, saved):
    model, inner = new_model(dtype), AVERAGING[name]()
    advance(model, optimizer := AROUND[around](inner), steps=8)
    expected = inner.averaged_parameters(model)
    assert not mx.array_equal(expected["layers"][0]["weight"], model.layers[0].weight)
    assert_holds(export(saved(model, optimizer)), expected)


@pytest.mark.parametrize("around", [Sharded, lambda inner: Lookahead(inner, 3)])
def test_other_wrappers_are_seen_through(around, export, saved):
    model, inner = new_model(), optim.ScheduleFreeSgd(0.1)
    advance(model, optimizer := around(inner))
    assert_holds(export(saved(model, optimizer), "--averaged"), inner.averaged_parameters(model))


def test_groups_that_a_scheduler_has_driven_are_read(export, saved):
    groups = {"*.bias": {"lr": 0.2, "momentum": 0.5}}
    model, optimizer = new_model(), optim.ScheduleFreeSgd(0.1, groups=groups)
    schedules.get_scheduler("exponential", optimizer, {"gamma": 0.5}).step()
    advance(model, optimizer)
    file = export(saved(model, optimizer), "--averaged")
    assert_holds(file, optimizer.averaged_parameters(model))


def test_every_averaging_optimizer_is_known():
    averaging = {name for name in NAMES if hasattr(getattr(optim, name), "average")}
    assert averaging | {"Ema"} == set(cli.export._AVERAGING)


@pytest.mark.parametrize("name", ["Ema float32", "ASGD", "ScheduleFreeSgd"])
@pytest.mark.parametrize("steps", [0, 4])
def test_frozen_untrained_and_infinite_weights_are_as_the_optimizer_has_them(
    name, steps, export, saved
):
    model, optimizer = new_model(), AVERAGING[name]()
    model.layers[2].bias = mx.array([-mx.inf, 1.0])
    optimizer.init(model)
    advance(model, optimizer, steps)
    model.layers[0].freeze(keys="bias")
    parameters.freeze_weights(model, "layers.2.weight", {"layers.2.weight": [True, False] * 33})
    file = export(saved(model, optimizer), "--averaged")
    assert_holds(file, optimizer.averaged_parameters(model))


def test_a_parameter_that_changed_optimizers_follows_the_last(export, saved):
    model, parts = new_model(), [optim.ScheduleFreeSgd(0.1), optim.Sgd(0.1, momentum=0.5)]
    parameters.set_optimizer_id(model, "layers.2.bias", 1)
    advance(model, optimizer := optim.MultiOptimizer(parts))
    parameters.set_optimizer_id(model, "layers.2.weight", 1)
    advance(model, optimizer)
    expected = parts[0].averaged_parameters(model)
    expected["layers"][2] = model.layers[2].parameters()
    assert_holds(export(saved(model, optimizer), "--averaged"), expected)


@pytest.mark.parametrize("version", [1, 2])
def test_released_files_export(version, export):
    file, run = DATA / f"format{version}.safetensors", new_run()
    checkpoint.load(file, **run)
    assert_identical(mx.load(export(file, "--no-averaged")), run["model"].parameters())
    averaged = mx.load(export(file, "--averaged", "--overwrite"))
    assert_identical(averaged, run["optimizer"].averaged_parameters(run["model"]))


def test_a_file_of_trainable_weights_says_how_to_load_it(export, saved, capsys):
    model = new_model().freeze(keys="weight")
    file = export(saved(model, trainable_only=True))
    assert mx.load(file).keys() == dict(tree_flatten(model.trainable_parameters())).keys()
    assert "strict=False" in capsys.readouterr().out


@pytest.mark.parametrize(
    "optimizer, message",
    [
        (None, "it holds no optimizer"),
        (Accumulate(optim.Adam(0.1), 2), "no average: it holds Accumulate, Adam"),
        (optim.ScheduleFreeSgd(momentum=schedules.constant(0.9)), "a schedule or"),
        (optim.ScheduleFreeSgd(groups={lambda *_: True: {"momentum": 0.5}}), "a function chose"),
    ],
)
def test_an_average_that_cannot_be_had_is_refused(optimizer, message, export, saved, capsys):
    model = new_model()
    advance(model, optimizer, 2 * bool(optimizer))
    assert not Path(export(saved(model, optimizer), "--averaged", status=2)).exists()
    assert message in capsys.readouterr().err


def test_no_file_is_lost_or_misread(export, saved, capsys):
    file = saved(new_model())
    before, plain = file.read_bytes(), export(file)
    for source, flags, out, message in [
        (file, [], "out.safetensors", "Add --overwrite"),
        (file, ["--overwrite"], file.name, "is the checkpoint itself"),
        (file, [], "out.bin", "must end in .safetensors"),
        (file, [], "missing/out.safetensors", "No such folder"),
        (plain, [], "new.safetensors", "not a checkpoint"),
        (file.with_name("missing"), [], "new.safetensors", "No such file"),
    ]:
        export(source, *flags, out=out, status=2)
        assert message in capsys.readouterr().err
    assert file.read_bytes() == before
    export(saved(None, optim.Sgd(0.1)), out="new.safetensors", status=2)
    assert "saved without a model" in capsys.readouterr().err
    export(saved({"a.b": mx.ones(1), "a": {"b": mx.ones(1)}}), out="new.safetensors", status=2)
    assert "one dotted name" in capsys.readouterr().err


def test_an_average_that_needs_the_users_code_is_refused(export, tmp_path, capsys):
    class Mine(optim.ASGD):
        KIND = "Mine"

    advance(model := new_model(), optimizer := Mine(), steps=1)
    checkpoint.save(file := tmp_path / "run.safetensors", model, optimizer)
    assert cli.main(["export", str(file), str(tmp_path / "out.safetensors")]) != 0
    assert "average of 'Mine'" in capsys.readouterr().err
    written = mx.load(export(file, "--no-averaged"))
    assert_identical(written, dict(tree_flatten(model.parameters())))
