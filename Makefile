# Each target does its own set-up. PYTHON is the interpreter that the environments are made from.
PYTHON ?= python3
BIN := .venv/bin
EXTENSION := shmloader/_C.abi3.so
CPP := $(wildcard csrc/*/*.cpp csrc/*/*.h)
WARNINGS := -Wall -Wextra -Wshadow -Werror
PYTEST := -m pytest -q -n 2 --dist worksteal
CORE := not (long or packaging or release)
# The tests of the code that reads SHMLOADER_PATCH, and of the batches that pass through it.
PATCH_TESTS := tests/base/test_switch.py tests/pool tests/fetch tests/loader/test_stock_parity.py \
	tests/transport/test_payloads.py tests/transport/test_kept_batches.py \
	tests/datasets/test_cached.py tests/datasets/test_cached_randomness.py tests/resume/test_ranks.py
TENSOR_TESTS := tests/transport/test_payloads.py tests/transport/test_kept_batches.py \
	tests/transport/test_fork.py tests/fetch/test_native_batches.py tests/loader/test_stock_parity.py
MACHINE := $(shell uname -m)
CONDA_PLATFORM := linux-$(subst x86_64,64,$(MACHINE))
AARCH64 := aarch64-linux-gnu-g++
QEMU := qemu-aarch64 -L /usr/aarch64-linux-gnu
MACOS := build/platforms/bin/python -m ziglang c++ -target aarch64-macos
BENCH := -m pytest -q --timeout 3600

.PHONY: test-release test-python314
.PHONY: build demo test test-unpatched test-long test-packaging test-native test-platforms test-integrations test-vision \
	test-oldest test-torch lint soak bench bench-peers bench-keras bench-trainer wheel
.DELETE_ON_ERROR:

# With bytecode, as an installed package has it. Every process that a test starts would compile it.
build: $(EXTENSION)
	@$(BIN)/python -m compileall -q shmloader tests/support

demo: build
	PYTHONPATH=. $(BIN)/python examples/demo.py

test: build
	$(BIN)/python $(PYTEST) -m "$(CORE)" $(ARGS)

test-unpatched: build
	SHMLOADER_PATCH=0 $(BIN)/python $(PYTEST) -m "$(CORE) and not patches" $(PATCH_TESTS) $(ARGS)

test-long: build
	$(BIN)/python $(PYTEST) -m "long and not release" $(ARGS)
	SHMLOADER_HANDOFF=dlpack $(BIN)/python $(PYTEST) -m "$(CORE)" $(TENSOR_TESTS) $(ARGS)

# In one process, since each process would build the wheel.
test-packaging: build
	$(BIN)/python -m pytest -q -m "not release" tests/test_packaging.py $(ARGS)

# Every test that .ci/run leaves out, and property tests with ten times the examples.
test-release: test-python314 build build/integrations/.ready build/vision/.ready
	$(BIN)/python $(PYTEST) -m "release or hypothesis" --hypothesis-profile thorough $(ARGS)
	build/integrations/bin/python $(PYTEST) -m release tests/integrations/libraries $(ARGS)
	build/integrations/bin/python -m pytest -q tests/integrations/ray $(ARGS)
	build/vision/bin/python $(PYTEST) --hypothesis-profile thorough tests/integrations/vision $(ARGS)

test-python314: build build/python314/.ready
	build/python314/bin/python -m compileall -q shmloader tests/support
	build/python314/bin/python $(PYTEST) -m "$(CORE)" $(ARGS)

test-native: build/stress-address build/stress-thread
	build/stress-address
	@# Older ThreadSanitizers cannot cope with the address randomisation of newer kernels.
	$$(setarch -R true 2>/dev/null && echo setarch -R) build/stress-thread

test-platforms: build/os-calls build/aarch64/os-calls build/aarch64/stress build/platforms/.ready \
		.venv/.ready
	LD_LIBRARY_PATH=build build/os-calls
	set -e; for page in 4096 16384 65536; do \
		$(QEMU) -p $$page -E LD_LIBRARY_PATH=build/aarch64 build/aarch64/os-calls $$page; \
		$(QEMU) -p $$page build/aarch64/stress; \
	done
	build/platforms/bin/cibuildwheel --platform linux --print-build-identifiers
	$(call cross_compile,$(AARCH64),aarch64,-ldl -lrt)
	mkdir -p build/macos && echo '#include <machine/endian.h>' > build/macos/endian.h # For NumPy.
	$(call cross_compile,$(MACOS),macos,-I build/macos -undefined dynamic_lookup)

test-integrations: build build/integrations/.ready
	build/integrations/bin/python $(PYTEST) -m "not release" tests/integrations/libraries $(ARGS)

test-vision: build build/vision/.ready
	build/vision/bin/python $(PYTEST) -m "not release" tests/integrations/vision $(ARGS)

test-oldest: build build/oldest/.ready
	build/oldest/bin/python -m pytest -q tests/integrations/libraries $(ARGS)
	build/oldest/bin/python -m pytest -q tests/integrations/vision $(ARGS)

test-torch: test-torch-2.6.0 test-torch-2.9.1 test-torch-2.16.0

# Plain `pytest` leaves the checkout off the path, so this tests the wheel.
test-torch-%: wheel
	$(call environment,build/torch-$*,torch==$* --group runtime --group test)
	build/torch-$*/bin/pip install -q --force-reinstall --no-deps dist/*.whl
	build/torch-$*/bin/pytest -q -n 2 -m "$(CORE)" $(ARGS)

lint: .venv/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/clang-format --style=file:csrc/.clang-format --dry-run -Werror $(CPP) tests/native/* \
		tests/image/* tests/platforms/* tests/accelerator/*.h tests/accelerator/*.cpp
	CXXFLAGS="$(WARNINGS) $(CXXFLAGS)" $(BIN)/python csrc/build_hook.py

soak: build
	PYTHONPATH=. $(BIN)/python tests/soak.py 1000000

.PHONY: bench-all
bench: build
	$(BIN)/python $(BENCH) --quick bench/test_throughput.py::test_with_workers \
		bench/test_jobs.py::test_a_cnn_on_jpegs $(ARGS)

bench-all: build
	$(BIN)/python $(BENCH) bench $(ARGS)

bench-peers: build build/peers/.ready
	build/peers/bin/python $(BENCH) bench --peers $(ARGS)

bench-keras: build build/integrations/.ready
	build/integrations/bin/python $(BENCH) bench/test_keras_job.py $(ARGS)

bench-trainer: build build/integrations/.ready
	build/integrations/bin/python $(BENCH) bench/test_trainer_job.py $(ARGS)

wheel: .venv/.ready build/manylinux/.ready
	rm -rf build/wheel dist/*.whl
	CXX=$(CURDIR)/build/manylinux/bin/$(MACHINE)-conda-linux-gnu-c++ \
		$(BIN)/python -m build --wheel --no-isolation --outdir build/wheel
	PATH="build/manylinux/bin:$$PATH" \
		$(BIN)/auditwheel repair --strip --plat manylinux_2_28_$(MACHINE) -w dist build/wheel/*.whl
	$(BIN)/abi3audit --strict dist/*.whl

# The compiler and the C library of RHEL 8, so that the wheel needs nothing newer.
build/manylinux/.ready:
	micromamba create -q -y -p $(CURDIR)/$(@D) --override-channels -c conda-forge patchelf \
		gxx_impl_$(CONDA_PLATFORM)=8.5 sysroot_$(CONDA_PLATFORM)=2.28
	touch $@

# The build with the GIL, whose stable ABI loads the same extension.
build/python314/bin/python:
	micromamba create -q -y -p $(CURDIR)/build/python314 --override-channels -c conda-forge \
		"python=3.14.*=*_cp314" "pip>=25.1"

build/python314/.ready: pyproject.toml | build/python314/bin/python
	$(@D)/bin/python -m pip install -q --group python314
	touch $@

define environment
	$(PYTHON) -m venv $(1)
	$(1)/bin/python -m pip install -q "pip>=25.1"
	$(1)/bin/python -m pip install -q $(2)
endef

.venv/.ready: pyproject.toml
	$(call environment,.venv,--group dev)
	touch $@

build/%/.ready: pyproject.toml
	$(call environment,$(@D),--group $*)
	touch $@

$(EXTENSION): $(CPP) csrc/build_hook.py .venv/.ready
	$(BIN)/python csrc/build_hook.py

WITHOUT_TORCH := $(wildcard csrc/memory/*.cpp csrc/ipc/*.cpp csrc/wire/*.cpp)
SANITIZE_address := address,undefined -fno-sanitize-recover=all
SANITIZE_thread := thread

build/stress-%: $(wildcard tests/native/*) $(CPP)
	mkdir -p build
	$(CXX) -std=c++17 -O1 -g -pthread $(WARNINGS) -fsanitize=$(SANITIZE_$*) -iquote csrc \
		tests/native/*.cpp $(WITHOUT_TORCH) -lrt -o $@

NATIVE := -std=c++17 -O1 -pthread $(WARNINGS) -iquote csrc -iquote tests/native
compiler_for = $(if $(findstring aarch64/,$(1)),$(AARCH64),$(CXX))

build/aarch64/stress: $(wildcard tests/native/*) $(CPP)
	mkdir -p $(@D)
	$(AARCH64) $(NATIVE) tests/native/*.cpp $(WITHOUT_TORCH) -lrt -o $@

build/os-calls build/aarch64/os-calls: $(wildcard tests/platforms/*) $(CPP)
	mkdir -p $(@D)
	$(call compiler_for,$@) -shared -fPIC -Wl,-z,relro,-z,now tests/platforms/importer.cpp \
		-o $(@D)/libimporter.so
	$(call compiler_for,$@) $(NATIVE) tests/platforms/os_calls.cpp $(WITHOUT_TORCH) \
		csrc/worker/*.cpp -ldl -lrt -o $@

# With this machine's Python and NumPy headers, which shows that it compiles and links, and no more.
define cross_compile
	mkdir -p build/$(2)
	$(1) $(NATIVE) -shared -fPIC -DPy_LIMITED_API=0x030A0000 csrc/*/*.cpp $(3) -o build/$(2)/_C.so \
		-isystem "$$($(BIN)/python -c 'import numpy; print(numpy.get_include())')" \
		-isystem "$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("include"))')"
endef

# The image kernels, with the flags that csrc/build_hook.py gives them.
.PHONY: test-image test-image-aarch64 bench-fuse
IMAGE := -std=c++17 -O3 -ffp-contract=off -fno-trapping-math $(WARNINGS) -iquote csrc \
	-iquote tests/native tests/image/*.cpp csrc/image/*.cpp

test-native: test-image
test-platforms: test-image-aarch64

test-image: build/image-edits
	$<

test-image-aarch64: build/aarch64/image-edits
	$(QEMU) $<

build/image-edits: $(wildcard tests/image/* csrc/image/*)
	mkdir -p $(@D)
	$(CXX) $(IMAGE) -O1 -g -fsanitize=float-cast-overflow,$(SANITIZE_address) -o $@

build/aarch64/image-edits: $(wildcard tests/image/* csrc/image/*)
	mkdir -p $(@D)
	$(AARCH64) $(IMAGE) -o $@

bench-fuse: build build/vision/.ready
	build/vision/bin/pip install -q --group vision-peers
	build/vision/bin/python $(BENCH) bench/test_fuse.py bench/test_recipes.py $(ARGS)
