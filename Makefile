PYTHON ?= python3
BIN := .venv/bin

.PHONY: example test test-pandas2 lint docs bench calibrate

example: .venv/runtime.stamp
	$(BIN)/betahat fit "body_mass_g ~ flipper_length_mm + species * sex" examples/penguins.csv

test: .venv/dev.stamp
	$(BIN)/pytest -q -n 2

# The oldest pandas that betahat supports stands in a folder of its own, ahead of the environment's.
PANDAS2 := PYTHONPATH=$(CURDIR)/.venv/pandas2
PANDAS_TESTS := tests/test_pairings.py tests/test_package.py tests/core/test_input.py tests/core/test_column_types.py \
	tests/core/test_summary.py tests/core/test_many.py tests/general/test_new_rows.py tests/general/test_marginal_means.py \
	tests/files/test_typed_files.py tests/results/test_report.py \
	tests/results/test_result_table.py tests/files/test_sklearn_estimator.py

test-pandas2: .venv/dev.stamp .venv/pandas2.stamp
	$(PANDAS2) $(BIN)/python -c "import pandas; assert pandas.__version__.startswith('2.2.')"
	$(PANDAS2) $(BIN)/pytest -q -n 2 $(PANDAS_TESTS)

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

.venv/pandas2.stamp: | $(BIN)/pip
	$(BIN)/pip install --quiet --no-deps --upgrade --target .venv/pandas2 "pandas==2.2.*" pytz tzdata
	touch $@

.venv/%.stamp: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
