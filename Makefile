PYTHON ?= python3
VENV := .venv
PEER_VENV ?= .venv-peers
RUN := $(VENV)/bin/python
BUILD_INPUTS := setup.py setup.cfg pyproject.toml $(wildcard shmloader/imaging/csrc/*)

# Passed through the environment, so that any path stays one word.
override DATA := $(value DATA)
export DATA
BENCH_OPTIONS = $${DATA:+--data="$$DATA"} $(if $(LIMIT),--limit $(LIMIT)) $(ARGS)

.PHONY: demo test lint stress fuzz clean
.PHONY: bench bench-imagenette bench-ffhq bench-sweep bench-scale bench-peers bench-cold profile-memory report

demo: $(VENV)/.installed
	$(RUN) -m tools.demo $${DATA:+-- "$$DATA"}

test: $(VENV)/.installed-test
	$(RUN) -m pytest

lint: $(VENV)/.installed-lint
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy

stress: $(VENV)/.installed
	$(RUN) -m tools.stress $${DATA:+--data="$$DATA"} $(ARGS)

fuzz: $(VENV)/.installed-test
	$(RUN) -m tools.fuzz $(ARGS)

bench: $(VENV)/.installed-bench
	$(RUN) -m tools.benchmark loaders overhead --name bench $(BENCH_OPTIONS)

bench-imagenette: $(VENV)/.installed-bench
	$(RUN) -m tools.benchmark loaders --name imagenette --job jpeg --downloaded require $(BENCH_OPTIONS)

bench-ffhq: $(VENV)/.installed-bench
	$(RUN) -m tools.benchmark loaders --name ffhq --job png --downloaded require $(BENCH_OPTIONS)

bench-sweep: $(VENV)/.installed-bench
	$(RUN) -m tools.benchmark sweep $(BENCH_OPTIONS)

bench-scale: $(VENV)/.installed-bench
	$(RUN) -m tools.benchmark scale $(BENCH_OPTIONS)

bench-peers: $(PEER_VENV)/.installed
	$(PEER_VENV)/bin/python -m tools.benchmark peers drop-in $(BENCH_OPTIONS)

bench-cold: $(PEER_VENV)/.installed
	$(PEER_VENV)/bin/python -m tools.benchmark latency evicted hard-disk s3 cache --name cold $(BENCH_OPTIONS)

profile-memory: $(VENV)/.installed-bench
	$(RUN) -m tools.benchmark memory $(BENCH_OPTIONS)

report: $(VENV)/.installed-bench
	$(RUN) -m tools.benchmark loaders memory --name report --downloaded prefer $(BENCH_OPTIONS)

clean:
	rm -rf .venv .venv-peers build results *.egg-info shmloader/imaging/*.so

$(RUN):
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: $(BUILD_INPUTS) | $(RUN)
	$(RUN) -m pip install --quiet --editable .
	touch $@

$(VENV)/.installed-%: $(BUILD_INPUTS) | $(RUN)
	$(RUN) -m pip install --quiet --editable ".[$*]"
	touch $@ $(VENV)/.installed

$(PEER_VENV)/.installed: $(BUILD_INPUTS) tools/benchmark/peers/requirements.txt
	$(PYTHON) -m venv $(PEER_VENV)
	$(PEER_VENV)/bin/python -m pip install --quiet --editable ".[bench,test]" -r tools/benchmark/peers/requirements.txt
	touch $@
