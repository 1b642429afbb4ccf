# Each target makes the venv it needs. PYTHON= picks the interpreter, ARGS= goes to the command.
PYTHON ?= python3
ARCH ?= arm64 amd64
BENCHMARKS ?= verdicts client search agent

PYTHON_TAG := $(shell $(PYTHON) -c 'import sys; print("%d.%d" % sys.version_info[:2])')
ifeq ($(PYTHON_TAG),)
$(error $(PYTHON) does not run; name a Python 3.10 to 3.13 with PYTHON=)
endif
VENV := .venv-$(PYTHON_TAG)
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check --no-deps --no-compile
PYTEST := $(BIN)/python -m pytest -q
# The tests mostly wait, so two workers share a core.
WORKERS ?= $(shell $(PYTHON) -c 'import os; print(min(2 * os.cpu_count(), 8))')
PARALLEL = --numprocesses=$(WORKERS) --dist=worksteal
IN_ORDER = --numprocesses=$(WORKERS) --dist=load --maxschedchunk=1
PIN := uv pip compile --quiet --generate-hashes --no-header --no-annotate --python-version 3.10 \
	--python-platform linux

# The tests start Python hundreds of times, and each start would compile what it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: help demo test lint test-systemd test-vllm test-gpu test-package bench deb pins clean
.NOTPARALLEL:

help: ## this list
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | expand -t 15

demo: $(VENV)/.runtime ## the daemon against a simulated vLLM; no root, systemd or GPU
	@$(BIN)/jetspec demo $(ARGS)

test: $(VENV)/.dev ## the tests that need no root
	$(PYTEST) $(PARALLEL) $(ARGS)

lint: $(VENV)/.dev ## ruff, mypy --strict and the import contracts
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/mypy packaging/deb
	$(BIN)/lint-imports

test-systemd: $(VENV)/.dev ## as root: scenarios under a real systemd, in containers
	$(PYTEST) -rs -m systemd $(IN_ORDER) $(ARGS)

test-vllm: $(VENV)/.dev ## as root: a real vLLM on the CPU, under that systemd
	$(PYTEST) -rs -m vllm --timeout=1800 $(ARGS)

test-gpu: $(VENV)/.runtime ## a CUDA vLLM with toy models; no root or network
	$(BIN)/python -m tests.gpu $(ARGS)

test-package: $(VENV)/.dev ## as root: the wheel, the Debian package, monitoring and the playbook
	$(PYTEST) -rs -m package $(IN_ORDER) --timeout=900 $(ARGS)

bench: $(VENV)/.dev ## the benchmarks, one after another; BENCHMARKS= picks
	set -e; for name in $(BENCHMARKS); do $(BIN)/python -m benchmarks.$$name; done

deb: $(VENV)/.dev ## dist/jetspec_VERSION_ARCH.deb; ARCH= picks arm64 or amd64
	$(BIN)/python packaging/deb/build.py $(ARCH)

pins: ## pin the requirements again after a change to pyproject.toml; needs uv
	$(PIN) pyproject.toml -o requirements/runtime.txt
	$(PIN) requirements/build.in -o requirements/build.txt
	$(PIN) pyproject.toml --extra dev -c requirements/runtime.txt -c requirements/build.txt \
		-o requirements/dev.txt

clean: ## remove the venvs and what was built
	rm -rf .venv-* build dist

$(VENV)/.runtime: requirements/build.txt requirements/runtime.txt pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 10) and "jetspec needs Python 3.10 or later; name one with PYTHON=")'
	$(PYTHON) -m venv $(VENV)
	$(PIP) --require-hashes -r requirements/build.txt
	$(PIP) --require-hashes --no-build-isolation -r requirements/runtime.txt
	$(PIP) --no-build-isolation --editable .
	@touch $@

$(VENV)/.dev: $(VENV)/.runtime requirements/dev.txt
	$(PIP) --require-hashes --no-build-isolation -r requirements/dev.txt
	@touch $@
