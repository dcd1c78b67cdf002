"""Records other libraries' float64 trajectories in tests/data/modern.json.

Needs `pip install torch optax schedulefree prodigyopt pytorch_optimizer timm`.

The gradient of each step is `weights − target`, for a target that wanders around a fixed point.
"""

import json
import sys
import types
from importlib import import_module, metadata, util
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import optax
import prodigyopt
import pytorch_optimizer
import schedulefree
import torch

FIXTURE = Path(__file__).parent.parent / "tests" / "data" / "modern.json"
STEPS, RECORDED = 40, (2, 15, 40)
# No Gram matrix of a first gradient lacks more than one rank, so SOAP's bases are unique.
SHAPES = {"pair": (2,), "tall": (4, 3), "wide": (2, 3), "cube": (2, 3, 2)}
MATRICES = ["tall", "wide"]


def timm_optimizer(module, name):
    """Without running timm's `__init__` files, which need torchvision."""
    if "timm" not in sys.modules:
        root = Path(util.find_spec("timm").origin).parent
        for package, folder in (("timm", root), ("timm.optim", root / "optim")):
            sys.modules[package] = types.ModuleType(package)
            sys.modules[package].__path__ = [str(folder)]
    return getattr(import_module(f"timm.optim.{module}"), name)


def with_torch(build, **theirs):
    def run(start, targets):
        weights = {key: torch.tensor(value, requires_grad=True) for key, value in start.items()}
        optimizer = build(list(weights.values()), **theirs)
        averages = hasattr(optimizer, "eval")

        def current():
            return {key: p.detach().numpy().copy() for key, p in weights.items()}

        if averages:
            optimizer.train()
        path = []
        for target in targets:
            for key, p in weights.items():
                p.grad = p.detach() - torch.tensor(target[key])
            optimizer.step()
            path.append(current())
        if averages:
            optimizer.eval()
        return path, current() if averages else None

    return run, build


def with_optax(build, **theirs):
    def run(weights, targets):
        optimizer, path = build(**theirs), []
        state = optimizer.init(weights)
        for target in targets:
            gradients = {key: p - target[key] for key, p in weights.items()}
            changes, state = optimizer.update(gradients, state, weights)
            weights = optax.apply_updates(weights, changes)
            path.append(weights)
        return path, None

    return run, build


def case(name, options, oracle, keys=tuple(SHAPES), scale=1.0):
    """Our class and options, the oracle, the tensors to train, and a factor on their start."""
    return {"name": name, "options": options, "keys": keys, "scale": scale}, oracle


def alike(name, build, options, **renamed):
    """A case for a PyTorch optimizer that shares our option names, except for `renamed`."""
    theirs = {renamed.get(option, option): value for option, value in options.items()}
    return case(name, options, with_torch(build, **theirs))


def cases():
    averaging = {"weight_decay": 0.1, "warmup_steps": 7, "r": 1.0, "weight_lr_power": 1.5}
    adam = {"lr": 0.03, "betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.1}
    optax_adam = {"learning_rate": 0.03, "b1": 0.8, "b2": 0.9, "eps": 1e-3, "weight_decay": 0.1}

    for options in ({}, adam | averaging):
        yield alike("ScheduleFreeAdamW", schedulefree.AdamWScheduleFree, options)
    for options in ({}, {"lr": 0.1, "momentum": 0.7} | averaging):
        yield alike("ScheduleFreeSgd", schedulefree.SGDScheduleFree, options)

    soap = {"shampoo_beta": 0.7, "precondition_frequency": 3, "max_precond_dim": 3}
    soap |= {"precondition_1d": True, "bias_correction": False}
    renamed = {"max_precond_dim": "max_precondition_dim", "bias_correction": "correct_bias"}
    for options in ({}, adam | soap):
        yield alike("SOAP", pytorch_optimizer.SOAP, options, **renamed)

    # From zero, since float32 cannot add steps of the default d0 to weights near 1 accurately.
    yield case("Prodigy", {}, with_torch(prodigyopt.Prodigy), scale=0.0)
    prodigy = adam | {"lr": 0.5, "d0": 1e-2}
    renamed = {"bias_correction": "use_bias_correction", "decoupled_weight_decay": "decouple"}
    for options in (
        {"beta3": 0.8, "d_coef": 0.5, "bias_correction": True},
        {"growth_rate": 1.05, "safeguard_warmup": True, "decoupled_weight_decay": False},
    ):
        yield alike("Prodigy", prodigyopt.Prodigy, prodigy | options, **renamed)

    yield case("AdEMAMix", {}, with_optax(optax.contrib.ademamix, learning_rate=1e-3))
    mix = adam | {"betas": (0.8, 0.9, 0.99), "alpha": 2.0}
    yield case("AdEMAMix", mix, with_optax(optax.contrib.ademamix, **optax_adam, b3=0.99, alpha=2))
    # This oracle's β₃ formula holds only until the warm-up ends.
    warming = with_torch(pytorch_optimizer.AdEMAMix, **mix, weight_decouple=True, t_alpha_beta3=40)
    yield case("AdEMAMix", mix | {"alpha_warmup": 40, "beta3_warmup": 40}, warming)

    yield case("LAMB", {}, with_optax(optax.lamb, learning_rate=1e-3, weight_decay=0.01))
    yield case("LAMB", adam, with_optax(optax.lamb, **optax_adam), scale=0.0)
    lamb = adam | {"bias_correction": False}
    careful = with_torch(timm_optimizer("lamb", "Lamb"), **lamb, caution=True, max_grad_norm=None)
    yield case("LAMB", lamb | {"cautious": True}, careful)

    for options in ({"lr": 0.01}, adam):
        careful = with_torch(timm_optimizer("adamw", "AdamWLegacy"), **options, caution=True)
        yield case("AdamW", options | {"bias_correction": True, "cautious": True}, careful)

    muon = {"lr": 0.02, "weight_decay": 0.1}
    yield case("Muon", muon, with_torch(torch.optim.Muon, **muon), MATRICES)
    muon = muon | {"momentum": 0.8, "nesterov": False, "ns_steps": 3}
    yield case("Muon", muon, with_torch(torch.optim.Muon, **muon), MATRICES)


def rounded(tree):
    digits = np.vectorize(lambda x: float(f"{x:.8g}"))
    return {key: digits(np.asarray(value)).tolist() for key, value in tree.items()}


def record(description, oracle, start, targets):
    run, build = oracle
    package = build.__module__.split(".")[0]
    weights = {key: description["scale"] * start[key] for key in description["keys"]}
    path, averaged = run(weights, targets)
    return description | {
        "oracle": f"{package} {metadata.version(package)}",
        "weights": {step: rounded(path[step - 1]) for step in RECORDED},
        "averaged": averaged and rounded(averaged),
    }


def main():
    jax.config.update("jax_enable_x64", True)
    random = np.random.default_rng(0)

    def noise():
        return {key: random.normal(size=shape).round(3) for key, shape in SHAPES.items()}

    start, centre = noise(), noise()
    targets = [{key: centre[key] + x for key, x in noise().items()} for _ in range(STEPS)]
    # PyTorch's Muon would iterate in bfloat16, and hide any fault smaller than a percent.
    with mock.patch.object(torch.Tensor, "bfloat16", torch.Tensor.clone):
        recorded = [record(*each, start, targets) for each in cases()]
    data = {
        "about": "Recorded by tools/record_modern.py.",
        "start": rounded(start),
        "targets": [rounded(target) for target in targets],
        "cases": recorded,
    }
    FIXTURE.write_text(json.dumps(data, separators=",:").replace('{"name"', '\n{"name"') + "\n")


if __name__ == "__main__":
    main()
