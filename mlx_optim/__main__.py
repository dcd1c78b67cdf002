"""`python -m mlx_optim COMMAND`."""

from mlx_optim.cli import main

raise SystemExit(main())
