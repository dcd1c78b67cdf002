"""With `precision` unset, the state follows the weights, or else what was loaded."""

import mlx.core as mx
import mlx.optimizers
import pytest
from mlx.utils import tree_flatten, tree_unflatten

import mlx_optim as optim
from mlx_optim.training import Accumulate, Ema
from support import assert_identical, build, every_rule, gradient_stream, tensors, train
from tools import record_default_run

SHAPES = {"w": (40, 30)}


@pytest.mark.parametrize("make", [optim.Sgd, optim.compat.SGD])
def test_the_model_sees_steps_below_its_last_place(make, either_path):
    model = train(make(1e-5), [mx.ones(20_000, mx.bfloat16)], [[mx.ones(20_000)]] * 100)
    assert model[0].astype(mx.float32).mean().item() == pytest.approx(1 - 100 * 1e-5, abs=1e-4)


@pytest.mark.parametrize("name", ["AdamW", "Lion", "SGD", "Adafactor"])
@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16, mx.float32], ids=str)
def test_the_drop_ins_state_is_as_large_as_mlxs(name, dtype):
    model, options = (
        {"w": mx.zeros((2048, 2048), dtype)},
        {"momentum": 0.9} if name == "SGD" else {},
    )
    options |= {} if name == "Adafactor" else {"learning_rate": 1e-3}
    (theirs := getattr(mlx.optimizers, name)(**options)).init(model)
    extra = getattr(optim.compat, name)(**options).memory(model)
    extra -= sum(array.nbytes for _, array in tree_flatten(theirs.state))
    assert 0 <= extra / model["w"].size < 0.002  # Adafactor's factors stay float32


@every_rule
def test_each_tensor_follows_its_own_dtype(name, uncompiled):
    def run(dtypes, **options):
        model = {key: tensors(0, SHAPES, dtype)["w"] for key, dtype in dtypes.items()}
        steps = [dict.fromkeys(model, each["w"]) for each in gradient_stream(3, SHAPES)]
        return train(build(name, **options), model, steps)

    dtypes = {"half": mx.bfloat16, "single": mx.float32}
    expected = run(dtypes, precision="float32", groups={"half": {"precision": "bfloat16"}})
    assert_identical(run(dtypes), expected)


def test_accumulate_follows_the_weights_and_ema_does_not():
    for dtype, size in ((mx.bfloat16, 2), (mx.float32, 4)):
        model = [mx.zeros(10_000, dtype)]
        assert Accumulate(optim.Sgd(0.1), 2).memory(model) // 10_000 == size
        assert Ema(optim.Sgd(0.1)).memory(model) // 10_000 == 4


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "int8", "int4"])
@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float32], ids=str)
@pytest.mark.parametrize("through", ["file", "flat state"])
def test_a_load_keeps_the_precision_that_was_saved(precision, dtype, through, tmp_path, uncompiled):
    def make(**options):
        return Accumulate(optim.AdamW(1e-3, **options), 2, **options)

    saved, loaded, steps = make(precision=precision), make(), gradient_stream(8, SHAPES)
    model = train(saved, tensors(0, SHAPES, dtype), steps[:3])
    if through == "file":
        saved.save(tmp_path / "state.safetensors")
        loaded.load(tmp_path / "state.safetensors")
        assert loaded.optimizer.precision == precision
    else:
        loaded.state = tree_unflatten(tree_flatten(saved.state))
    assert_identical(train(loaded, dict(model), steps[3:]), train(saved, model, steps[3:]))
    assert_identical(loaded.state, saved.state)


@pytest.mark.parametrize("release", ["a2570e1", "e809384", "ba79e70"])
def test_a_releases_default_run_goes_on_as_it_did(release):
    model, optimizer = record_default_run.new_run()
    optim.checkpoint.load(record_default_run.DATA / f"{release}.safetensors", model, optimizer)
    record_default_run.advance(model, optimizer, range(7, 40))
    assert_identical(model, mx.load(record_default_run.DATA / f"{release}-finished.safetensors"))
    assert (model["sgd"] < 1).all()  # by steps that only the residual can have kept


def test_a_compiled_step_that_would_round_the_same_way_every_time_is_refused(compiled):
    model, optimizer = [mx.ones(3, mx.bfloat16)], optim.compat.SGD(1e-3)
    step = mx.compile(lambda g: optimizer.update(model, g), model, model)
    with pytest.raises(RuntimeError, match="does not capture the optimizer's state"):
        step([mx.ones(3)])


def test_derivatives_pass_through_the_rounding(compiled, tmp_path):
    def weight_after_two_steps(gradient):
        model, optimizer = [mx.ones(1, mx.bfloat16)], optim.Sgd(0.25, momentum=0.5)
        for _ in range(2):
            optimizer.update(model, [gradient])
        return model[0].astype(mx.float32).sum()

    slope, one = -0.25 * (1 + 1.5), mx.ones(1)
    assert mx.grad(weight_after_two_steps)(one).item() == slope
    assert mx.jvp(weight_after_two_steps, [one], [one])[1][0].item() == slope
    assert mx.vmap(weight_after_two_steps)(one[None]).item() == 1 + slope
    mx.export_function(path := str(tmp_path / "step.mlxfn"), weight_after_two_steps, one)
    assert mx.import_function(path)(one)[0].item() == 1 + slope


@pytest.mark.parametrize("format", ["mlx", "mlx-rs"])
def test_a_default_run_comes_back_from_another_librarys_file_as_it_was(format, tmp_path):
    saved, loaded, steps = optim.AdamW(1e-3), optim.AdamW(1e-3), gradient_stream(4, SHAPES)
    model = train(saved, tensors(0, SHAPES, mx.bfloat16), steps[:2])
    saved.save(tmp_path / "state.safetensors", format)
    loaded.load(tmp_path / "state.safetensors")
    assert_identical(train(loaded, dict(model), steps[2:]), train(saved, model, steps[2:]))
    assert sum(x.nbytes for x in loaded.state["w"].values()) == 4 * 40 * 30


def test_a_precision_from_one_file_does_not_convert_the_next(tmp_path):
    optimizer = optim.AdamW(1e-3)
    for precision in ("int4", "float32"):
        optim.AdamW(1e-3, precision=precision).save(tmp_path / "state.safetensors")
        optimizer.load(tmp_path / "state.safetensors")
        assert optimizer.precision == precision
    optimizer.precision = "int8"
    optimizer.load(tmp_path / "state.safetensors")
    assert optimizer.precision == "int8"


def test_a_slot_may_be_given_integers():
    class LastSign(optim.Sgd):
        @classmethod
        def slots(cls, shape, o):
            return {"sign": optim.rules.Slot.signed(shape)}

        @classmethod
        def rule(cls, g, p, s, o):
            return -o.lr * s["sign"], {"sign": mx.where(g > 0, 1, -1)}

    model, optimizer = {"w": mx.zeros(2, mx.bfloat16)}, LastSign(1.0)
    for _ in range(2):
        optimizer.update(model, {"w": mx.array([3, -3], mx.bfloat16)})
    assert model["w"].tolist() == [-1, 1]
