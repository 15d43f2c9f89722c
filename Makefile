# Each target does everything from a fresh clone, given Python 3.10+, make and a C++20 compiler.

VENV ?= .venv
PYTHON ?= python3
CLANG_FORMAT ?= clang-format
CLANG_TIDY ?= clang-tidy

BIN := $(abspath $(VENV))/bin
BUILD := $(abspath $(VENV))/build
OLDEST_TORCH := 2.10
OLDEST := $(abspath $(VENV))/torch-$(OLDEST_TORCH)
JOBS := $(shell getconf _NPROCESSORS_ONLN)
export PATH := $(BIN):$(PATH)

# Test processes share the cores, so their idle threads must not spin.
WORKERS ?= auto
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/pytest -q -n $(WORKERS) --maxprocesses 8 --dist worksteal
OTHER_TARGETS := $(BIN)/python -c 'from tilewright import _core; print(*_core.cpu_targets()[1:])'
CPP_FILES = $(shell find include src python tests benchmarks examples -name '*.h' -o -name '*.cpp')
COMPILED_FILES := sed -n 's/^ *"file": "\(.*\)",*$$/\1/p' $(BUILD)/release/compile_commands.json | grep -v /nanobind/
TIDY := $(CLANG_TIDY) --quiet --config-file=.clang-tidy --extra-arg=-Wno-unknown-warning-option \
  --extra-arg=-fno-caret-diagnostics
SITE_PACKAGES := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'
BINDINGS_INCLUDES = -I$$($(BIN)/python -m nanobind --include_dir) \
  -I$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("include"))')
COMMA := ,

# Builds the GoogleTest program $2 in the folder $1, with the options $3, and runs it.
gtest = sh -ec '$(BIN)/cmake -S . -B $(BUILD)/$1 -G Ninja -DTILEWRIGHT_TESTS=ON $3; \
  $(BIN)/cmake --build $(BUILD)/$1 -j $(JOBS) --target $2; \
  $(BUILD)/$1/tests/cpp/$2 --gtest_brief=1'

.PHONY: demo test test-targets test-package test-portable test-clang-build test-clang-kernels \
  test-aarch64 test-sanitized test-threads test-oldest-torch test-all gpu-check bench lint format \
  install cpp build-tools dependencies clean

demo: install
	$(BIN)/tilewright demo

test: cpp $(BIN)/.test
	$(BIN)/ctest --test-dir $(BUILD)/release --output-on-failure
	$(PYTEST) $(PYTEST_OPTIONS)

# The tests of what kernels compute, on each narrower target that this processor runs.
SAMPLE ?= 1
test-targets: install $(BIN)/.test
	for target in $$($(OTHER_TARGETS)); do \
	  echo "== $$target"; TILEWRIGHT_CPU=$$target $(PYTEST) --sample=$(SAMPLE) || exit; \
	done

# Builds examples/cpp as a separate project, against the installed library.
test-package: cpp
	rm -rf $(BUILD)/package
	$(BIN)/cmake --install $(BUILD)/release --prefix $(BUILD)/package >/dev/null
	$(BIN)/cmake -S examples/cpp -B $(BUILD)/package/tour -G Ninja -DCMAKE_PREFIX_PATH=$(BUILD)/package
	$(BIN)/cmake --build $(BUILD)/package/tour
	$(BUILD)/package/tour/tour

test-portable: test-clang-build test-clang-kernels test-aarch64

# With Clang and no OpenMP, as on macOS. Each file is compiled by itself, so that a missing include
# fails, and so does the use of a name that only the unity build makes visible.
CLANG ?= clang++
test-clang-build: build-tools
	CXX=$(CLANG) $(call gtest,portable,tilewright_tests,-DCMAKE_BUILD_TYPE=None \
	  -DTILEWRIGHT_OPENMP=OFF -DTILEWRIGHT_UNITY=OFF)
	printf '%s\n' python/bindings/*.cpp | xargs -P $(JOBS) -n 1 \
	  $(CLANG) -std=c++20 -fsyntax-only -Iinclude -Isrc $(BINDINGS_INCLUDES)

test-clang-kernels: install $(BIN)/.test
	CXX=$(CLANG) $(PYTEST) --sample=$(SAMPLE)

test-aarch64: install $(BIN)/.test
	$(PYTEST) --sample=$(SAMPLE) --back-end=aarch64

test-sanitized: build-tools
	$(call gtest,sanitized,tilewright_tests,-DTILEWRIGHT_SANITIZE=address$(COMMA)undefined)

# Only offload has threads of its own. ThreadSanitizer cannot see into OpenMP's runtime.
test-threads: build-tools
	$(call gtest,threads,offload_tests,-DTILEWRIGHT_SANITIZE=thread)

# What we assume of PyTorch's private API, on the oldest release that we support.
test-oldest-torch: install $(OLDEST)/.torch
	$(OLDEST)/bin/python -c 'import torch; assert torch.__version__.startswith("$(OLDEST_TORCH).")'
	OMP_WAIT_POLICY=passive $(OLDEST)/bin/python -m pytest -q tests/python/torch_private

PROGRAMS ?= 300
test-all: PYTEST_OPTIONS = --slow --emulated=1
test-all: test test-targets test-package test-portable test-sanitized test-threads test-oldest-torch
	cd tests/python && $(BIN)/python -m random_programs --count $(PROGRAMS)
	cd tests/python && $(BIN)/python -m random_programs.gradients --count $(PROGRAMS)

# For a machine with a GPU. It uses $(PYTHON) as it is, and no network. STEPS="tests" runs only some.
gpu-check:
	$(PYTHON) tests/gpu_check.py $(STEPS)

# BENCH="gelu matmul" runs only some, and BENCH=--quick tries them at tiny sizes.
bench: cpp $(BIN)/.test
	PYTHONPATH=examples $(BIN)/python -m benchmarks --timeline $(BUILD)/release/timeline_benchmark $(BENCH)

lint: cpp $(BIN)/.test
	@$(CLANG_FORMAT) --dry-run --Werror $(CPP_FILES)
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(COMPILED_FILES) | xargs -P $(JOBS) -n 1 $(TIDY) -p $(BUILD)/release
	printf '%s\n' examples/cpp/*.cpp tests/cuda/machine/*.cpp | xargs -P $(JOBS) -I {} $(TIDY) {} \
	  -- -std=c++20 -Iinclude -Isrc -Itests/cuda

format: $(BIN)/.test
	@$(CLANG_FORMAT) -i $(CPP_FILES)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

install: $(BIN)/.build $(BIN)/.run
	CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) $(BIN)/pip install -q --no-build-isolation --no-deps \
	  -Cbuild-dir=$(BUILD)/release -Ccmake.define.TILEWRIGHT_TESTS=OFF -e .

cpp: install
	$(BIN)/cmake -S . -B $(BUILD)/release -DTILEWRIGHT_TESTS=ON
	$(BIN)/cmake --build $(BUILD)/release -j $(JOBS)

build-tools: $(BIN)/.build
dependencies: $(BIN)/.build $(BIN)/.run $(BIN)/.test $(OLDEST)/.torch

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# One stamp for each dependency group of pyproject.toml.
$(BIN)/.build $(BIN)/.run $(BIN)/.test: $(BIN)/.%: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install -q 'pip>=25.1'
	$(BIN)/pip install -q --group $*
	touch $@

# This environment holds only the oldest PyTorch. All else comes from $(VENV), the built extension too.
$(OLDEST)/.torch: | $(BIN)/.run $(BIN)/.test
	$(BIN)/python -m venv --without-pip $(OLDEST)
	echo "import site; site.addsitedir('$$($(BIN)/python $(SITE_PACKAGES))')" \
	  > "$$($(OLDEST)/bin/python $(SITE_PACKAGES))/outer.pth"
	$(OLDEST)/bin/python -m pip install -q --no-compile --no-warn-conflicts 'torch==$(OLDEST_TORCH).*'
	touch $@

clean:
	rm -rf $(BUILD)
