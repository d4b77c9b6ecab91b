# Every target creates .venv if it needs to, with a Python that has Reverb if there is one.
# Name another with PYTHON=/path/to/python, and give it a folder of its own with VENV=.venv-3.13.
CONFIG ?= cartpole_per
SEED ?= 0
ARGS ?=
VENV ?= .venv
PYTHON ?=
PEERS ?= .venv-peers
DOCS ?= .venv-docs

BIN := $(VENV)/bin
EXTRAS := dev,plot,video,box2d,bsuite,minatar,atari,minari,minigrid,mujoco,robotics,bench
SOURCES := $(VENV)/.created setup.py $(wildcard locks/tensorflow-*.txt)
COMPILE := uv pip compile --no-header --no-annotate --quiet
LOCK := $(COMPILE) setup.py --all-extras
PRINT_VERSION := import sys; assert sys.version_info >= (3, 10); print(sys.version.split()[0])

.PHONY: train test lint bench dev docs lock notebook stack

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

# Fails on a broken link or anchor. It reads the package's source, and needs no TensorFlow.
docs: $(DOCS)/.installed
	NO_MKDOCS_2_WARNING=1 $(DOCS)/bin/mkdocs build
	@echo "To read and search it: python3 -m http.server --bind 127.0.0.1 --directory site"

# Needs uv. Each stack is resolved for its oldest Python.
lock:
	$(LOCK) --python-version 3.10 --output-file locks/tensorflow-2.15.txt
	$(LOCK) --python-version 3.12 --output-file locks/tensorflow-2.22.txt
	$(COMPILE) locks/docs.in --python-version 3.10 --output-file locks/docs.txt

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

$(DOCS)/.installed: locks/docs.txt
	@echo "Installing MkDocs into $(DOCS)."
	$(or $(PYTHON),$$(scripts/find-python 3.13 3.12 3.11 3.10)) -m venv $(DOCS)
	$(if $(shell command -v uv),uv pip install --python $(DOCS),$(DOCS)/bin/pip install) --quiet -r $<
	@touch $@

$(VENV)/.installed: $(SOURCES)
	@echo "Installing per_tfagents and TensorFlow into $(VENV). This takes a minute or two."
	@$(BIN)/python scripts/stack.py install
	@touch $@

$(VENV)/.installed-dev: $(SOURCES)
	@echo "Installing per_tfagents with all its extras into $(VENV). This takes a few minutes."
	@$(BIN)/python scripts/stack.py install $(EXTRAS)
	@touch $@ $(VENV)/.installed
