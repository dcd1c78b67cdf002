"""State files of MLX's recipe and of mlx-rs, in both directions."""

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as theirs
import pytest
from mlx.utils import tree_flatten, tree_map, tree_unflatten

import mlx_optim as optim
from mlx_optim import CheckpointError, checkpoint, training
from support import assert_close, assert_identical, gradient_stream, tensors, train

ADAM = {".0": "m", ".1": "v"}
FACTORS = {
    f".{name}": name for name in ("exp_avg_sq_row", "exp_avg_sq_col", "exp_avg_sq", "exp_avg")
}
PAIRS = [  # our class, MLX's, their options, and the keys of mlx-rs for MLX's slots
    ("Sgd", "SGD", {}, {}),
    ("Sgd", "SGD", {"momentum": 0.9}, {"": "v"}),
    ("RmsProp", "RMSprop", {}, {"": "v"}),
    ("AdaGrad", "Adagrad", {}, {"": "v"}),
    ("AdaDelta", "AdaDelta", {"rho": 0.9}, {".0": "v", ".1": "u"}),
    ("Adam", "Adam", {}, ADAM),
    ("AdamW", "AdamW", {}, ADAM),
    ("Adamax", "Adamax", {}, ADAM),
    ("Lion", "Lion", {"betas": [0.9, 0.99]}, {"": "m"}),
    ("Adafactor", "Adafactor", {"relative_step": False, "beta_1": 0.9}, FACTORS),
]


@pytest.fixture
def path(tmp_path):
    return str(tmp_path / "state.safetensors")


def network():
    mx.random.seed(2)
    return nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 2))


def trained(optimizer, model=None, steps=range(3)):
    model = model or network()
    stream = [tree_map(lambda p, t=t: mx.sin(9 * p + t), network().parameters()) for t in steps]
    return train(optimizer, model, stream)


def both(name, their_name, options):
    return getattr(optim, name)(0.01, **options), getattr(theirs, their_name)(0.01, **options)


def assert_continue_alike(ours, mlxs, model):
    twin = network().update(model.parameters())
    ends = [trained(o, m, range(3, 6)).parameters() for o, m in ((ours, model), (mlxs, twin))]
    assert_close(*ends)


def multis():
    filters = [lambda _, array: array.ndim > 1]
    return [
        module.MultiOptimizer([module.Lion(0.01, betas=[0.9, 0.99]), module.Adam(0.1)], filters)
        for module in (optim, theirs)
    ]


MAKERS = {f"{pair[0]}{i}": lambda pair=pair: both(*pair[:3]) for i, pair in enumerate(PAIRS)}
MAKERS["corrected"] = lambda: both("AdamW", "AdamW", {"bias_correction": True})
MAKERS["multi"] = multis


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_we_continue_from_mlxs_recipe(make, path):
    ours, mlxs = make()
    model = trained(mlxs)
    mx.save_safetensors(path, dict(tree_flatten(mlxs.state)))
    ours.load(path)
    assert ours.step == 3
    assert_continue_alike(ours, mlxs, model)


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_mlx_continues_from_our_file(make, path):
    ours, mlxs = make()
    model = trained(ours)
    ours.save(path, "mlx")
    mlxs.state = tree_unflatten(mx.load(path))
    assert_continue_alike(ours, mlxs, model)


@pytest.mark.filterwarnings("ignore:.*keeps only the last part")
@pytest.mark.parametrize(("name", "their_name", "options", "keys"), PAIRS)
def test_the_layout_of_mlx_rs_is_read_and_written(name, their_name, options, keys, path):
    ours, mlxs = both(name, their_name, options)
    model = trained(mlxs)
    state, rust = dict(tree_flatten(mlxs.state)), {}
    for key, _ in tree_flatten(model.parameters()):
        rust |= {key + end: state[f"{key}.{s}"] for end, s in keys.items() if f"{key}.{s}" in state}
        rust |= {} if keys else {key: mx.array(0.0)}
        rust |= {f"{key}.step": mx.array(3, mx.int32)} if name == "Adafactor" else {}
    mx.save_safetensors(path, rust)
    ours.load(path)
    assert_continue_alike(ours, mlxs, model)

    trained(writer := both(name, their_name, options)[0])
    writer.save(path, "mlx-rs")
    written, metadata = mx.load(path, return_metadata=True)
    assert_close(written, rust)
    assert metadata == {"mlx_optim.step": "3"}
    assert all(written[key].dtype == rust[key].dtype for key in rust)


@pytest.mark.filterwarnings("ignore:.*(A file of weights would look|keeps only the last part)")
@pytest.mark.parametrize(("name", "their_name", "options", "_"), PAIRS)
@pytest.mark.parametrize(
    "shapes",
    [{}, {"step": ()}, {"step": (2,), "learning_rate": (), "w": (2, 2)}, {"states.0.step": (2,)}],
    ids=["fresh", "step", "reserved", "multi"],
)
def test_our_own_file_for_mlx_rs_loads_back(
    name, their_name, options, _, shapes, path, either_path
):
    saved, loaded = (both(name, their_name, options)[0] for _ in range(2))
    first, second = gradient_stream(2, shapes)
    loaded.apply_gradients(second, tensors(0, shapes))
    if shapes:
        saved.apply_gradients(first, tensors(0, shapes))
    saved.save(path, "mlx-rs")
    loaded.load(path)
    later = [second, tensors(0, shapes)] if shapes else [{"w": mx.ones(2)}] * 2
    assert_identical(loaded.apply_gradients(*later), saved.apply_gradients(*later))


def test_mlxs_file_is_known_even_if_its_step_was_cast(path):
    ours, mlxs = both("RmsProp", "RMSprop", {})
    model = trained(mlxs)
    mx.save_safetensors(path, {k: x.astype(mx.float32) for k, x in tree_flatten(mlxs.state)})
    ours.load(path)
    assert ours.step == 3
    assert_continue_alike(ours, mlxs, model)


def test_keys_that_mlx_rss_adafactor_would_cut_are_warned_of(path):
    trained(optimizer := optim.Adafactor())
    with pytest.warns(UserWarning, match=r"last part of a key such as 'layers\.0\.") as warnings:
        optimizer.save(path, "mlx-rs")
    assert warnings[0].filename == __file__


def test_adafactors_own_counts_go_through_mlx_rs(path):
    saved, loaded, model = optim.Adafactor(), optim.Adafactor(), {"a": mx.ones(2), "b": mx.ones(2)}
    train(saved, model, [{"a": mx.ones(2)}, dict(model)])
    saved.save(path, "mlx-rs")
    loaded.load(path)
    assert (loaded.step, loaded.state["b"]["count"]) == (2, 1)


def test_a_flattened_state_of_a_wrapper_loads(path):
    saved, loaded = (training.Ema(optim.Adam(0.1)) for _ in range(2))
    trained(saved)
    mx.save_safetensors(path, dict(tree_flatten(saved.state)))
    loaded.load(path)
    assert_identical(loaded.state, saved.state)


@pytest.mark.parametrize(("format", "key"), [("mlx", "w.m"), ("mlx-rs", "w.0")])
def test_quantized_slots_are_written_as_float32(format, key, path):
    optimizer, gradient = optim.Adam(0.1, precision="int8"), mx.random.uniform(0.5, 1, (64, 32))
    optimizer.update({"w": mx.ones((64, 32))}, {"w": gradient})
    optimizer.save(path, format, background=True).result()
    written = mx.load(path)
    assert written[key].dtype == mx.float32 and not any("scale" in name for name in written)
    assert_close({"m": written[key]}, {"m": 0.1 * gradient}, rtol=0.03)


ONE = mx.ones(2)


@pytest.mark.parametrize(
    ("format", "optimizer", "model", "message"),
    [
        ("mlx", training.Ema(optim.Adam(0.1)), {"w": ONE}, "the state of Ema"),
        ("mlx", optim.Adam(0.1), {"step": ONE}, "a parameter called 'step'"),
        ("mlx-rs", optim.Adam(0.1), {"a.b": ONE, "a": {"b": ONE}}, "two paths .* 'a.b.0'"),
        ("mlx-rs", optim.RAdam(), {"w": ONE}, "RAdam, which mlx-rs lacks"),
        ("mlx-rs", optim.Adam(0.1, amsgrad=True), {"w": ONE}, "the slot 'v_max'"),
    ],
)
def test_what_a_format_cannot_hold_is_refused(format, optimizer, model, message, path):
    optimizer.update(model, model)
    with pytest.raises(CheckpointError, match=f"cannot hold {message}"):
        optimizer.save(path, format)


@pytest.mark.parametrize(
    ("format", "options", "steps", "message"),
    [
        ("mlx", {"precision": "float32"}, [{"w": ONE.astype(mx.bfloat16)}], "residuals"),
        ("mlx", {}, [{"a": ONE}, {"a": ONE, "b": ONE}], "counts"),
        ("mlx-rs", {"bias_correction": True}, [{"a": ONE}, {"a": ONE, "b": ONE}], "counts"),
        ("mlx", {}, [{"a": {"0": ONE}}], "nesting"),
        ("mlx", {"transforms": [optim.transforms.gradient_noise(1)]}, [{"w": ONE}], "random key"),
    ],
)
def test_what_a_format_drops_is_warned_of(format, options, steps, message, path):
    train(optimizer := optim.Adam(0.1, **options), dict(steps[-1]), steps)
    with pytest.warns(UserWarning, match=f"drops the {message}") as warnings:
        optimizer.save(path, format)
    assert warnings[0].filename == __file__


DECAY = optim.schedules.cosine_decay(0.1, 10)


@pytest.mark.parametrize(
    "options",
    [
        {"lr": DECAY},
        {"lr": 0.1, "bias_correction": True},
        {"lr": 0.1, "betas": (DECAY, 0.99)},
        {"lr": 0.1, "groups": {"*": {"lr": DECAY}}},
    ],
)
def test_what_reads_the_step_goes_on_through_mlx_rs_or_asks_for_it(options, path):
    saved, loaded, told = (optim.Adam(**options) for _ in range(3))
    saved.apply_gradients({"w": ONE}, {"w": ONE})
    saved.state.save_safetensors(path)
    with pytest.raises(CheckpointError, match="at step 1, but step=2"):
        loaded.load(path, step=2)
    loaded.load(path)

    mx.save_safetensors(as_rust_writes := f"{path}.rust.safetensors", mx.load(path))
    with pytest.raises(CheckpointError, match="Pass step="):
        told.load(as_rust_writes)
    told.state.load_safetensors(as_rust_writes, step=1)
    expected, *resumed = (x.apply_gradients({"w": -ONE}, {"w": ONE}) for x in (saved, loaded, told))
    assert_identical(resumed, [expected] * 2)


@pytest.mark.parametrize("name", ["Sgd", "RmsProp", "AdaDelta", "AdamW", "Adafactor", "Muon"])
def test_a_weights_file_is_called_one(name, path):
    network().save_weights(path)
    with pytest.raises(CheckpointError, match="model weights"):
        (optim.Adafactor() if name == "Adafactor" else getattr(optim, name)(0.1)).load(path)
    with pytest.raises(CheckpointError, match="load_weights"):
        checkpoint.load(path, network())


def test_weights_that_could_be_a_momentum_are_refused(path):
    (model := network()).save_weights(path)
    for optimizer in (optim.Lion(0.1), optim.Sgd(0.1, momentum=0.9)):
        optimizer.load(path)
        with pytest.raises(CheckpointError, match="is its weights"):
            optimizer.apply_gradients(model.parameters(), model)
    earlier = mx.random.normal((20, 20))
    mx.save_safetensors(path, {"w": earlier})
    (optimizer := optim.Sgd(0.1, momentum=0.9)).load(path)
    with pytest.raises(CheckpointError, match="is its weights"):
        optimizer.update({"w": earlier + 0.1}, {"w": earlier})
    mx.save_safetensors(path, {"w": ONE}, {"format": "mlx"})
    with pytest.raises(CheckpointError, match="model weights"):
        optim.Lion(0.1).load(path)


def test_another_optimizers_foreign_file_is_refused(path):
    trained(adam := optim.Adam(0.1))
    adam.save(path, "mlx")
    with pytest.raises(CheckpointError, match=r"slots \['m', 'v'\].*Lion"):
        optim.Lion(0.1).load(path)
    adam.save(path, "mlx-rs")
    with pytest.raises(CheckpointError, match="not the state of AdaDelta"):
        optim.AdaDelta(0.1).load(path)
    multis()[0].save(path, "mlx")
    with pytest.raises(CheckpointError, match="MultiOptimizer, not of Adam"):
        adam.load(path)
