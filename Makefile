# Each target sets up what it needs on Debian or Ubuntu.
#
#   make demo [MODEL=distilbert/distilgpt2] [STEPS=50] [DEVICE=cpu]
#   make test [LANEWISE_TEST_DEVICES=cpu,cuda:0]
#   make bench [DEVICE=cpu] [PLOT=docs/speed.svg]
#   make lint

PYTHON ?= python3
VENV ?= .venv
BUILD ?= build
JOBS ?= $(shell nproc)

# The tests run on these devices, and fail if one is missing.
TEST_DEVICES := cpu vulkan:0

APT_BUILD := g++ cmake ninja-build libhwy-dev python3-dev python3-venv
APT_TEST := libgtest-dev pkg-config
APT_BUILD += libvulkan-dev glslang-dev spirv-tools
APT_TEST += mesa-vulkan-drivers vulkan-validationlayers

# PyTorch's wheel also brings the NVRTC that the CUDA back end loads. apache-tvm-ffi brings
# DLPack's header.
PIP_BUILD := apache-tvm-ffi>=0.1.16 nanobind>=2.4 numpy>=1.26 ml_dtypes>=0.5
PIP_TORCH := torch>=2.10
PIP_MODEL := transformers>=4.56
PIP_TEST := $(PIP_TORCH) pytest pytest-xdist mypy==2.5.0 cloudpickle expecttest gfloat gguf torchao onnx $(PIP_MODEL) accelerate lightning peft trl
PIP_LINT := clang-format==14.0.6 clang-tidy==23.1.7 mypy==2.5.0 ruff==0.17.8

BIN := $(abspath $(VENV))/bin
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
CXX_FILES = $(shell find bench examples include python src tests -name '*.cpp' -o -name '*.h')

# AMD's runtime and compiler are tested without a GPU. ROCM may name an installed copy.
ifeq ($(shell uname -sm; command -v micromamba >/dev/null && echo found),Linux x86_64 found)
ROCM ?= $(abspath $(VENV))/rocm
endif

# The oldest NVRTC that is supported, those of PyTorch's wheels for CUDA 12, and the newest.
ifeq ($(shell uname -sm),Linux x86_64)
NVRTC := $(abspath $(VENV))/nvrtc
NVRTCS := $(addprefix $(NVRTC)/,12.0 12.6 12.8 newest)
endif

# Metal's host code is built against Apple's headers, and runs on the tests' stand-in.
ifeq ($(shell uname -sm),Linux x86_64)
APT_TEST += clang
METAL_CPP := $(abspath $(VENV))/metal/mlx/include/metal_cpp
endif

# Intel's runtime runs SYCL on an x86 CPU. Its wheel does not register the driver.
ifeq ($(shell uname -sm),Linux x86_64)
PIP_TEST += intel-sycl-rt>=2025.3 intel-opencl-rt dpctl
TEST_DEVICES += sycl:0
test: export OCL_ICD_FILENAMES ?= $(abspath $(VENV))/lib/libintelocl.so
# Its vectorizer takes half of each kernel's build time. test_sycl.py turns it on again.
test: export CL_CONFIG_USE_VECTORIZER ?= $(if $(LANEWISE_TEST_ALL),true,false)
endif

empty :=
comma := ,
with_commas = $(subst $(empty) $(empty),$(comma),$(strip $1))

define apt_install
@missing=$$(for package in $1; do \
  dpkg-query -W -f '$${Status}' $$package 2>/dev/null | grep -q 'ok installed' || echo $$package; \
done); \
if [ -z "$$missing" ]; then :; \
elif command -v apt-get >/dev/null; then \
  $(SUDO) apt-get update && \
  $(SUDO) env DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends $$missing; \
else \
  echo "There is no apt-get here; assuming the equivalents of:" $$missing; \
fi
endef

pip_install = $(BIN)/python -m pip install --disable-pip-version-check $(foreach each,$1,'$(each)') \
  | sed '/^Requirement already satisfied/d'

configure = cmake -S . -B $(BUILD) -G Ninja --log-level=WARNING -DLANEWISE_PYTHON=ON \
  -DPython_EXECUTABLE=$(BIN)/python -DCMAKE_CXX_COMPILER_LAUNCHER=$$(command -v ccache)

# A file stays in one process, so its huge tensors never exist twice. OpenMP's idle threads would
# otherwise spin on the other processes' cores.
pytest = OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -q -n $(JOBS) --maxprocesses=8 --dist=loadfile

SHELL := bash
.SHELLFLAGS := -e -o pipefail -c
.NOTPARALLEL:
.PHONY: demo bench test lint lint-format lint-python lint-tidy module environment test-environment \
  linters clean

demo: module
	$(if $(MODEL),$(call pip_install,$(PIP_MODEL)))
	PYTHONPATH=python:examples $(BIN)/python -m demo $(if $(MODEL),--model '$(MODEL)') \
	  $(if $(STEPS),--steps '$(STEPS)') $(if $(DEVICE),--device '$(DEVICE)')

bench: module
	$(CXX) -std=c++20 -O3 -march=native -Iinclude bench/decode.cpp -o $(BUILD)/decode \
	  -L$(BUILD) -llanewise -Wl,-rpath,'$$ORIGIN'
	$(BUILD)/decode
	$(call pip_install,$(PIP_MODEL) peft matplotlib)
	PYTHONPATH=python:examples $(BIN)/python bench/everything.py \
	  --plot $(or $(PLOT),$(BUILD)/speed.svg) $(if $(DEVICE),--device '$(DEVICE)')

LANEWISE_TEST_DEVICES ?= $(call with_commas,$(TEST_DEVICES))
test: export LANEWISE_BUILD := $(abspath $(BUILD))
test: export LANEWISE_TEST_NVRTC := $(NVRTC)
test: export LANEWISE_TEST_ROCM := $(ROCM)
test: export LANEWISE_CACHE := off
# Any message of Vulkan's validation layers fails a test. The last two make lavapipe compile faster.
test: export VK_INSTANCE_LAYERS ?= VK_LAYER_KHRONOS_validation
test: export VK_LAYER_SETTINGS_PATH ?= $(CURDIR)/tests/vulkan/vk_layer_settings.txt
test: export GALLIVM_PERF ?= nopt
test: export LP_NATIVE_VECTOR_WIDTH ?= 128
test: test-environment $(BIN)/lanewise $(NVRTCS) $(ROCM)
	cmake --build $(BUILD) -j $(JOBS)
	$(BIN)/lanewise devices
	ctest --test-dir $(BUILD) --output-on-failure --no-tests=error -j $(JOBS)
	LANEWISE_TEST_DEVICES=$(LANEWISE_TEST_DEVICES) $(pytest) --capture=sys
	$(if $(METAL_CPP),LD_LIBRARY_PATH=$(LANEWISE_BUILD)/tests/metal LANEWISE_TEST_DEVICES=metal:0 \
	  $(pytest) -k metal)
	$(if $(findstring sycl:0,$(LANEWISE_TEST_DEVICES)),\
	  $(BIN)/lanewise verify --quick --device sycl:0)

lint: lint-format lint-python lint-tidy

lint-format: linters
	@echo clang-format; $(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/ruff format --check

lint-python: module linters
	$(BIN)/ruff check
	$(BIN)/mypy

lint-tidy: test-environment linters
	$(BIN)/run-clang-tidy.py -clang-tidy-binary $(BIN)/clang-tidy -p $(BUILD) -j $(JOBS) -quiet \
	  -source-filter '(?!.*/site-packages/)'

# The build does not need PyTorch, which takes a minute or more to install meanwhile.
module: environment $(BIN)/lanewise
	$(configure)
	{ $(call pip_install,$(PIP_TORCH)); } & trap wait EXIT; \
	cmake --build $(BUILD) -j $(JOBS) --target _core; \
	wait $$!

environment: $(BIN)/pip
	$(call apt_install,$(APT_BUILD))
	$(call pip_install,$(PIP_BUILD))

test-environment: environment $(METAL_CPP)
	$(call apt_install,$(APT_TEST))
	$(call pip_install,$(PIP_TEST))
	$(configure) -DLANEWISE_TESTS=ON $(if $(METAL_CPP),-DMETAL_CPP_INCLUDE_DIR=$(METAL_CPP))

linters: $(BIN)/pip
	$(call pip_install,$(PIP_LINT))

$(abspath $(VENV))/rocm:
	micromamba create --yes --quiet --prefix $@ --channel conda-forge hip-runtime-amd=6.3.3

$(NVRTCS): $(NVRTC)/%: | $(BIN)/pip
	$(call pip_install,--target=$@ $(if $(filter newest,$*),nvidia-cuda-nvrtc,nvidia-cuda-nvrtc-cu12==$*.*))

%/mlx/include/metal_cpp: | $(BIN)/pip
	$(call pip_install,--target=$* --platform=macosx_14_0_arm64 --no-deps mlx-metal==0.32.4)

$(BIN)/pip:
	$(call apt_install,$(APT_BUILD))
	$(PYTHON) -m venv $(VENV)

# The environment imports the checkout, so an edit to the Python sources needs no new install.
$(BIN)/lanewise: | $(BIN)/pip
	echo '$(CURDIR)/python' \
	  > "$$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])')/lanewise.pth"
	printf '#!/bin/sh\nexec "%s" -m lanewise "$$@"\n' '$(BIN)/python' > $@
	chmod +x $@

include tests/release.mk

clean:
	rm -rf $(BUILD) python/lanewise/_core.*.so
