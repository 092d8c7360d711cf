# Each target does its own set-up. PYTHON is the interpreter that the environments are made from.
PYTHON ?= python3
BIN := .venv/bin
EXTENSION := shmloader/_C.abi3.so
CPP := $(wildcard csrc/*/*.cpp csrc/*/*.h)
WARNINGS := -Wall -Wextra -Wshadow -Werror
BENCH := $(BIN)/python -m pytest -q bench --benchmark-quiet --timeout 3600

.PHONY: build demo test test-long test-native test-integrations test-torch lint soak bench bench-peers wheel
.DELETE_ON_ERROR:

build: $(EXTENSION)

demo: build
	PYTHONPATH=. $(BIN)/python examples/demo.py

test: build
	$(BIN)/python -m pytest -q -n 2 -m "not long and not packaging" $(ARGS)

test-long: build
	$(BIN)/python -m pytest -q -n 2 -m "long or packaging" $(ARGS)

test-native: build/stress-address build/stress-thread
	build/stress-address
	@# Older ThreadSanitizers cannot cope with the address randomisation of newer kernels.
	$$(setarch -R true 2>/dev/null && echo setarch -R) build/stress-thread

test-integrations: build build/integrations/.ready
	build/integrations/bin/python -m pytest -q tests/integrations/libraries $(ARGS)

test-torch: test-torch-2.11.0 test-torch-2.14.1

# Plain `pytest` leaves the checkout off the path, so this tests the wheel.
test-torch-%: wheel
	$(call environment,build/torch-$*,torch==$* --group runtime --group test)
	build/torch-$*/bin/pip install -q --force-reinstall --no-deps dist/*.whl
	build/torch-$*/bin/pytest -q -n 2 -m "not long and not packaging" $(ARGS)

lint: .venv/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/clang-format --style=file:csrc/.clang-format --dry-run -Werror $(CPP) tests/native/* \
		tests/accelerator/*.h tests/accelerator/*.cpp
	CXXFLAGS="$(WARNINGS) $(CXXFLAGS)" $(BIN)/python csrc/build_hook.py

soak: build
	PYTHONPATH=. $(BIN)/python tests/soak.py 1000000

bench: build
	$(BENCH) $(ARGS)

bench-peers: build
	$(BIN)/pip install -q --group peers
	$(BENCH) --peers --charts docs $(ARGS)

wheel: .venv/.ready
	rm -f dist/*.whl
	$(BIN)/python -m build --wheel --no-isolation

define environment
	$(PYTHON) -m venv $(1)
	$(1)/bin/python -m pip install -q "pip>=25.1"
	$(1)/bin/python -m pip install -q $(2)
endef

.venv/.ready: pyproject.toml
	$(call environment,.venv,--group dev)
	touch $@

build/integrations/.ready: pyproject.toml
	$(call environment,build/integrations,--group integrations)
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
