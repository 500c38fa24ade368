# PYTHON picks the interpreter, from 3.8 to 3.13. Each version gets environments of its own.
PYTHON ?= python3
VERSION := $(shell $(PYTHON) -c 'import sys; print("%d.%d" % sys.version_info[:2])')
ifeq ($(filter 3.8 3.9 3.10 3.11 3.12 3.13,$(VERSION)),)
$(error PYTHON is '$(PYTHON)', but must be Python 3.8 to 3.13. Try: make PYTHON=python3.11)
endif
VENV ?= .venv-$(VERSION)
RUN := $(VENV)/bin/python
CORE := $(VENV)-core
BARE := $(VENV)-bare
XLA := $(VENV)-xla
LAYERS := $(VENV)-layers
GPU ?= 0,1
DEVICE ?= cuda

.PHONY: demo test test-quick test-core test-core-quick test-xla lint bench bench-core gpu-check study study-rates study-recipes study-published study-pretrained study-guard study-verdicts study-qk_clip install

demo: install
	$(RUN) examples/demo.py

test: install
	$(RUN) -m pytest -n 2 $(ARGS)

test-quick: install
	$(RUN) -m pytest -n 2 -q -m 'not slow' --ignore tests/frameworks/allennlp $(ARGS)

test-core: $(CORE)/.installed
	$(CORE)/bin/python -m pytest -n 2 $(ARGS)

test-core-quick: $(BARE)/.installed
	$(BARE)/bin/python -m pytest -n 2 -q -m 'not slow' $(ARGS)

test-xla: $(XLA)/.installed
	LD_LIBRARY_PATH=$$($(PYTHON) -c 'import sysconfig; print(sysconfig.get_config_var("LIBDIR"))') \
		$(XLA)/bin/python -m pytest tests/frameworks/test_xla.py $(ARGS)

lint: $(VENV)/.lint $(LAYERS)/.installed
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy
	PYTHONPATH=$(LAYERS) $(RUN) $(LAYERS)/bin/lint-imports

bench: install
	$(RUN) -W ignore -m benchmarks $(if $(DATA),--data "$(DATA)") $(ARGS)

bench-core: $(CORE)/.installed
	$(CORE)/bin/python -W ignore -m benchmarks $(ARGS)

gpu-check: install $(CORE)/.installed
	CUDA_VISIBLE_DEVICES=$(GPU) $(CORE)/bin/python -W ignore -m benchmarks.gpu_check $(RUN) $(DEVICE)

study study-rates study-recipes study-published study-pretrained study-guard study-verdicts study-qk_clip: $(if $(DATA),$(VENV)/.study)
	$(if $(DATA),,$(error Name a folder of CoNLL-U files: make $@ DATA=<folder>))
	$(RUN) -W ignore -m $(subst -,.,$@) "$(DATA)"

install: $(VENV)/.installed

$(VENV)/.installed: setup.py allennlp_clip.pth
	$(PYTHON) -m venv $(VENV)
	$(RUN) -m pip install -e '.[test,huggingface]'
	$(RUN) -m pip install --no-deps allennlp==2.10.1
	touch $@

$(VENV)/.lint: $(VENV)/.installed
	$(RUN) -m pip install -e '.[lint]'
	touch $@

$(VENV)/.study: $(VENV)/.installed
	$(RUN) -m pip install -e '.[study]'
	touch $@

# Apart, because import-linter needs a newer rich than AllenNLP's cached-path allows.
$(LAYERS)/.installed: $(VENV)/.installed
	$(RUN) -m pip install --upgrade --target $(LAYERS) 'import-linter>=2.9'
	touch $@

$(CORE)/.installed: core/setup.py _allennlp_clip_hook.py _allennlp_clip_report.py
	$(PYTHON) -m venv $(CORE)
	$(CORE)/bin/python -m pip install -e './core[test,lightning,huggingface,fairscale]' trl
	$(CORE)/bin/python -m pip install -e './core[deepspeed]'  # Its build looks for torch.
	touch $@

$(BARE)/.installed: core/setup.py
	$(PYTHON) -m venv $(BARE)
	$(BARE)/bin/python -m pip install hypothesis pytest pytest-xdist -e ./core
	touch $@

$(XLA)/.installed: core/setup.py
	$(PYTHON) -m venv $(XLA)
	$(XLA)/bin/python -m pip install torch==2.9.0 torch_xla==2.9.0 hypothesis pytest -e ./core
	touch $@
