"""MLX's private names."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

frozen_names: Callable[[Any], set[str]] = attrgetter("_no_grad")
"""The set in which `nn.Module.freeze` records a module's own frozen parameters."""

fully_sharded_names: Callable[[Any], list[str]] = attrgetter("_paths")
"""The dotted names of the parameters that a `FullyShardedModule` has divided."""

OPTIMIZER_ARITHMETIC = frozenset(
    (
        "_approximate_exp_moving_avg",
        "_compute_learning_rate",
        "_compute_rms",
        "_zeropower_via_newtonschulz5",
    )
)
"""Methods of `mlx.optimizers` that a subclass may have overridden."""

MULTI_OPTIMIZER_ROUTING = "_split_dictionary"
