# make -C examples/benchmarks edit unlearn DATA=/path/to/data     (see docs/benchmarks.md)
# Each result is a file, so finished work is not repeated. Runs are timed: keep the machine idle.
BIN := ../../.venv/bin
RESULTS ?= results
GIVEN = $(or $(DATA),$(error Set DATA to the data folder; see docs/benchmarks.md))
.NOTPARALLEL:
.SECONDARY:
.DELETE_ON_ERROR:

# A run is named MODEL-DATA-COUNT-VARIANT; edit_run.py says what each word means.
RUNS := gpt2-counterfact-100-eamet smollm2-counterfact-100-eamet gpt2-counterfact-20-eamet \
	gpt2-counterfact-1000-eamet gpt2-counterfact-10000-eamet gpt2-zsre-500-eamet \
	$(foreach v,memit alphaedit reference,gpt2-counterfact-100-$(v) gpt2-counterfact-1000-$(v)) \
	$(foreach v,eamet memit alphaedit,gpt2-counterfact-100-paper_$(v)) \
	gpt2-groups-100-eamet gpt2-counterfact-500-rounds gpt2-counterfact-10000-unbounded

.PHONY: edit unlearn
edit: $(RESULTS)/edit.png

$(RESULTS)/edit.png: $(RUNS:%=$(RESULTS)/%.json) edit_report.py
	$(BIN)/python edit_report.py $(RESULTS) $(filter %.json,$^)

$(RESULTS)/%.json: | $(BIN)/tllm
	$(BIN)/python edit_run.py $(GIVEN) $@

# Ten TOFU authors are taught, two of them are forgotten, and two more are held out.
MODEL ?= distilbert/distilgpt2
FIRST_AUTHOR ?= 0
METHODS := prism npo sam-npo simnpo graddiff rmu
U := $(RESULTS)/unlearn-$(FIRST_AUTHOR)
TLLM := $(BIN)/tllm
SETS := --forget $(U)/forget.jsonl --retain $(U)/retain.jsonl
TEACH := $(TLLM) align sft --model $(MODEL) --epochs 10 --lr 3e-4 --force

unlearn: $(U)/unlearn.md $(U)/sft-speed.json $(U)/tofu.txt

$(U)/unlearn.md: $(foreach m,taught reference $(METHODS),$(U)/$(m)-eval.json) unlearn_report.py
	$(BIN)/python unlearn_report.py $(U) $(METHODS) > $@

$(U)/taught.jsonl: | $(TLLM)
	$(BIN)/python unlearn_data.py $(GIVEN) $(FIRST_AUTHOR) $(U)

$(U)/taught.json: $(U)/taught.jsonl
	$(TEACH) --data $< --out $(U)/taught > $@

$(U)/reference.json: $(U)/taught.jsonl
	$(TEACH) --data $(U)/retain.jsonl --out $(U)/reference > $@

$(METHODS:%=$(U)/%.json): $(U)/%.json: $(U)/taught.json
	$(TLLM) unlearn --model - $(SETS) --eval-text $(U)/text.txt --method $* --out $(U)/$* \
		--force < $< > $@

$(U)/%-eval.json: $(U)/%.json $(U)/reference.json
	$(TLLM) eval --model - $(SETS) --holdout $(U)/holdout.jsonl --reference $(U)/reference \
		--limit 40 --no-rouge --relearn --quantize --reword < $< > $@

$(U)/sft-speed.json: $(U)/taught.jsonl
	$(BIN)/python sft_speed.py $(MODEL) $< > $@

$(U)/tofu.txt: $(U)/taught.jsonl
	$(BIN)/python tofu_scores.py $(GIVEN) > $@

$(BIN)/tllm:
	$(MAKE) -C ../.. install
