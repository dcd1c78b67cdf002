"""Changes in the middle of a run reach plain steps and steps that are already compiled."""

import concurrent.futures
import gc

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.utils import tree_flatten, tree_map, tree_unflatten

import mlx_optim as optim
from benchmarks.launches import launches
from mlx_optim import schedules, transforms
from support import assert_close, assert_identical, stepper, train

ONE = {"w": mx.ones(3)}


@pytest.fixture(params=["uncompiled", "fused", "inside mx.compile"])
def start(request):
    """`optimizer, keys -> step`, where `step(keys)` returns how far each weight fell."""
    if request.param != "uncompiled":
        mx.enable_compile()

    def begin(optimizer, keys="w"):
        model = {key: mx.ones(3) for key in keys}
        update = stepper(optimizer, model, request.param == "inside mx.compile")

        def step(keys=keys, gradient=1.0):
            model.update({key: mx.ones(3) for key in model})
            update({key: mx.full(3, gradient) for key in keys})
            falls = [1 - model[key][0].item() for key in keys]
            return pytest.approx(falls[0] if len(falls) == 1 else falls, abs=1e-6)

        return step

    return begin


def warmed_up(start, optimizer):
    step = start(optimizer)
    for _ in range(3):
        step()
    return step


@pytest.mark.parametrize(
    ("option", "value", "fall"),
    [
        ("lr", 0.5, 0.5),
        ("learning_rate", 0.0, 0.0),
        ("learning_rate", mx.array(0.25), 0.25),
        ("lr", lambda step: 0.3, 0.3),
        ("lr", lambda step: 0.1 * mx.abs(step - 5), 0.2),
        ("weight_decay", 2.0, 0.3),
        ("weight_decay", schedules.linear_schedule(0, 6, 6), 0.4),
        ("transforms", [transforms.clip_by_value(0.5)], 0.05),
        ("groups", {"w": {"lr_scale": 4}}, 0.4),
    ],
)
@pytest.mark.parametrize("lr", [0.1, schedules.constant(0.1)], ids=["constant", "scheduled"])
def test_an_assigned_option_takes_effect(start, lr, option, value, fall):
    optimizer = optim.Sgd(lr)
    step = warmed_up(start, optimizer)
    setattr(optimizer, option, value)
    assert step() == fall


def test_momentum_can_start_change_and_stop(start):
    optimizer = optim.Sgd(0.1)
    step = warmed_up(start, optimizer)
    for momentum, fall in [
        (0.5, 0.1),
        (0.5, 0.15),
        (0.5, 0.175),
        (0.2, 0.135),
        (0, 0.1),
        (0.5, 0.1),
    ]:
        optimizer.momentum = momentum
        assert step() == fall


def test_the_guard_can_be_switched_on(start):
    optimizer = optim.Sgd(0.1)
    step = warmed_up(start, optimizer)
    optimizer.skip_nonfinite = True
    assert (step(gradient=mx.nan), step()) == (0, 0.1)
    assert optimizer.metrics["skipped_steps"].item() == 1


def test_a_new_number_does_not_trace_the_users_step_again(compiled):
    optimizer, model, traces = (
        optim.Sgd(0.1, momentum=0.5, groups={"w": {"lr_scale": 2}}),
        dict(ONE),
        [],
    )
    optimizer.init(model)
    state = [model, optimizer.state]
    step = mx.compile(lambda g: traces.append(optimizer.update(model, g)), state, state)
    for value in (0.1, 0.2, 0.3):
        optimizer.configure(lr=value, momentum=value, groups={"w": {"lr_scale": value}})
        step(ONE)
    assert len(traces) == 1


@pytest.mark.parametrize(
    "through", ["tree_map", "tree_unflatten", "updatable_states", "dict.update"]
)
def test_a_saved_state_is_restored_in_place(start, through):
    optimizer = optim.Adam(0.1, bias_correction=True)
    step, state = warmed_up(start, optimizer), optimizer.state
    saved, arrays = tree_map(mx.array, state), optimizer.updatable_states()
    expected = [step(gradient=g).expected for g in (-2.0, 3.0)]
    if through == "updatable_states":
        optimizer.set_updatable_states(arrays)
    elif through == "dict.update":
        state.update(saved)
    else:
        optimizer.state = (
            saved if through == "tree_map" else tree_unflatten(tree_flatten(saved)[::-1])
        )
    assert [step(gradient=g) for g in (-2.0, 3.0)] == expected
    assert optimizer.state is state


def test_an_empty_state_starts_again(start):
    optimizer = optim.Sgd(0.1, momentum=0.5)
    step = warmed_up(start, optimizer)
    optimizer.state = {}
    assert (step(), step(), optimizer.step.item()) == (0.1, 0.15, 2)


@pytest.mark.parametrize(
    "wrap",
    [lambda o: o, optim.training.Ema, lambda o: optim.MultiOptimizer([o])],
    ids=["plain", "wrapped", "multi"],
)
def test_a_released_state_can_be_assigned_back(start, wrap):
    optimizer = wrap(optim.Sgd(0.1, momentum=0.5))
    step, saved = warmed_up(start, optimizer), optimizer.state
    optimizer.state = []
    with pytest.raises(optim.CheckpointError, match="released"):
        optimizer.update(dict(ONE), ONE)
    optimizer.state = saved
    assert (step(), optimizer.step.item()) == (0.1875, 4)


def test_alternating_subsets_keep_their_own_counts(start):
    # With a constant gradient, a rightly corrected Adam step is always lr.
    step = start(optim.Adam(0.1, bias_correction=True), "abc")
    for keys in ["ab", "ab", "ab", "bc", "ab", "abc", "c", "bc", "ab", "abc"]:
        assert step(keys) == ([0.1] * len(keys) if len(keys) > 1 else 0.1)


def test_a_layer_unfrozen_at_step_5000_starts_with_a_step_of_lr(start):
    optimizer = optim.Adam(0.1, bias_correction=True)
    step = start(optimizer, "ab")
    step("a")
    optimizer.state = optimizer.state | {"step": mx.array(5000, mx.uint64)}
    assert step("ab").expected[1] == pytest.approx(0.1, abs=1e-6)


def test_halving_a_multi_optimizers_learning_rate_keeps_the_ratios(start):
    optimizer = optim.MultiOptimizer([optim.Sgd(0.02), optim.Sgd(0.001)], ["a"])
    step = start(optimizer, "ab")
    assert [step(), step()] == [[0.02, 0.001]] * 2
    optimizer.learning_rate = optimizer.learning_rate / 2
    assert step() == [0.01, 0.0005]
    optimizer.learning_rate = 0.0
    optimizer.lr = 0.2
    assert step() == [0.2, 0.01]
    optimizer.learning_rate = schedules.constant(0.4)
    assert step() == [0.4, 0.02]


def test_the_learning_rate_can_be_an_argument_of_the_compiled_step(compiled):
    optimizer, model = optim.Sgd(1.0), {"w": mx.ones(3)}

    def step(rate):
        optimizer.learning_rate = rate
        optimizer.update(model, ONE)

    step = mx.compile(step, [model, optimizer.state], [model, optimizer.state])
    for rate in (0.5, 0.25, 0.125):
        step(mx.array(rate))
    assert model["w"][0].item() == 0.125


def test_state_can_be_an_argument_of_the_compiled_step(compiled):
    optimizer, model = optim.Sgd(0.5, momentum=0.5), {"w": mx.ones(3)}
    optimizer.init(model)

    @mx.compile
    def step(parameters, state):
        optimizer.state = state
        return optimizer.apply_gradients(ONE, parameters), optimizer.state

    state = tree_map(mx.array, optimizer.state)
    for _ in range(3):
        model, state = step(model, state)
    assert model["w"][0].item() == 1 - 0.5 * (1 + 1.5 + 1.75)


def test_a_step_that_forgets_to_capture_the_state_is_refused(compiled):
    def compiled_step(optimizer):
        return mx.compile(lambda p: optimizer.apply_gradients(p, p))

    assert_identical(compiled_step(optim.Sgd(0.5))(ONE), {"w": mx.full(3, 0.5)})
    with pytest.raises(RuntimeError, match="does not capture the optimizer's state"):
        compiled_step(optim.Sgd(0.5, momentum=0.5))(ONE)


def test_a_step_can_be_differentiated(either_mode):
    def after_one_step(parameters):
        return optim.Sgd(0.25, momentum=0.5).apply_gradients(parameters, parameters)["w"].sum()

    assert_close(mx.grad(after_one_step)(ONE), {"w": mx.full(3, 0.75)})


@pytest.mark.parametrize(
    ("source", "message"),
    [(optim.Sgd(0.1, momentum=0.5), "Sgd's, not RmsProp's"), (optim.Adam(0.1), "Adam's")],
)
def test_another_optimizers_state_is_refused(source, message):
    source.update(dict(ONE), ONE)
    with pytest.raises(optim.CheckpointError, match=message):
        optim.RmsProp(0.1).state = source.state


def test_restored_state_must_fit_the_model():
    optimizer = optim.Adam(0.1)
    optimizer.update(dict(ONE), ONE)
    saved = tree_map(mx.array, optimizer.state)
    with pytest.raises(optim.CheckpointError, match=r"slots \['m', 'v'\]"):
        optim.Lion(0.1).state = saved
    optimizer.state = saved
    for model, message in [({"x": mx.ones(3)}, "renamed"), ({"w": mx.ones(4)}, r"shape \(3,\)")]:
        with pytest.raises(optim.CheckpointError, match=message):
            optimizer.update(model, model)


def test_an_optimizer_moves_between_threads(either_mode):
    def on_a_new_thread(function, *args):
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            return thread.submit(function, *args).result()

    def build():
        noise = [transforms.gradient_noise(0.0)]
        inner = optim.Sgd(
            schedules.constant(0.5), momentum=0.5, transforms=noise, skip_nonfinite=True
        )
        return optim.training.Ema(inner)

    mx.eval(ONE)
    optimizer, model = on_a_new_thread(build), dict(ONE)
    for _ in range(3):
        on_a_new_thread(train, optimizer, model, [ONE])
    assert model["w"][0].item() == 1 - 0.5 * (1 + 1.5 + 1.75)


@pytest.mark.parametrize("name", ["Lion", "Sgd", "Adafactor"])
def test_evaluating_only_the_parameters_leaves_no_graph_behind(name, either_mode):
    inner = getattr(optim, name)(
        **({} if name == "Adafactor" else {"lr": 0.1}), skip_nonfinite=True
    )
    optimizer, model = optim.training.Ema(optim.training.Accumulate(inner, 2)), dict(ONE)
    for _ in range(6):
        optimizer.update(model, ONE)
        mx.eval(model)
    assert not launches(optimizer.state)


def test_a_step_frees_its_inputs_without_the_garbage_collector():
    optimizer, model = optim.training.Ema(optim.AdamW(0.1, skip_nonfinite=True)), nn.Linear(2, 2)
    optimizer.update(model, model.parameters())
    gc.collect()
    gc.disable()
    try:
        optimizer.update(model, model.parameters())
        assert gc.collect() == 0
    finally:
        gc.enable()


def test_arithmetic_in_place_reaches_the_state_only_through_assignment():
    optimizer = optim.MultiOptimizer([optim.Sgd(0.5), optim.Sgd(0.125)], ["a"])
    first = optimizer.optimizers[0]
    optimizer.learning_rate *= 0.5
    with pytest.raises(optim.BuildError):
        first.learning_rate -= 1
    step = first.step
    step += 10
    assert [part.learning_rate.item() for part in optimizer.optimizers] == [0.25, 0.0625]
    assert first.step.item() == 0


def test_unknown_ratios_are_not_guessed():
    parts = [optim.Sgd(schedules.linear_schedule(0, peak, 9)) for peak in (0.02, 0.001)]
    with pytest.raises(optim.BuildError, match="ratio to the others is unknown"):
        optim.MultiOptimizer(parts, ["a"]).learning_rate = 0.01


def test_a_part_without_slots_resumes_with_its_step(start, tmp_path):
    def build():
        return optim.MultiOptimizer([optim.Sgd(0.1), optim.Adam(0.1, bias_correction=True)], ["a"])

    saved, resumed = build(), build()
    step = start(saved, "ab")
    for _ in range(20):
        step("a")
    saved.save(tmp_path / "state")
    resumed.load(tmp_path / "state")
    assert start(resumed, "ab")() == [0.1, 0.1]


def test_updating_a_wrappers_state_dict_restores_it(start):
    optimizer = optim.training.Ema(optim.Sgd(0.1, momentum=0.5))
    step = warmed_up(start, optimizer)
    saved = tree_map(mx.array, optimizer.state)
    step()
    optimizer.state.update(saved)
    assert (step(), optimizer.step.item()) == (0.1875, 4)


def test_an_assignment_that_an_uncaptured_step_would_ignore_is_refused(compiled):
    optimizer = optim.Sgd(0.5)
    step = mx.compile(lambda p: optimizer.apply_gradients(p, p))
    step({"w": mx.ones(3)})
    with pytest.raises(optim.BuildError, match="was compiled without"):
        optimizer.lr = 0.0
    assert optimizer.lr == 0.5 == optimizer.learning_rate.item()
    with pytest.raises(optim.BuildError, match="was compiled without"):
        optimizer.learning_rate = 0.0


def test_a_momentum_is_not_taken_for_a_second_moment():
    source = optim.Sgd(0.1, momentum=0.5)
    source.update(dict(ONE), {"w": -ONE["w"]})
    with pytest.raises(optim.CheckpointError, match="is negative"):
        optim.RmsProp(0.1).state = tree_unflatten(tree_flatten(source.state))
