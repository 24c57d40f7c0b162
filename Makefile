PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
OUT ?= runs/quickstart
QUARTO := $(or $(shell command -v quarto),.venv/bin/quarto)

# Passed through the environment, so that a file name is never read as shell code.
export DATA OUT
export PATH := $(PATH):$(CURDIR)/.venv/bin

.PHONY: quickstart test lint docs export bench install gpu-wheels gpu-check

quickstart: $(INSTALLED) ## Compare four banks over three seeds, on `stories` or on DATA=file
	@$(BIN)/neurobench run compare "data.source=$${DATA:-stories}" --out "$$OUT$${DATA:+-$$(basename "$$DATA" | tr -c '[:alnum:]\n-' _)}"

test: $(INSTALLED) ## pytest, the notebooks' examples and the Rust tests
	cargo test --quiet
	OMP_NUM_THREADS=1 $(BIN)/nbdev_test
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

gpu-wheels: ## With a network: fetch what a bare GPU machine lacks; PAPERMILL=1 adds what the train job needs
	$(PYTHON) .ci/gpu_check.py fetch $(if $(PAPERMILL),--papermill)

gpu-check: ## With no network, Jupyter or Rust: GPU tests and benchmarks, into gpu-check/
	$(PYTHON) .ci/gpu_check.py run

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt Cargo.toml Cargo.lock $(wildcard rust_src/*.rs)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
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
