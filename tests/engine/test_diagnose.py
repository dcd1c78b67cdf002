"""`diagnose` foretells the next update, and leaves no trace."""

import json
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

import mlx_optim as optim
from benchmarks.ranks import launch
from mlx_optim import compat
from mlx_optim.distributed import Sharded
from mlx_optim.training import Accumulate, Ema, Lookahead
from support import RULES, as_numpy, assert_identical, build, gradient_stream, tensors, train

SHAPES = {"matrix": (4, 3)}
TWO = SHAPES | {"other": (4, 3)}


class NoisyCounter(compat.SGD):
    """It keeps a Python number, and draws from the global random state."""

    calls = 0

    def apply_single(self, gradient, parameter, state):
        self.calls += 1
        return parameter - 0.1 * self.calls * gradient + mx.random.normal(parameter.shape)


WRAPPED = {
    "Ema": lambda: Ema(optim.Adam(0.1), 0.9),
    "Lookahead": lambda: Lookahead(optim.Adam(0.1), steps=3),
    "Multi": lambda: optim.MultiOptimizer([optim.Adam(0.1), optim.Sgd(0.1)], ["matrix"]),
    "Sharded": lambda: Sharded(optim.Adam(0.1)),
    "compat": lambda: compat.Adam(0.1),
    "subclass": lambda: NoisyCounter(0.1),
}


def rms(x):
    return np.sqrt(np.mean(np.square(x)))


@pytest.mark.usefixtures("uncompiled")
@pytest.mark.parametrize("name", [*RULES, *WRAPPED])
def test_it_foretells_each_update_and_changes_nothing(name):
    make, shapes = (WRAPPED[name], TWO) if name in WRAPPED else (lambda: build(name), SHAPES)
    stream, undisturbed = gradient_stream(3, shapes), make()
    mx.random.seed(3)
    expected = train(undisturbed, tensors(0, shapes), stream)
    optimizer, model = make(), tensors(0, shapes)
    mx.random.seed(3)
    for gradients in stream:
        before, state = as_numpy(model), as_numpy(optimizer.state)
        found = optimizer.diagnose(model, gradients)
        assert_identical(optimizer.state, state)
        optimizer.update(model, gradients)
        assert list(found) == list(shapes)
        for key, new in as_numpy(model).items():
            sizes = [rms(before[key]), rms(np.array(gradients[key])), rms(new - before[key]), 0]
            assert [x.item() for x in found[key]] == pytest.approx(sizes, rel=1e-5)
    assert_identical(model, expected)
    assert_identical(optimizer.state, undisturbed.state)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_an_update_too_small_for_half_precision_is_seen(precision):
    optimizer, model = optim.Sgd(1e-4, precision=precision), tensors(0, SHAPES, mx.bfloat16)
    first, second = gradient_stream(2, SHAPES, mx.bfloat16)
    optimizer.update(model, first)
    found = optimizer.diagnose(model, second)["matrix"].update_rms
    assert found.item() == pytest.approx(1e-4 * rms(as_numpy(second)["matrix"]), rel=2e-3)


def test_in_the_middle_of_a_batch_the_gradients_count_as_a_whole_one():
    optimizer, model = Ema(Accumulate(optim.Sgd(0.5), 3), 0.9), {"w": mx.zeros(2)}
    optimizer.update(model, {"w": mx.full(2, 6.0)})
    assert optimizer.diagnose(model, {"w": mx.ones(2)})["w"].update_rms.item() == pytest.approx(0.5)
    train(optimizer, model, [{"w": mx.zeros(2)}] * 2)
    assert model["w"].tolist() == [-1, -1]


def test_it_finds_the_tensor_that_is_not_finite():
    optimizer = optim.Sgd(1.0, skip_nonfinite="per_tensor")
    model = {"layers": [{"w": mx.ones(3)}, {"w": mx.array([1e30, 1e30, 1e30])}]}
    gradients = {"layers.0.w": mx.array([mx.nan, 1, -mx.inf]), "layers.1.w": mx.zeros(3)}
    found = optimizer.diagnose(model, gradients)
    assert {name: x.nonfinite.item() for name, x in found.items()} == dict(zip(gradients, (2, 0)))
    assert found["layers.0.w"].update_rms.item() == 0
    assert found["layers.1.w"].weight_rms.item() == pytest.approx(1e30)
    assert optimizer.metrics["skipped_tensors"].item() == 0


def test_lbfgs_reports_the_step_that_it_would_try_first():
    optimizer, model = optim.LBFGS(0.5, max_iter=1, line_search_fn=None), tensors(0, SHAPES)
    closure = lambda: mx.value_and_grad(lambda m: mx.sum(m["matrix"] ** 4))(model)  # noqa: E731
    for _ in range(3):
        before, state = as_numpy(model)["matrix"], as_numpy(optimizer.state)
        found = optimizer.diagnose(model, closure()[1])["matrix"].update_rms
        assert_identical(optimizer.state, state)
        optimizer.minimize(model, closure)
        assert found.item() == pytest.approx(rms(as_numpy(model)["matrix"] - before), rel=1e-5)


def test_a_compiled_step_may_ask_before_it_updates(compiled):
    optimizer, model = optim.Sgd(0.5, momentum=0.5), {"w": mx.zeros(2)}

    def step(gradients):
        found = optimizer.diagnose(model, gradients)["w"].update_rms
        optimizer.update(model, gradients)
        return found

    step = mx.compile(step, inputs=[model, optimizer.state], outputs=[model, optimizer.state])
    found = [step({"w": mx.ones(2)}).item() for _ in range(3)]
    assert found == pytest.approx([0.5, 0.75, 0.875]) and model["w"].tolist() == [-2.125] * 2


@pytest.mark.skipif(mx.default_device() != mx.cpu, reason="a GPU holds more at a time")
def test_it_never_holds_a_second_model(kernels):
    model = {f"w{i}": mx.ones((256, 256)) for i in range(96)}
    gradients, optimizer = {name: 0.1 * x for name, x in model.items()}, optim.AdamW(0.1)
    optimizer.update(model, gradients)
    mx.eval(model, optimizer.state)
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    mx.eval(optimizer.diagnose(model, gradients))
    assert mx.get_peak_memory() - before < sum(x.nbytes for x in model.values()) / 3


def test_ranks_report_the_update_from_their_mean_gradient(tmp_path):
    launch(2, tmp_path, Path(__file__).with_name("diagnose_ranks.py"), tmp_path)
    for rank in (0, 1):
        report = json.loads((tmp_path / f"rank{rank}").read_text())
        assert report["updates"] == pytest.approx([3e-4, 3e-4], rel=1e-3)
        assert report["gradients"] == pytest.approx([1 + 2 * rank] * 2) and report["step"] == 2


def test_a_groups_precision_does_not_hide_a_small_update():
    model = {"w": mx.ones(64, mx.bfloat16)}
    optimizer = optim.Sgd(1e-6, groups={"w": {"precision": "bfloat16"}})
    assert optimizer.diagnose(model, model)["w"].update_rms.item() == pytest.approx(1e-6, rel=0.05)


def test_the_owner_of_a_schedule_is_not_copied():
    class Trainer:
        def __init__(self):
            self.batches = (x for x in ())  # like an open file, it cannot be copied

        def lr(self, step):
            return 0.5

    model = {"w": mx.ones(4)}
    assert optim.Sgd(Trainer().lr).diagnose(model, model)["w"].update_rms.item() == 0.5
