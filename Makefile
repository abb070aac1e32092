# Every target makes the virtual environment and builds what it needs.
SHELL := bash -o pipefail
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)

# With a GPU, JAX's CUDA plugin is installed too, and tests and benchmarks use it.
GPU_EXTRA := $(shell $(PYTHON) cmake/cuda_choice.py extra)
XLA_HEADERS := $(abspath $(VENV))/xla-headers
HEADERS_RELEASE := $(shell grep -o '"jaxlib[=;].*"' pyproject.toml)
CPU_SETS = usable
# pip shows the compilers' progress only with -v, and then much else.
INSTALL = $(BIN)/pip install -v --no-build-isolation -e '.$(GPU_EXTRA)' -C build-dir=build/editable \
	-C cmake.define.JAXDENSE_XLA_INCLUDE_DIR=$(XLA_HEADERS)/jaxlib/include \
	-C cmake.define.JAXDENSE_CPU_SETS=$(CPU_SETS)
PROGRESS = 2>&1 | tee build/log | { grep --line-buffered -E '^ *(\[[0-9]+/|-- Building)' || true; } \
	|| { tail -n 60 build/log; exit 1; }
CUDA_TOOLS := $(if $(shell command -v nvcc),$(VENV)/gpu-compiler $(VENV)/cutlass $(VENV)/nvrtc)
PYTEST = $(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal
NATIVE_SOURCES = $(shell find ffi tests benchmarks -name '*.h' -o -name '*.cc' -o -name '*.cu')

.PHONY: build build-for-tests demo test test-extended test-gpu sanitize test-all bench lint format clean
.PRECIOUS: $(VENV)/group-%

build: $(VENV)/group-build $(VENV)/nvcc $(XLA_HEADERS)
	@mkdir -p build; $(INSTALL) $(PROGRESS)

# CMake remembers the option, so later builds keep the emulator.
build-for-tests: $(VENV)/group-build $(VENV)/nvcc $(VENV)/group-test $(XLA_HEADERS)
	@mkdir -p build; $(INSTALL) -C cmake.define.JAXDENSE_EMULATE_CUDA=ON $(PROGRESS)

# One instruction set halves the time to compile.
demo: CPU_SETS = $(if $(JAXDENSE_CPU_ISA),usable,fastest)
demo: build $(VENV)/group-demo
	$(BIN)/python examples/demo.py $(if $(DATA),--data '$(DATA)') $(ARGS)

test: build-for-tests
	$(PYTEST) $(ARGS)

test-extended: build-for-tests $(VENV)/group-extended $(VENV)/group-peers $(CUDA_TOOLS)
	JAXDENSE_TOOLS=$(abspath $(VENV)) $(PYTEST) -m 'extended and not slow and not hardware' $(ARGS)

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
	$(if $(CUDA_TOOLS),SKBUILD_CMAKE_DEFINE=JAXDENSE_CUDA=ON) .ci/check-install wheel
	.ci/check-install git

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

# NVIDIA's compiler from PyPI, if a GPU is present and has none.
$(VENV)/nvcc: | $(BIN)/pip
	$(BIN)/python cmake/cuda_choice.py requirements | xargs -r $(BIN)/pip install -q
	touch $@

# PyTorch's CUDA libraries would overwrite JAX's, so beside a GPU they get a folder of their own.
ifneq ($(GPU_EXTRA),)
$(VENV)/group-peers: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q --upgrade --target $(VENV)/peers --group peers
	echo $(abspath $(VENV))/peers >$$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])')/peers.pth
	touch $@
endif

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
