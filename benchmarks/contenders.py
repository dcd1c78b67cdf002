"""Each library's step behind one interface: `launch()` starts it and `wait()` finishes it."""

from importlib.util import find_spec

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers
from mlx.utils import tree_flatten, tree_map

from benchmarks import language
from benchmarks.workloads import METHODS, SHAPES

OURS, OURS_COMPILED = "mlx_optim", "mlx_optim in mx.compile"
THEIRS, THEIRS_COMPILED = "mlx.optimizers", "mlx.optimizers in mx.compile"


class Weights(nn.Module):
    def __init__(self, shapes):
        super().__init__()
        self.weights = [0.02 * mx.random.normal(shape) for shape in shapes]


def nbytes(tree):
    return sum(array.nbytes for _, array in tree_flatten(tree))


class OnMlx:
    def __init__(self, case, optimizer, compiled=False, max_norm=None):
        mx.random.seed(0)
        whole_step = case.workload == "transformer"
        self.model = model = (
            language.Transformer() if whole_step else Weights(SHAPES[case.workload])
        )
        model.set_dtype(getattr(mx, case.dtype))
        self.state = [model.state, optimizer.state]
        self.tensors = len(tree_flatten(model.parameters()))
        if whole_step:
            self.input = next(language.batches(0))
        else:
            self.input = tree_map(
                lambda p: 0.01 * mx.random.normal(p.shape, p.dtype), model.parameters()
            )
        optimizer.init(model.parameters())
        mx.eval(self.state, self.input)

        def step(given):
            gradients = (
                nn.value_and_grad(model, language.loss_fn)(model, given)[1] if whole_step else given
            )
            if max_norm is not None:
                gradients, _ = mlx.optimizers.clip_grad_norm(gradients, max_norm)
            optimizer.update(model, gradients)

        self._step = mx.compile(step, self.state, self.state) if compiled else step

    def launch(self):
        self._step(self.input)

    def wait(self):
        mx.eval(self.state)

    def resident_bytes(self):
        return nbytes([self.state, self.input])

    def peak_bytes(self):
        """The most that one step holds, with other contenders' arrays left out."""
        mx.synchronize()
        others = mx.get_active_memory() - self.resident_bytes()
        mx.reset_peak_memory()
        self.launch()
        self.wait()
        return mx.get_peak_memory() - others


class OnTorch:
    def __init__(self, case):
        import torch

        device = torch.accelerator.current_accelerator(check_available=True)
        options = {"dtype": getattr(torch, case.dtype), "device": device}
        weights = [0.02 * torch.randn(shape, **options) for shape in SHAPES[case.workload]]
        for weight in weights:
            weight.grad = 0.01 * torch.randn_like(weight)
        self.launch = torch.optim.AdamW(weights, 1e-3, fused=True).step
        self.wait = torch.accelerator.synchronize if device else lambda: None


class OnJax:
    def __init__(self, case):
        import jax
        import numpy as np
        import optax

        def draw(scale):
            normal = np.random.default_rng(0).normal
            return [
                jax.numpy.asarray(normal(0, scale, s), case.dtype) for s in SHAPES[case.workload]
            ]

        def step(weights, state, gradients):
            changes, state = optimizer.update(gradients, state, weights)
            return optax.apply_updates(weights, changes), state

        optimizer, weights = optax.adamw(1e-3, weight_decay=0.01), draw(0.02)
        self._step, self._gradients = jax.jit(step, donate_argnums=(0, 1)), draw(0.01)
        self._carried = weights, optimizer.init(weights)
        self.wait = lambda: jax.block_until_ready(self._carried)

    def launch(self):
        self._carried = self._step(*self._carried, self._gradients)


def contenders_for(case):
    method = METHODS[case.method]
    contenders = {OURS: OnMlx(case, method.ours())}
    if case.workload == "tiny×10":  # only for the scaling: one trace of it all takes minutes
        return contenders
    contenders |= {
        OURS_COMPILED: OnMlx(case, method.ours(), compiled=True),
        THEIRS: OnMlx(case, method.theirs(), max_norm=method.max_norm),
        THEIRS_COMPILED: OnMlx(case, method.theirs(), compiled=True, max_norm=method.max_norm),
    }
    if case.method == "AdamW" and case.workload in SHAPES:
        if find_spec("torch"):
            contenders["PyTorch fused"] = OnTorch(case)
        if find_spec("optax"):
            contenders["optax jitted"] = OnJax(case)
    return contenders
