"""A model with the tensors of a Llama, since the check must run without mlx-lm."""

import math
from typing import NamedTuple

import mlx.core as mx
from mlx.nn.layers.activations import silu
from mlx.nn.layers.base import Module
from mlx.nn.layers.embedding import Embedding
from mlx.nn.layers.linear import Linear
from mlx.nn.layers.normalization import RMSNorm
from mlx.nn.losses import cross_entropy

_HEAD, _RANK = 64, 8
_MOST_BYTES_PER_PARAMETER = 24  # float32 state, plus the most that Metal's queue retains


class Size(NamedTuple):
    width: int
    layers: int
    tokens: int

    def parameters(self, layers: int) -> int:
        """The vocabulary is eight times the width."""
        return (13 * layers + 16) * self.width**2


def size_for_device() -> Size:
    """On a GPU, choose the widest 16 layers that fit.

    Metal's queue can retain all of a small model's tensors, which would give a misleading peak.
    """
    if mx.default_device() == mx.cpu:
        return Size(width=256, layers=16, tokens=8)
    device = mx.device_info()
    memory = int(device.get("max_recommended_working_set_size") or device["total_memory"])
    widest = math.isqrt(memory // _MOST_BYTES_PER_PARAMETER // Size(1, 16, 0).parameters(16))
    return Size(width=min(widest // 256 * 256, 2048), layers=16, tokens=128)


class _Projection(Module):
    def __init__(self, inputs: int, outputs: int, is_adapted: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.linear = Linear(inputs, outputs, bias=False)
        if is_adapted:
            self.lora_a = mx.random.normal((inputs, _RANK)) / math.sqrt(inputs)
            self.lora_b = mx.zeros((_RANK, outputs))

    def __call__(self, x: mx.array) -> mx.array:
        y: mx.array = self.linear(x)
        return y + (x @ self.lora_a @ self.lora_b).astype(y.dtype) if "lora_a" in self else y


class _Layer(Module):
    def __init__(self, width: int, is_adapted: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.norms = [RMSNorm(width), RMSNorm(width)]
        self.attention = [_Projection(width, width, is_adapted) for _ in range(4)]
        self.gate, self.up = (_Projection(width, 3 * width, is_adapted) for _ in range(2))
        self.down = _Projection(3 * width, width, is_adapted)

    def __call__(self, x: mx.array) -> mx.array:
        h, (*inputs, output) = self.norms[0](x), self.attention
        q, k, v = (mx.unflatten(each(h), -1, (-1, _HEAD)).swapaxes(1, 2) for each in inputs)
        mixed = mx.fast.scaled_dot_product_attention(q, k, v, scale=_HEAD**-0.5, mask="causal")
        x = x + output(mixed.swapaxes(1, 2).flatten(-2))
        h = self.norms[1](x)
        return x + self.down(silu(self.gate(h)) * self.up(h))


class Transformer(Module):
    """A bfloat16 model. Adapters, if any, are float32 and the rest is frozen, as in mlx-lm."""

    def __init__(self, size: Size, is_adapted: bool = False) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.embedding = Embedding(8 * size.width, size.width)
        self.layers = [_Layer(size.width, is_adapted) for _ in range(size.layers)]
        self.head = Linear(size.width, 8 * size.width, bias=False)
        self.apply(lambda x: x if x.ndim == 2 and _RANK in x.shape else x.astype(mx.bfloat16))
        if is_adapted:
            self.freeze().unfreeze(keys=["lora_a", "lora_b"])


def loss(model: Transformer, tokens: mx.array) -> mx.array:
    x = model.embedding(tokens[:, :-1])
    for layer in model.layers:
        x = layer(x)
    return cross_entropy(model.head(x).astype(mx.float32), tokens[:, 1:], reduction="mean")
