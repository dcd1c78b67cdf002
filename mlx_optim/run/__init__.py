"""Train any model in a folder, from which the run resumes exactly.

`Trainer` and `RunConfig` are all that a script needs. The rest is for a command built on them.
"""

from mlx_optim.run.batches import Batch
from mlx_optim.run.config import RunConfig
from mlx_optim.run.folder import Folder
from mlx_optim.run.ranks import Ranks, together
from mlx_optim.run.trainer import Trainer

__all__ = ["Batch", "Folder", "Ranks", "RunConfig", "Trainer", "together"]
