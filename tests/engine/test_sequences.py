"""Random trees, options and sequences of operations, beside a plain NumPy model of AdamW."""

import tempfile
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import mlx_optim as optim
from reference.classic import AdamW
from support import stepper

KEYS = st.sampled_from(
    ["w", "0", "1", "a.b", "a", "b", "step", "learning_rate", "m", "count", "é /", ""]
)
LEAVES = st.tuples(
    st.sampled_from([(), (0,), (3,), (2, 2)]),
    st.sampled_from(["float32", "float32", "bfloat16", "float16", "int32"]),
)
TREES = st.recursive(
    LEAVES | st.none(),  # None stands for a layer without parameters
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)
OPTIONS = {
    "lr": st.sampled_from([0.0, 0.01, 0.1]),
    "betas": st.sampled_from([(0.9, 0.999), (0.0, 0.5)]),
    "weight_decay": st.sampled_from([0.0, 0.1]),
    "bias_correction": st.booleans(),
}
SEED = st.integers(0, 2**16)
OPERATIONS = st.one_of(
    st.tuples(st.sampled_from(["update", "update", "subset", "skip", "misshapen", "freeze"]), SEED),
    st.tuples(
        st.just("assign"), st.fixed_dictionaries({}, optional=OPTIONS | {"eps": st.just(-1)})
    ),
    st.tuples(st.sampled_from(["clone", "save and load"]), st.none()),
)


class Run:
    def __init__(self, spec, options, compile_it):
        self.compile_it, self.options, self.steps = compile_it, options, 0
        self.random = np.random.default_rng(0)
        self.model = nn.Module()
        self.leaves = []
        for key, part in spec.items():
            self.model[key] = self.grow(part, self.model, key, (key,))
        self.use(optim.AdamW(**options, skip_nonfinite=True, precision="float32"))

    def grow(self, spec, container, key, path):
        if spec is None:
            return nn.ReLU()
        if isinstance(spec, tuple):
            array = mx.array(self.random.integers(-4, 5, spec[0]).astype(np.float32))
            expected = np.array(array, np.float64)
            self.leaves.append(
                {"container": container, "key": key, "path": path, "expected": expected, "count": 0}
                | {"state": {"m": 0, "v": 0}, "dtype": getattr(mx, spec[1])}
            )
            return array.astype(self.leaves[-1]["dtype"])
        node = [None] * len(spec) if isinstance(spec, list) else {}
        for key, part in enumerate(spec) if isinstance(spec, list) else spec.items():
            node[key] = self.grow(part, node, key, (*path, key))
        return node

    def use(self, optimizer):
        self.optimizer, self.step = optimizer, stepper(optimizer, self.model, self.compile_it)

    def gradients(self, by_path, node=None, path=()):
        node = self.model if node is None else node
        if isinstance(node, mx.array):
            return mx.array(by_path[path].astype(np.float32)) if path in by_path else None
        if isinstance(node, list):
            return [self.gradients(by_path, child, (*path, i)) for i, child in enumerate(node)]
        return {key: self.gradients(by_path, child, (*path, key)) for key, child in node.items()}

    def do(self, operation, argument):
        if operation == "assign" and "eps" in argument:
            with pytest.raises(optim.BuildError):
                self.optimizer.configure(**argument)
        elif operation == "assign":
            self.optimizer.configure(**argument)
            self.options = self.options | argument
        elif operation == "clone":
            self.use(self.optimizer.clone())
        elif operation == "save and load":
            with tempfile.TemporaryDirectory() as folder:
                self.optimizer.save(Path(folder) / "state")
                self.use(
                    optim.AdamW(
                        1.0, bias_correction=self.options["bias_correction"], skip_nonfinite=True
                    )
                )
                self.optimizer.load(Path(folder) / "state")
        elif operation == "freeze":
            self.model.unfreeze().freeze(keys=list(self.model)[argument % 3 :][:1], recurse=False)
            self.use(self.optimizer)  # a step compiled by hand has its frozen set baked in
        else:
            self.update(operation, np.random.default_rng(argument))

    def update(self, operation, random):
        chosen = [leaf for leaf in self.leaves if operation != "subset" or random.random() < 0.5]
        by_path = {
            leaf["path"]: np.array(random.uniform(0.5, 2, leaf["expected"].shape))
            for leaf in chosen
        }
        live = [
            leaf
            for leaf in chosen
            if leaf["dtype"] != mx.int32 and leaf["expected"].size and not self.is_frozen(leaf)
        ]
        if live and operation == "misshapen":
            by_path[live[-1]["path"]] = np.ones((7, 1))
            with pytest.raises(optim.GradientError):
                self.optimizer.update(self.model, self.gradients(by_path))
        elif live and operation == "skip":
            by_path[live[-1]["path"]].flat[0] = np.nan
            self.step(self.gradients(by_path))
        else:
            self.step(self.gradients(by_path))
            self.steps += 1
            for leaf in live:
                leaf["count"] += 1
                arguments = leaf["expected"], by_path[leaf["path"]], leaf["state"], leaf["count"]
                leaf["expected"] = AdamW(*arguments, **self.options)

    def is_frozen(self, leaf):
        names = [".".join(map(str, leaf["path"][:end])) for end in range(1, len(leaf["path"]) + 1)]
        return bool(self.model._no_grad.intersection(names))

    def check(self):
        assert self.optimizer.step.item() == self.steps
        for leaf in self.leaves:
            actual = leaf["container"][leaf["key"]]
            assert actual.dtype == leaf["dtype"]
            rounding = 0 if actual.dtype == mx.int32 else mx.finfo(actual.dtype).eps
            np.testing.assert_allclose(
                actual.astype(mx.float32), leaf["expected"], rounding + 1e-5, 1e-5 + rounding / 10
            )


def play(spec, options, operations, compile_it):
    run = Run(spec, options, compile_it)
    for operation in [("update", 0), *operations, ("update", 1)]:
        run.do(*operation)
        run.check()


def sequences(examples, trees=TREES):
    arguments = given(
        spec=st.dictionaries(KEYS, trees, min_size=1, max_size=4),
        options=st.fixed_dictionaries(OPTIONS),
        operations=st.lists(OPERATIONS, min_size=3, max_size=10),
    )
    limits = settings(
        max_examples=examples,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    return lambda test: limits(arguments(test))


@pytest.mark.once
@sequences(200)
def test_uncompiled(spec, options, operations):
    play(spec, options, operations, compile_it=False)


FEW_KERNELS = st.lists(st.sampled_from([((3,), "float32"), ((0,), "float32"), None]), max_size=3)


@pytest.mark.parametrize("compile_it", [False, True], ids=["fused", "inside mx.compile"])
@sequences(40, FEW_KERNELS)
def test_compiled(compile_it, compiled, spec, options, operations):
    play(spec, options, operations, compile_it)
