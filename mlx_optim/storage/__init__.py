"""Files: this package's own format, and the optimizer states of MLX and mlx-rs."""

from mlx_optim.storage.files import load_optimizer, load_run, save_optimizer, save_run

__all__ = ["load_optimizer", "load_run", "save_optimizer", "save_run"]
