"""Muon for the hidden matrices, and AdamW for the rest."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
from mlx.nn.layers.embedding import Embedding

from mlx_optim.multi.optimizer import MultiOptimizer
from mlx_optim.optimizers import AdamW, Muon
from mlx_optim.options.scalars import Scalar
from mlx_optim.transforms.base import Transform
from mlx_optim.tree.model import spellings, survey
from mlx_optim.tree.paths import Selector, Tree, check_selector, selects


def muon_with_adamw(
    model: Tree,
    lr: Scalar = 0.02,
    adamw_lr: Scalar = 3e-4,
    *,
    weight_decay: Scalar = 0.01,
    exclude: Selector = ("*head.*", "*classifier.*", "output.*", "*embed*"),
    transforms: Sequence[Transform] = (),
    skip_nonfinite: bool = False,
    **options: Any,
) -> MultiOptimizer:
    """`Muon` for the hidden matrices, and `AdamW` with bias correction for everything else.

    A hidden matrix has two or more axes, is not in an `nn.Embedding`, and is not selected by
    `exclude`, which should name the output layer. Other options go to both optimizers.
    """
    index, exclude = survey(model), check_selector(exclude)
    outer: list[str] = []
    for position, (path, array) in enumerate(zip(index.paths, index.arrays)):
        names, owner = spellings(path, index), index.owner(position)
        if (owner and isinstance(owner[0], Embedding)) or any(
            selects(exclude, n, array) for n in names
        ):
            outer += names
    hidden = _HiddenMatrices(tuple(outer))
    muon = Muon(lr, weight_decay=weight_decay, **options)
    adamw = AdamW(adamw_lr, weight_decay=weight_decay, bias_correction=True, **options)
    return MultiOptimizer(
        [muon, adamw], [hidden], transforms=transforms, skip_nonfinite=skip_nonfinite
    )


@dataclass(frozen=True)
class _HiddenMatrices:
    outer: tuple[str, ...]

    def __call__(self, name: str, array: mx.array) -> bool:
        return array.ndim >= 2 and name not in self.outer
