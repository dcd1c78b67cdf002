"""An optimizer that lives within one call of a transformed function works as MLX's does."""

import mlx.core as mx
import mlx.optimizers as real
import pytest

import mlx_optim as optim
from mlx_optim import compat
from mlx_optim.training import Ema
from support import assert_close, build, every_rule

WEIGHTS, RATES = mx.array([[1.0, -2.0, 0.5], [0.3, 0.7, -1.0]]), mx.array([0.1, 0.3])


def own(m, rate):
    class Heavy(m.Optimizer):
        def __init__(self, learning_rate):
            super().__init__()
            self._maybe_schedule("learning_rate", learning_rate)

        def init_single(self, parameter, state):
            state["v"] = mx.zeros_like(parameter)

        def apply_single(self, gradient, parameter, state):
            state["v"] = 0.5 * state["v"] + gradient
            return parameter - self.learning_rate * state["v"]

    return Heavy(rate)


def derived(m, rate):
    class Doubled(m.AdamW):
        def apply_single(self, gradient, parameter, state):
            return super().apply_single(2 * gradient, parameter, state)

    return Doubled(rate, weight_decay=rate)


BUILDS = {
    "ours": lambda m, rate: (optim if m is compat else m).AdamW(rate, weight_decay=rate),
    "compat": lambda m, rate: m.SGD(rate, momentum=0.9),
    "scheduled": lambda m, rate: m.Adam(m.cosine_decay(rate, 4), bias_correction=True),
    "multi": lambda m, rate: m.MultiOptimizer([m.SGD(rate, 0.5), m.Adam(rate)], [lambda *_: True]),
    "subclass": own,
    "derived": derived,
}


def adapted(optimizer, weight):
    model = {"w": weight}
    optimizer.init(model)
    for _ in range(2):
        optimizer.update(model, mx.grad(lambda m: mx.sum(m["w"] ** 2))(model))
    return model["w"]


def mapped(function, rows, _):
    return mx.vmap(function)(rows)


def exported(function, rows, folder):
    mx.export_function(path := str(folder / "function.mlxfn"), function, rows[0])
    return [mx.import_function(path)(row)[0].tolist() for row in rows]


def compiled_once(function, rows, _):
    return list(map(mx.compile(function), rows))


def differentiated(function, rows, _):
    return mx.grad(lambda row: function(row).sum())(rows[0])


@pytest.mark.parametrize("transformed", [mapped, exported, compiled_once, differentiated])
@pytest.mark.parametrize("make", BUILDS.values(), ids=BUILDS)
@pytest.mark.parametrize("traced", ["weights", "rate"])
def test_built_and_used_inside(make, transformed, traced, compiled, either_path, tmp_path):
    def result(m):
        if traced == "rate":
            return transformed(lambda rate: adapted(make(m, rate), WEIGHTS[0]), RATES, tmp_path)
        return transformed(lambda weight: adapted(make(m, 0.1), weight), WEIGHTS, tmp_path)

    ours = result(compat)
    mx.disable_compile()  # MLX's answer needs no kernel
    assert_close(ours, result(real))


@pytest.mark.parametrize(
    "make",
    [
        lambda: optim.Sgd(0.1, momentum=0.9, precision="bfloat16", skip_nonfinite=True),
        lambda: Ema(optim.Sgd(0.1, momentum=0.9), precision="bfloat16"),
    ],
    ids=["low-precision", "wrapped"],
)
def test_updates_that_take_turns_can_be_mapped(make, compiled, either_path):
    def stepped(scale):
        """The second gradient cancels the momentum, but for bfloat16's rounding."""
        model = {"a": scale * mx.ones(3), "b": scale * mx.ones(4)}
        (optimizer := make()).update(model, dict(model))
        optimizer.update(model, {key: -0.9 * scale * mx.ones_like(x) for key, x in model.items()})
        return mx.concatenate([model["a"], model["b"]])

    assert_close(mx.vmap(stepped)(RATES), mx.outer(0.9 * RATES, mx.ones(7)), rtol=1e-3)


@every_rule
def test_every_rule_can_be_exported(name, compiled, tmp_path):
    def stepped(weight):
        return build(name).apply_gradients([mx.sin(weight)], [weight])[0]

    (ours,) = exported(stepped, WEIGHTS[None], tmp_path)
    mx.disable_compile()
    assert_close(mx.array(ours), stepped(WEIGHTS))
