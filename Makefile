PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
ASK = $(BIN)/tllm generate --quiet --prompts examples/edit/facts.jsonl --max-new-tokens 14
SHOW = $(BIN)/python examples/edit/show_answers.py

.PHONY: demo example-edit test lint install

demo: example-edit

example-edit: $(INSTALLED)
	@mkdir -p out
	$(ASK) > out/before.jsonl
	$(BIN)/tllm edit --facts examples/edit/facts.jsonl --out out/demo --force --require 'efficacy>=1'
	$(ASK) --model out/demo > out/after.jsonl
	@$(SHOW) out/before.jsonl out/after.jsonl

test: $(INSTALLED)
	$(BIN)/pytest -q

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	@touch $@
