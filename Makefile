# Every target creates .venv if it needs to, with a Python that has Reverb if there is one.
# Name another with PYTHON=/path/to/python, and give it a folder of its own with VENV=.venv-3.13.
CONFIG ?= cartpole_per
SEED ?= 0
ARGS ?=
VENV ?= .venv
PYTHON ?=
PEERS ?= .venv-peers

BIN := $(VENV)/bin
EXTRAS := dev,plot,video,box2d,bsuite,minatar,atari,minari,minigrid,mujoco,robotics,bench
SOURCES := $(VENV)/.created setup.py $(wildcard locks/*.txt)
LOCK := uv pip compile setup.py --all-extras --no-header --no-annotate --quiet
PRINT_VERSION := import sys; assert sys.version_info >= (3, 10); print(sys.version.split()[0])

.PHONY: train test lint bench dev lock notebook stack

train: stack $(VENV)/.installed
	$(BIN)/per-tfagents train --gin_file=$(CONFIG) --seed=$(SEED) $(ARGS)

# XLA never frees a program, so the whole suite gets a new process for every three files.
# The defaults are tested with XLA as it ships, and the rest with its optimizations off.
test: stack dev
ifeq ($(ARGS),)
	XLA_FLAGS= $(BIN)/python -m pytest -q -n 2 tests/experiments/test_defaults.py
	find tests -name 'test_*.py' ! -name test_defaults.py | sort | \
		xargs -n 3 -P 2 $(BIN)/python -m pytest -q
else
	$(BIN)/python -m pytest -n 2 --dist worksteal $(ARGS)
endif

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: stack dev $(PEERS)/.installed
	$(BIN)/python -m benchmarks.speed --peers_python=$(PEERS)/bin/python $(ARGS)

dev: $(VENV)/.installed-dev

# Needs uv. Each stack is resolved for its oldest Python.
lock:
	$(LOCK) --python-version 3.10 --output-file locks/tensorflow-2.15.txt
	$(LOCK) --python-version 3.12 --output-file locks/tensorflow-2.22.txt

notebook: dev
	$(BIN)/jupytext --to notebook --update docs/tutorial.md

stack: $(VENV)/.created
	@have=$$($(BIN)/python -c '$(PRINT_VERSION)'); \
	if [ -n "$(PYTHON)" ] && [ "$$($(PYTHON) -c '$(PRINT_VERSION)')" != "$$have" ]; then \
		echo "$(VENV) has Python $$have. For $(PYTHON), remove it or name another VENV." >&2; \
		exit 1; \
	fi
	@$(BIN)/python scripts/stack.py describe

$(VENV)/.created:
	@python="$(or $(PYTHON),$$(scripts/find-python 3.11 3.10 3.13 3.12))"; \
	if ! "$$python" -c '$(PRINT_VERSION)' >/dev/null 2>&1; then \
		echo "No Python from 3.10 to 3.13 was found. On Debian or Ubuntu, install python3-venv." >&2; \
		echo "Or name one: make $(MAKECMDGOALS) PYTHON=/path/to/python" >&2; \
		exit 1; \
	fi; \
	"$$python" -m venv $(VENV) && touch $@

$(PEERS)/.installed: benchmarks/speed/peer_requirements.txt
	@echo "Installing PyTorch and the peers into $(PEERS). This can take several GB."
	$$(scripts/find-python 3.11 3.12 3.13) -m venv $(PEERS)
	$(PEERS)/bin/pip install --quiet --requirement $<
	@touch $@

$(VENV)/.installed: $(SOURCES)
	@echo "Installing per_tfagents and TensorFlow into $(VENV). This takes a minute or two."
	@$(BIN)/python scripts/stack.py install
	@touch $@

$(VENV)/.installed-dev: $(SOURCES)
	@echo "Installing per_tfagents with all its extras into $(VENV). This takes a few minutes."
	@$(BIN)/python scripts/stack.py install $(EXTRAS)
	@touch $@ $(VENV)/.installed
