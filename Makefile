# Every target makes the virtual environment and builds what it needs.
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)

# With a GPU, JAX's CUDA plugin is installed too, and tests and benchmarks use it.
GPU_EXTRA := $(if $(shell nvidia-smi -L 2>/dev/null | grep GPU),[cuda12])
XLA_HEADERS := $(abspath $(VENV))/xla-headers
HEADERS_RELEASE := $(shell grep -o 'jaxlib==[0-9.]*' pyproject.toml)
INSTALL = $(BIN)/pip install -q --no-build-isolation -e '.$(GPU_EXTRA)' -C build-dir=build/editable \
	-C cmake.define.JAXDENSE_XLA_INCLUDE_DIR=$(XLA_HEADERS)/jaxlib/include
PYTEST = $(BIN)/pytest -q -n auto --maxprocesses 8
NATIVE_SOURCES = $(shell find ffi tests benchmarks -name '*.h' -o -name '*.cc' -o -name '*.cu')

.PHONY: build build-for-tests demo test test-all bench lint format clean
.PRECIOUS: $(VENV)/group-%

build: $(VENV)/group-build $(XLA_HEADERS)
	$(INSTALL)

build-for-tests: $(VENV)/group-build $(VENV)/group-test $(XLA_HEADERS)
	$(INSTALL) -C cmake.define.JAXDENSE_EMULATE_CUDA=ON

demo: build $(VENV)/group-demo
	$(BIN)/python examples/demo.py $(if $(DATA),--data '$(DATA)')

test: build-for-tests
	$(PYTEST) $(ARGS)

test-all: test $(VENV)/group-peers
	JAXDENSE_BACKEND=cuda-emulated JAX_PLATFORMS=cpu $(PYTEST)
	$(BIN)/pytest -q -m slow

bench: build $(VENV)/group-demo $(VENV)/group-peers
	$(BIN)/python -m benchmarks $(ARGS)

lint: $(VENV)/group-lint $(VENV)/group-test build
	ruff check .
	ruff format --check .
	mypy
	clang-format --dry-run --Werror $(NATIVE_SOURCES)

format: $(VENV)/group-lint
	ruff check --fix --exit-zero --quiet .
	ruff format --quiet .
	clang-format -i $(NATIVE_SOURCES)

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
