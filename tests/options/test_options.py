import dataclasses
import subprocess
import sys
from pathlib import Path

import mlx.core as mx
import pytest

import mlx_optim as optim
from mlx_optim import rules
from support import train
from tools.generate_builders import generated_files


@pytest.mark.parametrize(
    ("name", "options", "error", "message"),
    [
        (
            "RmsProp",
            {"alpha": 2},
            "RmsPropBuildError",
            r"alpha must be a number in \[0, 1\], but is 2",
        ),
        (
            "AdaDelta",
            {"rho": 2},
            "AdaDeltaBuildError",
            r"rho must be a number in \[0, 1\], but is 2",
        ),
        ("AdaDelta", {"eps": 0}, "AdaDeltaBuildError", r"eps must be a number in \(0, inf\)"),
        ("Adafactor", {"lr": None, "relative_step": False}, "AdafactorBuildError", "lr is None"),
        ("Sgd", {"momentum": -0.1}, "BuildError", r"momentum must be a number in \[0, 1\]"),
        ("Sgd", {"nesterov": "maybe"}, "BuildError", "nesterov must be true or false"),
        ("Sgd", {"learning_rate": 0.2}, "BuildError", "given lr twice"),
        ("Sgd", {"lr": lambda step: -1}, "BuildError", "schedule for lr at step 0"),
        (
            "AdamW",
            {"weight_decay": -1},
            "BuildError",
            r"weight_decay must be a number in \[0, inf\)",
        ),
        ("AdamW", {"betas": (0.9, 1)}, "BuildError", r"betas\[1\] must be a number in \[0, 1\)"),
        ("AdamW", {"betas": 0.9}, "BuildError", "betas must be 2 numbers"),
        ("AdamW", {"weight_decy": 0.1}, "BuildError", "Did you mean 'weight_decay'"),
        ("AdamW", {"precision": "int9"}, "BuildError", "Did you mean 'int8'"),
        ("AdamW", {"transforms": [1.0]}, "BuildError", "functions of the gradients"),
        ("AdamW", {"groups": {"*": {"lr_scal": 2}}}, "BuildError", "Did you mean 'lr_scale'"),
        ("AdamW", {"groups": {"*": {"eps": -1}}}, "BuildError", r"eps in group '\*' must be"),
        ("AdamW", {"groups": {"*": 0.1}}, "BuildError", "groups must map selectors"),
    ],
)
def test_a_bad_option_is_explained(name, options, error, message):
    with pytest.raises(getattr(optim, error), match=message):
        getattr(optim, name)(**({"lr": 0.1} | options))


def test_a_bad_assignment_changes_nothing():
    optimizer = optim.AdamW(0.5)
    with pytest.raises(optim.BuildError, match="eps"):
        optimizer.configure(lr=0.1, eps=-1)
    with pytest.raises(optim.BuildError, match="Did you mean 'weight_decay'"):
        optimizer.weight_decy = 0.1
    assert (optimizer.lr, optimizer.learning_rate.item()) == (0.5, 0.5)


def test_an_assignment_that_would_be_ignored_is_refused():
    inner = optim.AdamW(0.5, groups={"*": {"eps": 1}})
    with pytest.raises(TypeError, match="Assign new ones"):
        inner.groups["*"]["eps"] = 2
    with pytest.raises(optim.BuildError, match="cannot be assigned on Ema"):
        optim.training.Ema(inner).weight_decay = 0.1


def test_values_from_a_config_file_are_cleaned():
    messy = optim.AdamW(
        lr="1e-3", betas=["0.8", 0.9], amsgrad=" True", bias_correction="false", precision="INT8"
    )
    assert repr(messy) == repr(optim.AdamW(1e-3, (0.8, 0.9), amsgrad=True, precision="int8"))


def test_aliases_name_the_same_option():
    assert optim.RmsProp(learning_rate=0.5, eps=0.25).epsilon == 0.25
    assert optim.AdamBuilder(0.5).epsilon(0.25).build().eps == 0.25
    optimizer = optim.Adafactor(beta_1=0.5)
    optimizer.beta_1 = 0.25
    assert (optimizer.beta1, optimizer.beta_1) == (0.25, 0.25)


def test_repr_and_dataclass_tools():
    optimizer = optim.LionBuilder(0.5).weight_decay(0.1).skip_nonfinite(True).build()
    assert repr(dataclasses.replace(optimizer, lr=0.25)) == (
        "Lion(lr=0.25, betas=(0.9, 0.999), weight_decay=0.1, skip_nonfinite=True, cautious=False, "
        "cautious_decay=False)"
    )


def test_every_matching_group_applies_and_the_later_wins():
    groups = {
        "*.bias": {"weight_decay": 0.0, "lr": 0.2},
        ("head.*", "tail.*"): {"lr_scale": 10.0},
        (lambda path, array: array.size == 2): {"lr": optim.schedules.constant(0.03)},
    }
    sizes = {"body.weight": 1, "body.bias": 1, "head.weight": 1, "head.bias": 1, "tail.bias": 2}
    model = {name: mx.ones(size) for name, size in sizes.items()}
    optim.Sgd(0.1, weight_decay=1.0, groups=groups).update(model, dict(model))
    assert [1 - p[0].item() for p in model.values()] == pytest.approx([0.2, 0.2, 2.0, 2.0, 0.3])


@pytest.mark.parametrize("selector", ["a", ["a"], lambda path, _: path == "a"])
def test_a_repeated_selector_does_not_carry_an_option_past_a_later_group(selector):
    groups = [(selector, {"lr": 1.0}), ("*", {"lr": 2.0}), (selector, {"weight_decay": 0.0})]
    model = {"a": mx.ones(1), "b": mx.ones(1)}
    optim.Sgd(0.1, weight_decay=1.0, groups=groups).update(model, dict(model))
    assert [model["a"].item(), model["b"].item()] == [1 - 2 * 1, 1 - 2 * (1 + 1)]


def test_a_group_that_matches_nothing_warns_once():
    optimizer, model = optim.Sgd(0.1, groups={"haed.*": {"lr": 0}}), {"head": {"w": mx.ones(1)}}
    with pytest.warns(UserWarning, match=r"'haed\.\*' matches no parameter.*head\.w") as caught:
        train(optimizer, model, [model.copy()] * 2)
    assert len(caught) == 1


@pytest.mark.parametrize("decorate", [lambda cls: cls, dataclasses.dataclass(eq=False, repr=False)])
def test_a_users_rule_gets_every_feature(decorate):
    @decorate
    class Signum(rules.Optimizer):
        lr: rules.NonNegative
        beta: rules.Beta = 0.5

        @classmethod
        def slots(cls, shape, o):
            return {"m": rules.Slot.signed(shape)}

        @classmethod
        def rule(cls, g, p, s, o):
            m = o.beta.average(s["m"], g)
            return -o.lr * mx.sign(m), {"m": m}

    optimizer = Signum.builder(0.25).beta(0.75).skip_nonfinite(True).precision("bfloat16").build()
    steps = [{"w": mx.array([g])} for g in (4.0, mx.nan, -2.0, -2.0)]
    assert train(optimizer, {"w": mx.zeros(1, mx.bfloat16)}, steps)["w"].item() == -0.25
    with pytest.raises(optim.BuildError, match="beta"):
        Signum(0.1, beta=1)


def test_the_generated_files_are_current():
    for path, source in generated_files().items():
        assert path.read_text() == source, "run `make builders`"


@pytest.mark.slow
def test_mypy_catches_misspelt_setters_and_wrong_types(tmp_path):
    program = [
        "import mlx_optim as optim",
        "right: optim.AdamW = optim.AdamW.builder(0.1).eps(1e-6).precision('int8').build()",
        "optim.AdamWBuilder(0.1).lrr(0.1)",
        "optim.AdamWBuilder(0.1).weight_decay('much')",
        "optim.Adafactor.builder().betta1(0.9)",
        "optim.AdamW(0.1, amsgrad='yes')",
        "optim.AdamWBuilder.new('much')",
        "optim.AdamWBuilder.new(0.1).eps(1e-6).precision('int9')",
        "optim.AdamW(optim.schedules.constant(0.1), betas=(0.9, 0.99), skip_nonfinite=True)",
        "same: optim.SgdBuilder = optim.SgdBuilder(0.1).clone().momentum(momentum=0.9)",
        "print(float(same.lr), same.momentum.value, same.nesterov == True)",
        "print(int(same.lr), -same.lr, abs(same.lr), len(same.lr), [*same.lr], same.lr[0])",
        "optim.Adafactor(eps=optim.Adafactor.DEFAULT_EPS)",
    ]
    (tmp_path / "user.py").write_text("\n".join(program))
    command = [
        sys.executable,
        "-m",
        "mypy",
        "--follow-imports=silent",
        str(tmp_path / "user.py"),
    ]
    report = subprocess.run(
        command, cwd=Path(__file__).parents[2], capture_output=True, text=True
    ).stdout
    assert [line.split(":")[1] for line in report.splitlines() if ": error:" in line] == list(
        "345678"
    )


def test_the_most_derived_default_wins():
    class ByAttribute(optim.Adam):
        eps: rules.NonNegative = 0.25

    class ByConstant(ByAttribute):
        DEFAULT_EPS = 0.5

    assert (ByAttribute(0.1).eps, ByConstant(0.1).eps) == (0.25, 0.5)
    assert (ByAttribute.DEFAULT_EPS, optim.Adam.DEFAULT_EPS) == (0.25, 1e-8)


def assign_in_place(cls, g, p, s, o):
    s["m"] += g


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"rule": classmethod(assign_in_place)}, "cannot change `s`"),
        ({"rule": classmethod(lambda cls, g, p, s, o: -g)}, r"must return \(change"),
        ({"rule": classmethod(lambda cls, g, p, s, o: (-g, {"mm": g}))}, "'mm', but `slots`"),
        ({"rule": classmethod(lambda cls, g, p, s, o: (g.sum(), {}))}, r"change of shape \(\)"),
        ({"rule": classmethod(lambda cls, g, p, s, o: o.t)}, "`o` has no 't'"),
        (
            {"rule": classmethod(lambda cls, g, *_: (mx.random.normal(g.shape), {}))},
            "global random",
        ),
        ({"coefficients": classmethod(lambda cls, t, o: {"count": t})}, "cannot be called 'count'"),
        ({"__annotations__": {"count": int}, "count": 3}, "cannot be called 'count'"),
        ({"rule": lambda self, g, p, s, o: (-g, {})}, "must be a @classmethod"),
        ({"slots": classmethod(lambda cls, shape, o: {"m": mx.zeros(shape)})}, "Slot.signed"),
        ({"apply_single": lambda self, g, p, s: p}, "subclass compat.Optimizer"),
        ({"__annotations__": {"learning_rate": float}}, "must call its learning rate `lr`"),
        ({"DEFAULT_EPS": 1.0, "eps": 2.0}, "a default other than DEFAULT_EPS"),
    ],
)
def test_a_slip_in_a_users_rule_is_explained(members, message):
    with pytest.raises((TypeError, AttributeError), match=message):
        type("Mine", (optim.Adam,), members)(0.1).update([mx.ones(2)], [mx.ones(2)])


def test_decoupled_decay_needs_no_coefficient():
    class Decayed(optim.Sgd):
        @classmethod
        def rule(cls, g, p, s, o):
            return rules.with_decay(o.lr * g, p, o), {}

    assert train(Decayed(0.5, weight_decay=0.5), [mx.array(8.0)], [[mx.array(2.0)]])[0].item() == 5
