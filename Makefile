PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable
DEMO := runs/demo

.PHONY: demo test

demo: .venv/installed
	$(BIN)/rnn-layer fit --trainer.default_root_dir $(DEMO)
	$(BIN)/rnn-layer sample --prompt "The " --length 500 \
		--ckpt_path "$$(ls -t $(DEMO)/lightning_logs/*/checkpoints/best.ckpt | head -n 1)"
	@printf '\nTo look inside the run: $(BIN)/tensorboard --logdir $(DEMO)\n'

# One thread for each test process, or their idle threads would spin against each other.
test: .venv/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses auto --maxprocesses 4

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) .
	touch $@

.venv/installed-test: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) '.[test]'
	touch $@ .venv/installed
