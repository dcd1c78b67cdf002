"""What `muon_with_adamw` gives to whom: tensors, options, and the state of an earlier release."""

import json
import pickle

import mlx.core as mx
import mlx.nn as nn
import muon_ranks
import numpy as np
import pytest
from mlx.utils import tree_flatten, tree_map

import mlx_optim as optim
from benchmarks.ranks import launch
from support import as_numpy, assert_close, assert_identical, train
from tools.record_routing import FILE, SwitchLinear, advance, new_run


def module(**children):
    model = nn.Module()
    for name, child in children.items():
        setattr(model, name, child)
    return model


def given_to_muon(model, optimizer=None, **options):
    """By the state after a step, which the printed routing must agree with."""
    optimizer = optimizer or optim.muon_with_adamw(model, **options)
    announced = {n for n, route in optimizer.routing(model).items() if route.optimizer != "AdamW"}
    weights = model.trainable_parameters() if isinstance(model, nn.Module) else model
    optimizer.update(model, tree_map(mx.cos, weights))
    slots = dict(tree_flatten(optimizer.optimizers[0].state))
    assert {name.removesuffix(".v") for name in slots if name.endswith(".v")} == announced
    return announced


class LayerNormPerHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = mx.ones((2, 3))


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: nn.Linear(3, 4), ["weight"]),
        (lambda: nn.Linear(3, 1), []),
        (lambda: nn.Bilinear(2, 3, 4), ["weight"]),
        (lambda: nn.Conv1d(4, 4, 3), ["weight"]),
        (lambda: nn.Conv2d(1, 4, 3), ["weight"]),
        (lambda: nn.Conv2d(4, 4, 3, groups=2), ["weight"]),
        (lambda: nn.Conv3d(1, 4, 2), ["weight"]),
        (lambda: nn.ConvTranspose1d(1, 4, 2), ["weight"]),
        (lambda: nn.Conv1d(4, 4, 3, groups=4), []),
        (lambda: nn.Conv2d(4, 8, 3, groups=4), []),
        (lambda: nn.LSTM(3, 4), ["Wx", "Wh"]),
        (lambda: nn.RNN(3, 4), ["Wxh", "Whh"]),
        (lambda: nn.Embedding(5, 3), []),
        (SwitchLinear, ["weight"]),
        (LayerNormPerHead, []),
        (lambda: module(w1=mx.ones((3, 4)), in_proj=mx.ones((3, 4))), ["w1", "in_proj"]),
        (lambda: module(A_log=mx.ones((3, 4)), cls=mx.ones((1, 1, 4)), wpe=mx.ones((3, 4))), []),
    ],
)
def test_a_layer_is_routed_by_what_it_is(make, expected):
    assert given_to_muon(module(block=make())) == {f"block.{name}" for name in expected}


def test_a_plain_dict_is_routed_by_names_and_shapes():
    shapes = {"a": (3, 4), "conv": (4, 3, 2), "experts": (2, 3, 4), "dw": (4, 3, 1), "b": (4,)}
    shapes |= {"A_log": (3, 4), "rel_bias": (3, 4), "embed": (5, 4), "pos": (3, 4)}
    model = {name: mx.ones(shape) for name, shape in shapes.items()}
    assert given_to_muon(model) == {"a", "conv", "experts"}


@pytest.mark.parametrize("name", ["output", "lm_head", "head", "classifier", "to_vocabulary"])
@pytest.mark.parametrize("options", [{}, {"exclude": "*.tokens.*"}])
def test_an_output_layer_is_found_at_any_depth(name, options):
    block = module(up=nn.Linear(3, 7), output=nn.Linear(7, 3))
    last = nn.Linear(3, 9 if name == "to_vocabulary" else 5)
    inner = module(tokens=nn.Embedding(9, 3), layers=[block], **{name: last})
    hidden = {f"model.text.layers.0.{layer}.weight" for layer in ("up", "output")}
    assert given_to_muon(module(model=module(text=inner)), **options) == hidden


def test_a_layer_as_wide_as_the_vocabulary_may_be_hidden():
    model = module(tokens=nn.Embedding(6, 3), up=nn.Linear(3, 6), down=nn.Linear(6, 3))
    assert given_to_muon(model) == {"up.weight", "down.weight"}
    model = nn.Sequential(nn.Embedding(6, 3), nn.Linear(3, 4), nn.Linear(4, 6))
    assert given_to_muon(model) == {"layers.1.weight"}


def test_the_routing_can_be_overridden():
    model = module(a=nn.Linear(3, 4), b=nn.Linear(3, 4), head=nn.Linear(4, 2), U=mx.ones((2, 2)))
    assert given_to_muon(model, exclude="a.*") == {"b.weight"}
    assert given_to_muon(model, exclude=()) == {"a.weight", "b.weight", "head.weight"}
    assert given_to_muon(model, include=["U", "head.*"]) > {"U", "head.weight"}
    assert given_to_muon(model, include="*", exclude="?.*") == {"U", "head.weight"}
    for option in ("include", "exclude"):
        with pytest.warns(UserWarning, match=f"{option}: The selector 'c.*' matches no parameter"):
            optim.muon_with_adamw(model, **{option: "c.*"})


def test_the_routing_prints_as_a_table():
    model = module(experts=SwitchLinear(), head=nn.Linear(4, 2, bias=False), old=nn.Linear(2, 2))
    model.old.freeze()
    assert str(optim.muon_with_adamw(model, muon="NorMuon").routing(model)).splitlines() == [
        "experts.weight  (2, 4, 3)  NorMuon  a stack of linear maps, each alone",
        "experts.bias    (2, 4)     AdamW    a bias or a gain",
        "head.weight     (2, 4)     AdamW    an output layer",
    ]


def test_a_layer_that_joins_later_is_routed_too():
    model = module(a=nn.Linear(3, 4))
    optimizer = optim.muon_with_adamw(model)
    model.b, model.lm_head = nn.Linear(4, 4), nn.Linear(4, 2)
    assert given_to_muon(model, optimizer) == {"a.weight", "b.weight"}


@pytest.mark.parametrize("duplicate", [lambda x: x, lambda x: pickle.loads(pickle.dumps(x))])
def test_each_expert_moves_as_it_would_alone(duplicate):
    model = module(experts=SwitchLinear())
    gradients = tree_map(mx.cos, model.parameters())
    alone = list(model.experts.weight)
    train(optim.Muon(0.02), alone, [list(gradients["experts"]["weight"])] * 2)
    train(duplicate(optim.muon_with_adamw(model)), model, [gradients] * 2)
    assert_close([model.experts.weight], [mx.stack(alone)])


def test_each_option_goes_to_the_optimizers_that_have_it():
    options = {"momentum": 0.9, "betas": (0.8, 0.95), "epsilon": 1e-6, "beta2": 0.8}
    shared = {"cautious_decay": True, "precision": "int8"}
    groups = {"*": {"momentum": 0.5, "bias_correction": False, "lr_scale": 2.0}}
    muon, adamw = optim.muon_with_adamw(
        nn.Linear(2, 2), muon=optim.NorMuon, groups=groups, **options, **shared
    ).optimizers
    groups = {"*": {"momentum": 0.5, "lr_scale": 2.0}}
    assert repr(muon) == repr(optim.NorMuon(0.02, 0.9, beta2=0.8, groups=groups, **shared))
    groups = {"*": {"bias_correction": False, "lr_scale": 2.0}}
    assert repr(adamw) == repr(
        optim.AdamW(3e-4, (0.8, 0.95), 1e-6, 0.01, True, groups=groups, **shared)
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"momentun": 0.9}, "muon_with_adamw has no option 'momentun'. Did you mean 'momentum'"),
        ({"groups": {"*": {"beta": 0.9}}}, "no option 'beta'. Did you mean 'betas'"),
        ({"groups": ["*"]}, "groups must map selectors to dicts"),
        ({"muon": optim.AdamW}, "muon must be a subclass of Muon"),
        ({"muon": "adamuon"}, "muon must be one of muon, normuon"),
        ({"include": 3}, "A selector is"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(optim.BuildError, match=message):
        optim.muon_with_adamw(nn.Linear(2, 2), **options)


RELEASED = {k: np.array(x) for k, x in json.loads(FILE.with_suffix(".json").read_text()).items()}


def test_a_released_run_goes_on_as_it_would_have(tmp_path):
    first, second = new_run(), new_run()
    optim.checkpoint.load(FILE, **first)
    optim.checkpoint.save(tmp_path / "again", **first)
    optim.checkpoint.load(tmp_path / "again", **second)
    for run in (first, second):
        advance(**run)
        assert_close(as_numpy(run["model"].parameters()), RELEASED, rtol=1e-5, atol=2e-6)
    routing = second["optimizer"].routing(second["model"])
    assert routing["A_log"] == ("Muon", (3, 2), "as in the loaded state")
    assert routing["experts.weight"].reason == "a stack of linear maps, as one matrix"


def test_a_released_run_reaches_a_step_that_is_already_compiled(compiled):
    run = new_run()
    model, optimizer = run.values()
    captured = [model.state, optimizer.state]
    step = mx.compile(
        lambda: optimizer.update(model, tree_map(mx.cos, model.parameters())), captured, captured
    )
    step()
    optim.checkpoint.load(FILE, **run)
    for _ in range(3):
        step()
    assert_close(as_numpy(model.parameters()), RELEASED, rtol=1e-5, atol=2e-6)


def test_a_group_corrects_the_experts_of_a_released_run(tmp_path):
    def corrected():
        model = new_run()["model"]
        groups = {"*.bias": {"weight_decay": 0.0}, "experts.*": {"batch_axes": 1}}
        return {"model": model, "optimizer": optim.muon_with_adamw(model, groups=groups)}

    first, second = corrected(), corrected()
    with pytest.warns(UserWarning, match="groups"):
        optim.checkpoint.load(FILE, **first)
    optim.checkpoint.save(tmp_path / "again", **first)
    optim.checkpoint.load(tmp_path / "again", **second)
    assert "each alone" in second["optimizer"].routing(second["model"])["experts.weight"].reason


def test_a_new_run_resumes_exactly_even_after_a_released_one(tmp_path):
    unbroken, resumed = new_run(), new_run()
    advance(**unbroken)
    optim.checkpoint.save(tmp_path / "run", **unbroken)
    for file in (FILE, tmp_path / "run"):
        optim.checkpoint.load(file, **resumed)
        advance(**resumed)
    advance(**unbroken)
    assert_identical(resumed["model"].parameters(), unbroken["model"].parameters())


def test_two_ranks_route_as_one_process_does(tmp_path):
    launch(2, tmp_path, muon_ranks.__file__, tmp_path)
    expected = muon_ranks.final_weights(lambda optimizer: optimizer)
    for rank in range(2):
        assert_close(pickle.loads((tmp_path / f"rank{rank}").read_bytes()), expected)


def test_assigning_a_parts_option_says_where_it_is():
    optimizer = optim.muon_with_adamw(nn.Linear(4, 4), 0.02)
    with pytest.raises(optim.BuildError, match=r"Assign `\.optimizers\[0\]\.momentum`\.$"):
        optimizer.momentum = 0.9
    with pytest.raises(optim.BuildError, match=r"`\.optimizer\.optimizers\[1\]\.betas`"):
        optim.training.Ema(optimizer).betas = (0.9, 0.9)
