PYTHON ?= python3
BIN := .venv/bin

.PHONY: example test lint docs bench calibrate

example: .venv/runtime.stamp
	$(BIN)/betahat fit "body_mass_g ~ flipper_length_mm + species * sex" examples/penguins.csv

test: .venv/dev.stamp
	$(BIN)/pytest -q -n 2

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/dev.stamp
	$(BIN)/mkdocs build --strict

calibrate: .venv/dev.stamp
	$(BIN)/python -m calibration $(ARGS)

# These two variables pin a slow BLAS kernel where they are set.
bench: .venv/bench.stamp
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m benchmarks $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/runtime.stamp: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/%.stamp: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
