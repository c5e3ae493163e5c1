PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet -c constraints.txt
# Each server that the tests start would compile the whole package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test lint peers fuzz neon image bench

# Flags go in ARGS: make run ARGS='--port 9000', make test ARGS='-k window'.
run: .venv/installed
	$(BIN)/normserve serve $(ARGS)

# The quick tests, on every core. ARGS=--all adds the slow ones, and ARGS='-n 0' keeps to one process.
test: .venv/test
	$(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist worksteal $(ARGS)

lint: .venv/lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# PyTorch and other projects' clients and tools, with which `make test ARGS=--all` skips less.
peers: .venv/peers

fuzz: .venv/test
	$(BIN)/pytest --all --hypothesis-profile=fuzz tests/codecs tests/api/v2/test_fuzz.py

neon:
	tests/backends/cpu/neon.sh

image:
	deploy/check-image.sh

bench: .venv/bench
	PYTHON=$(PYTHON) benchmarks/install-http-peers.sh
	$(BIN)/python -m benchmarks $(ARGS)

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) pip
	$(INSTALL) --editable '.[gles,onnx,s3,pocl]'
	touch $@

.venv/test .venv/lint .venv/peers .venv/bench: .venv/installed
	$(INSTALL) --group $(@F)
	touch $@
