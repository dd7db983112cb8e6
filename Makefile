PYTHON ?= python3
BIN := .venv/bin
STAMP := .venv/.installed
# tests/support/scheduling.py assigns the tests to the workers. WORKERS=0 runs them in a single process.
WORKERS ?= auto
# Other installed packages register plugins too, which would take seconds to import in every process.
PLUGINS := --disable-plugin-autoload -p anyio -p pytest_asyncio.plugin -p hypothesispytest -p timeout -p xdist
PYTEST := PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest $(PLUGINS)
PARALLEL := --numprocesses $(WORKERS) --dist loadgroup --no-loadscope-reorder

.PHONY: bench install install-ag-ui-client test test-fast demo lint

install: $(STAMP)

$(STAMP): pyproject.toml
	@test -x $(BIN)/python || $(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
		"raybus needs Python 3.11 or later. Name one: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[dev]'
	@touch $@

# The tests of AG-UI use its official client, which requires Node.
install-ag-ui-client:
	npm install --prefix tests/ag_ui_client --no-package-lock --ignore-scripts --no-audit --no-fund

test: install
	$(PYTEST) -ra $(or $(ARGS),$(PARALLEL))

test-fast: install
	$(PYTEST) $(PARALLEL) --fast $(ARGS)

demo: install
	@$(BIN)/python examples/pipeline.py

.venv-bench/.installed: pyproject.toml benchmarks/requirements.txt
	test -x .venv-bench/bin/pip || $(PYTHON) -m venv .venv-bench
	.venv-bench/bin/python -m pip install --quiet --disable-pip-version-check \
		--editable '.[redis,nats,otel,web,llm]' --requirement benchmarks/requirements.txt
	@touch $@

bench: .venv-bench/.installed
	PATH="$$PATH:/usr/sbin" .venv-bench/bin/python benchmarks/suite.py $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# A real model and its server have a separate environment, because PyTorch takes several gigabytes.
MODEL_VENV ?= .venv-model
.PHONY: install-model test-model

install-model: $(MODEL_VENV)/.installed

$(MODEL_VENV)/.installed: Makefile pyproject.toml
	test -x $(MODEL_VENV)/bin/pip || $(PYTHON) -m venv $(MODEL_VENV)
	$(MODEL_VENV)/bin/python -m pip install --quiet --disable-pip-version-check 'transformers[serving]>=5.27' torch \
		sentence-transformers --editable .
	$(MODEL_VENV)/bin/hf download HuggingFaceTB/SmolLM2-135M-Instruct --local-dir $(MODEL_VENV)/model \
		--include '*.json' --include model.safetensors
	$(MODEL_VENV)/bin/hf download sentence-transformers/all-MiniLM-L6-v2 --local-dir $(MODEL_VENV)/embedding-model \
		--include '*.json' --include model.safetensors --include vocab.txt
	@touch $@

test-model: install install-model
	MODEL_VENV=$(MODEL_VENV) $(BIN)/python -m pytest tests/integration/real_model.py \
		tests/integration/real_embeddings.py $(ARGS)
