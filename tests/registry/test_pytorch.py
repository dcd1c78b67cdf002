"""Configs written for PyTorch give its numbers, as `tools/record_pytorch.py` recorded them."""

import json
import sys
from pathlib import Path

import mlx.core as mx
import mlx.optimizers
import numpy as np
import pytest

import mlx_optim as optim
from mlx_optim.registry import get_optimizer, get_optimizer_class
from support import NAMES, as_numpy, assert_close, assert_identical, train

RECORD = json.loads((Path(__file__).parents[1] / "data" / "pytorch.json").read_text())


def arrays(lists):
    return {key: mx.array(value) for key, value in lists.items()}


def cases(wanted):
    chosen = [case for case in RECORD["cases"] if wanted(case["name"], case["options"])]
    ids = [f"{case['name']}-{'-'.join(case['options']) or 'defaults'}" for case in chosen]
    return pytest.mark.parametrize("case", chosen, ids=ids)


START, GRADIENTS = arrays(RECORD["start"]), [arrays(step) for step in RECORD["gradients"]]


def replay(case):
    """Our weights and PyTorch's, at each recorded step."""
    model = {key: START[key] for key in case["weights"]["1"]}
    optimizer = get_optimizer(f"torch.optim.{case['name']}", model, case["options"])
    for step, gradients in enumerate(GRADIENTS, start=1):
        train(optimizer, model, [{key: gradients[key] for key in model}])
        if expected := case["weights"].get(str(step)):
            yield optimizer, model, arrays(expected)


def test_every_class_is_recorded_at_its_defaults():
    assert {c["name"] for c in RECORD["cases"] if not c["options"]} == set(RECORD["names"])
    assert len(RECORD["names"]) >= 15


@cases(lambda name, options: name not in ("LBFGS", "Muon") and "dampening" not in options)
def test_gives_pytorchs_numbers(case):
    for _, model, expected in replay(case):
        assert_close(model, expected, rtol=2e-6, atol=2e-6)


@cases(lambda name, options: name == "Muon")
def test_muon_agrees_to_the_bfloat16_in_which_pytorch_orthogonalises(case):
    for _, model, expected in replay(case):
        error = mx.linalg.norm(model["matrix"] - expected["matrix"])
        assert error < 0.05 * mx.linalg.norm(expected["matrix"] - START["matrix"])


@cases(lambda name, options: "dampening" in options)
def test_sgd_differs_only_by_dampening_the_first_gradient_too(case):
    lr, momentum, dampening = (case["options"][key] for key in ("lr", "momentum", "dampening"))
    for optimizer, model, expected in replay(case):
        echo = (1 - momentum ** optimizer.step.item()) / (1 - momentum)
        ahead = {key: p - lr * dampening * echo * GRADIENTS[0][key] for key, p in model.items()}
        assert_close(ahead, expected, rtol=2e-6, atol=2e-6)


@cases(lambda name, options: name == "ASGD")
def test_asgd_has_pytorchs_average(case):
    *_, (optimizer, model, _) = replay(case)
    trained = dict(model)
    assert_close(optimizer.averaged_parameters(model), arrays(case["average"]), 2e-6, 2e-6)
    with optimizer.averaged(model):
        assert_close(model, arrays(case["average"]), 2e-6, 2e-6)
    assert_identical(model, trained)


def test_asgd_before_its_first_update_has_the_weights_as_average():
    assert_identical(get_optimizer("asgd", START).averaged_parameters(START), START)


def bowl(weights):
    matrix, vector = weights["matrix"], weights["vector"]
    fit = mx.sqrt(1 + (matrix @ vector - mx.arange(4)) ** 2).sum()
    return fit + ((matrix - START["matrix"]) ** 2).sum() + (vector**2).sum() / 2


@cases(lambda name, options: name == "LBFGS")
def test_lbfgs_takes_pytorchs_path(case):
    model, calls = dict(START), []
    optimizer = get_optimizer("lbfgs", model, case["options"])

    def closure():
        calls.append(None)
        return mx.value_and_grad(bowl)(model)

    for step in range(1, len(GRADIENTS) + 1):
        optimizer.minimize(model, closure)
        if expected := case["weights"].get(str(step)):
            if bowl(arrays(expected)) - bowl(arrays(case["weights"]["40"])) > 1e-4:
                assert_close(model, arrays(expected), rtol=0, atol=1e-5)
                assert len(calls) == case["calls"][step - 1]
            else:  # this near the minimum, a float32 loss cannot tell the weights apart
                assert bowl(model).item() == pytest.approx(bowl(arrays(expected)).item(), rel=1e-5)


def test_sparse_adam_leaves_an_absent_row_and_its_moments_alone():
    model, optimizer = dict(START), optim.SparseAdam()
    train(optimizer, model, GRADIENTS[:1])
    before = as_numpy({"weights": model["matrix"], **optimizer.state["matrix"]})
    train(optimizer, model, [{"matrix": mx.array([[0.0] * 3, [0, 1, 0], [0] * 3, [0] * 3])}])
    for name, after in as_numpy({"weights": model["matrix"], **optimizer.state["matrix"]}).items():
        if name in before:
            assert np.argwhere((after != before[name]).all(axis=1)).tolist() == [[1]]
            assert (after != before[name]).sum() == 3


@pytest.mark.parametrize("name", NAMES)
def test_every_optimizer_is_found_in_any_spelling(name):
    kind = getattr(optim, name)
    for spelling in (name.lower(), f" {name.upper()}\n", f"mlx_optim.{name}", kind, lambda: kind):
        assert get_optimizer_class(spelling) is kind


def test_other_libraries_names_are_mapped_without_importing_them():
    before = set(sys.modules)
    assert get_optimizer_class("torch.optim.adamw.AdamW") is optim.AdamW
    assert get_optimizer_class("returnn.torch.optim.lion.Lion") is optim.Lion
    assert get_optimizer_class("kospeech.optim.novograd.Novograd") is optim.Novograd
    assert get_optimizer_class(type("SGD", (), {"__module__": "torch.optim.sgd"})) is optim.Sgd
    assert get_optimizer_class("sparse_adam") is optim.SparseAdam
    assert set(sys.modules) == before


def test_a_config_from_yaml_gives_the_same_optimizer():
    typed = {"learning_rate": "1e-2", "betas": ["0.8", 0.9], "amsgrad": "false", " epsilon": "1e-6"}
    clean = optim.AdamW(0.01, (0.8, 0.9), 1e-6, bias_correction=True)
    assert repr(get_optimizer(" AdamW ", None, typed | {"maximize": "no"})) == repr(clean)
    assert get_optimizer("adam", None, {"bias_correction": False}).bias_correction is False
    assert get_optimizer("lion").betas == (0.9, 0.99)


@pytest.mark.parametrize("name", ["Muon", "NorMuon"])
@pytest.mark.parametrize(
    ("theirs", "ours"),
    [(None, "matrix"), ("original", "matrix"), (" Match_RMS_AdamW", "adamw_rms")],
)
def test_muon_takes_pytorchs_options(name, theirs, ours):
    config = {"adjust_lr_fn": theirs, "eps": "1e-7", "ns_coefficients": ["3", -4, 2]}
    clean = getattr(optim, name)(
        1e-3, weight_decay=0.1, scale_by=ours, eps=1e-7, ns_coefficients=(3, -4, 2)
    )
    assert repr(get_optimizer(name, None, config)) == repr(clean)


@pytest.mark.parametrize("unlimited", [float("inf"), "inf", ".inf", None])
def test_prodigy_takes_prodigyopts_options(unlimited):
    config = {"decouple": "false", "use_bias_correction": False, "growth_rate": unlimited}
    config |= {"slice_p": 1, "fsdp_in_use": False, "safeguard_warmup": True}
    clean = optim.Prodigy(decoupled_weight_decay=False, safeguard_warmup=True)
    assert repr(get_optimizer("prodigyopt.Prodigy", None, config)) == repr(clean)
    config = {"optimizer": {"class": "prodigy", **config}}
    updater = optim.training.Updater(config=config, network=dict(START))
    updater.create_optimizer()
    assert repr(updater.get_optimizer()) == repr(clean)


def test_adam_with_decoupled_decay_may_be_cautious_about_it():
    config = {"decoupled_weight_decay": True, "cautious_decay": True}
    assert get_optimizer("adam", None, config).cautious_decay


def test_the_state_is_made_for_the_parameters():
    assert get_optimizer("adam", START, {}).state["matrix"]["m"].shape == (4, 3)


@pytest.mark.parametrize(
    ("name", "config", "message"),
    [
        ("adamww", {}, "Did you mean 'AdamW'"),
        ("torch.optim.Adamm", {}, "Did you mean 'Adam'"),
        ("mlx_optim.Missing", {}, "Cannot import"),
        (mlx.optimizers.Adam, {}, "subclass of mlx_optim.Optimizer"),
        (None, {}, "not None"),
        ("adam", {"weight_decy": 0.1}, "Did you mean 'weight_decay'"),
        ("adam", {"maximise": True}, "Did you mean 'maximize'"),
        ("adam", {"lr": 0.1, "learning_rate": 0.2}, "twice"),
        ("adam", [0.1], "must be a dict"),
        ("radam", {"decoupled_weight_decay": "false"}, "always has decoupled_weight_decay=True"),
        ("muon", {"adjust_lr_fn": "match_rms"}, "Did you mean 'match_rms_adamw'"),
        ("muon", {"adjust_lr_fn": None, "scale_by": "matrix"}, "both adjust_lr_fn and scale_by"),
        ("adam", {"cautious_decay": True}, "needs decoupled weight decay"),
        ("prodigy", {"slice_p": 11}, "always has slice_p=1"),
        ("prodigy", {"decouple": 1, "decoupled_weight_decay": 1}, "both decouple and"),
        ("adafactor", {"d": 1, "clip_threshold": 2}, "both d and clip_threshold"),
        ("rprop", {"etas": [1.2, 0.5]}, r"etas\[0\] must be a number in \(0, 1\)"),
        ("rprop", {"step_sizes": [1, 0.5]}, "smallest, largest"),
    ],
)
def test_what_cannot_be_honoured_is_an_error(name, config, message):
    with pytest.raises(optim.BuildError, match=message):
        get_optimizer(name, None, config)


def test_parameter_groups_are_not_mistaken_for_a_model():
    with pytest.raises(optim.BuildError, match="`groups`"):
        get_optimizer("sgd", [{"params": [START["matrix"]], "lr": 0.1}])
