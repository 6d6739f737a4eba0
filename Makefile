# A front end to CMake for a checkout. `make help` lists the targets.

PYTHON ?= python3
JOBS ?= $(shell nproc)
# An environment that make did not create is used as it is.
VENV ?= .venv
CLANG ?= clang-22
CLANG_FORMAT ?= clang-format-14
OBJDUMP ?= llvm-objdump-22
CLANG_TIDY ?= clang-tidy-14
# With STRICT=1, a missing tool fails its step instead of skipping it.
STRICT ?=

venv := $(abspath $(VENV))
python := $(venv)/bin/python
results := $(CURDIR)/build/results
export VIRTUAL_ENV := $(venv)
export PATH := $(venv)/bin:$(PATH)
unexport PYTHONDONTWRITEBYTECODE
export PYTHONPATH := $(CURDIR)/python
export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)
MAKEFLAGS += --no-print-directory

# The second list only compiles or lints. Those that keep both cores busy come last in it.
RUNNING_STEPS := test-python test-emulated test-blackwell test-c test-threads test-release test-gpu
FILLING_STEPS := lint-format lint-python test-amd test-compilers test-kernels lint-tidy
STEPS := $(RUNNING_STEPS) $(FILLING_STEPS)
.PHONY: all demo test lint format help clean cmake tools extension emulator test-engines $(STEPS)
.NOTPARALLEL:

all: cmake ## Build the libraries and the rapt program in build/
	cmake -S . -B build --log-level=WARNING
	cmake --build build --target rapt rapt_cli -- -s

demo: cmake ## Run forward and backward on the best device, with their errors and speed
	@cmake -S . -B build --log-level=WARNING
	@cmake --build build --target rapt_cli -- -s
	@if build/rapt info | grep -q '^cuda:0' && ! build/rapt info | grep -q '^cuda compiler: NVRTC'; \
	then $(MAKE) $(python) && $(python) -m pip install -q $(nvrtc_package); fi
	@echo; build/rapt check --len 1000 --heads 2 --dim 128 --causal --every-row
	@echo; build/rapt bench --len 4096 --heads 16 --dim 128 --causal --rounds 3 \
	    --batch $$(build/rapt info | grep -Eq '^(cuda|hip):0' && echo 4 || echo 1)

# Every step runs, whatever becomes of the others.
run_steps = for step in $(1); do \
                echo "== $$step"; start=$$(date +%s); $(2) $(MAKE) $$made $$step; status=$$?; \
                echo $$step $$status $$(($$(date +%s) - start)) >> $(results)/steps; \
            done < /dev/null

# The filling steps take the time that the others leave idle. A pipe, unlike &, lets Ctrl-C end both.
test: tools ## Run every check that this machine can run
	@rm -rf $(results) && mkdir -p $(results)
	@$(MAKE) extension && made='-o tools -o extension'; \
	$(call run_steps,$(FILLING_STEPS),nice -n 19) > $(results)/filling.log 2>&1 | \
	$(call run_steps,$(RUNNING_STEPS))
	@cat $(results)/filling.log
	@$(python) tests/summary.py $(results)

lint: lint-format lint-python lint-tidy ## Run clang-format, ruff, mypy and clang-tidy

format: tools ## Format all code
	$(CLANG_FORMAT) -i $(c_files)
	ruff check --quiet --fix-only
	ruff format --quiet

help:
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | expand -t 16

clean: ## Remove what was built
	rm -rf build python/rapt/*.so

# Set-up.

nvrtc_package = $(if $(shell nvidia-smi 2> /dev/null | grep 'CUDA Version: 12'), \
                     nvidia-cuda-nvrtc-cu12,'nvidia-cuda-nvrtc<14')

$(python):
	$(PYTHON) -m venv $(venv)
	touch $(venv)/made-by-make

cmake:
	@cmake --version 2> /dev/null | grep -Eq 'version (3\.[2-9][0-9]|[4-9])' || \
	{ $(MAKE) $(python) && $(python) -m pip install -q cmake; }

# uv is several times quicker, but does not read pip's settings.
tools: $(python)
	@if [ -e $(venv)/made-by-make ] && ! cmp -s requirements-dev.txt $(venv)/made-by-make; then \
	    echo "Installing requirements-dev.txt in $(VENV)"; \
	    { $(python) -m pip install -q uv && uv pip install -q --system-certs -r requirements-dev.txt || \
	      $(python) -m pip install -q -r requirements-dev.txt; } && \
	    cp requirements-dev.txt $(venv)/made-by-make; \
	fi

# Compilers that users have, beside PyTorch's own NVRTC. Zig's package is a clang 20 with lld.
nvrtcs := build/tools/nvrtc-12.6.77 build/tools/nvrtc-12.8.93
fetch = rm -rf $@.partial && $(python) -m pip install -q --no-compile --target $@.partial $(1)

build/tools/nvrtc-%: | $(python)
	$(call fetch,nvidia-cuda-nvrtc-cu12==$*)
	mv $@.partial $@

build/tools/clang-20: | $(python)
	$(call fetch,ziglang==0.15.2)
	printf '#!/bin/sh\nexec "$${0%%/*}/ziglang/zig" clang -B "$${0%%/*}" "$$@"\n' > $@.partial/clang
	printf '#!/bin/sh\nexec "$${0%%/*}/ziglang/zig" ld.lld "$$@"\n' > $@.partial/ld.lld
	chmod +x $@.partial/clang $@.partial/ld.lld
	mv $@.partial $@

# conda-forge's hiprtc needs no card. Its folder cannot be moved, so a file marks it as whole.
rocm := $(CURDIR)/build/tools/rocm-6.3.3

$(rocm)/whole:
	rm -rf $(rocm)
	micromamba create -q -y -p $(rocm) --override-channels -c conda-forge hip-runtime-amd=6.3.3
	touch $@

build/tools/engines: $(wildcard tests/engines/requirements*.txt) | $(python)
	$(call fetch,-r tests/engines/requirements.txt)
	$(python) -m pip install -q --no-compile --no-deps --target $@.partial \
	    -r tests/engines/requirements-alone.txt
	rm -rf $@ && mv $@.partial $@

extension: tools ## Also build the Python package, for PYTHONPATH=python
	cmake -S . -B build --log-level=WARNING -DRAPT_PYTHON=ON -DPython_EXECUTABLE=$(python)
	cmake --build build --target rapt_cli rapt_python -- -s

# Steps.

# Starts a recipe line that needs the listed programs, and ends it early if one is missing.
needs = for tool in $(1); do command -v $$tool > /dev/null && continue; $(call skip,no $$tool); done
# Say why the whole step, or a part of it, did not run.
skip = $(call excuse,skipped,$(1))
omit = $(call excuse,partial,$(1))
excuse = mkdir -p $(results); echo "$@ $(1): $(2)" | tee $(results)/$@.$(1); exit $(if $(STRICT),1,0)

# Any C compiler builds the tests, but only clang with its runtime libraries builds the fuzzers.
has_libfuzzer = $(shell echo 'int LLVMFuzzerTestOneInput(void) { return 0; }' | \
                        $(CLANG) -fsanitize=fuzzer,address -xc - -o /dev/null 2> /dev/null && echo ON)
test_cc = $(if $(has_libfuzzer),$(CLANG),$(CC))

c_files = $(shell find include src cli python tests examples -name '*.[ch]' -o -name '*.cu')
sanitized = cmake -S . --log-level=WARNING -DCMAKE_C_COMPILER=$(test_cc) -DRAPT_TESTS=ON \
            -DCMAKE_C_FLAGS_RELEASE=-O1
fuzzed = -DRAPT_FUZZ=$(or $(has_libfuzzer),OFF) -DRAPT_SANITIZE=address,undefined
ctest = ctest -j $(JOBS) --output-on-failure --no-tests=error --output-junit $(results)/$@.xml
pytest = $(python) -m pytest -q --junitxml $(results)/$@.xml
# Each worker has one core, on which PyTorch's idle threads would spin.
parallel_pytest = env OMP_NUM_THREADS=1 $(pytest) -n $(JOBS) --dist worksteal

lint-format:
	@$(call needs,$(CLANG_FORMAT)); $(CLANG_FORMAT) --dry-run --Werror $(c_files)

lint-python: tools
	ruff check
	ruff format --check
	mypy

lint-tidy: extension
	@$(call needs,$(CLANG_TIDY)); \
	$(sanitized) -B build/lint $(fuzzed) -DRAPT_PYTHON=ON -DPython_EXECUTABLE=$(python) && \
	$(python) tests/tidy.py $(CLANG_TIDY) build/lint $(JOBS)

test-python: extension ## Run pytest, but for the tests that need a GPU
	$(parallel_pytest) -m 'not gpu'

emulator_log = $(CURDIR)/build/emulator/kernels-run
emulated_tests = $(foreach name,amd contract_* features mixes accuracy serving serving_append \
                   serving_drafts serving_prefix serving_sparse serving_store serving_token_descales invariant \
                   workspace tangent_passes key_indices lists_family latent_family wide_family \
                   fp8_rows mask_memo,tests/python/test_$(name).py) \
                 tests/python/test_function_language.py::test_a_read_out_of_bounds_is_clamped_and_reported
blackwell_tests = $(foreach name,contract_values contract_memory features fp8_tails mixes serving \
                    invariant,tests/python/test_$(name).py)

emulator: extension
	cmake -S . -B build/emulator --log-level=WARNING -DCMAKE_C_COMPILER=$(test_cc) -DRAPT_TESTS=ON
	cmake --build build/emulator --target rapt_emulator -- -s

test-emulated: emulator ## Run the GPU kernels on the emulator, and plant faults in them
	rm -f $(emulator_log)
	RAPT_EMULATOR_LOG=$(emulator_log) build/emulator/emulate $(parallel_pytest) -m 'not gpu' \
	    tests/emulator $(emulated_tests)
	$(python) tests/emulator/executed.py $(emulator_log)

test-blackwell: emulator ## Run the contract and the mixes on the emulated B200
	RAPT_TARGETS=emulated-blackwell build/emulator/emulate $(parallel_pytest) -m 'not gpu' \
	    -k emulated-blackwell $(blackwell_tests)

test-c: tools ## Run the C tests, the fuzzers and the GPU emulator under ASan and UBSan
	$(sanitized) -B build/address $(fuzzed)
	cmake --build build/address -- -s
	$(ctest) --test-dir build/address
	@[ "$(has_libfuzzer)" ] || { $(call omit,the fuzzers need $(CLANG) and its runtime libraries); }

test-threads: tools
	$(sanitized) -B build/thread -DRAPT_CLI=OFF -DRAPT_SANITIZE=thread
	cmake --build build/thread --target rapt_host_tests rapt_cpu_tests -- -s
	$(ctest) --test-dir build/thread -L threads

test-kernels: extension ## Compile GPU kernels for every architecture, and fail on a spill
	@command -v $(CLANG) > /dev/null || $(MAKE) build/tools/clang-20
	RAPT_CLANG=$$(command -v $(CLANG) || echo $(CURDIR)/build/tools/clang-20/clang) \
	    tests/compile_kernels.sh build/rapt $(JOBS)

test-compilers: extension $(nvrtcs) build/tools/clang-20 ## The main kernels, with older compilers
	tests/older_compilers.sh build/rapt $(JOBS) $(CURDIR)/build/tools/clang-20/clang $(nvrtcs)

test-amd: extension build/tools/clang-20 ## The main kernels with hiprtc, and AMD's instructions
	@$(call needs,micromamba $(CLANG) $(OBJDUMP)); $(MAKE) $(rocm)/whole && \
	RAPT_CLANG=$(CLANG) tests/amd_instructions.sh build/rapt $(OBJDUMP) && \
	tests/hiprtc.sh build/rapt $(rocm)/lib $(CURDIR)/build/tools/clang-20

test-release: extension ## Hold this build to the released header, names, flags and files
	cmake --build build --target rapt -- -s
	$(parallel_pytest) tests/release
	@command -v abidiff > /dev/null || { $(call omit,no abidiff); }

# Not among the steps, because it takes minutes.
test-engines: extension build/tools/engines ## Run vLLM and SGLang on Rapt, on the CPU
	PYTHONPATH=$$PYTHONPATH:$(CURDIR)/build/tools/engines $(pytest) tests/engines

test-gpu: extension ## Run the tests that need a GPU
	@build/rapt info | grep -Eq '^(cuda|hip):0' || { $(subst exit 1,exit 0,$(call skip,no GPU)); }; \
	build/rapt check && build/rapt check --kernels family=portable && build/rapt check tests/lists.tsv && \
	{ ! build/rapt info | grep -q hopper || build/rapt check tests/hopper.tsv tests/wide.tsv; } && \
	$(pytest) -m gpu
