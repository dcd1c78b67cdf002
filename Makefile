# Each target sets up what it needs in $(VENV). On a machine with a CUDA build of MLX, see the README.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint bench builders

demo: $(VENV)/.has-demo
	$(BIN)/python examples/digits.py

test: $(VENV)/.has-test
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4

lint: $(VENV)/.has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks.speed $(ARGS)

builders: $(VENV)/.has-test
	$(BIN)/python tools/generate_builders.py

$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -e ".[$*]"
	@touch $@

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || { \
	  echo "mlx_optim needs Python 3.11 or newer, but '$(PYTHON)' is: $$($(PYTHON) -V 2>&1)"; \
	  echo "Install a newer one and name it, as in: make $(MAKECMDGOALS) PYTHON=python3.12"; \
	  exit 1; }
	@[ "$$(uname)" = Darwin ] || command -v g++ >/dev/null || \
	  echo "Note: MLX needs g++ to fuse kernels on Linux. Without it all is slower, and launch tests fail."
	$(PYTHON) -m venv $(VENV) || { rm -f $@; exit 1; }
