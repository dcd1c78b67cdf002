"""Float64 NumPy versions of the rules that share no code with the package.

A reference has its optimizer's name and its own copy of the defaults. It takes the parameter, the
gradient, a dict of state whose entries start at 0, and the update count from 1, and returns the new
parameter. With `whole_tree=True` the first two are dicts of all the tensors.
"""

import pkgutil
from collections import defaultdict
from importlib import import_module

import numpy as np

REFERENCES = {}
SETTINGS = {}


def reference(*settings, whole_tree=False):
    """Registers a reference with the options to test. The first set is the one most tests use."""

    def register(function):
        function.whole_tree = whole_tree
        REFERENCES[function.__name__] = function
        SETTINGS[function.__name__] = settings
        return function

    return register


def run_reference(name, options, parameters, gradients, frozen=None):
    """The parameters after each of the gradient dicts in turn. `frozen` has masks by key."""
    rule = REFERENCES[name]
    current = {key: np.array(value, np.float64) for key, value in parameters.items()}
    states = defaultdict(lambda: defaultdict(float))
    for t, step in enumerate(gradients, start=1):
        step = {key: np.array(value, np.float64) for key, value in step.items()}
        step |= {key: np.where(mask, 0.0, step[key]) for key, mask in (frozen or {}).items()}
        if rule.whole_tree:
            current = rule(current, step, states[None], t, **options)
        else:
            current = {k: rule(p, step[k], states[k], t, **options) for k, p in current.items()}
        for key, mask in (frozen or {}).items():
            current[key] = np.where(mask, np.array(parameters[key], np.float64), current[key])
    return current


def careful(direction, g, cautious):
    if not cautious:
        return direction
    mask = direction * g > 0
    return direction * mask / max(np.mean(mask), 1e-3)


def decaying(p, descent, cautious_decay):
    """The weight, as weight decay sees it."""
    return p * (np.sign(descent) == np.sign(p)) if cautious_decay else p


CAUTIOUS_DECAY = {"weight_decay": 0.3, "cautious_decay": True}

for module in pkgutil.iter_modules(__path__):
    import_module(f"{__name__}.{module.name}")
