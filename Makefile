# Each target makes the virtual environment it needs. docs/development.md has the details.
PYTHON ?= python3
PYTEST_ARGS ?=

# The Triton that the newest PyTorch needs, and so that users get. The tests' own PyTorch may ask for another.
TRITON := 3.9.0

RUN := .venv-run
DEV := .venv-dev
LOWEST := .venv-lowest
# Folders are listed too, so that deleting a file counts as a change.
SOURCES := Makefile pyproject.toml CMakeLists.txt $(shell find native src -name __pycache__ -prune -o -print)

.PHONY: run test lint dependencies newest-triton clean
# The environments share one build folder.
.NOTPARALLEL:

run: $(RUN)/installed
	mkdir -p out
	$(RUN)/bin/fleetwing run examples/requests.json -o out/responses.json --show

test: $(DEV)/installed
	PYTHONPATH= PYTHONDONTWRITEBYTECODE= $(DEV)/bin/pytest -n 2 --dist loadgroup $(PYTEST_ARGS)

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
	rm -rf $(RUN) $(DEV) $(LOWEST) build out

build/lowest.txt: pyproject.toml | $(DEV)/installed
	$(RESOLVE) --python $(DEV) --resolution lowest-direct --output-file $@ --upgrade > /dev/null

$(RUN)/installed: PACKAGE := .
# Compiling all of PyTorch, transformers and Ray takes minutes, and the tests import little of them.
$(DEV)/installed: PACKAGE := --no-compile ".[test,lint]"
# mypy learns the native module's types from a stub, which is generated from the module just installed.
# Triton comes last and alone, where it cannot clash with PyTorch's pin.
$(DEV)/installed: THEN := PYTHONPATH= $(DEV)/bin/python -m nanobind.stubgen --quiet \
	-m fleetwing.backends.cpu._native -O src/fleetwing/backends/cpu && \
	$(DEV)/bin/pip install --quiet --no-compile --no-deps "triton==$(TRITON); sys_platform == 'linux'"
$(LOWEST)/installed: PACKAGE := --no-compile --constraint build/lowest.txt . pytest
$(LOWEST)/installed: build/lowest.txt

# Not an editable install: what runs is what a user would get, so a file missing from the wheel shows.
$(RUN)/installed $(DEV)/installed $(LOWEST)/installed: $(SOURCES)
	test -x $(@D)/bin/pip || $(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet $(PACKAGE)
	$(THEN)
	touch $@
