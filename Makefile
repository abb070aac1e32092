# Every target makes the virtual environment and builds what it needs.
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)

# With a GPU, JAX's CUDA plugin is installed too, and tests and benchmarks use it.
GPU_EXTRA := $(if $(shell nvidia-smi -L 2>/dev/null | grep GPU),[cuda12])
# Without one, two architectures are enough to test the build, and take half as long as all four.
export CUDAARCHS ?= $(if $(GPU_EXTRA),,80-real;90)
XLA_HEADERS := $(abspath $(VENV))/xla-headers
HEADERS_RELEASE := $(shell grep -o 'jaxlib==[0-9.]*' pyproject.toml)
INSTALL = $(BIN)/pip install -q --no-build-isolation -e '.$(GPU_EXTRA)' -C build-dir=build/editable \
	-C cmake.define.JAXDENSE_XLA_INCLUDE_DIR=$(XLA_HEADERS)/jaxlib/include
CUDA_TOOLS := $(if $(shell command -v nvcc),$(VENV)/gpu-compiler $(VENV)/cutlass $(VENV)/nvrtc)
PYTEST = $(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal
NATIVE_SOURCES = $(shell find ffi tests benchmarks -name '*.h' -o -name '*.cc' -o -name '*.cu')

.PHONY: build build-for-tests demo test test-extended test-gpu sanitize test-all bench lint format clean
.PRECIOUS: $(VENV)/group-%

build: $(VENV)/group-build $(XLA_HEADERS)
	$(INSTALL)

# CMake remembers the option, so later builds keep the emulator.
build-for-tests: $(VENV)/group-build $(VENV)/group-test $(XLA_HEADERS)
	$(INSTALL) -C cmake.define.JAXDENSE_EMULATE_CUDA=ON

demo: build $(VENV)/group-demo
	$(BIN)/python examples/demo.py $(if $(DATA),--data '$(DATA)') $(ARGS)

test: build-for-tests
	$(PYTEST) $(ARGS)

test-extended: build-for-tests $(VENV)/group-extended $(VENV)/group-peers $(CUDA_TOOLS)
	JAXDENSE_TOOLS=$(abspath $(VENV)) $(PYTEST) -m extended $(ARGS)

test-gpu: build-for-tests
	$(BIN)/python -c 'import jax; jax.devices("gpu")'
	$(PYTEST) -m 'not slow' tests/fused $(ARGS)

sanitize: build-for-tests
	$(BIN)/pytest -q -m slow tests/native -k sanitizer

test-all: test test-extended
	JAXDENSE_BACKEND=cuda-emulated JAX_PLATFORMS=cpu $(PYTEST)
	JAXDENSE_BACKEND=cuda-emulated JAX_PLATFORMS=cpu $(PYTEST) -m extended tests/ops tests/train/test_step.py
	$(PYTEST) -m slow
	CXX=clang++ SKBUILD_CMAKE_DEFINE=JAXDENSE_CUDA=OFF .ci/check-install sdist
	.ci/check-install wheel git

bench: build $(VENV)/group-test $(VENV)/group-peers
	$(BIN)/python -m benchmarks $(ARGS)

lint: $(VENV)/group-lint $(VENV)/group-test build
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE_SOURCES)

format: $(VENV)/group-lint build
	$(BIN)/ruff check --fix --exit-zero --quiet .
	$(BIN)/ruff format --quiet .
	$(BIN)/clang-format -i $(NATIVE_SOURCES)
	$(BIN)/python docs/make_reference.py

clean:
	rm -rf build dist $(VENV)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q 'pip>=25.1'

$(VENV)/group-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q --group $*
	touch $@

# The jaxlib that runs is the newest; the one whose headers we build with is pinned in pyproject.toml.
$(XLA_HEADERS): | $(BIN)/pip
	$(BIN)/pip install -q --no-deps --target $@ $(HEADERS_RELEASE)

# XLA's GPU compiler, CuTe's headers and NVRTC, for tests. JAX must not find the plugin at other times.
$(VENV)/gpu-compiler: | build-for-tests
	$(BIN)/pip install -q --target $@ jax-cuda13-plugin==$$($(BIN)/python -c 'import jax; print(jax.__version__)')

$(VENV)/cutlass: | $(BIN)/pip
	$(BIN)/pip install -q --no-deps --target $@ nvidia-cutlass

$(VENV)/nvrtc: | $(BIN)/pip
	$(BIN)/pip install -q --no-deps --target $@ nvidia-cuda-nvrtc-cu12
