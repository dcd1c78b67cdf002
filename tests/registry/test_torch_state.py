"""State from and to PyTorch: against records of it, and against PyTorch itself if it is there."""

import copy
import json
import sys
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.utils import tree_flatten

import mlx_optim as optim
from mlx_optim import checkpoint, compat, schedules
from mlx_optim.registry.torch_state.transfer import state_dict_of
from mlx_optim.training import Accumulate, Ema
from support import as_numpy, assert_close, assert_identical, tensors

pytestmark = pytest.mark.usefixtures("uncompiled")

RECORDS = json.loads((Path(__file__).parents[1] / "data" / "torch_state.json").read_text())
TORCH_NAMES = [name for name in RECORDS if name != "torch"]
LEG = 4
TO_MLX = {"conv.weight": (0, 2, 1), "transposed.weight": (1, 2, 0)}
NAMES = [["linear.bias", "conv.weight", "transposed.weight"], ["linear.weight"]]


def recorded(name, at=0):
    record = copy.deepcopy(RECORDS[name][at])
    state = {int(key): entry for key, entry in record["state"].items()}
    return {"state": state, "param_groups": record["param_groups"]}, record["weights"]


def in_mlx_order(weights):
    arrays = {key: np.asarray(x).astype(np.float32) for key, x in weights.items()}
    return {k: mx.array(x.transpose(TO_MLX[k]) if k in TO_MLX else x) for k, x in arrays.items()}


def model_with(weights):
    model = nn.Module()
    model.linear = nn.Linear(2, 2, bias="linear.bias" in weights)
    if "conv.weight" in weights:
        model.conv = nn.Conv1d(2, 2, 2, bias=False)
        model.transposed = nn.ConvTranspose1d(2, 2, 2, bias=False)
    return model.load_weights(list(in_mlx_order(weights).items()))


def loss(model):
    x = mx.sin(mx.arange(12.0) ** 2).reshape(2, 3, 2)
    y = model.linear(x)
    if "conv" in model:
        y = model.transposed(mx.tanh(model.conv(y)))
    return mx.mean(mx.square(y - mx.cos(x)))


def train(model, optimizer, steps=LEG):
    for _ in range(steps):
        optimizer.minimize(model, lambda: nn.value_and_grad(model, loss)(model))


def fresh(name, by_name=False):
    """With none of the recorded options but `maximize`, which a state dict cannot set."""
    if name == "Adam" or by_name:
        return optim.get_optimizer(name, None, {"maximize": True} if name == "Adam" else {})
    return optim.get_optimizer_class(name)(*[0.7] * (name != "Adafactor"))


def tolerance(name):
    """PyTorch's Muon orthogonalises in bfloat16."""
    return {"rtol": 0, "atol": 2e-3 if name == "Muon" else 1e-5}


def comparable(name, entry):
    if name == "Rprop":
        return entry | {"prev": np.sign(entry["prev"])}
    if name == "LBFGS":
        kept = {key: entry[key] for key in ("old_dirs", "old_stps", "H_diag", "prev_flat_grad")}
        return kept | {"step": np.array(entry["d"]) * entry["t"], "sy": 1 / np.array(entry["ro"])}
    return entry


def arrays(name, state):
    return {
        f"{number}.{key}": np.array(value)
        for number, entry in state.items()
        for key, value in comparable(name, entry).items()
    }


OWN_RULES = ["Adafactor", "Adamax", "ASGD", "Muon", "RAdam", "SGD"]
BUILT = [(name, False) for name in TORCH_NAMES] + [(name, True) for name in OWN_RULES]


@pytest.mark.parametrize(("name", "by_name"), BUILT)
def test_a_run_goes_on_as_in_pytorch_and_hands_back_its_state(name, by_name):
    (start, weights), (end, last_weights) = recorded(name), recorded(name, 1)
    model, optimizer = model_with(weights), fresh(name, by_name)
    checkpoint.from_torch(start, model, optimizer)
    train(model, optimizer)
    assert_close(model.parameters(), in_mlx_order(last_weights), **tolerance(name))

    ours = state_dict_of(model, optimizer, [group["param_names"] for group in end["param_groups"]])
    assert_close(arrays(name, ours["state"]), arrays(name, end["state"]), **tolerance(name))
    for own, theirs in zip(ours["param_groups"], end["param_groups"], strict=True):
        switches = {"foreach", "fused", "capturable", "differentiable"}
        own = json.loads(json.dumps(own))
        assert all(own[key] == theirs[key] for key in theirs.keys() - switches), (own, theirs)


@pytest.mark.parametrize(("name", "by_name"), BUILT)
def test_a_run_from_live_pytorch_and_back_matches_one_that_never_left(name, by_name):
    torch = pytest.importorskip("torch")
    from tools import record_torch_state as live

    stayed, staying = live.build(name)
    live.train(stayed, staying, 0, 3 * LEG)
    theirs, leaving = live.build(name)
    live.train(theirs, leaving, 0)

    model, optimizer = model_with(theirs.state_dict()), fresh(name, by_name)
    checkpoint.from_torch(leaving.state_dict(), model, optimizer)
    live.train(theirs, leaving, LEG, 1)  # this must not reach our copy
    train(model, optimizer)

    theirs, returned = live.build(name)
    for key, weight in tree_flatten(model.parameters()):
        axes = np.argsort(TO_MLX.get(key, range(weight.ndim)))
        theirs.state_dict()[key].copy_(torch.tensor(np.array(weight).transpose(axes)))
    names = [group["param_names"] for group in returned.param_groups]
    returned.load_state_dict(checkpoint.to_torch(model, optimizer, names))
    live.train(theirs, returned, 2 * LEG)
    assert_close(*(in_mlx_order(x.state_dict()) for x in (theirs, stayed)), **tolerance(name))


@pytest.mark.parametrize(
    ("layer", "torch_shape", "to_mlx"),
    [
        (lambda: nn.Conv2d(4, 6, (3, 5), groups=2), (6, 2, 3, 5), "oihw->ohwi"),
        (lambda: nn.Conv3d(2, 3, (4, 5, 6)), (3, 2, 4, 5, 6), "oidhw->odhwi"),
        (lambda: nn.ConvTranspose2d(2, 3, (4, 5)), (2, 3, 4, 5), "iohw->ohwi"),
        (lambda: nn.ConvTranspose3d(2, 3, (4, 5, 6)), (2, 3, 4, 5, 6), "iodhw->odhwi"),
        (lambda: nn.Bilinear(2, 3, 4), (4, 2, 3), "oab->oba"),
    ],
)
def test_axes_are_reordered(layer, torch_shape, to_mlx):
    model, optimizer = layer(), optim.Sgd(0.1)
    buffer = np.arange(np.prod(torch_shape), dtype=np.float32).reshape(torch_shape)
    group = recorded("SGD")[0]["param_groups"][0] | {"params": [0], "param_names": ["weight"]}
    state_dict = {"state": {0: {"momentum_buffer": buffer}}, "param_groups": [group]}
    checkpoint.from_torch(state_dict, model, optimizer)
    assert_identical(optimizer.state["weight"], {"v": np.einsum(to_mlx, buffer)})
    assert_identical(state_dict_of(model, optimizer)["state"][0], {"momentum_buffer": buffer})


def test_adafactor_factors_a_convolution_anew():
    model, optimizer = nn.Conv2d(2, 3, (4, 5), bias=False), optim.Adafactor()
    a, b, c, d = (np.arange(1.0, n + 1) for n in (3, 2, 4, 5))
    squares = np.einsum("o,i,h,w->oihw", a, b, c, d)  # which any factoring keeps whole
    entry = {"row_var": squares.mean(-1, keepdims=True), "col_var": squares.mean(-2, keepdims=True)}
    group = recorded("Adafactor")[0]["param_groups"][0] | {"params": [0], "lr": 0.01}
    state_dict = {"state": {0: entry | {"step": 2}}, "param_groups": [group]}
    with pytest.warns(UserWarning, match="factored anew"):
        checkpoint.from_torch(state_dict, model, optimizer, ["weight"])
        back = state_dict_of(model, optimizer)
    assert_close([optimizer.state["weight"]["exp_avg_sq_row"]], [squares.mean(1)])
    assert_close(back["state"][0], state_dict["state"][0])
    assert optimizer.relative_step and back["param_groups"][0]["lr"] == 0.01


@pytest.mark.parametrize(
    ("precision", "error"), [("bfloat16", 0.01), ("int8", 0.05), ("int4", 0.4)]
)
def test_low_precision_state_leaves_and_returns(precision, error):
    model, gradients = tensors(0, {"w": (32, 32)}), tensors(1, {"w": (32, 32)})
    optimizer = optim.AdamW(0.1, bias_correction=True, precision=precision)
    optimizer.update(model, gradients)
    state_dict, g = state_dict_of(model, optimizer), np.array(gradients["w"])
    for key, exact in {"exp_avg": 0.1 * g, "exp_avg_sq": 0.001 * g**2}.items():
        assert (found := state_dict["state"][0][key]).dtype == mx.float32
        assert np.linalg.norm(found - exact) < error * np.linalg.norm(exact)
    checkpoint.from_torch(state_dict, model, back := optim.AdamW(0.1, precision=precision))
    back.update(model, gradients)
    assert back.state["w"].keys() == optimizer.state["w"].keys() and back.step.item() == 2


def test_groups_and_a_schedule_that_already_fit_are_kept():
    state_dict, weights = recorded("AdamW")
    state_dict["param_groups"].reverse()
    state_dict["param_groups"][0]["weight_decay"] = 0
    groups = {"linear.w*": {"lr_scale": 1.5, "weight_decay": 0.0}}
    optimizer = optim.AdamW(schedule := schedules.constant(0.02), groups=groups)
    checkpoint.from_torch(state_dict, model_with(weights), Ema(Accumulate(optimizer, 2), 0.9))
    assert (optimizer.lr, optimizer.groups, optimizer.weight_decay) == (schedule, groups, 0.1)


def test_a_schedule_that_differs_keeps_the_ratios_and_warns():
    state_dict, weights = recorded("AdamW")
    model, optimizer = model_with(weights), compat.AdamW(lambda step: 0.1 * step)
    with pytest.warns(UserWarning, match=r"lr=0\.02, but .* gives 0\.4 at step 4"):
        checkpoint.from_torch(state_dict, model, optimizer)
    groups = state_dict_of(model, optimizer)["param_groups"]
    assert [(g["lr"], g["param_names"]) for g in groups] == [(0.6, NAMES[1]), (0.4, NAMES[0])]


@pytest.mark.parametrize("name", ["SGD", "Muon"])
def test_a_schedule_needs_the_step_that_pytorch_did_not_save(name):
    state_dict, weights = recorded(name)
    for group in state_dict["param_groups"]:
        group["lr"] = 0.00954915  # CosineAnnealingLR(T_max=100) from 0.1, after 80 steps
    model = model_with(weights)
    optimizer = optim.get_optimizer(name, None, {"lr": schedules.cosine_decay(0.1, 100)})
    with pytest.raises(optim.CheckpointError, match="Pass step="):
        checkpoint.from_torch(state_dict, model, optimizer)
    with pytest.raises(optim.BuildError, match="step must be"):
        checkpoint.from_torch(state_dict, model, optimizer, step=2**40)
    checkpoint.from_torch(state_dict, model, optimizer, step=80)
    train(model, optimizer, 1)
    assert optimizer.learning_rate.item() == pytest.approx(0.00954915, rel=1e-5)


def test_a_step_that_contradicts_the_state_dict_is_refused():
    state_dict, weights = recorded("AdamW")
    with pytest.raises(optim.CheckpointError, match="at step 4, but step=80"):
        checkpoint.from_torch(state_dict, model_with(weights), optim.AdamW(0.1), step=80)


def test_a_momentum_from_pytorch_is_past_its_undampened_step():
    group = recorded("SGD")[0]["param_groups"][0] | {"params": [0], "param_names": ["w"]}
    group |= {"lr": 1.0, "momentum": 0.5, "dampening": 0.75, "nesterov": False}
    state_dict = {"state": {0: {"momentum_buffer": [2.0]}}, "param_groups": [group]}
    model, optimizer = {"w": mx.zeros(1)}, optim.get_optimizer("sgd")
    checkpoint.from_torch(state_dict, model, optimizer)
    optimizer.update(model, {"w": mx.ones(1)})
    assert model["w"].item() == -(0.5 * 2 + 0.25)


def test_only_pytorchs_adafactor_takes_its_weight_decay():
    state_dict, weights = recorded("Adafactor")
    for group in state_dict["param_groups"]:
        group["weight_decay"] = 0.1
    with pytest.raises(optim.CheckpointError, match=r"torch\.optim\.Adafactor"):
        checkpoint.from_torch(state_dict, model_with(weights), optim.Adafactor())
    checkpoint.from_torch(state_dict, model_with(weights), named := fresh("Adafactor", True))
    assert state_dict_of(model_with(weights), named)["param_groups"][0]["weight_decay"] == 0.1


def test_a_named_adafactor_that_follows_a_file_of_the_papers_keeps_its_decay_apart(tmp_path):
    model, path = {"w": mx.ones((3, 2))}, tmp_path / "state.safetensors"
    named = optim.get_optimizer("torch.optim.Adafactor", None, {"weight_decay": 0.1})
    state_dict = state_dict_of(model, named)
    optim.Adafactor(lr=0.01, relative_step=False, weight_decay=0.1).save(path)
    named.load(path)
    with pytest.raises(optim.CheckpointError, match=r"with weight_decay=0\.1"):
        state_dict_of(model, named)
    with pytest.raises(optim.CheckpointError, match="root mean square"):
        checkpoint.from_torch(state_dict, model, named)


def test_factors_over_the_largest_axes_leave_as_those_over_the_last():
    gradient = np.einsum("a,b,c->abc", *(np.arange(1, n + 1, dtype=np.float32) for n in (4, 2, 3)))
    model, optimizer = {"w": mx.ones(gradient.shape)}, optim.Adafactor()
    optimizer.update(model, {"w": mx.array(gradient)})
    with pytest.warns(UserWarning, match="factored anew"):
        entry = state_dict_of(model, optimizer)["state"][0]
    means = [np.square(gradient).mean(axis, keepdims=True) for axis in (-1, -2)]
    assert_close([entry["row_var"], entry["col_var"]], means)


def test_names_may_be_listed_or_mapped():
    state_dict, weights = recorded("AdamW")
    model, expected = model_with(weights), optim.AdamW(0.1)
    checkpoint.from_torch(state_dict, model, expected)
    state_dict["param_groups"][1]["param_names"] = ["fc.weight"]
    for names in (NAMES, NAMES[0] + NAMES[1], {"fc.weight": "linear.weight"}):
        checkpoint.from_torch(state_dict, model, optimizer := optim.AdamW(0.1), names)
        assert_identical(optimizer.state, expected.state)
    assert state_dict_of(model, optimizer, names)["param_groups"][0]["param_names"] == ["fc.weight"]


SPOILT = {
    "no parameter 'fc'": lambda state, groups: groups[1].update(param_names=["fc"]),
    "'linear.bias' is named twice": lambda s, g: g[1].update(param_names=["linear.bias"]),
    "no `param_names`": lambda state, groups: groups[1].pop("param_names"),
    r"'linear.weight' has shape \(4,\)": lambda state, _: state[3].update(exp_avg=[0.0] * 4),
    "no 'exp_avg_sq'": lambda state, groups: state[3].pop("exp_avg_sq"),
    "not a tensor": lambda state, groups: state[3].update(exp_avg="zeros"),
    "not a count": lambda state, groups: state[3].update(step=-1),
    "no group has": lambda state, groups: state.update({9: {}}),
    "has the option 'momentum_decay'": lambda state, groups: groups[0].update(momentum_decay=0.1),
    "lacks the option 'amsgrad'": lambda state, groups: groups[0].pop("amsgrad"),
    "weight_decay=False": lambda state, groups: groups[1].update(decoupled_weight_decay=False),
    "maximize=True": lambda state, groups: groups[1].update(maximize=True),
    "not valid: lr": lambda state, groups: groups[1].update(lr=-1),
    "'state' and 'param_groups'": lambda state, groups: groups.append(None),
}


@pytest.mark.parametrize("message", SPOILT)
def test_what_does_not_fit_changes_nothing(message):
    state_dict, weights = recorded("AdamW")
    model, optimizer = model_with(weights), optim.AdamW(0.1)
    train(model, optimizer, 1)
    state, options = as_numpy(optimizer.state), repr(optimizer)
    SPOILT[message](state_dict["state"], state_dict["param_groups"])
    with pytest.raises(optim.CheckpointError, match=message):
        checkpoint.from_torch(state_dict, model, optimizer)
    assert_identical(optimizer.state, state)
    assert repr(optimizer) == options


def test_what_pytorch_cannot_take_is_named(monkeypatch):
    model = {"a": mx.ones(2), "b": mx.ones(2)}
    grouped = optim.Sgd(0.1, groups={"a": {"lr_scale": 2}})
    grouped.update(model, model)
    for arguments, message in [
        ((model, optim.NorMuon(0.1)), "counterparts in PyTorch, but got .*NorMuon"),
        ((model, optim.MultiOptimizer([optim.Sgd(0.1)])), "each of its `optimizers`"),
        ((model, grouped, [["a", "b"]]), "'a' and 'b' differ in lr"),
        ((model, optim.Adam(0.1)), r"configure\(bias_correction=True\)"),
        ((model, optim.Adafactor(weight_decay=0.1)), "with weight_decay=0.1"),
        ((model, grouped, "a"), "a list of names"),
        (({"a": mx.ones(2)}, grouped), "state for 'b', which the model lacks"),
    ]:
        with pytest.raises(optim.CheckpointError, match=message):
            checkpoint.to_torch(*arguments)
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ImportError, match="pip install torch"):
        checkpoint.to_torch(model, grouped)


def test_bfloat16_state_stays_bfloat16():
    model, half = tensors(0, {"w": (4, 3)}, mx.bfloat16), mx.full((4, 3), 0.25, mx.bfloat16)
    state_dict = state_dict_of(model, optim.AdamW(0.1, bias_correction=True))
    state_dict["state"] = {0: {"step": 3, "exp_avg": half, "exp_avg_sq": half}}
    checkpoint.from_torch(state_dict, model, optimizer := optim.AdamW(0.1))
    optimizer.update(model, {"w": half})
    assert {name: x.dtype for name, x in optimizer.state["w"].items()} == dict.fromkeys(
        "mv", mx.bfloat16
    )
