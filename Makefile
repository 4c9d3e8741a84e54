# A target sets up what it needs, in .venv. Pass further arguments with ARGS, as in `make demo ARGS="--seed 1"`.
PYTHON ?= python3
BIN := .venv/bin
# `make smoke cluster LONG=no` leaves out the tests marked `long`, as CI does.
TIER = $@$(if $(filter no,$(LONG)), and not long)
SERVERS ?= .venv/servers
PROGRAMS ?= .venv/programs
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt

.PHONY: demo test browser smoke cluster triton vllm programs environments gpu test-gpu lint docs bench

demo: .venv/.base
	$(BIN)/rollwright demo $(ARGS)

test: .venv/.dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal -m "not (browser or smoke or cluster or triton or vllm or programs or environments or gpu)" $(ARGS)

smoke: .venv/.dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --maxschedchunk 1 -m "$(TIER)" $(ARGS)

browser cluster gpu: .venv/.dev
	$(BIN)/pytest -m "$(TIER)" $(ARGS)

# Triton has a folder of its own, since PyTorch and bitsandbytes would import it in every other test.
triton: .venv/.dev .venv/triton/.ready
	OMP_NUM_THREADS=1 TRITON_INTERPRET=1 PYTHONPATH=$(abspath .venv/triton) $(BIN)/pytest tests/gpu -m triton $(ARGS)

vllm: .venv/.dev $(SERVERS)/.ready
	ROLLWRIGHT_TEST_SERVERS=$(abspath $(SERVERS))/bin/python $(BIN)/pytest -m vllm $(ARGS)

programs: .venv/.dev $(PROGRAMS)/.ready
	OMP_NUM_THREADS=1 ROLLWRIGHT_TEST_PROGRAMS=$(abspath $(PROGRAMS)) $(BIN)/pytest tests/programs $(ARGS)

# verifiers 0.4 needs the MCP SDK 2, and its older releases and OpenEnv the SDK 1. So each pair has a Python of its own,
# which sees the packages of .venv behind its own.
environments: .venv/verifiers+mcp/.ready .venv/verifiers-legacy+openenv/.ready
	OMP_NUM_THREADS=1 .venv/verifiers+mcp/bin/python -m pytest -m environments \
		tests/environments/test_verifiers.py tests/environments/test_mcp.py $(ARGS)
	OMP_NUM_THREADS=1 .venv/verifiers-legacy+openenv/bin/python -m pytest -m environments \
		tests/environments/test_verifiers_legacy.py tests/environments/test_openenv.py $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/mkdocs build

docs: .venv/.base
	$(BIN)/python scripts/config_reference.py > docs/config.md

# It installs nothing, so that it runs with no network, and on the PyTorch that a GPU machine already has.
test-gpu:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) scripts/test_gpu.py $(ARGS)

bench: .venv/.dev
	$(BIN)/python benchmarks/compare.py $(ARGS)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: set PYTHON.")'
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing Rollwright and PyTorch into .venv; the first time takes a few minutes."
	$(INSTALL) --editable .
	touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing Rollwright, PyTorch and the tools for development into .venv; the first time takes a few minutes."
	$(INSTALL) --editable '.[dev]'
	touch .venv/.base $@

.venv/triton/.ready: constraints.txt | $(BIN)/pip
	$(INSTALL) --no-deps --upgrade --target $(@D) triton
	touch $@

.venv/verifiers+mcp/.ready .venv/verifiers-legacy+openenv/.ready: pyproject.toml constraints.txt | .venv/.dev
	$(BIN)/python -m venv $(@D)
	$(BIN)/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
		> "$$($(@D)/bin/python -c 'import site; print(site.getsitepackages()[0])')/base.pth"
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt \
		--editable ".[$$(echo $(notdir $(@D)) | tr + ,)]"
	touch $@

$(SERVERS)/.ready: scripts/install_test_servers.py | .venv/.base
	@echo "Installing vLLM for the CPU into $(SERVERS); it takes a few minutes and 4.3 GB."
	$(PYTHON) -m venv $(SERVERS)
	$(SERVERS)/bin/python $<
	touch $@

$(PROGRAMS)/.ready: tests/programs/requirements.txt tests/programs/npm.txt | $(BIN)/pip
	@echo "Installing five agent programs into $(PROGRAMS); it needs npm."
	$(PYTHON) -m venv $(PROGRAMS)
	$(PROGRAMS)/bin/python -m pip install --quiet --disable-pip-version-check --requirement $<
	npm install --silent --no-audit --no-fund --global --prefix $(PROGRAMS) $$(cat tests/programs/npm.txt)
	touch $@
