# Every target sets up .venv first. For another PyTorch: make demo TORCH=torch==2.11.0
PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin

.PHONY: demo test test-long lint bench gpu

demo: .venv/.installed
	$(BIN)/python -m revstep

test: .venv/.installed
	OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -q -n 2 --dist worksteal -p no:benchmark

test-long: .venv/.installed
	OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -q -n auto --dist worksteal -p no:benchmark -m long
	$(BIN)/python -m pytest -q -n auto --dist worksteal -p no:benchmark -m emulator --emulate-gpu
	for plan in batches small large; do \
		$(BIN)/python -m pytest -q -n auto --dist worksteal -p no:benchmark \
			-m 'interpreter and not long' --launch-plan $$plan || exit 1; \
	done

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/.installed
	$(BIN)/python -m pip install -q -e '.[peers]'
	$(BIN)/python -m pytest -q bench -m 'not gpu' --benchmark-quiet

gpu: .venv/.installed
	$(BIN)/python -m bench.gpu

.venv/.installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "revstep needs Python 3.11 or later: run make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q '$(TORCH)'
	$(BIN)/python -m pip install -q -e '.[dev]'
	touch $@
