"""What is timed: parameter shapes, and the optimizers that update them."""

from dataclasses import dataclass, field

_GPT2_BLOCK = [(2304, 768), (768, 768), (3072, 768), (768, 3072), (2304,), (3072,), *[(768,)] * 6]

SHAPES = {
    "dense": _GPT2_BLOCK * 4,
    "lora": [(576, 8), (8, 576)] * 210,
    "tiny": [(64,)] * 1000,
    "tiny×10": [(64,)] * 10_000,
}


@dataclass(frozen=True)
class Method:
    """One rule's class in each library, if it has one."""

    ours: str
    in_mlx: str | None = None
    in_torch: str | None = None
    options: dict = field(default_factory=lambda: {"learning_rate": 1e-3})
    """For ours and MLX's. PyTorch and optax get the learning rate and their defaults."""
    max_norm: float | None = None
    """We clip and guard. The others clip by a call of their own, and have no guard."""
    in_optax: str | None = None


_CORRECTED = {"learning_rate": 1e-3, "bias_correction": True}

METHODS = {
    "AdamW": Method("AdamW", "AdamW", "AdamW", _CORRECTED, in_optax="adamw"),
    "cautious AdamW": Method("AdamW", options=_CORRECTED | {"cautious": True}),
    "AdamW + clip + guard": Method("AdamW", "AdamW", "AdamW", _CORRECTED, max_norm=1.0),
    "RMSprop": Method("RmsProp", "RMSprop", "RMSprop"),
    "Adamax": Method("Adamax", "Adamax", "Adamax"),
    "NAdam": Method("NAdam", None, "NAdam"),
    "Adafactor": Method("Adafactor", "Adafactor", "Adafactor", {}, in_optax="adafactor"),
    "Novograd": Method("Novograd", in_optax="novograd"),
    "LAMB": Method("LAMB", in_optax="lamb"),
    "AdamP": Method("AdamP"),
    "Muon": Method("Muon", "Muon", "Muon"),
}


@dataclass(frozen=True)
class Case:
    method: str
    workload: str
    dtype: str = "float32"
    precision: str = "float32"
    targets: tuple[float | None, float | None] = (None, None)
    """The speed-ups that we aim for, over PyTorch's fastest and over compiled `mlx.optimizers`."""
    most_rounds: int | None = None
    most_time: float | None = None
    """The time that we aim for, in units of our AdamW's on the same tensors."""

    def __str__(self):
        state = "" if self.precision == "float32" else f", {self.precision} state"
        return f"{self.method}, {self.workload}, {self.dtype}{state}"


CASES = [
    Case("AdamW", "dense", targets=(1.1, 4)),
    Case("AdamW + clip + guard", "dense", targets=(1.35, 4)),
    Case("AdamW", "dense", "bfloat16", targets=(0.9, 10)),
    Case("AdamW", "dense", "bfloat16", "bfloat16", targets=(1.3, 10)),
    Case("AdamW", "dense", "bfloat16", "int8", targets=(0.55, 10)),
    Case("AdamW", "lora", targets=(0.95, 3)),
    Case("AdamW", "tiny", targets=(0.6, 1.5)),
    Case("RMSprop", "dense", targets=(2, None)),
    Case("Adamax", "dense", targets=(2, None)),
    Case("NAdam", "dense", targets=(2, None)),
    Case("Adafactor", "dense", targets=(1.15, 1.15), most_time=2.0),
    Case("Novograd", "dense", most_time=1.3),
    Case("LAMB", "dense", most_time=2.2),
    Case("AdamP", "dense", most_time=2.5),
    Case("cautious AdamW", "dense", most_time=2.0),
    Case("AdamW", "lora", "bfloat16"),
    Case("AdamW + clip + guard", "lora"),
    Case("Adafactor", "lora"),
    Case("LAMB", "lora"),
    Case("Muon", "lora"),
    Case("Muon", "dense", targets=(None, 1), most_rounds=6),
    Case("AdamW", "transformer"),
    Case("AdamW", "tiny×10"),
]
