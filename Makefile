# Every target creates .venv if it needs to. Name an interpreter with PYTHON=/path/to/python3.11.
CONFIG ?= cartpole_per
SEED ?= 0
ARGS ?=
VENV ?= .venv
PYTHON ?=

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint requirements.lock
EXTRAS := dev,plot,video,bsuite,minatar,atari,bench
IS_311 := import sys; sys.exit(sys.version_info[:2] != (3, 11))

.PHONY: train test lint bench dev lock

train: $(VENV)/.installed
	$(BIN)/per-tfagents train --gin_file=$(CONFIG) --seed=$(SEED) $(ARGS)

test: dev
	$(BIN)/python -m pytest -n 2 --dist worksteal $(ARGS)

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: dev
	$(BIN)/python -m benchmarks.speed $(ARGS)

dev: $(VENV)/.installed-dev

# Needs uv.
lock:
	uv pip compile setup.py --all-extras --python-version 3.11 --no-header --no-annotate \
		--quiet --output-file requirements.lock

$(VENV)/.created:
	@for python in $(or $(PYTHON),python3.11 python3 python /usr/bin/python3.11); do \
		"$$python" -c '$(IS_311)' 2>/dev/null || continue; \
		found=$$python; \
		echo "Creating $(VENV) with $$python."; \
		"$$python" -m venv $(VENV) && touch $@ && exit 0; \
	done; \
	if [ -n "$$found" ]; then \
		echo "$$found cannot create a virtual environment. On Debian or Ubuntu, install python3.11-venv." >&2; \
	else \
		echo "No Python 3.11 was found, and TF-Agents and Reverb have no release for a later one." >&2; \
		echo "Install it, or name it: make $(MAKECMDGOALS) PYTHON=/path/to/python3.11" >&2; \
	fi; \
	exit 1

$(VENV)/.installed: $(VENV)/.created setup.py requirements.lock
	@echo "Installing per_tfagents and TensorFlow. This takes a minute or two."
	$(INSTALL) --editable .
	@touch $@

$(VENV)/.installed-dev: $(VENV)/.created setup.py requirements.lock
	@echo "Installing per_tfagents with all its extras. This takes a few minutes."
	$(INSTALL) --editable '.[$(EXTRAS)]'
	@touch $@ $(VENV)/.installed
