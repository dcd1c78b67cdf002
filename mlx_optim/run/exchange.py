"""What the ranks of a run exchange: their settings, accumulated gradients, and shards to save."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import mlx.core as mx
from mlx.nn.layers.base import Module
from mlx.utils import tree_flatten

from mlx_optim.core.updatable import Updatable
from mlx_optim.distributed import Sharded
from mlx_optim.distributed.collectives import Collectives
from mlx_optim.errors import BuildError
from mlx_optim.precision.slots import decode
from mlx_optim.run.config import RunConfig
from mlx_optim.run.ranks import Ranks
from mlx_optim.storage.shards import Gatherer
from mlx_optim.training import Accumulate
from mlx_optim.tree.model import index_model
from mlx_optim.tree.paths import Tree, dotted
from mlx_optim.tree.shards import shardings_of


class AccumulateOverRanks(Accumulate[Any]):
    """Each rank sums its own micro-batches, and the ranks exchange only the sums."""

    KIND = Accumulate.KIND

    def _means_to_apply(self, means: list[mx.array]) -> list[mx.array]:
        return Collectives.unchained(mx.distributed.init()).average(means)

    @property
    def has_sums(self) -> bool:
        return bool(self._store.scalars()["position"])

    def share_sums(self) -> None:
        """Average the accumulated sums over the ranks, since only rank 0's are saved."""
        if not self.has_sums:
            return
        for _, entry in sorted(self._store.entries.items(), key=lambda item: dotted(item[0])):
            (mean,) = self._means_to_apply([decode(entry, self._slot)])
            entry.update(self._stored_like(entry, mean))
            mx.eval(entry)


def optimizer_for(model: Tree, optimizer: Updatable, ranks: Ranks) -> Updatable:
    """Check that the optimizer can train the model, and return the one to use on these ranks."""
    if not isinstance(optimizer, Updatable):
        raise BuildError(
            f"Trainer takes one of this package's optimizers, not {type(optimizer).__name__}. "
            "Those of mlx.optimizers have counterparts in mlx_optim.compat."
        )
    if not named_weights(model):
        raise BuildError("The model has no trainable parameters.")
    if any(isinstance(part, Sharded) for part in optimizer._walk()):
        raise BuildError("Trainer cannot run Sharded. To divide a run, use shard_weights(model).")
    if ranks.size == 1 or is_sharded(model) or not isinstance(optimizer, Accumulate):
        return optimizer
    return AccumulateOverRanks(optimizer.optimizer, optimizer.steps, precision=optimizer.precision)


def facts_of(config: RunConfig, settings: dict[str, Any], optimizer: Updatable) -> dict[str, str]:
    """What the ranks must agree on, beside the weights. Each has its own batches and folder."""
    shared = {name: getattr(config, name) for name in RunConfig.__annotations__ if name != "folder"}
    facts = {name: json.dumps(x, sort_keys=True) for name, x in (shared | settings).items()}
    for name in settings:  # the `repr` of code other than a schedule may be arbitrary
        if '"code":' in facts[name] and not name.endswith(".lr"):
            facts[name] = "code"
    return facts | {
        "the optimizer's step": str(int(optimizer.step)),
        "the first learning rate": f"{float(optimizer.learning_rate):.4g}",
    }


def is_sharded(model: Tree) -> bool:
    return bool(shardings_of(index_model(model)))


def named_weights(model: Tree, trainable_only: bool = True) -> dict[str, mx.array]:
    if isinstance(model, Module):
        module: Any = model
        tree = module.trainable_parameters() if trainable_only else module.parameters()
        return dict(tree_flatten(tree))
    index = index_model(model)
    left_out = index.frozen if trainable_only else ()
    return {dotted(p): index.arrays[at] for p, at in index.routes().items() if at not in left_out}


def with_whole_weights(
    model: Tree, trainable_only: bool, ranks: Ranks, write: Callable[[Mapping[str, mx.array]], None]
) -> None:
    """Call `write` on rank 0 with the whole weights. Other ranks send their shards."""
    index, named = index_model(model), named_weights(model, trainable_only)
    if not (shardings := shardings_of(index)):
        return ranks.on_first(lambda: write(named))
    gatherer = Gatherer(shardings)
    own = {path: x for path, x in zip(index.paths, index.arrays) if dotted(path) in named}
    weights = {dotted(path): x for path, x in gatherer.weights(own).items()}
    with gatherer.saving("") as writes:
        if writes:
            write(weights)
