# Each target makes the virtual environment it needs. docs/development.md has the details.
PYTHON ?= python3
PYTEST_ARGS ?=

# The Triton that the newest PyTorch needs, and so that users get. The tests' own PyTorch may ask for another.
TRITON := 3.9.0

BUILD := build/$(shell $(PYTHON) -c 'import sys; print(sys.implementation.cache_tag)')
TOOLS := $(BUILD)/tools
RUN := .venv-run
DEV := .venv-dev
LOWEST := .venv-lowest
# Folders are listed too, so that deleting a file counts as a change.
SOURCES := Makefile pyproject.toml CMakeLists.txt $(shell find native src -name __pycache__ -prune -o -print)

# "conda" is conda-forge's GCC, which links against an old glibc whatever this machine has. "system" is CXX.
TOOLCHAIN ?= $(if $(and $(filter Linux,$(shell uname)),$(filter default,$(origin CXX)),$(shell command -v micromamba)),conda,system)
GLIBC := 2.28
ARCH := $(shell uname -m)
# The one wheel that every environment installs, and that `make wheel` checks and tags.
WHEEL := $(BUILD)/wheel/fleetwing-*.whl

.PHONY: run wheel test lint dependencies newest-triton clean
.NOTPARALLEL:

run: $(RUN)/installed
	mkdir -p out
	$(RUN)/bin/fleetwing run examples/requests.json -o out/responses.json --show

wheel: $(BUILD)/wheel/built
ifeq ($(shell uname),Linux)
	PATH=$(abspath $(TOOLS))/bin:$$PATH auditwheel repair $(PLATFORM) --wheel-dir dist $(WHEEL)
else
	mkdir -p dist && cp $(WHEEL) dist
endif

test: $(DEV)/installed
	PYTHONPATH= PYTHONDONTWRITEBYTECODE= $(DEV)/bin/pytest -n 2 --dist loadgroup --no-loadscope-reorder $(PYTEST_ARGS)

lint: $(DEV)/installed
	$(DEV)/bin/ruff check .
	$(DEV)/bin/ruff format --check .
	$(DEV)/bin/mypy
	$(DEV)/bin/lint-imports

# uv reads none of pip's settings, so a local build of PyTorch cannot hide a clash that users would meet.
RESOLVE := $(DEV)/bin/uv pip compile --quiet --no-config --only-binary :all: pyproject.toml

dependencies: $(DEV)/installed $(LOWEST)/installed
	$(RESOLVE) --all-extras --python-version 3.11 --python-platform x86_64-manylinux_2_31 > /dev/null
	$(RESOLVE) --all-extras --python-version 3.14 --python-platform aarch64-manylinux_2_31 > /dev/null
	HF_HUB_CACHE=$(LOWEST)/hub PYTHONPATH= $(LOWEST)/bin/pytest -q tests/test_smoke.py

newest-triton: $(DEV)/installed
	$(RESOLVE) --extra cuda --python-version 3.12 --python-platform x86_64-manylinux_2_31 \
		--no-annotate --upgrade --output-file build/cuda.txt > /dev/null
	@grep -qx 'triton==$(TRITON)' build/cuda.txt || { echo "The tests use Triton $(TRITON), but users get" \
		$$(grep -E '^(torch|triton)==' build/cuda.txt)". Change TRITON in the Makefile." >&2; exit 1; }

clean:
	rm -rf $(RUN) $(DEV) $(LOWEST) build dist out

ifeq ($(TOOLCHAIN),conda)
CONDA := $(abspath build/toolchain)
CONDA_ARCH := $(ARCH:x86_64=64)
PLATFORM := --plat manylinux_$(subst .,_,$(GLIBC))_$(ARCH) --only-plat
# Debian keeps a part of Python's headers outside their folder.
COMPILER := CXX=$(CONDA)/bin/$(ARCH)-conda-linux-gnu-g++ CXXFLAGS="-idirafter /usr/include" \
	CMAKE_ARGS=-DFLEETWING_STATIC_LIBSTDCXX=ON
$(BUILD)/wheel/built: $(CONDA)/installed

# GCC's specs would make the module look for libraries in this folder, on every machine that installs it.
$(CONDA)/installed:
	micromamba create --quiet --yes --prefix $(@D) --override-channels --channel conda-forge \
		gxx_impl_linux-$(CONDA_ARCH)=12 sysroot_linux-$(CONDA_ARCH)=$(GLIBC)
	sed -i 's|-rpath $(@D)/lib||' $(@D)/lib/gcc/*/*/specs
	! grep -q -e -rpath.$(@D) $(@D)/lib/gcc/*/*/specs
	touch $@
endif

$(TOOLS)/installed: pyproject.toml
	test -x $(@D)/bin/pip || $(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-compile scikit-build-core nanobind cmake ninja \
		"auditwheel; sys_platform == 'linux'" "patchelf; sys_platform == 'linux'"
	touch $@

# With lasting build tools, only the C++ that changed is compiled again.
$(BUILD)/wheel/built: $(TOOLS)/installed $(SOURCES)
	rm -rf $(@D)
	$(COMPILER) PATH=$(abspath $(TOOLS))/bin:$$PATH pip wheel --quiet --no-deps --no-build-isolation \
		--check-build-dependencies --config-settings build-dir=build/$(TOOLCHAIN)-{wheel_tag} --wheel-dir $(@D) .
	touch $@

build/lowest.txt: pyproject.toml | $(DEV)/installed
	$(RESOLVE) --python $(DEV) --resolution lowest-direct --output-file $@ --upgrade > /dev/null

$(RUN)/installed: PACKAGE := $(WHEEL)
# Compiling all of PyTorch, transformers and Ray takes minutes, and the tests import little of them.
$(DEV)/installed: PACKAGE := --no-compile "$$(echo $(WHEEL))[test,lint]"
# mypy learns the native module's types from a stub, which is generated from the module just installed.
# It is dated like the wheel, or it would count as a change to the sources.
STUB := src/fleetwing/backends/cpu/_native.pyi
# transformers keeps tokenizers below 1, so the version that users get goes in a folder of its own.
# Triton comes last and alone, where it cannot clash with PyTorch's pin.
$(DEV)/installed: THEN := PYTHONPATH= $(DEV)/bin/python -m nanobind.stubgen --quiet \
	-m fleetwing.backends.cpu._native -O $(dir $(STUB)) && touch -r $(BUILD)/wheel/built $(STUB) $(dir $(STUB)) && \
	$(DEV)/bin/pip install --quiet --no-deps --upgrade --target $(DEV)/newest-tokenizers "tokenizers>=1,<2" && \
	$(DEV)/bin/pip install --quiet --no-compile --no-deps "triton==$(TRITON); sys_platform == 'linux'"
$(LOWEST)/installed: PACKAGE := --no-compile --constraint build/lowest.txt $(WHEEL) pytest
$(LOWEST)/installed: build/lowest.txt

# Not an editable install: what runs is what a user would get, so a file missing from the wheel shows.
$(RUN)/installed $(DEV)/installed $(LOWEST)/installed: $(BUILD)/wheel/built
	test -x $(@D)/bin/pip || $(PYTHON) -m venv $(@D)
	$(@D)/bin/pip uninstall --quiet --quiet --yes fleetwing
	$(@D)/bin/pip install --quiet $(PACKAGE)
	$(THEN)
	touch $@
