# Each target sets up .venv from uv.lock first. Pass options as ARGS: make run ARGS="gemm --rounds 3"

UV := $(or $(shell command -v uv),.tools/bin/uv)
PYTHON := .venv/bin/python

# CUDA 13 needs driver 580 and compute capability 7.5; CUDA 12 needs driver 525.
CUDA := $(shell nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null | \
	awk -F', *' '$$1 + 0 >= 525 { extra = $$1 + 0 >= 580 && $$2 + 0 >= 7.5 && extra != "cuda12" ? "cuda13" : "cuda12" } END { print extra }')
SYNC := $(UV) sync --quiet --frozen --inexact --compile-bytecode \
	$(addprefix --extra ,pocl $(CUDA) $(EXTRAS)) $(addprefix --group ,$(DEV_GROUPS))

.PHONY: run test lint gate peers env dev-env

run: env
	@$(PYTHON) -m gpubench run $(ARGS)

# Tests that time a GPU need it to themselves.
test: dev-env
	$(PYTHON) -m pytest $(if $(CUDA),,-n 2 --dist loadfile) $(ARGS)

lint: dev-env
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	.venv/bin/lint-imports

gate: env
	$(PYTHON) benchmarks/gate_check.py

peers: env
	@$(PYTHON) -m benchmarks.peers $(ARGS)

env: $(UV)
	@$(SYNC) --no-dev

dev-env: $(UV)
	@$(SYNC)

.tools/bin/uv:
	python3 -m venv .tools
	.tools/bin/pip install --quiet uv
