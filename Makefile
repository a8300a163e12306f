# Each target sets up what it needs. Name a LibTorch with LIBTORCH=/path, or a Python that has torch
# with PYTHON=/path. Otherwise python3's torch is used, or a pinned one in a cached environment.

PYTHON ?= python3
BUILD ?= build
# A compiler needs about 2 GB for LibTorch's headers.
JOBS ?= $(shell awk -v cores=$$(nproc) '/MemTotal/ { n = int($$2 / 2e6); print n < 1 ? 1 : n < cores ? n : cores }' /proc/meminfo)
export PYTHON

VENV := $(abspath $(BUILD))/venv
# Without its bytecode, each import of torch takes several times as long.
IN_VENV := PATH="$(VENV)/bin:$$PATH" PYTHONPATH="$(abspath $(BUILD))/python" SHARDLINE_BUILD="$(abspath $(BUILD))" \
	PYTHONDONTWRITEBYTECODE=
SOURCES = $(shell find bench engine examples include kernels python tests -name '*.h' -o -name '*.cpp' -o -name '*.cu')
# The Python package needs torch's Python side, which a bare LibTorch lacks.
WITH_PYTHON := $(if $(LIBTORCH),OFF,ON)

# $(call prepare,dependency groups,CMake options)
define prepare
	@mkdir -p $(BUILD)
	@venv=$$(cmake/environment.sh $(if $(LIBTORCH),,torch) build $(1)) && ln -sfn "$$venv" "$(VENV)"
	@$(IN_VENV) cmake -S . -B $(BUILD) $(if $(wildcard $(BUILD)/CMakeCache.txt),,-G Ninja) \
		-DPython_EXECUTABLE="$(VENV)/bin/python" -DCMAKE_PREFIX_PATH="$(CURDIR)/.deps/usr" \
		$(if $(LIBTORCH),-DSHARDLINE_TORCH_DIR="$(abspath $(LIBTORCH))") $(2)
endef
COMPILE = @$(IN_VENV) cmake --build $(BUILD) --parallel $(JOBS)
HAS_CUDA = test -e $(BUILD)/has-cuda
FIND_GOOGLE = @test -d .deps || echo | $(CXX) -x c++ -E -include gtest/gtest.h -include benchmark/benchmark.h - >/dev/null 2>&1 || cmake/fetch.sh

.PHONY: all demo cards test test-build test-cpp test-python lint format docs docs-refresh docs-serve bench gpu-race gpu-check deps clean
.NOTPARALLEL:

all:
	$(call prepare)
	$(COMPILE) --target train_gpt shardline_command

# Two ranks, which share the card on a machine with one GPU.
demo: all
	@$(BUILD)/examples/train_gpt --ranks 2 --share-devices $(ARGS)

# build/with-cards runs any command on stand-in cards.
cards:
	$(call prepare)
	@$(HAS_CUDA) || { echo "Stand-in cards need the CUDA back end. The lines above say why it is off." >&2; exit 1; }
	$(COMPILE) --target with-cards

test: test-cpp test-python

test-build:
	$(FIND_GOOGLE)
	$(call prepare,$(if $(LIBTORCH),,test),-DSHARDLINE_TESTS=ON -DSHARDLINE_PYTHON=$(WITH_PYTHON))
	$(COMPILE) --target all $$($(HAS_CUDA) && echo with-cards)

# ONLY=word runs the tests that have it in their name. FULL=1 adds the repeats and the long sweeps.
test-cpp: test-build
	@$(IN_VENV) cmake/run_tests.sh cpp

test-python: test-build
ifeq ($(WITH_PYTHON),ON)
	@$(IN_VENV) cmake/run_tests.sh python
else
	@echo "The Python tests were not run: LIBTORCH has no Python package."
endif

lint:
	$(FIND_GOOGLE)
	$(call prepare,test lint docs,-DSHARDLINE_TESTS=ON -DSHARDLINE_BENCH=ON -DSHARDLINE_PYTHON=$(WITH_PYTHON))
	@$(IN_VENV) clang-format --dry-run --Werror $(SOURCES)
	@$(IN_VENV) ruff format --check --quiet . && $(IN_VENV) ruff check --quiet .
	@$(IN_VENV) PYTHONPATH= mypy
	@$(IN_VENV) python cmake/includes.py
	@$(IN_VENV) python cmake/tidy.py $(BUILD) $(JOBS)

format:
	$(call prepare,lint)
	@$(IN_VENV) clang-format -i $(SOURCES)
	@$(IN_VENV) ruff format --quiet .

# The manual needs neither torch nor a build.
DOCS_PYTHON = venv=$$(cmake/environment.sh docs) && NO_MKDOCS_2_WARNING=1 "$$venv/bin/python"

# Writes the site to $(BUILD)/site. A dead link or a stale generated page fails it.
docs:
	@$(DOCS_PYTHON) docs/tools/refresh.py --check
	@mkdir -p $(BUILD)
	@$(DOCS_PYTHON) -m mkdocs build --strict --site-dir $(abspath $(BUILD))/site 2>$(BUILD)/docs.log || \
		{ cat $(BUILD)/docs.log >&2; exit 1; }

docs-refresh:
	@$(DOCS_PYTHON) docs/tools/refresh.py

docs-serve:
	@$(DOCS_PYTHON) -m mkdocs serve $(ARGS)

bench:
	$(FIND_GOOGLE)
	$(call prepare,bench,-DSHARDLINE_BENCH=ON -DSHARDLINE_PYTHON=ON)
	$(COMPILE) --target shardline_bench shardline_python $$($(HAS_CUDA) && echo with-cards)
	$(BUILD)/bench/shardline_bench
	@for race in loops host_cost start_up; do $(IN_VENV) OMP_NUM_THREADS=1 GLOO_SOCKET_IFNAME=lo \
		torchrun --standalone --local-addr=127.0.0.1 --nproc-per-node=2 bench/$$race.py || exit; done
	@$(IN_VENV) OMP_NUM_THREADS=1 python bench/offload.py
	@! $(HAS_CUDA) || $(IN_VENV) python bench/calls.py
	@$(IN_VENV) python bench/peers.py --chart $(BUILD)/race.svg $(ARGS)
	@$(IN_VENV) python bench/packed.py
	@$(IN_VENV) python bench/small.py

# Like gpu-check, it uses the torch that is installed, and needs no network after `make deps`.
gpu-race:
	@cmake -S . -B build-gpu -DSHARDLINE_CUDA=ON -DSHARDLINE_PYTHON=ON -DCMAKE_CUDA_ARCHITECTURES=native \
		-DCMAKE_PREFIX_PATH="$(CURDIR)/.deps/usr" -DPython_EXECUTABLE="$$(command -v $(PYTHON))"
	@cmake --build build-gpu --parallel $(JOBS) --target shardline_python
	@PYTHONPATH=build-gpu/python $(PYTHON) bench/llama.py $(ARGS)

# PART=name runs that part alone. CONTRIBUTING.md lists them.
gpu-check:
	@cmake/gpu_check.sh $(PART) $(if $(LIBTORCH),-DSHARDLINE_TORCH_DIR="$(abspath $(LIBTORCH))")

deps:
	cmake/fetch.sh

clean:
	rm -rf $(BUILD) build-gpu build-asan build-tsan
