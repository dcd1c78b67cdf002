"""Stand-ins for Metal's primitives in `mx.fast`, which the CPU builds from many operations.

The conditions and the buffers are those of MLX 0.32.5. What only some chips fuse is left unfused.
"""

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import mlx.core as mx

from mlx_optim.memory.graph import Array, Node

ATTENTION_VJP = "ScaledDotProductAttentionVJP"
_HEAD_SIZES = {(96, 64), *((size, size) for size in (64, 72, 80, 96, 128, 192, 256))}
"""Those of the queries and of the values."""
_TILE = 1024

Kernel = Callable[[str, Sequence[mx.array], Sequence[mx.array]], list[mx.array]]
"""Takes a primitive's name, its inputs, and arrays with the shapes and types of its outputs."""


def stand_ins(kernel: Kernel, is_training: bool) -> dict[str, Callable[..., Any]]:
    """Each calls the real function too, which checks the arguments and gives the result's type."""
    functions: dict[str, Any] = {
        "scaled_dot_product_attention": partial(_attention, is_training),
        "cross_entropy": _cross_entropy,
        "rms_norm": _rms_norm,
        "rope": _rope,
    }
    return {name: partial(each, kernel, getattr(mx.fast, name)) for name, each in functions.items()}


def _with_vjp(forward: Callable[..., Any], vjp: Callable[..., Any], *arrays: mx.array) -> Any:
    custom: Any = mx.custom_function(forward)
    return custom.vjp(lambda inputs, *rest: vjp(*rest, *inputs))(list(arrays))[0]


def _cross_entropy(kernel: Kernel, real: Any, logits: mx.array, targets: mx.array) -> Any:
    return _with_vjp(
        lambda inputs: kernel("CrossEntropy", inputs, [real(logits, targets)]),
        lambda cotangents, losses, *x: kernel("CrossEntropyVJP", [*x, *losses, *cotangents], x[:1]),
        logits,
        targets,
    )


def _rms_norm(kernel: Kernel, real: Any, x: mx.array, weight: Any, eps: float, **_: Any) -> Any:
    output = real(x, weight, eps)
    return _with_vjp(
        lambda inputs: kernel("RMSNorm", inputs, [output]),
        lambda cotangents, _, *inputs: kernel("RMSNormVJP", [*inputs, *cotangents], inputs),
        *(each.astype(output.dtype) for each in (x, weight) if each is not None),
    )


def _rope(kernel: Kernel, real: Any, x: mx.array, *arguments: Any, **options: Any) -> Any:
    forms = [real(x, *arguments, **options)]
    return _with_vjp(
        lambda inputs: kernel("RoPE", inputs, forms),
        lambda cotangents, *_: kernel("RoPE", cotangents, forms),
        x,
    )


def _attention(
    is_training: bool,
    kernel: Kernel,
    real: Any,
    q: mx.array,
    k: mx.array,
    v: mx.array,
    **options: Any,
) -> Any:
    output = real(q, k, v, **options)
    masks = [x for x in options.values() if isinstance(x, mx.array)]  # sinks too
    is_plain = not masks and options.get("window_size", -1) < 0
    if not _is_fused(q, v, is_training, is_plain):
        return output
    forms = [output.swapaxes(1, 2), mx.zeros(q.shape[:-1])]

    def forward(qkv: list[mx.array]) -> list[mx.array]:
        by_token, logsumexp = kernel("ScaledDotProductAttention", [*qkv, *masks], forms)
        return [by_token.swapaxes(1, 2), logsumexp]

    def backward(cotangents: Any, outputs: Any, *qkv: mx.array) -> list[mx.array]:
        return kernel(ATTENTION_VJP, [*qkv, *outputs, cotangents[0]], qkv)

    return _with_vjp(forward, backward, *(x.astype(output.dtype) for x in (q, k, v)))


def _is_fused(q: mx.array, v: mx.array, is_training: bool, is_plain: bool) -> bool:
    if (q.shape[-1], v.shape[-1]) not in _HEAD_SIZES or not 8 < q.shape[2] <= v.shape[2]:
        return False
    if not is_training:
        return q.shape[-1] <= 128  # larger heads are faster unfused
    return is_plain and os.environ.get("MLX_SDPA_VJP_FALLBACK", "0") == "0"


def attention_workspace(node: Node) -> list[Array]:
    """The backward pass takes a tile of the queries and a tile of the keys at a time."""
    q, k, v = node.inputs[:3]
    tile = int(os.environ.get("MLX_SDPA_VJP_BLOCK") or _TILE)
    queries, keys, every_head = min(tile, q.shape[2]), min(tile, k.shape[2]), q.shape[:2]
    scores = (*every_head, queries, keys)
    tiles = [(*every_head, n, x.shape[3]) for n, x in ((queries, q), (keys, k), (keys, v))]
    in_float32 = [scores, q.shape[:-1], q.shape, k.shape, v.shape]  # the last three are sums
    if q.itemsize != 4:
        in_float32 += [tiles[0], (*k.shape[:2], keys, k.shape[3])]
    in_own_type = [scores, scores, *tiles]  # the probabilities, and the gradients of each
    return [*(Array(x, 4) for x in in_float32), *(Array(x, q.itemsize) for x in in_own_type)]
