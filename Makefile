PYTHON ?= python3
PYTHON312 ?= python3.12
GPU_PYTHON ?= $(if $(wildcard .venv/.ready),.venv/bin/python,$(PYTHON))
GPU_LOG ?= gpu.log
SEED ?= 1
BIN := .venv/bin
READY := .venv/.ready
LIBTPU := .venv/libtpu
PYPTO := .venv/pypto
WHEELS := .venv/wheels
WORKFLOWS := $(patsubst %,tests/fuzz/test_%.py,against campaign declarations examples hidden_faults problems rare_failures several_outputs smoke) \
	tests/corpus/test_reproducer.py tests/corpus/test_tidy.py tests/targets/test_far.py tests/oracles/test_front_ends.py \
	tests/oracles/test_samples.py tests/strategies/test_validity.py
TRITON_REPAIRS := $(patsubst %,tests/heavy/test_triton.py::test_%,sound_kernels_pass_in_the_dtypes_that_the_stock_interpreter_gets_wrong \
	a_stray_load_or_store_is_reported_with_its_program a_loop_variable_can_be_converted_and_other_gaps_are_declined) \
	tests/heavy/test_triton_compiler.py::test_the_built_in_example_compiles

.PHONY: fuzz test test-workflows test-detection test-builtin test-browser test-cluster test-npu test-pypto test-versions test-gpu test-libtpu test-package lint bench bench-quick docs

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
	$(BIN)/pytest -n auto --dist worksteal $(patsubst %,tests/heavy/test_%.py,builtin pallas triton triton_compiler programs standin_device seed_forms tutorials)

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

# PyPTO's licence is not a permissive one, so it stays off the environment's path.
test-pypto: $(READY) $(PYPTO)/pypto
	PYTHONPATH=$$PWD/$(PYPTO) $(BIN)/pytest -n auto tests/heavy/test_pypto.py

$(PYPTO)/pypto: | $(READY)
	$(BIN)/pip install --quiet --no-deps --target $(PYPTO) pypto==0.2.0

# Other versions than the pinned ones: those of a GPU host, and the oldest that pyproject.toml allows.
test-versions: .venv/gpu-host/.ready .venv/oldest/.ready
	.venv/gpu-host/bin/pytest -n auto --dist worksteal $(patsubst %,tests/heavy/test_%.py,versions pallas) $(TRITON_REPAIRS)
	.venv/oldest/bin/pytest -n auto --dist worksteal tests/heavy/test_versions.py tests/fuzz/test_run.py
	unshare --map-root-user --net --mount .venv/oldest/bin/pytest tests/heavy/test_cluster.py -k interrupted_run

.venv/gpu-host/.ready: ITS_PYTHON = $(PYTHON312)
.venv/oldest/.ready: ITS_PYTHON = $(PYTHON)
.venv/%/.ready: requirements-%.txt pyproject.toml
	$(ITS_PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-compile --requirement $< --editable .
	touch $@

# It uses the host's own Python and installs nothing, so it needs no network. Without a GPU it skips, and says so.
test-gpu: SHELL = bash -o pipefail
test-gpu:
	export PYTHONPATH=$$PWD; { \
		timeout -s INT 380 $(GPU_PYTHON) -m pytest -n auto --dist worksteal -rA --durations 0 tests/gpu; status=$$?; \
		$(GPU_PYTHON) benchmarks/gpu_speed.py && exit $$status; \
	} 2>&1 | tee $(GPU_LOG)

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
	for each in public_reports library_faults llm_ops detection verdicts ablation baselines false_alarms speed scaling far own_ops examples gradients outside listing jobs kills memory campaign; do \
		$(BIN)/python benchmarks/$$each.py || exit; \
	done
	$(BIN)/python benchmarks/machine_written.py $$(mktemp -d)
	if [ -n "$(KERNELBENCH)" ]; then $(BIN)/python benchmarks/kernelbench.py "$(KERNELBENCH)"; else echo "SKIPPED kernelbench.py: set KERNELBENCH to a checkout"; fi

# A sample of each kind of figure, outside kernels first.
bench-quick: $(READY)
	TWIN_SECONDS=0 $(BIN)/python benchmarks/public_reports.py tests/kernels/held_out_*.py
	$(BIN)/python benchmarks/machine_written.py $$(mktemp -d) 'KernelBench.level1_2*' 'KernelBenchX.t*' 'FlagGems.g*'
	$(BIN)/python benchmarks/library_faults.py
	$(BIN)/python benchmarks/outside.py 10 liger.py vllm_kernels.py
	CASES=200 $(BIN)/python benchmarks/llm_ops.py Products "Cache writes" Layers
	$(BIN)/python benchmarks/speed.py start_up

docs: $(READY)
	$(BIN)/python -m tilefuzz.fuzz.reporting.op_reference > docs/reference.md
	$(BIN)/python -m tilefuzz.fuzz.cli.api_reference > docs/api.md

$(READY): pyproject.toml requirements-dev.txt
	@$(PYTHON) -c 'import sys; sys.version_info < (3, 11) and sys.exit("tilefuzz needs Python 3.11 or later. Name one with make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --requirement requirements-dev.txt --editable .
	touch $@
