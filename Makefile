PYTHON ?= python3
VENV := .venv
BIN := $(CURDIR)/$(VENV)/bin
UV := $(BIN)/uv
UPSTREAM := .venv-upstream
FASTAI := .venv-fastai
# For `make bench`: the one on the PATH, or else conda-forge's.
LLAMA_BENCH ?= $(or $(shell command -v llama-bench),.venv-llama-cpp/bin/llama-bench)
# For `make wheel` and `make test-torch`. Each gets an environment of its own. `all` is every one that is supported.
TORCH_RELEASES ?= 2.10 newest
ifeq ($(TORCH_RELEASES),all)
override TORCH_RELEASES := $(shell $(PYTHON) python/lazuli/_torch_releases.py)
endif
# The wheel carries an adapter for the torch of each.
WHEEL_RELEASES := $(sort $(TORCH_RELEASES) $(patsubst test-torch-%,%,$(filter test-torch-%,$(MAKECMDGOALS))))
WHEEL_VENVS := $(FASTAI) $(WHEEL_RELEASES:%=.venv-torch-%)
export PATH := $(BIN):$(PATH)
JOBS ?= $(shell nproc)

# Other releases format and warn differently.
CLANG_FORMAT ?= clang-format-14
CLANG_TIDY ?= clang-tidy-14
# To check only some: make lint-c C_FILES="src/base/hash.c"
C_FILES ?= $(shell find adapter bench examples include src tests -name '*.[ch]' -o -name '*.cpp' -o -name '*.inc' 2>/dev/null)
CONFIGURE_TESTS := $(BIN)/cmake -S . -G Ninja --log-level=WARNING -DPython_EXECUTABLE=$(BIN)/python -DLAZULI_TESTS=ON
# Those that matter most come first.
DEVICE_TESTS := tests/backends/xla/test_cuda.py tests/models/test_workloads.py tests/ops/test_opinfo.py \
  tests/backends/xla/test_cuda_attention.py tests/tensor
# Those that depend most on torch's own code.
QUICK_TESTS := $(addprefix tests/,$(addsuffix .py,$(addprefix adapter/test_,binding copies fallback) \
  $(addprefix api/test_,api amp compile optimizer_startup patches transfer) runtime/test_steps tensor/test_aliasing))
# Workers share the cores, so torch's idle threads must not spin.
TEST_ENV := OMP_WAIT_POLICY=passive
# With a cache folder that cannot exist, only the wheel's own adapter can run. Bytecode halves each import of torch.
WHEEL_ENV := LAZULI_CACHE_DIR=/dev/null/cache PYTHONDONTWRITEBYTECODE=
TWO_WORKERS := --numprocesses 2 --dist loadgroup
TORCH_INCLUDE = $(wildcard $(VENV)/lib/python*/site-packages/torch/include)
CUDA_INCLUDE = $(wildcard $(VENV)/lib/python*/site-packages/nvidia/cu*/include)

# The device for `make test-device` and `make bench`.
WSL_GPUS = $(if $(wildcard /dev/dxg),$(shell nvidia-smi --list-gpus 2>/dev/null | grep ^GPU))
DEVICE := $(or $(PJRT_DEVICE),$(if $(wildcard /dev/nvidia[0-9]*)$(WSL_GPUS),CUDA,CPU))
# Until there is a .venv, a Python that has torch and the CUDA plugin serves those two as it is, with no download.
HAS_CUDA_PLUGIN := $(shell test ! -e $(VENV)/ready && $(PYTHON) -c 'from importlib.metadata import version; \
  version("torch"), version("jax-cuda13-pjrt")' 2>/dev/null && echo yes)
SITE := $(CURDIR)/build/site
# What such a Python may lack. `make kit` fills it, on a machine that has a network.
KIT := $(CURDIR)/build/kit
PJRT_INCLUDE_DIR ?= $(wildcard $(KIT))
DEVICE_PYTHON := PJRT_DEVICE=$(DEVICE) \
  $(if $(HAS_CUDA_PLUGIN),PYTHONPATH=$(SITE):$(KIT)$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON),$(BIN)/python)

.PHONY: build build-for-device build-threads kit first-run wheel install-wheel test-device demo bench bench-peers bench-start \
  format lint lint-c lint-python opinfo prepare-tests \
  test test-c test-cuda test-threads test-python test-xla test-examples test-jobs test-fastai test-torch test-install random-programs

.DELETE_ON_ERROR:

$(UV):
	$(PYTHON) -m venv $(VENV) && $(BIN)/pip install --quiet uv

$(VENV)/ready: pyproject.toml | $(UV)
	$(UV) pip install --quiet --compile-bytecode --python $(VENV) --requirement pyproject.toml --extra cuda --group dev
	touch $@

INSTALL_LAZULI := $(UV) pip install --quiet --python $(VENV) --no-build-isolation --no-deps \
  --reinstall-package lazuli-xla --config-setting build-dir=build/release --editable .
build: $(VENV)/ready
	$(INSTALL_LAZULI)
	ln -sf build/release/compile_commands.json .

# Its build folder is its own, so that it can be made while `make build` runs.
wheel: $(VENV)/ready $(WHEEL_VENVS:%=%/ready)
	PYTHONDONTWRITEBYTECODE= $(UV) build --quiet --wheel --clear --python $(VENV) --no-build-isolation \
	  --config-setting build-dir=build/for-wheel --out-dir build/wheel \
	  --config-setting 'cmake.define.LAZULI_PREBUILD_FOR=$(subst $() ,;,$(WHEEL_VENVS:%=%/bin/python))'

install-wheel: wheel
	for venv in $(WHEEL_VENVS); do \
	  $(UV) pip install --quiet --python $$venv --reinstall-package lazuli-xla build/wheel/*.whl || exit; done

ifdef HAS_CUDA_PLUGIN
# Without the CPU plugin's wheel, it needs the kit, or another folder with pjrt_c_api.h in PJRT_INCLUDE_DIR.
build-for-device:
	$(PYTHON) -m pip install --quiet --no-index --no-build-isolation --no-deps --upgrade --target $(SITE) \
	  --config-settings build-dir=build/offline \
	  --config-settings cmake.define.LAZULI_PJRT_INCLUDE_DIR=$(abspath $(PJRT_INCLUDE_DIR)) .
else
build-for-device: build
endif

kit: $(VENV)/ready
	rm -rf $(KIT) && mkdir -p $(KIT)
	cp -R $(addprefix $(VENV)/lib/python*/site-packages/,expecttest xla_plugins/xla_cpu_pjrt/include/pjrt_c_api.h) $(KIT)

# The build, the checks and the timings in under ten minutes. Run it again to go on where it stopped.
RESULTS ?= build/first-run
first-run:
	$(if $(HAS_CUDA_PLUGIN),$(DEVICE_PYTHON),PJRT_DEVICE=$(DEVICE) $(PYTHON)) tests/first_run $(RESULTS) --jobs $(JOBS) \
	  $(if $(HAS_CUDA_PLUGIN),,--python $(BIN)/python) --tests $(DEVICE_TESTS) $(FIRST_RUN_ARGS)

demo: | $(UV)
	$(UV) pip install --quiet --compile-bytecode --python $(VENV) --requirement pyproject.toml --group demo \
	  $(if $(wildcard /usr/share/datasets/fashion-mnist),,--group demo-data)
	$(INSTALL_LAZULI)
	$(BIN)/python examples/train_mnist.py $(DEMO_ARGS)

# For example: make bench BENCH_ARGS="mnist --rounds 1" BENCH_JOBS=graphs
ifeq ($(DEVICE),CUDA)
bench: build-for-device
	$(DEVICE_PYTHON) bench/gpu.py $(BENCH_ARGS)
	$(if $(BENCH_ARGS),,$(DEVICE_PYTHON) bench/measure.py resnet18 decoder --device cpu)
else
bench: export PJRT_DEVICE = CPU
bench: build $(UPSTREAM)/run bench-peers
	$(BIN)/python bench/measure.py --peers eager,channels_last,inductor --torch-xla $(UPSTREAM)/run $(BENCH_ARGS)
	LAZULI_CPU_KERNELS=0 $(BIN)/python bench/full_cache.py $(BENCH_ARGS)
	$(BIN)/python bench/jobs.py $(BENCH_JOBS)
	$(BIN)/python bench/narrow_weights.py
	$(BIN)/python bench/quantized.py
endif

bench-peers: export PJRT_DEVICE = CPU
bench-peers: build $(LLAMA_BENCH)
	$(UV) pip install --quiet --python $(VENV) --group bench
	$(BIN)/python bench/peer_onnx_runtime.py
	$(BIN)/python bench/peer_llama_cpp.py --llama-bench $(LLAMA_BENCH) $$(test -x $(LLAMA_BENCH) || echo --only lazuli)

bench-start: install-wheel
	for venv in $(WHEEL_VENVS); do PATH= $(WHEEL_ENV) $$venv/bin/python bench/import_time.py $(BENCH_ARGS) || exit; done

.venv-llama-cpp/bin/llama-bench:
	micromamba create --quiet --yes --prefix $(CURDIR)/.venv-llama-cpp --channel conda-forge 'llama.cpp=*=cpu*' || \
	  echo "llama.cpp is left out. It needs micromamba, or llama-bench on the PATH."

# PyTorch/XLA has Lazuli's import name and needs an older torch, so it has its own environment. Its extension
# links to libpython, which the loader may not find, and it probes for a cloud TPU unless told not to.
$(UPSTREAM)/run: | $(VENV)/ready
	$(UV) venv --quiet --allow-existing --python $(BIN)/python $(UPSTREAM)
	$(UV) pip install --quiet --compile-bytecode --python $(UPSTREAM) torch==2.9.0 torchvision==0.24.0 torch_xla==2.9.0
	printf '#!/bin/sh\nTPU_SKIP_MDS_QUERY=1 LD_LIBRARY_PATH="%s$${LD_LIBRARY_PATH:+:$$LD_LIBRARY_PATH}" exec "%s" "$$@"\n' \
	  "$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_config_var("LIBDIR"))')" \
	  "$(abspath $(UPSTREAM))/bin/python" >$@
	chmod +x $@
	PJRT_DEVICE=CPU $@ -c 'import torch_xla' || { echo "PyTorch/XLA does not load. It needs a shared libpython."; false; }

format: $(VENV)/ready
	@$(CLANG_FORMAT) -i $(C_FILES)
	$(BIN)/ruff check --quiet --fix-only
	$(BIN)/ruff format --quiet

lint: lint-python lint-c

lint-python: $(VENV)/ready
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy

# CMake builds neither the adapter nor tests/null_cuda, so their flags are given here. The adapter is one unit, as
# in its build, since torch's headers take most of the time. Only in a file of this name does the analyzer
# follow the included sources.
ADAPTER_UNIT := build/lint/UnifiedSource.cpp
lint-c: $(VENV)/ready
	@$(CLANG_FORMAT) --dry-run --Werror $(C_FILES)
	$(CONFIGURE_TESTS) -B build/lint -DCMAKE_BUILD_TYPE=Debug
	@for file in $(filter %.cpp,$(C_FILES)); do echo "#include \"$$file\"  // NOLINT(*-include)"; done >$(ADAPTER_UNIT)
	@{ echo $(ADAPTER_UNIT) -- -std=c++20 -DAT_PER_OPERATOR_HEADERS -I. -Iinclude -isystem $(TORCH_INCLUDE); \
	  printf '%s\n' $(filter %.c,$(C_FILES)); } | xargs -L 1 -P $(JOBS) $(CLANG_TIDY) --quiet -p build/lint \
	  --extra-arg=-fno-caret-diagnostics $(CUDA_INCLUDE:%=--extra-arg=-isystem$(CURDIR)/%)

test: test-c test-python

test-c: $(VENV)/ready
	$(CONFIGURE_TESTS) -B build/sanitized -DCMAKE_BUILD_TYPE=None -DCMAKE_C_FLAGS=-O1 \
	  -DLAZULI_SANITIZE=address,undefined
	$(BIN)/cmake --build build/sanitized
	$(BIN)/ctest --test-dir build/sanitized --output-on-failure --parallel 2

# GCC's ThreadSanitizer does not start where addresses are randomized widely, as on recent distributions.
test-threads: FIXED_ADDRESSES = $(shell setarch -R true 2>/dev/null && echo setarch -R)
test-threads: build-threads
	$(FIXED_ADDRESSES) $(BIN)/ctest --test-dir build/threads --output-on-failure --parallel 2

build-threads: $(VENV)/ready
	$(CONFIGURE_TESTS) -B build/threads -DCMAKE_BUILD_TYPE=None -DCMAKE_C_FLAGS=-O1 -DLAZULI_SANITIZE=thread
	$(BIN)/cmake --build build/threads

# What test-threads, test-fastai and test-torch build and download first.
prepare-tests: wheel build-threads

test-python: build
	$(TEST_ENV) $(BIN)/pytest $(TWO_WORKERS)

# The tests of aliasing and those that count compiles, again on the path that accelerators take. For all the quick
# ones: make test-xla XLA_TESTS=tests. The larger examples take over ten minutes: pytest --backend xla -m examples
XLA_TESTS ?= $(sort $(wildcard tests/tensor/test_*.py) tests/runtime/test_lifecycle.py tests/distributed/test_ranks.py \
  $(shell grep -rlE 'compiles|CompileTime|assert_one_program' tests --include='test_*.py' --exclude-dir=with_fastai))
test-xla: build
	$(TEST_ENV) $(BIN)/pytest $(TWO_WORKERS) --backend xla -m "not (cuda_plugin or examples or install or jobs or slow)" \
	  $(XLA_TESTS)

# XLA's real CUDA plugin, with no GPU.
test-cuda: build
	$(TEST_ENV) $(BIN)/pytest $(TWO_WORKERS) -m "cuda_plugin and not slow"

test-device: build-for-device
	OMP_NUM_THREADS=2 $(DEVICE_PYTHON) -m pytest --numprocesses $(JOBS) --maxprocesses 12 -m "not jobs" \
	  $(DEVICE_TESTS) $(TEST_ARGS)

test-examples: build
	$(TEST_ENV) $(BIN)/pytest $(TWO_WORKERS) -m examples

# More ranks, torchrun, two hosts in network namespaces, and the heaviest comparisons with the CPU.
test-jobs: build
	$(TEST_ENV) $(BIN)/pytest $(TWO_WORKERS) -m "jobs or heavy"

# fastai needs an older torch, so it has its own environment, which gets Lazuli as a wheel.
test-fastai: install-wheel
	$(TEST_ENV) $(WHEEL_ENV) $(FASTAI)/bin/pytest --numprocesses 2 --dist loadfile tests/with_fastai

$(FASTAI)/ready: $(VENV)/ready
	$(UV) venv --quiet --allow-existing --python $(BIN)/python $(FASTAI)
	$(UV) pip install --quiet --python $(FASTAI) --group fastai
	touch $@

test-torch: $(addprefix test-torch-,$(TORCH_RELEASES))

test-torch-%: .venv-torch-%/ready install-wheel
	$(TEST_ENV) $(WHEEL_ENV) $(<D)/bin/pytest $(TWO_WORKERS) $(QUICK_TESTS) $(TEST_ARGS)

.PRECIOUS: .venv-torch-%/ready
.venv-torch-%/ready: $(VENV)/ready
	$(UV) venv --quiet --allow-existing --python $(BIN)/python $(@D)
	$(UV) pip install --quiet --python $(@D) --upgrade 'torch$(if $(filter-out newest,$*),==$*.*)' numpy pytest pytest-xdist
	touch $@

# Every OpInfo entry in every dtype. For every sample too: make opinfo OPINFO="--samples 0"
opinfo: build
	$(BIN)/python tests/opinfo --dtypes all --jobs $(JOBS) --table docs/operators.md $(OPINFO)

# For others: make random-programs RANDOM_PROGRAMS="--seed 20000"
random-programs: build
	$(TEST_ENV) $(BIN)/python tests/random_programs --programs 20000 --jobs $(JOBS) $(RANDOM_PROGRAMS)

# Builds the distributions and installs them with pip, so it needs the package index.
test-install: build
	$(TEST_ENV) $(BIN)/pytest $(TWO_WORKERS) --noconftest -m install tests/packaging
