"""What is timed: parameter shapes, and the optimizers that update them."""

from collections.abc import Callable
from dataclasses import dataclass

import mlx.optimizers

import mlx_optim as optim

_GPT2_BLOCK = [(2304, 768), (768, 768), (3072, 768), (768, 3072), (2304,), (3072,), *[(768,)] * 6]

SHAPES = {
    "dense": _GPT2_BLOCK * 4,
    "lora": [(576, 8), (8, 576)] * 210,
    "tiny": [(64,)] * 1000,
    "tiny×10": [(64,)] * 10_000,
}


@dataclass(frozen=True)
class Case:
    method: str
    workload: str
    dtype: str = "float32"
    targets: tuple[float, float] | None = None
    """The speed-ups that we aim for, over `mlx.optimizers` plain and compiled."""

    def __str__(self):
        return f"{self.method}, {self.workload}, {self.dtype}"


@dataclass(frozen=True)
class Method:
    ours: Callable
    theirs: Callable
    max_norm: float | None = None
    """`mlx.optimizers` clips by a call of its own, and has no guard."""


def _adamw(**options):
    return lambda: optim.AdamW(1e-3, bias_correction=True, **options)


def _their_adamw():
    return mlx.optimizers.AdamW(1e-3, bias_correction=True)


METHODS = {
    "AdamW": Method(_adamw(), _their_adamw),
    "AdamW + clip + guard": Method(
        _adamw(transforms=[optim.transforms.clip_by_global_norm(1.0)], skip_nonfinite=True),
        _their_adamw,
        max_norm=1.0,
    ),
    "Adafactor": Method(optim.Adafactor, mlx.optimizers.Adafactor),
    "Muon": Method(lambda: optim.Muon(1e-3), lambda: mlx.optimizers.Muon(1e-3)),
}

CASES = [
    Case("AdamW", "dense", targets=(2, 1)),
    Case("AdamW", "lora", targets=(5, 1)),
    Case("AdamW", "tiny", targets=(8, 1)),
    Case("AdamW", "dense", "bfloat16", targets=(1.5, 2)),
    Case("AdamW", "lora", "bfloat16", targets=(4, 2)),
    Case("AdamW", "tiny", "bfloat16"),
    Case("AdamW + clip + guard", "lora", targets=(4, 1)),
    Case("AdamW + clip + guard", "dense"),
    Case("Adafactor", "lora", targets=(5, 1.5)),
    Case("Muon", "lora", targets=(2, 1.5)),
    Case("AdamW", "transformer"),
    Case("AdamW", "transformer", "bfloat16"),
    Case("AdamW", "tiny×10"),
]
