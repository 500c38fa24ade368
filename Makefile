# PYTHON picks the interpreter, from 3.8 to 3.13. Each version gets an environment of its own.
PYTHON ?= python3
VERSION := $(shell $(PYTHON) -c 'import sys; print("%d.%d" % sys.version_info[:2])')
ifeq ($(filter 3.8 3.9 3.10 3.11 3.12 3.13,$(VERSION)),)
$(error PYTHON is '$(PYTHON)', but must be Python 3.8 to 3.13. Try: make PYTHON=python3.11)
endif
VENV ?= .venv-$(VERSION)
RUN := $(VENV)/bin/python

.PHONY: demo test lint bench study install

demo: install
	$(RUN) examples/demo.py

test: install
	$(RUN) -m pytest -n 2 $(ARGS)

lint: $(VENV)/.lint
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy

bench: $(VENV)/.bench
	$(RUN) -W ignore -m benchmarks $(if $(DATA),"$(DATA)")

study: $(if $(DATA),install)
	$(if $(DATA),,$(error Name a folder of CoNLL-U files: make study DATA=<folder>))
	$(RUN) -W ignore -m study "$(DATA)"

install: $(VENV)/.installed

$(VENV)/.installed: setup.py allennlp_clip.pth
	$(PYTHON) -m venv $(VENV)
	$(RUN) -m pip install -e '.[test]'
	$(RUN) -m pip install --no-deps allennlp==2.10.1
	touch $@

$(VENV)/.lint: $(VENV)/.installed
	$(RUN) -m pip install -e '.[lint]'
	touch $@

$(VENV)/.bench: $(VENV)/.installed
	$(RUN) -m pip install --no-deps autoclip
	touch $@
