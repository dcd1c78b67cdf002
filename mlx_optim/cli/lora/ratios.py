"""How far an update moves each tensor, as a share of its size.

It compares a sample of each tensor before and after. Holding whole tensors, or measuring within
the step, would keep the update from reusing their memory.
"""

import math
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_optim.cli.lora import model as models

PREFIX = "update_ratio/"
"""In the log, a tensor's name follows this."""
_SAMPLED, _LOGGED = 1024, 3

Samples = dict[str, Any]


def sample(model: Any) -> Samples:
    """Sample each trainable tensor, at the same positions on every call."""
    samples = {}
    for name, weight in models.trainable(model).items():
        count = min(weight.size, _SAMPLED)
        flat = np.random.default_rng(0).choice(weight.size, count, replace=False)
        shaped = weight if weight.ndim else weight[None]  # flattening may copy it
        values = shaped[tuple(map(mx.array, np.unravel_index(flat, shaped.shape)))]
        samples[name] = np.array(values.astype(mx.float32), np.float64)
    return samples


def largest_ratios(before: Samples, after: Samples) -> dict[str, float]:
    """Return the largest ratios of update RMS to weight RMS. An update from all zeros gives 1."""
    ratios = {}
    with np.errstate(invalid="ignore"):
        for name, old in before.items():
            change = float(np.linalg.norm(after[name] - old))
            ratios[PREFIX + name] = change / (float(np.linalg.norm(old)) or change or 1)
    ranked = sorted(ratios.items(), key=lambda item: -math.inf if math.isnan(item[1]) else -item[1])
    return dict(ranked[:_LOGGED])
