"""A drop-in for `mlx.optimizers`: `import mlx_optim.compat as optim`.

The names, signatures, defaults, state layout and float32 numbers are MLX's. Each optimizer also
takes `transforms`, `groups`, `skip_nonfinite` and `precision` as keywords.
"""

from mlx_optim.compat import optimizers, schedulers
from mlx_optim.compat.optimizers import *  # noqa: F403
from mlx_optim.compat.schedulers import *  # noqa: F403

__all__ = ["optimizers", "schedulers"]
__all__ += optimizers.__all__
__all__ += schedulers.__all__
