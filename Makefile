# Needs only Python 3.11 or newer, pip and make.
PYTHON ?= python3
# Each test process starts clusters of its own, so more than a few only get in each other's way.
PYTEST_ARGS ?= --numprocesses auto --maxprocesses 4 --dist loadgroup

BIN := .venv/bin
LOCK := requirements.lock
INSTALLED := .venv/.installed

.PHONY: setup tools run test test-slow test-gpu-coverage test-integration test-faults compat lint stubs docs lock gpu-wheels

setup: $(INSTALLED)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Baton needs Python 3.11 or newer: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

# The lock is used as constraints, so a CPU build of torch brings no CUDA libraries with it.
$(INSTALLED): $(LOCK) pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --constraint $(LOCK) --editable '.[worker,dev]'
	touch $@

run: setup
	$(BIN)/baton demo $(ARGS)

test: setup
	$(BIN)/pytest $(PYTEST_ARGS) -m 'not slow and not integration'

test-slow: setup
	$(BIN)/pytest $(PYTEST_ARGS) -m 'slow and not pretended_gpu and not integration'

# The GPU's code on a pretended GPU. docs/gpu.md gives the reason for each line that is not run.
COVERAGE := COVERAGE_RCFILE=tests/gpu.coveragerc $(BIN)/coverage
test-gpu-coverage: setup
	$(COVERAGE) erase
	$(COVERAGE) run -m pytest $(PYTEST_ARGS) -m pretended_gpu tests/worker_runtime
	$(COVERAGE) combine --quiet
	$(COVERAGE) report

# Each script installs some outside programs under build/tools, and does nothing the second time.
TOOLS := $(patsubst scripts/tools/%.sh,build/tools/%.installed,$(wildcard scripts/tools/*.sh))

build/tools/%.installed: scripts/tools/%.sh | $(INSTALLED)
	mkdir -p build/tools
	bash $< build/tools/$*
	touch $@

tools: $(TOOLS)

test-integration: setup tools
	$(BIN)/pytest $(PYTEST_ARGS) -m integration tests/integration

SEEDS ?= 10000
test-faults: setup
	$(BIN)/python -m scheduler_svc.sim.fuzz 0 $(SEEDS)

# Compares names, flags and fields with the release's. `test-slow` also runs its programs and files.
compat: setup
	$(BIN)/pytest --quiet tests/compatibility/test_surface.py

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

stubs: setup
	$(BIN)/python scripts/generate_stubs.py

docs: setup
	$(BIN)/python scripts/generate_settings_reference.py

# For `python benchmarks/gpu.py --wheels build/gpu-wheels`, on a GPU's machine that has no network.
GPU_PYTHON ?= 3.12
GPU_PLATFORMS ?= manylinux_2_31_x86_64 manylinux_2_28_x86_64 manylinux_2_17_x86_64 manylinux2014_x86_64
gpu-wheels:
	rm -rf build/gpu-wheels
	$(PYTHON) -m pip download --quiet --no-deps --only-binary :all: --python-version $(GPU_PYTHON) \
		$(addprefix --platform ,$(GPU_PLATFORMS)) --constraint $(LOCK) \
		--requirement benchmarks/gpu/packages/carried.txt --dest build/gpu-wheels

# Keeps the versions that still fit. `make lock ARGS=--upgrade` moves all but torch.
lock:
	$(PYTHON) -m venv build/lock
	build/lock/bin/python -m pip install --quiet uv
	echo 'torch==2.13.0' | build/lock/bin/uv pip compile pyproject.toml --constraint - \
		--extra worker --extra dev --universal --python-version 3.11 --no-annotate --quiet \
		--custom-compile-command 'make lock' --output-file $(LOCK) $(ARGS)
