PYTHON ?= python3
VENV := .venv
RUN := $(VENV)/bin/python
BUILD_INPUTS := setup.py setup.cfg pyproject.toml $(wildcard shmloader/imaging/csrc/*)

# Passed through the environment, so that any path stays one word.
override DATA := $(value DATA)
export DATA

.PHONY: demo test lint stress fuzz bench clean

demo: $(VENV)/.installed
	$(RUN) -m tools.demo $${DATA:+-- "$$DATA"}

test: $(VENV)/.installed-test
	$(RUN) -m pytest

lint: $(VENV)/.installed-lint
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy

stress: $(VENV)/.installed
	$(RUN) -m tools.stress $(ARGS)

fuzz: $(VENV)/.installed-test
	$(RUN) -m tools.fuzz $(ARGS)

bench: $(VENV)/.installed
	$(RUN) -m tools.benchmark

clean:
	rm -rf $(VENV) build results *.egg-info shmloader/imaging/*.so

$(RUN):
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: $(BUILD_INPUTS) | $(RUN)
	$(RUN) -m pip install --quiet --editable .
	touch $@

$(VENV)/.installed-%: $(BUILD_INPUTS) | $(RUN)
	$(RUN) -m pip install --quiet --editable ".[$*]"
	touch $@ $(VENV)/.installed
