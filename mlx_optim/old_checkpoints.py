"""What the checkpoints of earlier releases lack, or hold in another form."""

import mlx.core as mx

_ADDED_OPTIONS = {
    "DecoupledDecay": ("cautious_decay",),
    "Muon": ("batch_axes", "ns_coefficients", "ns_dtype", "eps"),
    "RAdam": ("decoupled_weight_decay",),
}


def omitted_options(optimizer: type) -> list[str]:
    """The options that an older file may omit, and that then had their default values."""
    ours = (base for base in optimizer.__mro__ if base.__module__.startswith("mlx_optim."))
    return [name for base in ours for name in _ADDED_OPTIONS.get(base.__name__, ())]


def is_format_1(scales: mx.array) -> bool:
    """Format 1 has a row of scales for its eight-bit slots, where format 2 has a column."""
    return scales.ndim == 1


def dequantize_format_1(blocks: mx.array, scales: mx.array) -> mx.array:
    """A value is `±scale·(code/127)²`, or `scale·(code/255)⁴` if the codes are unsigned."""
    codes = blocks.astype(mx.float32)
    level = codes * mx.abs(codes) / 127**2 if blocks.dtype == mx.int8 else (codes / 255) ** 4
    return level * scales[:, None].astype(mx.float32)
