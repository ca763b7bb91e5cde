SHELL := bash
PYTHON ?= python3
VENV := .venv
PEER_VENV ?= .venv-peers
SCRIPTS_VENV ?= .venv-scripts
SCRIPTS_PYTHON ?= $(SCRIPTS_VENV)/bin/python
RUN := $(VENV)/bin/python
PYTHONS ?= 3.10 3.13 3.14t oldest
TEST_EXTRA ?= test-core
JOBS ?= auto
PYTEST = -m pytest --numprocesses $(JOBS) --dist worksteal --durations 15
NO_TORCH := --ignore-glob='*/test_torch*'
BUILD_INPUTS := setup.py setup.cfg pyproject.toml $(wildcard shmloader/*/csrc/*)

# UV=path installs with uv, which is several times faster but does not read pip's settings.
install = $(if $(UV),$(UV) pip install --python $1 --reinstall-package shmloader,$1 -m pip install) --quiet

# The tests start thousands of processes. Each would compile all that it imports.
unexport PYTHONDONTWRITEBYTECODE

# Passed through the environment, so that any path stays one word.
override DATA := $(value DATA)
export DATA
DATA_OPTION = $${DATA:+--data="$$DATA"}
BENCH_OPTIONS = $(DATA_OPTION) $(if $(LIMIT),--limit $(LIMIT)) $(ARGS)

.PHONY: help demo test test-fast test-gpu test-pythons test-installs lint stress fuzz dist clean
.PHONY: bench bench-imagenette bench-ffhq bench-sweep bench-scale bench-commit bench-peers bench-augmentation bench-scripts bench-routes bench-formats bench-first-epoch bench-cold bench-host-share bench-gpu bench-datasets profile-memory report

demo: $(VENV)/.installed ## Compare shmloader with a sequential loader (DATA=path uses your images)
	$(RUN) -m tools.demo $${DATA:+-- "$$DATA"}

help: ## List these targets
	@awk -F ':.* ## ' '/^[a-z-]+:.* ## / { printf "%-18s%s\n", $$1, $$2 }' $(MAKEFILE_LIST)

test: $(VENV)/.installed-test ## Run all tests; this installs PyTorch (ARGS= goes to pytest, JOBS=0 uses one process)
	$(RUN) $(PYTEST) $(ARGS)

test-fast: $(VENV)/.installed-test-core ## Run the quick tests, without PyTorch, in under a minute
	$(RUN) $(PYTEST) $(NO_TORCH) -m 'not slow' $(ARGS)

test-gpu: $(VENV)/.installed-test ## Run the CUDA tests, those of the kernels too; fails without a GPU
	@$(RUN) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("PyTorch finds no GPU.")'
	$(RUN) -m pytest -m gpu $(ARGS)
	$(RUN) -m tools.transfer $(DATA_OPTION)

# TRITON=3.6 takes that version from a folder of its own, and TRITON=newest the latest.
.PHONY: compile-kernels
compile-kernels: $(VENV)/.installed-test ## Compile the GPU's kernels for sm_80 and sm_90; it needs no GPU
ifdef TRITON
	$(if $(UV),$(UV) pip install --python $(RUN),$(RUN) -m pip install) --quiet --upgrade --no-deps \
		--target .venv-triton-$(TRITON) 'triton$(if $(filter newest,$(TRITON)),,==$(TRITON).*)'
endif
	env -u TRITON_INTERPRET $(if $(TRITON),PYTHONPATH=.venv-triton-$(TRITON)) $(RUN) -m tools.compile_kernels

.PHONY: test-arm
test-arm: .venv-arm/.installed ## Test the NEON kernels and the rest of the native engine for Arm, under qemu
	PYTHON=$(PYTHON) tools/arm_tests.sh .venv-arm $(ARGS)

test-pythons: $(PYTHONS:%=test-python-%) ## Run the tests on other Python versions, and on the oldest dependencies

test-python-%: .venv-%/.installed-$(TEST_EXTRA)
	.venv-$*/bin/python $(PYTEST) $(if $(filter test-core,$(TEST_EXTRA)),$(NO_TORCH)) $(ARGS)

test-installs: dist ## Try each way to install the package
	$(RUN) -m tools.installs $(DATA_OPTION)

lint: $(VENV)/.installed-lint ## Run ruff and mypy
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy
	$(RUN) -m mypy --platform darwin --always-false LINUX --cache-dir /dev/null shmloader

stress: $(VENV)/.installed ## Kill decoders, interrupt the loop, fill a cache's disk, and watch memory over many epochs
	$(RUN) -m tools.stress $(DATA_OPTION) $(ARGS)

fuzz: $(VENV)/.installed-test ## Feed damaged images to the native engine, under sanitizers, and to the GPU's kernels
	$(RUN) -m tools.fuzz $(ARGS)

dist: $(VENV)/.installed-dist ## Build the sdist and the wheel
	rm -rf dist build/dist
	$(RUN) -m build --outdir build/dist
	@$(RUN) -m zipfile --list build/dist/*.whl | grep '/_jpeg.*\.so' >/dev/null || \
		{ echo "The JPEG decoder did not compile: see docs/install.md for what it needs."; exit 1; }
	patchelf=$$(tools/provide.sh patchelf patchelf) && PATH="$${patchelf%/*}:$$PATH" \
		$(RUN) -m auditwheel repair --wheel-dir dist build/dist/*.whl
	cp build/dist/*.tar.gz dist

# Where no free-threaded Python can be had, the report says that its rows are missing.
bench: $(VENV)/.installed-bench ## Measure the loaders, their features, the backends and the pipeline's own cost
	$(MAKE) .venv-3.14t/.installed && also=--free-threaded=.venv-3.14t/bin/python; \
		$(RUN) -m tools.benchmark loaders features backends overhead --name bench $$also $(BENCH_OPTIONS)

bench-imagenette: $(VENV)/.installed-bench ## Measure the JPEG job on the downloaded Imagenette
	$(RUN) -m tools.benchmark loaders --name imagenette --job jpeg --downloaded require $(BENCH_OPTIONS)

bench-ffhq: $(VENV)/.installed-bench ## Measure the PNG job on the downloaded FFHQ
	$(RUN) -m tools.benchmark loaders --name ffhq --job png --downloaded require $(BENCH_OPTIONS)

bench-sweep: $(VENV)/.installed-bench ## Measure one option at a time
	$(RUN) -m tools.benchmark sweep $(BENCH_OPTIONS)

bench-scale: $(VENV)/.installed-bench ## Measure what limits many decoders, and folders of up to a million files
	$(RUN) -m tools.benchmark decoders processes sleeping scale --name scale $(BENCH_OPTIONS)

bench-commit: $(VENV)/.installed-bench ## Measure this tree against commit c10333b, or against COMMIT=name
	$(RUN) -m tools.benchmark commit $(if $(COMMIT),--commit $(COMMIT)) $(BENCH_OPTIONS)

bench-peers: $(PEER_VENV)/.installed ## Measure against other loaders
	$(PEER_VENV)/bin/python -m tools.benchmark peers drop-in augmentation $(BENCH_OPTIONS)

bench-augmentation: $(PEER_VENV)/.installed ## Measure only the RandAugment and multi-crop jobs of bench-peers
	$(PEER_VENV)/bin/python -m tools.benchmark augmentation $(BENCH_OPTIONS)

# SCRIPTS_PYTHON=path names an interpreter that has the libraries already, and then nothing is installed.
bench-scripts: $(if $(filter file,$(origin SCRIPTS_PYTHON)),$(SCRIPTS_VENV)/.installed) ## Measure `shmloader run` and the drop-in on real training pipelines
	$(SCRIPTS_PYTHON) -m tools.benchmark.scripts $(BENCH_OPTIONS)

bench-routes: $(VENV)/.installed-test ## Measure `shmloader run` with spawned workers, PyTorch's workers and no workers
	$(RUN) -m tools.benchmark.scripts.routes $(BENCH_OPTIONS)

bench-formats: $(VENV)/.installed-bench $(VENV)/.installed-test ## Measure each interface on JPEG, PNG and WebP files of three sizes
	$(RUN) -m tools.benchmark.scripts.formats $(BENCH_OPTIONS)

# This needs root, or fuse3 for other users, and: apt install libfuse3-dev pkg-config
bench-first-epoch: $(VENV)/.installed-test ## Measure unedited scripts behind a slow network and a hard disk
	$(RUN) -m tools.benchmark.scripts.first_epoch $(BENCH_OPTIONS)

bench-cold: bench-first-epoch $(PEER_VENV)/.installed ## Measure that, other slow storage, and the cache
	$(PEER_VENV)/bin/python -m tools.benchmark latency evicted hard-disk s3 cache --name cold $(BENCH_OPTIONS)

bench-host-share: $(VENV)/.installed-test ## Measure the CPU time that render="gpu" leaves on the host; it needs no GPU
	$(RUN) -m tools.benchmark.gpu.host_share $(BENCH_OPTIONS)

bench-gpu: bench-host-share ## Measure that, and loading and training on a GPU
	$(RUN) -m tools.benchmark.gpu $(BENCH_OPTIONS)

bench-datasets: $(VENV)/.installed-test ## Measure WebDataset shards and Parquet files
	$(RUN) -m tools.benchmark containers many-files --name datasets $(BENCH_OPTIONS)

profile-memory: $(VENV)/.installed-bench ## Plot memory over time
	$(RUN) -m tools.benchmark memory $(BENCH_OPTIONS)

report: $(VENV)/.installed-bench ## Write one report on speed and memory
	$(RUN) -m tools.benchmark loaders memory --name report --downloaded prefer $(BENCH_OPTIONS)

clean: ## Remove the virtual environments and all build output
	rm -rf .venv .venv-* build dist results *.egg-info shmloader/*/*.so

$(RUN):
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: $(BUILD_INPUTS) | $(RUN)
	$(call install,$(RUN)) --editable .
	touch $@

$(VENV)/.installed-%: $(BUILD_INPUTS) | $(RUN)
	$(call install,$(RUN)) --editable ".[$*]"
	touch $@ $(VENV)/.installed

# One install for all that CI runs here, because each install compiles the C code.
$(VENV)/.installed-ci: $(BUILD_INPUTS) | $(RUN)
	$(call install,$(RUN)) --editable ".[test,lint,dist]"
	touch $@ $(addprefix $(VENV)/.installed,-test -lint -dist) $(VENV)/.installed

.venv-arm/.installed: setup.cfg tools/arm_python.sh
	rm -rf $(@D)
	PYTHON=$(PYTHON) tools/arm_python.sh $(@D) hypothesis pytest setuptools \
		--requirement <(sed -n '/^install_requires/,/^$$/s/^ \+\([^;]*\).*/\1/p' setup.cfg)
	touch $@

# An environment for each of PYTHONS. "oldest" has the least versions that setup.cfg allows.
.PRECIOUS: .venv-%/bin/python .venv-%/.installed-$(TEST_EXTRA)
VERSION = $(subst oldest,3.10,$*)
PACKAGE = $(if $(filter %t,$(VERSION)),python-freethreading,python)=$(VERSION:t=)
OLDEST = $(shell sed -n 's/^ \+\([a-z0-9_]*\)>=\([0-9.]*\).*/\1==\2/p' setup.cfg)
OLDEST += boto3==1.34.106 # or pip tries 600 releases to find one that fits the oldest s3fs

.venv-%/bin/python:
	python=$$(tools/provide.sh python$(VERSION) $(PACKAGE)) && "$$python" -m venv .venv-$*

.venv-%/.installed: $(BUILD_INPUTS) | .venv-%/bin/python
	$(call install,$(@D)/bin/python) --editable .
	touch $@

.venv-%/.installed-$(TEST_EXTRA): $(BUILD_INPUTS) | .venv-%/bin/python
	$(call install,$(@D)/bin/python) --editable ".[$(TEST_EXTRA)]" \
		$(if $(filter oldest,$*),--constraint <(printf '%s\n' $(OLDEST)))
	touch $@ $(@D)/.installed

# This needs: apt install ffmpeg g++ libopencv-dev libturbojpeg0-dev pkg-config
$(PEER_VENV)/.installed: $(BUILD_INPUTS) tools/benchmark/peers/requirements.txt
	$(PYTHON) -m venv $(PEER_VENV)
	$(PEER_VENV)/bin/python -m pip install --quiet --editable ".[bench,test]" -r tools/benchmark/peers/requirements.txt
	touch $@

$(SCRIPTS_VENV)/.installed: $(BUILD_INPUTS) tools/benchmark/scripts/requirements.txt
	$(PYTHON) -m venv $(SCRIPTS_VENV)
	$(SCRIPTS_VENV)/bin/python -m pip install --quiet --editable ".[bench]" -r tools/benchmark/scripts/requirements.txt
	touch $@
