# Every target but gpu-check sets up .venv by itself. ARGS goes to pytest or to the example.
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
PIP_BUILD := PATH="$(BIN):$$PATH" "$(BIN)/pip" install --quiet --no-build-isolation --no-deps
# Two processes share the cores, so the idle threads of one must not spin.
PYTEST := OMP_WAIT_POLICY=passive "$(BIN)/pytest" -q -n 2 --dist worksteal
RELEASE_ARCHITECTURES := 75-real;80-real;90-real;100-real;120
NUMPY_ONLY_TESTS := cli devices mpi numpy numpy_allocator overlap process profiler recompute_planner timing swap_planner swap_pool swap_report swap_trace
WHOLE_MODELS := test_swap_models or test_swap_training or test_recompute_models or test_recompute_hazards or test_recompute_stacks or test_recompute_last_resorts or test_recompute_lingering or test_streamed_weights or test_cut_graphs or test_following or test_passive
CXX_SOURCES = $(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

.PHONY: demo test test-all bench simulate lint format stubs wheel test-wheel test-cpu-only test-sanitized test-engine test-machine-code test-planted gpu-check install clean

demo: install
	"$(BIN)/python" examples/train_text.py $(ARGS)

test: .venv/dev.installed install
	$(PYTEST) --quick $(ARGS)

test-all: .venv/dev.installed install
	$(PYTEST) $(ARGS)

bench: .venv/dev.installed install
	"$(BIN)/pytest" -q bench $(ARGS)

# Llama-1B on the CUDA emulator, with a model of a card's time.
simulate: .venv/dev.installed
	$(PIP_BUILD) --upgrade --target build/simulation/site -Cbuild-dir=build/simulation/tree \
	  -Ccmake.define.STEPKIT_EMULATE_CUDA=FOR_SIMULATION .
	PYTHONPATH="$(CURDIR)/build/simulation/site" "$(BIN)/pytest" -q bench/test_llama_simulation.py $(ARGS)

lint: .venv/dev.installed install
	"$(BIN)/python" scripts/stubs.py --check
	"$(BIN)/ruff" check
	"$(BIN)/ruff" format --check
	"$(BIN)/mypy"
	@"$(BIN)/clang-format" --dry-run --Werror $(CXX_SOURCES)

format: .venv/dev.installed
	"$(BIN)/ruff" check --fix-only
	"$(BIN)/ruff" format
	@"$(BIN)/clang-format" -i $(CXX_SOURCES)

stubs: .venv/dev.installed install
	"$(BIN)/python" scripts/stubs.py

# The wheel is built from the sdist.
wheel: .venv/release.installed
	rm -rf dist build/release
	STEPKIT_CUDA=ON CUDAARCHS="$(RELEASE_ARCHITECTURES)" "$(BIN)/python" -m build --outdir build/release
	PATH="$(BIN):$$PATH" auditwheel repair --wheel-dir dist build/release/*.whl
	mv build/release/*.tar.gz dist
	"$(BIN)/python" scripts/check_release.py --architectures "$(RELEASE_ARCHITECTURES)" contents

test-wheel: | .venv/bin/pip
	"$(BIN)/python" scripts/check_release.py $(or $(ARGS),numpy torch old-torch git)

# A user's plain `pip install .` with no CUDA, in an environment that has nothing but NumPy and MPI.
test-cpu-only:
	$(PYTHON) -m venv --clear build/cpu-only
	STEPKIT_CUDA=OFF build/cpu-only/bin/pip install --quiet ".[mpi]" cmake mpich pytest
	build/cpu-only/bin/stepkit info | grep 'built without CUDA'
	build/cpu-only/bin/pytest -q $(foreach name,$(NUMPY_ONLY_TESTS),$(wildcard tests/*/test_$(name).py))

# The suite under AddressSanitizer and UBSan, with the CUDA back end on the emulator. Python is not built with
# the sanitizers, so their library is preloaded, and what it leaks at exit is no concern of ours. Deep stack
# traces of each allocation would slow Python down. Whole models run on the emulator alone, to save time.
test-sanitized: .venv/dev.installed
	$(PIP_BUILD) --upgrade --target build/sanitized/site -Cbuild-dir=build/sanitized/tree -Cinstall.strip=false \
	  -Ccmake.define.STEPKIT_SANITIZE=address,undefined -Ccmake.define.STEPKIT_EMULATE_CUDA=ON .
	PYTHONPATH="$(CURDIR)/build/sanitized/site" UBSAN_OPTIONS=print_stacktrace=1 \
	  ASAN_OPTIONS=allocator_may_return_null=1:detect_leaks=0:malloc_context_size=2:quarantine_size_mb=64 \
	  LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	  $(PYTEST) --capture=sys --require-cuda -m 'not (large or hub or subprocess or gpu)' \
	  -k 'cuda or not ($(WHOLE_MODELS))' $(ARGS)

# The swap engine and the allocator, under ThreadSanitizer, which cannot start under some kernels' address randomisation.
test-engine: .venv/demo.installed
	PATH="$(BIN):$$PATH" cmake -B build/engine -G Ninja --log-level=WARNING \
	  -DSTEPKIT_ENGINE_STRESS=ON -DSTEPKIT_SANITIZE=thread -DSTEPKIT_CUDA=OFF -DSTEPKIT_WERROR=ON
	"$(BIN)/cmake" --build build/engine
	for part in allocator engine; do \
	  TSAN_OPTIONS=halt_on_error=1 $$(setarch -R true 2>/dev/null && echo setarch -R) \
	    build/engine/$${part}_stress $(ARGS) || exit; \
	done

test-machine-code: .venv/dev.installed
	"$(BIN)/python" scripts/check_kernels.py $(ARGS)

test-planted: .venv/dev.installed
	PATH="$(BIN):$$PATH" python scripts/planted_bugs.py $(ARGS)

gpu-check:
	$(PYTHON) scripts/gpu_check.py $(ARGS)

install: .venv/demo.installed
	@echo "Building stepkit; the first build takes a few minutes."
	$(PIP_BUILD) -Cbuild-dir=build/main .

.venv/bin/pip:
	$(PYTHON) -m venv .venv

.venv/demo.installed: requirements/demo.txt | .venv/bin/pip
.venv/dev.installed: requirements/dev.txt .venv/demo.installed
.venv/release.installed: requirements/release.txt | .venv/bin/pip
.venv/demo.installed .venv/dev.installed .venv/release.installed:
	"$(BIN)/pip" install --quiet -r requirements/$(basename $(@F)).txt
	touch $@

clean:
	rm -rf .venv build dist
