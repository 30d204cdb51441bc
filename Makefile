PYTHON ?= python3
NAME ?= photos
SEED ?= 1
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt

.PHONY: demo example test tools lint chaos fuzz zoo bench gpu-check

demo: .venv/.base
	$(BIN)/headrace demo

example: .venv/.examples
	$(BIN)/python -m examples.$(NAME).run

# The tests start hundreds of processes, which share their bytecode, and wait on Kafka for much of their time.
test: lint
	@$(MAKE) --no-print-directory --jobs 2 tools .venv/.examples
	PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder

tools: .venv/.dev
	@sh tests/support/install-tools.sh
	@$(BIN)/python -m tests.support.environments

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

chaos: tools
	$(BIN)/python -m tests.chaos --seed $(SEED)

fuzz: .venv/.dev
	$(BIN)/python -m tests.schemas.fuzz -max_total_time=300

zoo: tools .venv/.zoo
	$(BIN)/python -m tests.zoo $(MODELS)

bench: tools .venv/.examples
	rm -f .cache/backlog.json
	for part in backlog plot latency settings growth report client executor lookup; do \
		$(BIN)/python -m benchmarks.$$part || exit; \
	done

# Runs in the Python that you name, which already has its GPU libraries: see docs/gpu.md.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check gpu-report.md

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Headrace needs Python 3.11 or later: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable .
	@touch $@

# Compiling all of PyTorch to bytecode would take longer than downloading it.
.venv/.examples: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --no-compile --editable '.[examples]'
	@touch $@ .venv/.base

.venv/.zoo: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --no-compile --editable '.[examples,zoo]'
	@touch $@ .venv/.examples .venv/.base

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable '.[dev,msk,otel,rtx]'
	@touch $@ .venv/.base
