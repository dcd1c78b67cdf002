"""Freezing by element, optimizer ids, and `MultiOptimizer`."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.utils import tree_flatten, tree_map

import mlx_optim as optim
from mlx_optim import parameters
from support import as_numpy, assert_close, assert_identical, build, every_rule, stepper, train

MASK = np.array([[True, False, False], [False, True, True]])


def network(dtype=mx.float32):
    mx.random.seed(0)
    model = nn.Sequential(nn.Linear(3, 2), nn.ReLU(), nn.Linear(2, 2))
    model.set_dtype(dtype)
    return model


def ones_like(model):
    return tree_map(mx.ones_like, model.trainable_parameters())


def names(tree):
    return [name for name, _ in tree_flatten(tree)]


def check_that_the_mask_holds(optimizer, model, compile_it=False):
    step, gradients = stepper(optimizer, model, compile_it), ones_like(model)
    for _ in range(3):  # momentum that the mask must hold against
        step(gradients)
    parameters.freeze_weights(model, "layers.0.*", {"layers.0.weight": MASK.ravel()})
    before = as_numpy(model.parameters())
    for _ in range(9):
        step(gradients)
    unmoved = {name: p == before[name] for name, p in as_numpy(model.parameters()).items()}
    assert unmoved["layers.0.weight"].tolist() == MASK.tolist()
    assert unmoved["layers.0.bias"].all()
    assert not unmoved["layers.2.weight"].any()


@every_rule
def test_frozen_elements_stay_bit_identical(name):
    check_that_the_mask_holds(build(name), network())


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16], ids=str)
def test_a_mask_reaches_a_compiled_adamw_step(dtype, compiled):
    check_that_the_mask_holds(optim.AdamW(0.1, weight_decay=0.5), network(dtype), compile_it=True)


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_a_mask_holds_under_lookahead(precision):
    inner = optim.AdamW(0.1, precision=precision)
    check_that_the_mask_holds(optim.training.Lookahead(inner, 4), network(mx.bfloat16))


def test_recovery_undoes_other_changes():
    model = network()
    parameters.freeze_weights(model, "layers.0.weight", {"layers.0.weight": MASK})
    expected = np.where(MASK, model.layers[0].weight, 0)
    model.layers[0].weight *= 0
    parameters.recover_frozen_weights(model)
    assert_identical([model.layers[0].weight], [expected])


def test_tags_are_neither_parameters_nor_saved(tmp_path):
    model, file = network(), str(tmp_path / "weights.safetensors")
    expected = names(model.parameters())
    parameters.freeze_weights(model, "*")
    parameters.set_optimizer_id(model, "*", 1)
    model.save_weights(file)
    assert names(model.parameters()) == expected
    assert sorted(mx.load(file)) == sorted(expected)


@pytest.mark.parametrize(
    ("selector", "masks", "message"),
    [
        ("*", {"layers.2.bias": [True] * 3}, r"has shape \(3,\), not \(2,\)"),
        ("*", {"layers.0.weight": MASK.T}, r"shape \(3, 2\), not \(2, 3\)"),
        ("*", {"layers.2.bias": [0.5, 1]}, "only true and false"),
        ("*", {"layers.2.bais": [True] * 2}, "Did you mean 'layers.2.bias'"),
        (["*.bias", "head.*"], None, "matches no parameter. The paths are: layers.0.weight"),
    ],
)
def test_a_bad_call_freezes_nothing(selector, masks, message):
    model = network()
    with pytest.raises(optim.BuildError, match=message):
        parameters.freeze_weights(model, selector, masks)
    assert names(model.state) == names(model.parameters())


def test_disabling_is_mlxs_own_freezing():
    model = network()
    parameters.disable_optimization(model, lambda path, array: array.ndim == 1)
    assert names(model.trainable_parameters()) == ["layers.0.weight", "layers.2.weight"]
    parameters.enable_optimization(model, "layers.2.*")
    assert names(model.trainable_parameters()) == [
        "layers.0.weight",
        "layers.2.weight",
        "layers.2.bias",
    ]


@pytest.mark.parametrize("frozen", ["inner", "inner.layers", "inner.layers.0"])
def test_enabling_reaches_into_what_was_frozen_by_its_name(frozen):
    model = nn.Module()
    model.inner = nn.Sequential(nn.Linear(2, 2))
    holder = model if frozen == "inner" else model.inner
    holder.freeze(keys=frozen.removeprefix("inner."), recurse=False)
    assert names(model.trainable_parameters()) == []
    parameters.enable_optimization(model, "*.bias")
    assert names(model.trainable_parameters()) == ["inner.layers.0.bias"]


def falls(optimizer, model):
    before = as_numpy(model.parameters())
    optimizer.update(model, ones_like(model))
    return [(before[name] - p).mean() for name, p in as_numpy(model.parameters()).items()]


def test_ids_split_and_route():
    model = network()
    optimizer = optim.MultiOptimizer([optim.Sgd(1.0), optim.Sgd(2.0), optim.Sgd(3.0)])
    with pytest.raises(optim.GradientError, match="needs filters"):
        falls(optimizer, model)
    parameters.set_optimizer_id(model, "layers.2.*", 2)
    assert list(map(names, parameters.split_optimizer_parameters(model))) == [
        ["layers.0.weight", "layers.0.bias"],
        [],
        ["layers.2.weight", "layers.2.bias"],
    ]
    assert falls(optimizer, model) == pytest.approx([1, 1, 3, 3])


def test_the_first_matching_filter_wins():
    parts = [optim.Sgd(1.0), optim.Sgd(2.0), optim.Sgd(3.0)]
    optimizer = optim.MultiOptimizer(parts, ["layers.0.*", lambda path, array: array.ndim == 1])
    assert falls(optimizer, network()) == pytest.approx([1, 1, 3, 2])


def test_one_guarded_part_guards_them_all_and_clipping_is_global():
    parts = [optim.Sgd(1.0, skip_nonfinite=True), optim.Sgd(1.0)]
    optimizer = optim.MultiOptimizer(
        parts, ["a"], transforms=[optim.transforms.clip_by_global_norm(1)]
    )
    steps = [{"a": mx.array(3.0), "b": mx.array(b)} for b in (mx.nan, 4.0)]
    model = train(optimizer, {"a": mx.array(0.0), "b": mx.array(0.0)}, steps)
    assert_close(
        [model, optimizer.metrics], [{"a": -0.6, "b": -0.8}, {"grad_norm": 5, "skipped_steps": 1}]
    )
    assert [part.step.item() for part in parts] == [1, 1]


def test_muon_with_adamw_gives_muon_only_the_hidden_matrices():
    model = nn.Module()
    model.tokens, model.block, model.lm_head = nn.Embedding(4, 2), nn.Linear(2, 2), nn.Linear(2, 4)
    optimizer = optim.muon_with_adamw(model)
    optimizer.update(model, ones_like(model))
    assert names(optimizer.optimizers[0].state) == ["step", "learning_rate", "block.weight.v"]
    assert set(optimizer.optimizers[1].state) >= {"tokens", "block", "lm_head"}
