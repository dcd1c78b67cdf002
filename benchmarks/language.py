"""A small transformer that learns Python's own documentation, one byte at a time."""

import time
from contextlib import nullcontext
from functools import cache
from pydoc_data.topics import topics

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten

import mlx_optim as optim

CONTEXT, BATCH, VOCABULARY = 32, 16, 128


class Transformer(nn.Module):
    def __init__(self, width=64, depth=2):
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, width)
        self.positions = nn.Embedding(CONTEXT, width)
        self.blocks = [Block(width) for _ in range(depth)]
        self.norm = nn.RMSNorm(width)
        self.head = nn.Linear(width, VOCABULARY, bias=False)

    def __call__(self, tokens):
        x = self.tokens(tokens) + self.positions.weight
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norms = [nn.RMSNorm(width), nn.RMSNorm(width)]
        self.attention = nn.MultiHeadAttention(width, num_heads=2)
        self.up = nn.Linear(width, 4 * width, bias=False)
        self.down = nn.Linear(4 * width, width, bias=False)

    def __call__(self, x):
        y = self.norms[0](x)
        x = x + self.attention(y, y, y, mask="causal")
        return x + self.down(nn.relu(self.up(self.norms[1](x))))


def loss_fn(model, windows):
    logits = model(windows[:, :-1]).astype(mx.float32)
    return nn.losses.cross_entropy(logits, windows[:, 1:], reduction="mean")


def loss_in_float32(model, windows):
    """The loss with the weights cast up first. Their gradients come back in their own dtype.

    MLX's CPU back end has no fast half-precision matrix product, and this way the optimizer is
    the only thing that differs between precisions.
    """
    weights = model.parameters()
    model.set_dtype(mx.float32)
    loss = loss_fn(model, windows)
    model.update(weights)
    return loss


@cache
def corpus():
    """Training bytes, and held-out windows from every tenth passage. Repeated lines are dropped."""
    lines = dict.fromkeys(line for name in sorted(topics) for line in topics[name].splitlines())
    text = np.frombuffer("\n".join(lines).encode("ascii", "replace"), np.uint8).astype(np.int32)
    length = 32 * (CONTEXT + 1)
    passages = text[: len(text) // length * length].reshape(-1, length)
    held_out = np.arange(len(passages)) % 10 == 0
    return passages[~held_out].ravel(), mx.array(passages[held_out].reshape(-1, CONTEXT + 1)[::3])


def batches(seed):
    text, random = corpus()[0], np.random.default_rng(seed)
    while True:
        starts = random.integers(len(text) - CONTEXT - 1, size=(BATCH, 1))
        yield mx.array(text[starts + np.arange(CONTEXT + 1)])


def train(make_optimizer, steps, seed=0, dtype=mx.float32, evaluations=1, width=64):
    """Trains a new model. Returns held-out losses by step, and what a step and the state cost."""
    mx.random.seed(seed)
    model = Transformer(width)
    model.set_dtype(dtype)
    optimizer = make_optimizer(model)
    captured = [model.state, optimizer.state]
    differentiate = nn.value_and_grad(model, loss_in_float32)
    differentiate = mx.compile(lambda x, f=differentiate: f(model, x), model.state, model.state)
    # Other programs disturb processor time less, but it would miss a GPU's work.
    clock = time.process_time if mx.default_device() == mx.cpu else time.perf_counter
    curve, times, data = {}, [], batches(seed)
    for step in range(1, steps + 1):
        start = clock()
        mx.eval(gradients := differentiate(next(data))[1])
        optimizer.update(model, gradients)
        mx.eval(captured)
        times.append(clock() - start)
        if step % max(1, steps // evaluations) == 0:
            curve[step] = held_out_loss(model, optimizer)
    size = sum(p.size for _, p in tree_flatten(model.parameters()))
    state = sum(array.nbytes for _, array in tree_flatten(optimizer.state))
    return {
        "curve": curve,
        "step_ms": 1e3 * np.mean(times[len(times) // 2 :]),
        "state_bytes": state / size,
    }


def held_out_loss(model, optimizer):
    is_averaged = isinstance(optimizer, optim.Updatable)
    with optimizer.averaged(model) if is_averaged else nullcontext():
        return loss_in_float32(model, corpus()[1]).item()
