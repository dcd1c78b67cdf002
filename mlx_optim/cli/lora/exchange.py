"""What a run on several ranks exchanges: accumulated gradients, and shards that are to be saved."""

from collections.abc import Callable, Mapping
from typing import Any

import mlx.core as mx

from mlx_optim.cli.lora import model as models
from mlx_optim.cli.lora.ranks import Ranks
from mlx_optim.distributed.collectives import Collectives
from mlx_optim.precision.slots import Slot, converted, decode, storage_of
from mlx_optim.storage.shards import Gatherer
from mlx_optim.training import Accumulate
from mlx_optim.tree.model import index_model
from mlx_optim.tree.paths import dotted
from mlx_optim.tree.shards import shardings_of


class AccumulateOverRanks(Accumulate[Any]):
    """Each rank sums its own micro-batches, and the ranks exchange only the sums."""

    KIND = Accumulate.KIND

    def _means_to_apply(self, means: list[mx.array]) -> list[mx.array]:
        return Collectives(mx.distributed.init(), is_traced=True, is_chained=False).average(means)

    @property
    def is_within_batch(self) -> bool:
        return bool(self._store.scalars()["position"])

    def share_sums(self) -> None:
        """Average the accumulated sums over the ranks, since only rank 0's are saved."""
        if not self.is_within_batch:
            return
        for _, entry in sorted(self._store.entries.items(), key=lambda item: dotted(item[0])):
            (mean,) = self._means_to_apply([decode(entry, self._slot)])
            storage = storage_of(Slot.signed(mean.shape), self.precision)
            entry.update(converted(mean, self._slot, storage))
            mx.eval(entry)


def with_whole_weights(
    model: Any, ranks: Ranks, write: Callable[[Mapping[str, mx.array]], None]
) -> None:
    """Call `write` on rank 0 with the whole trained weights. Other ranks send their shards."""
    index = index_model(model)
    if not (shardings := shardings_of(index)):
        return ranks.on_first(lambda: write(models.trainable(model)))
    gatherer, trained = Gatherer(shardings), models.trainable(model)
    own = {path: x for path, x in zip(index.paths, index.arrays) if dotted(path) in trained}
    weights = {dotted(path): x for path, x in gatherer.weights(own).items()}
    with gatherer.saving("") as writes:
        if writes:
            write(weights)
