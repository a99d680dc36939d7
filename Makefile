# Everything is set up on first use, inside .venv and build.
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
BUILD := build/dev
# ON makes a first build quicker, and a rebuild slower.
UNITY ?= OFF
export PATH := $(BIN):$(PATH)
# With a shell of its own, make looks commands up in that PATH.
SHELL := /usr/bin/env sh

CXX_FILES = $(shell find src tests benchmarks examples/cpp/*.cpp -name '*.h' -o -name '*.cpp')
# --no-build-isolation builds against the torch in .venv, and keeps rebuilds incremental.
INSTALL = pip install --quiet --no-build-isolation -Cbuild-dir=$(BUILD)

.PHONY: quickstart test test-quick sweep emulate emulate-compile emulate-jobs emulate-kernels emulate-oldest-triton sanitize lint format benchmark benchmark-attention benchmark-contention benchmark-generation benchmark-ray benchmark-layouts benchmark-distillation benchmark-offline benchmark-overlap benchmark-planner benchmark-scaling benchmark-serving benchmark-agents benchmark-structured benchmark-gguf benchmark-memory llama.cpp gpu-wheels gpu-check gpu-build gpu-kernels gpu-jobs gpu-families gpu-tune gpu-time gpu-peers gpu-memory install develop

quickstart: install
	python examples/quickstart/task.py
	rollmesh train examples/quickstart/recipe.yaml output=runs/quickstart-$$(date +%Y%m%d-%H%M%S) $(ARGS)

# Tests run more processes than there are cores, so an idle OpenMP thread should soon stop spinning.
test test-quick: export GOMP_SPINCOUNT ?= 3000
test: develop
	ctest --test-dir $(BUILD) --output-on-failure
	pytest -q

# The C++ suite `search` is left out, because it alone takes a minute.
test-quick: develop
	ctest --test-dir $(BUILD) --output-on-failure -E '^search$$'
	pytest -q -m quick

# The tests of GGUF files run this build, and are skipped without it. benchmarks/llama_library.py has
# the layouts of its structures.
llama.cpp: build/llama.cpp/lib/libllama.so
build/llama.cpp/lib/libllama.so:
	micromamba create --yes --quiet --prefix $(CURDIR)/build/llama.cpp --channel conda-forge 'llama.cpp=9222=cpu*'

# Trains a tiny model of each family in transformers, outside CI. For some: ARGS="-k 'bloom or opt'".
sweep: develop
	pytest -q -rs tests/sweep $(ARGS)

# Runs tests/gpu on pretend GPUs, in parts side by side. A skipped test fails the run.
CAPABILITY ?= 90
EMULATE_CORES ?= 2
JOB_TESTS = tests/gpu/test_training.py tests/gpu/test_serving.py
COMPILE_TESTS = tests/gpu/test_compilation.py
OLDEST_TRITON = build/triton-3.6.0
EMULATED_PATH = tests/python/support
EMULATED_TEST = PRETEND_GPU_CAPABILITY=$(CAPABILITY) OMP_NUM_THREADS=1 PYTHONPATH=$(EMULATED_PATH) pytest -q -p no_skips
emulate: develop
	$(MAKE) --no-print-directory --keep-going --output-sync --jobs=$(EMULATE_CORES) \
		emulate-compile emulate-kernels emulate-jobs emulate-oldest-triton
emulate-jobs:
	$(EMULATED_TEST) $(JOB_TESTS)
emulate-kernels:
	$(EMULATED_TEST) tests/gpu $(addprefix --ignore=,$(JOB_TESTS) $(COMPILE_TESTS))
# For time, these two leave out some variants. Every kernel is still compiled for all three targets.
emulate-compile:
	$(EMULATED_TEST) $(COMPILE_TESTS) -k 'not float32 or sm_90'
emulate-oldest-triton: EMULATED_PATH := $(OLDEST_TRITON):$(EMULATED_PATH)
emulate-oldest-triton: $(OLDEST_TRITON)
	$(EMULATED_TEST) $(COMPILE_TESTS) -k 'qwen3 or (head_sizes and not sm_100)'
$(OLDEST_TRITON):
	pip install --quiet --no-deps --no-compile --target $@.partial --upgrade $(subst -,==,$(@F))
	mv $@.partial $@

# A round is 10,000 damaged inputs for the C++ decoders, and 60 damaged checkpoints.
FUZZ_ROUNDS ?= 30
SANITIZED = cmake -S . -G Ninja -DPython_EXECUTABLE=$(BIN)/python -DROLLMESH_DEVELOP=ON -DROLLMESH_BINDINGS=OFF
# UCX's hooks on memory clash with the sanitizers', and those cannot see the order that shared memory gives.
sanitize: export UCX_MEM_EVENTS = no
sanitize: develop
	$(SANITIZED) -B build/address -DROLLMESH_SANITIZE=address,undefined
	cmake --build build/address --target $(foreach suite,plain engine job fuzz,rollmesh_$(suite)_tests)
	ctest --test-dir build/address --output-on-failure -R '^(plain|search|engine|job)$$'
	build/address/tests/cpp/rollmesh_fuzz_tests --gtest_brief=1 --gtest_shuffle --gtest_repeat=$(FUZZ_ROUNDS)
	FUZZ_ROUNDS=$(FUZZ_ROUNDS) pytest -q tests/python/trainer/test_checkpoint_fuzzing.py
	$(SANITIZED) -B build/thread -DROLLMESH_SANITIZE=thread
	cmake --build build/thread --target rollmesh_job_tests
	UCX_TLS=tcp TSAN_OPTIONS=suppressions=$(CURDIR)/tests/cpp/races.txt ctest --test-dir build/thread --output-on-failure -R '^job$$'

lint: develop
	clang-format --dry-run --Werror $(CXX_FILES)
	ruff format --check .
	ruff check .
	mypy
	lint-imports --no-cache
	python .ci/tidy.py $(BUILD)

format: develop
	clang-format -i $(CXX_FILES)
	ruff format .

benchmark: develop
	pip install --quiet trl
	python benchmarks/compare.py --build $(BUILD) $(ARGS)

benchmark-attention: develop
	python benchmarks/compare_attention.py $(ARGS)

benchmark-contention: develop
	python benchmarks/check_contention.py $(ARGS)

benchmark-generation: develop
	python benchmarks/compare_generation.py $(ARGS)

benchmark-ray: develop
	python benchmarks/compare_ray.py --build $(BUILD) $(ARGS)

benchmark-layouts: develop
	python benchmarks/compare_layouts.py --build $(BUILD) $(ARGS)
	$(BUILD)/benchmarks/rollmesh_reduction_chunks

benchmark-distillation: develop
	pip install --quiet trl
	python benchmarks/compare_distillation.py $(ARGS)

benchmark-offline: develop
	pip install --quiet trl
	python benchmarks/compare_offline.py $(ARGS)

benchmark-overlap: develop
	python benchmarks/compare_overlap.py $(ARGS)

benchmark-agents: develop
	python benchmarks/compare_agents.py $(ARGS)
	python benchmarks/check_failing_agents.py

benchmark-structured: develop
	python benchmarks/compare_structured.py $(ARGS)

# For example: ARGS=chats.jsonl, a file with at least 74 conversations under `messages`.
benchmark-gguf: develop llama.cpp
	python benchmarks/check_gguf.py $(ARGS)

benchmark-memory: develop
	python benchmarks/check_memory.py $(ARGS)

benchmark-planner: develop
	python benchmarks/check_planner.py $(ARGS)
	python benchmarks/check_forecast.py --sample
	python benchmarks/check_forecast.py --placements
	python benchmarks/simulate_gains.py

benchmark-scaling: develop
	python benchmarks/check_scaling.py $(ARGS)

benchmark-serving: develop
	python benchmarks/compare_serving.py $(ARGS)
	python benchmarks/compare_diffusion.py

# What gpu-check needs and a PyTorch image lacks, for the Python version of the machine with the GPU.
GPU_PACKAGES := 'scikit-build-core>=1.2' 'libucx-cu12>=1.22' nlohmann-json==3.12.0 fastapi llguidance plotly pydantic uvicorn xxhash
WHEELS_PYTHON ?= 3.12
WHEELS_ARCH ?= x86_64
gpu-wheels:
	rm -rf build/wheels
	$(PYTHON) -m pip download --quiet --only-binary=:all: --dest build/wheels --python-version $(WHEELS_PYTHON) \
		$(foreach glibc,_2_31 _2_28 2014,--platform manylinux$(glibc)_$(WHEELS_ARCH)) $(GPU_PACKAGES)
	$(PYTHON) cmake/trim_wheel.py build/wheels/libucx*.whl
	du -sh build/wheels

# With PYTHON's own torch and transformers, and no network. WHEELS is a folder with whatever it lacks.
WHEELS ?= $(wildcard build/wheels)
GPU := $(CURDIR)/build/gpu
# Any one program of the check is ended after this many seconds.
GPU_SECONDS ?= 540
GPU_PYTHON := PYTHONPATH=$(GPU)/site:$(CURDIR)/tests/python/support HF_HUB_OFFLINE=1 PYTHONUNBUFFERED=1 \
	timeout --foreground --verbose $(GPU_SECONDS) $(PYTHON)
GPU_INSTALL := $(GPU_PYTHON) -m pip install --quiet --no-index --no-deps --no-compile --upgrade --target $(GPU)/site
# A skipped test fails the check, and one that hangs prints its stacks.
GPU_TEST := PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(GPU_PYTHON) -m pytest -q -p no_skips -o faulthandler_timeout=120
COMPARE_GPU := $(GPU_PYTHON) benchmarks/compare_gpu.py
# The parts run one at a time, and the later ones run even if an earlier one fails.
gpu-check: gpu-build
	$(MAKE) --no-print-directory --keep-going --jobs=1 gpu-kernels gpu-jobs gpu-families gpu-tune gpu-time gpu-peers
gpu-build:
	$(PYTHON) -c 'import torch; print(torch.__version__, torch.cuda.device_count(), "x", torch.cuda.get_device_name())'
	$(if $(WHEELS),$(GPU_INSTALL) $(WHEELS)/*.whl)
	$(GPU_INSTALL) --no-build-isolation -Cbuild-dir=$(GPU)/objects .
gpu-kernels:
	$(GPU_TEST) tests/gpu $(addprefix --ignore=,$(JOB_TESTS) $(COMPILE_TESTS))
gpu-jobs:
	$(GPU_TEST) $(JOB_TESTS)
gpu-families:
	$(GPU_TEST) tests/python/engine/test_families.py -k cuda
gpu-tune:
	$(GPU_PYTHON) benchmarks/tune_gpu.py $(ARGS)
# `report` prints what was measured, and fails if a target's figures are missing.
gpu-time:
	-$(COMPARE_GPU) kernels $(ARGS)
	-$(COMPARE_GPU) rollmesh $(ARGS)
	$(COMPARE_GPU) report $(ARGS)
gpu-memory:
	$(GPU_PYTHON) benchmarks/check_memory.py --device cuda $(ARGS)
gpu-peers:
	status=0; for part in transformers vllm report; do $(COMPARE_GPU) $$part $(ARGS) || status=1; done; exit $$status

install: .venv/ready
	$(INSTALL) --editable .

# Where Python may not write bytecode, each of the tests' processes would compile the package anew.
develop: .venv/ready
	$(INSTALL) --editable '.[develop]' -Ccmake.define.ROLLMESH_DEVELOP=ON -Ccmake.define.ROLLMESH_UNITY=$(UNITY)
	python cmake/write_stubs.py
	python -m compileall -q python

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install 'pip>=23.1' 'scikit-build-core>=1.2' 'torch>=2.11' cmake ninja numpy libucx-cu12 nlohmann-json==3.12.0
	touch $@
