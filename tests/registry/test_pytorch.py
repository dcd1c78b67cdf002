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

DATA = Path(__file__).parents[1] / "data"
RECORD = json.loads((DATA / "pytorch.json").read_text())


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
        train(optimizer, model, [{key: case["scale"] * gradients[key] for key in model}])
        if case["gamma"] != 1:
            optimizer.lr *= case["gamma"]
        if expected := case["weights"].get(str(step)):
            yield optimizer, model, arrays(expected)


def test_every_class_is_recorded_at_its_defaults():
    assert {c["name"] for c in RECORD["cases"] if not c["options"]} == set(RECORD["names"])
    assert len(RECORD["names"]) >= 15


@cases(lambda name, options: name not in ("LBFGS", "Muon"))
def test_gives_pytorchs_numbers(case):
    for _, model, expected in replay(case):
        assert_close(model, expected, rtol=2e-6, atol=2e-6)


@cases(lambda name, options: name == "Muon")
def test_muon_gives_pytorchs_numbers(case):
    # On another device, a product that is summed in another order may round to the next bfloat16.
    tolerance = 1e-3 if mx.default_device() == mx.cpu else 0.05
    for _, model, expected in replay(case):
        error = mx.linalg.norm(model["matrix"] - expected["matrix"])
        assert error < tolerance * mx.linalg.norm(expected["matrix"] - START["matrix"])


@pytest.mark.parametrize("prefix", ["torch.optim.", ""])
@pytest.mark.parametrize(
    ("name", "options", "steps", "weight", "gradient", "in_pytorch"),
    [
        ("Adafactor", {"lr": 0.01, "weight_decay": 0.1}, 100, 0.02, 0, 0.01809587),
        ("RAdam", {"lr": 0.01, "weight_decay": 0.1}, 20, 1, 0, 0.9861),
        ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.5}, 1, 1, 1, 0.9),
        ("Muon", {"lr": 0.1}, 1, 0, 1e-9, -0.04589844),
    ],
)
def test_a_bare_name_is_pytorchs_too(prefix, name, options, steps, weight, gradient, in_pytorch):
    model, optimizer = {"w": weight * mx.eye(4)}, get_optimizer(prefix + name, None, options)
    train(optimizer, model, [{"w": gradient * mx.eye(4)}] * steps)
    assert model["w"][0, 0].item() == pytest.approx(
        in_pytorch, rel=1e-2 if name == "Muon" else 1e-5
    )


@pytest.mark.parametrize(
    ("name", "options", "kind"),
    [
        ("kospeech.optim.RAdam", {}, optim.RAdam),
        ("radam", {"degenerated_to_sgd": False}, optim.RAdam),
        ("adafactor", {"lr": 1e-3, "relative_step": False}, optim.Adafactor),
        ("mlx_optim.Adafactor", {}, optim.Adafactor),
        (optim.Sgd, {}, optim.Sgd),
    ],
)
def test_another_librarys_namesake_keeps_its_rule(name, options, kind):
    assert type(get_optimizer(name, None, options)) is kind


def test_adafactor_factors_the_last_two_axes():
    state = get_optimizer("torch.optim.Adafactor", {"w": mx.ones((8, 2, 3, 9))}).state["w"]
    assert (state["exp_avg_sq_row"].shape, state["exp_avg_sq_col"].shape) == ((8, 2, 3), (8, 2, 9))


SAVED = json.loads((DATA / "torch_names" / "runs.json").read_text())


@pytest.mark.parametrize("file", SAVED)
def test_a_file_of_version_0_1_goes_on_as_it_would_have(file, tmp_path, fallback_only):
    run, path = SAVED[file], DATA / "torch_names" / file
    model = arrays(run["saved"])
    for gradients in GRADIENTS[3:5]:  # the second step is from a file of today
        optimizer = get_optimizer(run["name"], None, run["options"])
        optimizer.load(path)
        optimizer.update(model, gradients)
        optimizer.save(path := tmp_path / "again.safetensors")
    assert_close(model, arrays(run["later"]), rtol=2e-7, atol=0)


@cases(lambda name, options: name in ("Adafactor", "ASGD", "Muon", "RAdam") and options)
def test_a_file_keeps_pytorchs_rule(case, tmp_path):
    optimizer, model, _ = next(replay(case))
    optimizer.save(tmp_path / "state.safetensors")
    resumed, twin = get_optimizer(case["name"], None, case["options"]), dict(model)
    resumed.load(tmp_path / "state.safetensors")
    for each, weights in ((optimizer, model), (resumed, twin)):
        each.update(weights, {key: GRADIENTS[1][key] for key in model})
    assert_identical(twin, model)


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
    assert repr(get_optimizer(type(clean), None, config)) == repr(clean)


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
        ("torch.optim.SGD", {"nesterov": True}, "needs a momentum"),
        ("torch.optim.RAdam", {"degenerated_to_sgd": False}, "mlx_optim.RAdam has"),
        ("torch.optim.Adafactor", {"beta_1": 0.9}, "no option 'beta_1'"),
        ("adafactor", {"groups": {"w": {"beta1": 0.9}}}, "PyTorch's Adafactor has no beta1"),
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
