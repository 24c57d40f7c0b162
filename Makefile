PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
OUT ?= runs/quickstart
LOWEST ?= .venv/lowest
NEW_ENOUGH := -c 'import sys; sys.exit(sys.version_info < (3, 11))'
QUARTO := $(or $(shell command -v quarto),.venv/bin/quarto)

# Passed through the environment, so that a file name is never read as shell code.
export DATA OUT
export PATH := $(PATH):$(CURDIR)/.venv/bin

.PHONY: quickstart test lint docs export bench install lowest gpu-wheels gpu-check

# A .venv whose Python is gone or too old, or that has no installer, is made again.
VENV_WORKS := $(shell $(BIN)/python $(NEW_ENOUGH) 2>/dev/null && { test -x $(BIN)/uv || test -x $(BIN)/pip; } && echo yes)
ifndef VENV_WORKS
.PHONY: $(INSTALLED)
endif

quickstart: $(INSTALLED) ## Compare four banks over three seeds, on `stories` or on DATA=file
	@$(BIN)/neurobench run compare "data.source=$${DATA:-stories}" --out "$$OUT$${DATA:+-$$(basename "$$DATA" | tr -c '[:alnum:]\n-' _)}"

test: $(INSTALLED) ## pytest, the notebooks' examples and the Rust tests
	cargo test --quiet
	OMP_NUM_THREADS=1 $(BIN)/nbdev_test $$($(BIN)/python -c 'import triton' 2>/dev/null && echo --flags triton)
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --dist worksteal

lint: $(INSTALLED) ## Style, types, import layers, and that the package is what the notebooks export
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	cargo fmt --check
	cargo clippy --quiet --all-targets --features python -- -D warnings
	$(BIN)/python .ci/check_export.py

docs: $(INSTALLED) $(QUARTO) ## Render the site into _docs/ from stored outputs, and check its links
	$(BIN)/neurobench site --manual

export: $(INSTALLED) ## Write the package from the notebooks
	$(BIN)/nbdev-export

bench: $(INSTALLED)
	$(BIN)/neurobench bench

lowest: $(INSTALLED) ## Run the jobs and commands with the lowest versions that pyproject.toml allows; downloads a torch
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python "$(LOWEST)"
	$(BIN)/uv pip install --quiet --python "$(LOWEST)/bin/python" --resolution lowest-direct --only-binary :all: \
		--requirements pyproject.toml --extra tensorboard --extra wandb
	"$(LOWEST)/bin/python" .ci/lowest.py

gpu-wheels: ## With a network: fetch what a bare GPU machine lacks; PAPERMILL=1 adds what the train job needs
	$(PYTHON) .ci/gpu_check.py fetch $(if $(PAPERMILL),--papermill)

gpu-check: ## With no network, Jupyter or Rust: GPU tests and benchmarks, into gpu-check/
	$(PYTHON) .ci/gpu_check.py run

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt Cargo.toml Cargo.lock $(shell find rust_src -name "*.rs")
ifndef VENV_WORKS
	@$(PYTHON) $(NEW_ENOUGH) 2>/dev/null || { echo "neurobench needs Python 3.11 or later, and $(PYTHON) is" \
		"$$($(PYTHON) --version 2>&1 | grep '^Python' || echo missing); name another, as in make PYTHON=python3.12" >&2; exit 1; }
	$(PYTHON) -m venv --clear .venv
endif
	test -x $(BIN)/uv || $(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode --constraints constraints.txt \
		--reinstall-package neurobench --editable '.[dev]'
	touch $@

# Only if the machine has no Quarto. conda-forge's build runs only inside its environment.
.venv/bin/quarto: | $(INSTALLED)
	@command -v micromamba >/dev/null || { echo "make docs needs Quarto (quarto.org), or micromamba to install it" >&2; exit 1; }
	micromamba create --yes --quiet --prefix "$(CURDIR)/.venv/quarto" --channel conda-forge quarto=1.9
	mkdir -p $(@D)
	printf '#!/bin/sh\nexec micromamba run --prefix "%s" quarto "$$@"\n' "$(CURDIR)/.venv/quarto" > $@
	chmod +x $@
