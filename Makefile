# Each target sets up what it needs in $(VENV). For an NVIDIA GPU, add BACKEND=cuda12 or cuda13.
NEW_ENOUGH := -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null
# On a Mac, python3 may be the system's old one though a newer one is installed.
PYTHON ?= $(shell for name in python3 python3.14 python3.13 python3.12 python3.11; do \
  $$name $(NEW_ENOUGH) && echo $$name && exit; done; echo python3)
VENV ?= .venv$(if $(BACKEND),-$(BACKEND))
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip --quiet --disable-pip-version-check
PYTEST := $(BIN)/python -m pytest -q -n auto --maxprocesses 4
# Tests read real models' chat templates from this package. Its code, which needs PyTorch, never runs.
CHAT_TEMPLATES := trl==1.20.0
# Tests start many processes, and pip leaves it to the first of them to compile what they import.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all lint docs bench sanitize builders check-install

demo: $(VENV)/.has-demo
	$(BIN)/python examples/digits.py

test: $(VENV)/.has-test
	$(PYTEST) -m "not slow" $(ARGS)

test-all: test
	$(PYTEST) --compile-all

lint: $(VENV)/.has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --platform linux
	$(BIN)/mypy --platform darwin --cache-dir .mypy_cache/darwin

docs: $(VENV)/.has-docs
	$(BIN)/python tools/build_docs.py

bench: $(VENV)/.has-bench $(if $(RIVALS),$(VENV)/.has-rivals)
	$(BIN)/python -m benchmarks.speed $(ARGS)

sanitize: $(VENV)/.has-test
	PYTHON=$(BIN)/python tools/sanitize.sh address,undefined
	PYTHON=$(BIN)/python tools/sanitize.sh thread

builders: $(VENV)/.has-test
	$(BIN)/python tools/generate_builders.py

check-install: | $(BIN)/python
	PYTHON=$(abspath $(BIN))/python tools/check_install.sh

$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(PIP) install --no-compile -e ".[$*]"
	$(if $(filter test,$*),$(PIP) install --no-compile --no-deps $(CHAT_TEMPLATES))
ifdef BACKEND
	$(PIP) uninstall --yes mlx-cpu
	$(PIP) install --force-reinstall "mlx[$(BACKEND)]"
endif
	@touch $@

$(BIN)/python:
	@$(PYTHON) $(NEW_ENOUGH) || { \
	  echo "mlx_optim needs Python 3.11 or newer, but '$(PYTHON)' is: $$($(PYTHON) -V 2>&1)"; \
	  echo "Install a newer one and name it, as in: make $(MAKECMDGOALS) PYTHON=python3.12"; \
	  exit 1; }
	@[ "$$(uname)" = Darwin ] || command -v g++ >/dev/null || \
	  echo "Note: kernels are built with g++ on Linux. Without it all is slower, and their tests fail."
	$(PYTHON) -m venv $(VENV) || { rm -f $@; exit 1; }
