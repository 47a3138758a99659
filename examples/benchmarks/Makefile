# make -C examples/benchmarks edit DATA=/path/to/data     (see docs/benchmarks.md)
# Each result is a file, so finished work is not repeated. Runs are timed: keep the machine idle.
BIN := ../../.venv/bin
RESULTS ?= results
.NOTPARALLEL:
.SECONDARY:
.DELETE_ON_ERROR:

# A run is named MODEL-DATA-COUNT-VARIANT; edit_run.py says what each word means.
RUNS := gpt2-counterfact-100-eamet smollm2-counterfact-100-eamet gpt2-counterfact-20-eamet \
	gpt2-counterfact-1000-eamet gpt2-counterfact-10000-eamet gpt2-zsre-500-eamet \
	$(foreach v,memit alphaedit reference,gpt2-counterfact-100-$(v) gpt2-counterfact-1000-$(v)) \
	$(foreach v,eamet memit alphaedit,gpt2-counterfact-100-paper_$(v)) \
	gpt2-groups-100-eamet gpt2-counterfact-500-rounds

.PHONY: edit
edit: $(RESULTS)/edit.png

$(RESULTS)/edit.png: $(RUNS:%=$(RESULTS)/%.json) edit_report.py
	$(BIN)/python edit_report.py $(RESULTS) $(filter %.json,$^)

$(RESULTS)/%.json: | $(BIN)/tllm
	$(if $(DATA),,$(error Set DATA to the folder that holds counterfact/, zsre/ and wikitext-2/))
	$(BIN)/python edit_run.py $(DATA) $@

$(BIN)/tllm:
	$(MAKE) -C ../.. install
