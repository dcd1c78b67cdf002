"""Files: this package's own format, and the optimizer states of MLX and mlx-rs."""
