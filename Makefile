PYTHON ?= python3
SEED ?= 1
BIN := .venv/bin
READY := .venv/.ready
LIBTPU := .venv/libtpu
WHEELS := .venv/wheels
WORKFLOWS := $(patsubst %,tests/fuzz/test_%.py,against campaign declarations examples hidden_faults problems rare_failures several_outputs smoke) \
	tests/corpus/test_reproducer.py tests/corpus/test_tidy.py tests/targets/test_far.py tests/oracles/test_front_ends.py \
	tests/oracles/test_samples.py tests/strategies/test_validity.py

.PHONY: fuzz test test-workflows test-detection test-builtin test-browser test-cluster test-npu test-libtpu test-package lint bench docs

# Fuzzes the default set of real kernels for a minute.
fuzz: $(READY)
	$(BIN)/tilefuzz run --time 60 --seed $(SEED)

# Many tests wait for a timeout or a slow kernel, so there is one more process than there are cores.
test: $(READY)
	$(BIN)/pytest -n $$(($$(nproc) + 1)) --dist worksteal $(addprefix --ignore=,$(WORKFLOWS))

# Campaigns, pairs, smoke tests, reproducers and the like, which start many processes or compile many shapes.
test-workflows: $(READY)
	$(BIN)/pytest -n $$(($$(nproc) + 1)) --dist worksteal $(WORKFLOWS)

# Whole runs on faulty kernels: is each fault found, shrunk to its minimum, explained, and told apart from others?
test-detection: $(READY)
	$(BIN)/pytest -n auto --dist worksteal $(patsubst %,tests/heavy/test_%.py,detection shrinking explain own_ops outside_events llm_ops)

# Runs the third-party kernels that ship as targets, the slow interpreters, programs, and torch on a stand-in device.
test-builtin: $(READY)
	$(BIN)/pytest -n auto --dist worksteal $(patsubst %,tests/heavy/test_%.py,builtin pallas triton programs standin_device seed_forms)

# Installs the last commit, from a wheel and from a git URL, into fresh environments.
test-package: $(READY)
	$(BIN)/pytest -n auto tests/heavy/test_package.py

# Opens the HTML report in the Chromium on PATH.
test-browser: $(READY)
	$(BIN)/pytest tests/heavy/test_browser.py

# Left to itself Ray contacts outside addresses, so it runs offline. Mounts hide files from its nodes, and fill a disk.
test-cluster: $(READY)
	unshare --map-root-user --net --mount $(BIN)/pytest tests/heavy/test_cluster.py tests/heavy/test_full_disk.py

# The wheel is only read. Installed without CANN, it would break `import torch`.
test-npu: $(READY)
	$(BIN)/pip download --quiet --no-deps --dest $(WHEELS) torch-npu==2.13.0
	TORCH_NPU_WHEEL=$$(echo $$PWD/$(WHEELS)/torch_npu-2.13.0-*.whl) $(BIN)/pytest -n auto tests/heavy/test_npu_contract.py

# Left to itself libtpu queries the cloud's metadata server. So it stays off the environment's path, and runs offline.
test-libtpu: $(READY) $(LIBTPU)/libtpu
	PYTHONPATH=$$PWD/$(LIBTPU) unshare --map-root-user --net $(BIN)/pytest -n auto tests/heavy/test_libtpu.py

$(LIBTPU)/libtpu: | $(READY)
	$(BIN)/pip install --quiet --no-deps --target $(LIBTPU) libtpu==0.0.42.1

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Reproduces the figures in docs/results.md.
bench: $(READY)
	for each in public_reports llm_ops detection verdicts ablation baselines false_alarms speed scaling far own_ops examples gradients outside listing jobs kills memory campaign; do \
		$(BIN)/python benchmarks/$$each.py || exit; \
	done
	if [ -n "$(KERNELBENCH)" ]; then $(BIN)/python benchmarks/kernelbench.py "$(KERNELBENCH)"; else echo "SKIPPED kernelbench.py: set KERNELBENCH to a checkout"; fi

docs: $(READY)
	$(BIN)/python -m tilefuzz.fuzz.reporting.op_reference > docs/reference.md

$(READY): pyproject.toml requirements-dev.txt
	@$(PYTHON) -c 'import sys; sys.version_info < (3, 11) and sys.exit("tilefuzz needs Python 3.11 or later. Name one with make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --requirement requirements-dev.txt --editable .
	touch $@
