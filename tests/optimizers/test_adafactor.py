"""Adafactor uses what it is given, and factors a tensor where that saves the most."""

import mlx.core as mx
import mlx.optimizers
import pytest
from mlx.utils import tree_flatten

import mlx_optim as optim
from support import assert_close, assert_identical, gradient_stream, tensors, train

CONVOLUTIONS = {"a": (6, 3, 3, 5), "b": (4, 4, 2)}


@pytest.mark.parametrize("lr", [1e-4, optim.schedules.cosine_decay(1e-4, 10)])
def test_a_learning_rate_that_would_be_ignored_is_refused(lr):
    with pytest.raises(optim.AdafactorBuildError, match="relative_step=False"):
        optim.Adafactor(lr=lr)
    with pytest.raises(optim.BuildError, match="relative_step=False"):
        optim.Adafactor(groups={"*": {"lr": lr}})
    optimizer = optim.Adafactor()
    with pytest.raises(optim.BuildError, match="relative_step=False"):
        optimizer.learning_rate = lr
    assert optimizer.lr is None


def test_a_warm_up_that_would_be_ignored_is_refused():
    with pytest.raises(optim.BuildError, match="warmup_init needs relative_step=True"):
        optim.Adafactor(1e-4, relative_step=False, warmup_init=True)


@pytest.mark.parametrize(
    ("shape", "largest", "last"),
    [((512, 1, 1, 512), 2 * 512, 512 + 512**2), ((256, 3, 3, 256), 18 * 256, 2304 + 768 * 256)],
)
def test_the_two_largest_axes_are_factored_but_not_by_the_drop_in(shape, largest, last):
    model = [mx.zeros(shape)]
    for optimizer, floats in ((optim.Adafactor(), largest), (optim.compat.Adafactor(), last)):
        assert optimizer.memory(model) == 4 * floats + 12  # and the step and the learning rate


@pytest.mark.parametrize("through", ["state", "mlx", "mlx_optim"])
def test_factors_over_the_last_axes_go_on_as_they_were(through, tmp_path, either_path):
    steps, path = gradient_stream(6, CONVOLUTIONS), tmp_path / "state.safetensors"
    theirs, ours = mlx.optimizers.Adafactor(), optim.Adafactor()
    model = train(theirs, tensors(0, CONVOLUTIONS), steps[:3])
    if through == "state":
        ours.state = theirs.state
    else:
        mx.save_safetensors(path, dict(tree_flatten(theirs.state)))
        ours.load(path)
        ours.save(path, through)
        (ours := optim.Adafactor()).load(path)
    assert_close(train(ours, dict(model), steps[3:]), train(theirs, model, steps[3:]))


@pytest.mark.filterwarnings("ignore:Adafactor ignores lr")
@pytest.mark.parametrize(
    ("saved", "meant"),
    [
        ({"lr": 5.0}, {}),
        (
            {"lr": 0.1, "relative_step": False, "warmup_init": True},
            {"lr": 1, "relative_step": False},
        ),
    ],
)
def test_a_file_with_an_option_that_its_run_ignored_goes_on(saved, meant, tmp_path):
    steps, old, new = gradient_stream(4), optim.compat.Adafactor(**saved), optim.Adafactor(**meant)
    model = train(old, tensors(0), steps[:2])
    old.save(tmp_path / "old.safetensors")
    new.load(tmp_path / "old.safetensors")
    assert_identical(train(new, dict(model), steps[2:]), train(old, model, steps[2:]))


@pytest.mark.parametrize("format", ["mlx", "mlx-rs"])
def test_factors_that_another_library_cannot_use_are_not_saved_for_it(format, tmp_path):
    train(optimizer := optim.Adafactor(), tensors(0, CONVOLUTIONS), [tensors(1, CONVOLUTIONS)])
    with pytest.raises(optim.CheckpointError, match="not over its last two axes"):
        optimizer.save(tmp_path / "state.safetensors", format)
