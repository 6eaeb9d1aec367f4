PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CONSTRAINTS ?= constraints.txt
PIP := $(BIN)/python -m pip install --quiet --constraint $(CONSTRAINTS)

.PHONY: demo demo-english demo-pretrain demo-grpo demo-control test test-slow test-oldest gpu-check lint

DEMO ?= runs/demo
# Models this small gain little from a second thread, so two train side by side instead.
TRAIN := OMP_NUM_THREADS=1 $(BIN)/phasetrace train

demo: $(VENV)/.installed
	$(MAKE) --no-print-directory --jobs 2 demo-english demo-grpo demo-control
	$(BIN)/phasetrace report $(addprefix $(DEMO)/,english pretrain grpo more-pretraining) \
		--out $(DEMO)/report.html --charts $(DEMO)/charts

demo-english:
	$(TRAIN) examples/english.toml --set stage=english --out $(DEMO)/english

demo-pretrain:
	$(TRAIN) examples/parity-pretrain.toml --set stage=pretrain --out $(DEMO)/pretrain

demo-grpo: demo-pretrain
	$(TRAIN) examples/parity-rl.toml --from $(DEMO)/pretrain --out $(DEMO)/grpo

demo-control: demo-pretrain
	$(TRAIN) examples/parity-more-pretraining.toml --from $(DEMO)/pretrain --out $(DEMO)/more-pretraining

# One thread a worker: the workers already fill the cores.
test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2

test-slow: $(VENV)/.installed-slow
	OMP_NUM_THREADS=1 $(BIN)/pytest -m slow --numprocesses 2 --dist worksteal --durations 10

test-oldest:
	$(MAKE) --no-print-directory VENV=.venv-oldest CONSTRAINTS=constraints-oldest.txt .venv-oldest/.installed-dev
	OMP_NUM_THREADS=1 .venv-oldest/bin/pytest --numprocesses 2

# It installs nothing, so that it runs offline, and in a lab's own environment if there is no .venv.
gpu-check: OWN := PYTHONPATH=src$${PYTHONPATH:+:$$PYTHONPATH} HF_HUB_OFFLINE=1 $(or $(wildcard $(BIN)/python),$(PYTHON))
gpu-check:
	@$(OWN) -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "gpu-check needs a CUDA GPU, and torch finds none.")'
	PHASETRACE_DEVICE=cuda $(OWN) -m pytest tests/device -m 'slow or not slow' -k 'not test_real_models'
	$(OWN) benchmarks/gpu.py

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/.installed: pyproject.toml $(CONSTRAINTS)
	$(PYTHON) -m venv $(VENV)
	$(PIP) --editable .
	touch $@

# reptrix, the reference for the metrics, asks for torchvision and does not use it.
# A dependency of lm-eval, the reference for the tasks, holds chardet below 7, so chardet is put back afterwards.
$(VENV)/.installed-dev: $(VENV)/.installed
	$(PIP) lm-eval
	$(PIP) --no-warn-conflicts --editable '.[dev]'
	$(PIP) --no-deps reptrix
	touch $@

# litgpt holds huggingface_hub below what phasetrace needs, and its model does not use it.
$(VENV)/.installed-slow: $(VENV)/.installed-dev
	$(PIP) lightning
	$(PIP) --no-deps litgpt
	touch $@
