"""Euclidean norms in float32 that neither overflow nor underflow."""

from collections.abc import Iterator, Sequence

import mlx.core as mx

from mlx_optim.quirks.fusion import boundary

# Joining small tensors costs one copy each, and saves several launches each.
_SMALL = 1 << 16
_JOINED = 1 << 20


def norm(array: mx.array, axes: Sequence[int] | None = None) -> mx.array:
    """‖array‖₂, or the norms over `axes`, which are kept with length 1."""
    keep = axes is not None
    largest = mx.maximum(mx.max(array, axes, keep), -mx.min(array, axes, keep))
    shrink = boundary(1 / mx.clip(largest.astype(mx.float32), 1e-30, 1e30))
    return mx.sqrt(mx.sum(mx.square(array.astype(mx.float32) * shrink), axes, keep)) / shrink


_fused_norm = mx.compile(norm)


def fallback_norm(arrays: Sequence[mx.array]) -> mx.array:
    """The norm of all the arrays' elements together, on the fallback."""
    norms = [_fused_norm(piece) for piece in _pieces(arrays)]
    if not norms:
        return mx.array(0.0)
    return norms[0] if len(norms) == 1 else _fused_norm(mx.stack(norms))


def _pieces(arrays: Sequence[mx.array]) -> Iterator[mx.array]:
    """The large arrays, and the small ones joined."""
    waiting: list[mx.array] = []
    waiting_size = 0
    for array in arrays:
        size = array.size
        if size > _SMALL:
            yield array
        elif size:
            waiting.append(array)
            waiting_size += size
            if waiting_size >= _JOINED:
                yield mx.concatenate(waiting, axis=None)
                waiting, waiting_size = [], 0
    if waiting:
        yield mx.concatenate(waiting, axis=None)
