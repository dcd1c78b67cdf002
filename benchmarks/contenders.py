"""Each library's step behind one interface: `launch()` starts it and `wait()` finishes it."""

import os
import time
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers
import numpy as np
from mlx.utils import tree_flatten, tree_map

import mlx_optim as optim
from benchmarks import language
from benchmarks.launches import launches
from benchmarks.workloads import METHODS

OURS, OURS_COMPILED, OURS_FALLBACK = "mlx_optim", "mlx_optim in mx.compile", "mlx_optim, fallback"
THEIRS, THEIRS_COMPILED = "mlx.optimizers", "mlx.optimizers in mx.compile"
TORCH, OPTAX, UNIT = "PyTorch", "optax jitted", "our AdamW"

_random = np.random.default_rng(0)


def noise(scale, shape):
    """NumPy draws it far faster than MLX's CPU back end."""
    return mx.array(scale * _random.standard_normal(shape, np.float32))


class Weights(nn.Module):
    def __init__(self, shapes):
        super().__init__()
        self.weights = [noise(0.02, shape) for shape in shapes]


def nbytes(tree):
    return sum(array.nbytes for _, array in tree_flatten(tree))


class Contender:
    def timed(self):
        """The milliseconds until the call returns, and until the step is done."""
        start = time.perf_counter()
        self.launch()
        launched = time.perf_counter()
        self.wait()
        return 1e3 * (launched - start), 1e3 * (time.perf_counter() - start)

    def details(self):
        return {}


class OnMlx(Contender):
    """Without shapes, the step is the transformer's, with its forward and backward pass."""

    def __init__(self, shapes, dtype, optimizer, compiled=False, max_norm=None):
        mx.random.seed(0)
        self.model = model = Weights(shapes) if shapes else language.Transformer()
        model.set_dtype(getattr(mx, dtype))
        self.state = [model.state, optimizer.state]
        if shapes:
            self.input = tree_map(
                lambda p: noise(0.01, p.shape).astype(p.dtype), model.parameters()
            )
        else:
            self.input = next(language.batches(0))
        optimizer.init(model.parameters())
        mx.eval(self.state, self.input)

        def step(given):
            gradients = (
                given if shapes else nn.value_and_grad(model, language.loss_fn)(model, given)[1]
            )
            if max_norm is not None:
                gradients, _ = mlx.optimizers.clip_grad_norm(gradients, max_norm)
            optimizer.update(model, gradients)

        self._step = mx.compile(step, self.state, self.state) if compiled else step

    def launch(self):
        self._step(self.input)

    def wait(self):
        mx.eval(self.state)

    def details(self):
        self.launch()
        per_tensor = launches(self.state).total() / len(tree_flatten(self.model.parameters()))
        self.wait()
        allocated = self.allocated()
        return {
            "peak MB": (nbytes([self.state, self.input]) + allocated) / 1e6,
            "allocated, % of weights": 100 * allocated / nbytes(self.model.parameters()),
            "launches per tensor": per_tensor,
        }

    def allocated(self):
        mx.synchronize()
        before = mx.get_active_memory()
        mx.reset_peak_memory()
        self.timed()
        return max(0, mx.get_peak_memory() - before)


def ours(case, shapes, compiled=False, kernels=True):
    method = METHODS[case.method]
    if not kernels:
        os.environ["MLX_OPTIM_KERNELS"] = "0"
    optimizer = getattr(optim, method.ours)(**method.options, precision=case.precision)
    if method.max_norm:
        clip = optim.transforms.clip_by_global_norm(method.max_norm)
        optimizer.configure(transforms=[clip], skip_nonfinite=True)
    return OnMlx(shapes, case.dtype, optimizer, compiled)


def our_adamw(case, shapes):
    return ours(replace(case, method="AdamW"), shapes)


def theirs(case, shapes, compiled=False):
    method = METHODS[case.method]
    optimizer = getattr(mlx.optimizers, method.in_mlx)(**method.options)
    return OnMlx(shapes, case.dtype, optimizer, compiled, method.max_norm)


class OnTorch(Contender):
    def __init__(self, case, shapes, **implementation):
        import torch

        method, device = METHODS[case.method], torch.accelerator.current_accelerator(True)
        options = {"dtype": getattr(torch, case.dtype), "device": device}
        weights = [0.02 * torch.randn(shape, **options) for shape in shapes]
        for weight in weights:
            weight.grad = 0.01 * torch.randn_like(weight)
        optimizer = getattr(torch.optim, method.in_torch)(weights, 1e-3, **implementation)

        def launch():
            if method.max_norm:
                torch.nn.utils.clip_grad_norm_(weights, method.max_norm)
            optimizer.step()

        self.launch = launch
        self.wait = torch.accelerator.synchronize if device else lambda: None


def torch_muon(case, shapes, in_float32=False):
    """It takes only matrices, and has no option for the dtype of its iterations."""
    import torch

    if in_float32:  # the process is this contender's alone
        torch.Tensor.bfloat16 = torch.Tensor.clone
    return OnTorch(case, [shape for shape in shapes if len(shape) == 2])


def has_bfloat16_products():
    """Without them in hardware, PyTorch's Muon takes minutes for one step on `dense`."""
    import torch

    on_cpu = any(has for name, has in torch.cpu.get_capabilities().items() if "bf16" in name)
    return on_cpu or torch.accelerator.is_available()


class OnJax(Contender):
    def __init__(self, case, shapes):
        import jax
        import optax

        def draw(scale):
            normal = np.random.default_rng(0).normal
            return [jax.numpy.asarray(normal(0, scale, shape), case.dtype) for shape in shapes]

        def step(weights, state, gradients):
            changes, state = optimizer.update(gradients, state, weights)
            return optax.apply_updates(weights, changes), state

        optimizer, weights = getattr(optax, METHODS[case.method].in_optax)(1e-3), draw(0.02)
        self._step, self._gradients = jax.jit(step, donate_argnums=(0, 1)), draw(0.01)
        self._carried = weights, optimizer.init(weights)
        self.wait = lambda: jax.block_until_ready(self._carried)

    def launch(self):
        self._carried = self._step(*self._carried, self._gradients)


def contenders_for(case):
    """By name, a function from the case and its shapes to a contender."""
    method, makers = METHODS[case.method], {OURS: ours}
    if case.workload == "tiny×10":  # only for the scaling: one trace of it all takes minutes
        return makers
    makers[OURS_COMPILED] = partial(ours, compiled=True)
    makers[OURS_FALLBACK] = partial(ours, kernels=False)
    if method.in_mlx:
        makers |= {THEIRS: theirs, THEIRS_COMPILED: partial(theirs, compiled=True)}
    if case.workload == "transformer":
        return makers
    if method.in_torch == "AdamW" and find_spec("torch"):
        makers[f"{TORCH} fused"] = partial(OnTorch, fused=True)
    elif method.in_torch == "Muon" and find_spec("torch"):
        if case.workload != "dense" or has_bfloat16_products():
            makers[f"{TORCH}, bfloat16 iterations"] = torch_muon
        makers[f"{TORCH}, float32 iterations"] = partial(torch_muon, in_float32=True)
    elif method.in_torch and find_spec("torch"):
        makers[f"{TORCH} foreach"] = partial(OnTorch, foreach=True)
        makers[f"{TORCH} loop"] = partial(OnTorch, foreach=False)
    if method.in_optax and find_spec("optax"):
        makers[OPTAX] = OnJax
    if case.most_time:
        makers[UNIT] = our_adamw
    return makers
