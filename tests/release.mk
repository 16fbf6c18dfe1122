# Checks that each need a build or an environment of their own, and so are too slow for CI.
# docs/extending.md lists them.

CLANG ?= clang++
FUZZ_SECONDS ?= 600

RELEASE_CHECKS := test-install test-oldest test-compilers test-address test-thread test-arm fuzz
.PHONY: release-checks $(RELEASE_CHECKS) wheel
release-checks: $(RELEASE_CHECKS)
$(RELEASE_CHECKS): export LANEWISE_CACHE := off

# $1: a folder within the build folder, $2: CMake's options, $3: the targets.
define build_variant
cmake -S . -B $(BUILD)/$1 -G Ninja --log-level=WARNING -DLANEWISE_TESTS=ON -DLANEWISE_VULKAN=OFF \
  -DLANEWISE_SYCL=OFF -DCMAKE_CXX_COMPILER_LAUNCHER=$$(command -v ccache) $2
cmake --build $(BUILD)/$1 -j $(JOBS) --target $3
endef

with_clang = -DCMAKE_CXX_COMPILER=$(CLANG) -DCMAKE_BUILD_TYPE=None \
  -DCMAKE_CXX_FLAGS='-O1 -gline-tables-only -fno-sanitize-recover=all -fsanitize=$1'
# Tests of 2^32 elements would take hours in these builds, and the test of leaks asks glibc.
# `verify --native` converts out of range on purpose, to show what the hardware makes of it.
SHORT_CPP := --gtest_brief=1 --gtest_filter='-*FourGibibytes*:*AWrongDigest*'
SHORT_PYTHON := --ignore tests/python/test_huge.py -k 'not (32_bit or full_sweep or leak or native)'
APT_SANITIZERS := clang libclang-rt-dev

# The SYCL module stays out: it fits one version of a runtime, which auditwheel would copy in.
wheel: $(BIN)/pip
	$(call apt_install,$(APT_BUILD))
	$(call pip_install,build auditwheel>=6.4 patchelf)
	rm -rf $(BUILD)/wheel
	$(BIN)/python -m build --outdir $(BUILD)/wheel -C cmake.define.LANEWISE_SYCL=OFF
	PATH=$(BIN):$$PATH auditwheel repair --wheel-dir dist $(BUILD)/wheel/*.whl
	cp $(BUILD)/wheel/*.tar.gz dist

test-install: wheel
	$(call apt_install,$(APT_TEST))
	PYTHON=$(PYTHON) bash tests/install/every_way.sh
	bash tests/install/static.sh $(BUILD)/static

test-oldest: module
	PYTHON=$(BIN)/python bash tests/install/oldest.sh

# intel-opencl-icd has ocloc. RADV came with lavapipe.
test-compilers: test-environment
	$(call apt_install,intel-opencl-icd)
	cmake --build $(BUILD) -j $(JOBS) --target _core vulkan_compile
	LANEWISE_BUILD=$(abspath $(BUILD)) PYTHONPATH=tests/python $(BIN)/python -m pytest -q tests/release

# Python is not instrumented, so the runtime is preloaded. It keeps memory at exit by design.
test-address: PACKAGE = $(abspath $(BUILD))/address/package
test-address: test-environment
	$(call apt_install,$(APT_SANITIZERS))
	mkdir -p $(PACKAGE) && tar -c -C python --exclude '*.so' lanewise | tar -x -C $(PACKAGE)
	$(call build_variant,address,$(call with_clang,address$(comma)undefined -shared-libsan) \
	  -DLANEWISE_PYTHON=ON -DPython_EXECUTABLE=$(BIN)/python -DLANEWISE_PACKAGE_DIR=$(PACKAGE)/lanewise,\
	  lanewise_tests _core)
	export LD_PRELOAD="$$($(CLANG) -print-file-name=libclang_rt.asan-$$(uname -m).so) libstdc++.so.6"; \
	$(BUILD)/address/tests/cpp/lanewise_tests $(SHORT_CPP); \
	ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 LANEWISE_TEST_DEVICES=cpu \
	  PYTHONPATH=$(PACKAGE) $(pytest) --capture=sys -o pythonpath=examples \
	  $(SHORT_PYTHON)

test-thread:
	$(call apt_install,$(APT_BUILD) $(APT_TEST) $(APT_SANITIZERS))
	$(call build_variant,thread,$(call with_clang,thread),lanewise_tests)
	$(BUILD)/thread/tests/cpp/lanewise_tests $(SHORT_CPP)

fuzz:
	$(call apt_install,$(APT_BUILD) $(APT_TEST) $(APT_SANITIZERS))
	$(call build_variant,fuzz,$(call with_clang,address$(comma)undefined$(comma)fuzzer-no-link),fuzz_planner)
	cd $(BUILD)/fuzz && mkdir -p corpus && \
	  tests/fuzz/fuzz_planner corpus -max_len=256 -len_control=0 -max_total_time=$(FUZZ_SECONDS)

# Debian's GoogleTest is built for the host, but comes with its source.
FOR_ARM := -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
  -DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++
test-arm: GTEST = $(abspath $(BUILD))/arm/googletest
test-arm:
	$(call apt_install,$(APT_BUILD) $(APT_TEST) g++-aarch64-linux-gnu qemu-user)
	cmake -S /usr/src/googletest -B $(GTEST)/build -G Ninja --log-level=WARNING $(FOR_ARM) \
	  -DBUILD_GMOCK=OFF -DCMAKE_INSTALL_PREFIX=$(GTEST) -DCMAKE_INSTALL_MESSAGE=NEVER
	cmake --build $(GTEST)/build --target install
	$(call build_variant,arm,$(FOR_ARM) -DCMAKE_PREFIX_PATH=$(GTEST) \
	  -DCMAKE_DISABLE_FIND_PACKAGE_CUDAToolkit=ON,lanewise_tests fuzz_planner)
	for each in cpp/lanewise_tests fuzz/fuzz_planner; do \
	  qemu-aarch64 -cpu neoverse-n1 -L /usr/aarch64-linux-gnu $(BUILD)/arm/tests/$$each $(SHORT_CPP); \
	done
