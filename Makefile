# PYTHON only installs uv, if there is none. uv then finds or downloads the version in .python-version.
PYTHON ?= python3
UV ?= $(or $(shell command -v uv),.uv/bin/uv)
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install demo test faults lint gpu-check

install: $(INSTALLED)

.uv/bin/uv:
	$(PYTHON) -m venv .uv
	.uv/bin/pip install --quiet --constraint constraints.txt uv

$(INSTALLED): pyproject.toml constraints.txt .python-version | $(filter .uv/bin/uv,$(UV))
	$(BIN)/python --version 2>/dev/null | grep -qF " $$(cat .python-version)." || $(UV) venv --clear .venv
	$(UV) pip install --quiet --python .venv --compile-bytecode --constraints constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/python -m orchestrator.sweep --out runs/demo

# The tests with real Ray and servers leave cores idle, so the others run beside them, on one thread and at the lowest priority.
test: install
	log=$$(mktemp); \
	PYTHON_CPU_COUNT=1 OMP_NUM_THREADS=1 nice -n 19 $(BIN)/pytest -m 'not multiprocess' -p no:cacheprovider >$$log 2>&1 & \
	trap "kill $$!; exit 130" INT TERM; \
	RAY_worker_niceness=0 $(BIN)/pytest -m multiprocess; status=$$?; \
	wait $$! || status=1; \
	cat $$log; rm $$log; exit $$status

faults: install
	POPSEG_KILLS=20 $(BIN)/pytest tests/test_faults.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The checks that need a GPU, the most informative first. They download nothing. `make test` has the others.
gpu-check: install
	$(BIN)/pytest --verbose tests/device/test_1_graphs.py tests/device/test_2_trials.py
	mkdir -p runs
	$(BIN)/python -m benchmarks --quick --dataset voc --json runs/gpu-benchmarks.json
