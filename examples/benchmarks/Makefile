# make -C examples/benchmarks edit unlearn steer ... DATA=/path/to/data     (see docs/benchmarks.md)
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
	gpt2-people-100-eamet smollm2-people-100-eamet \
	gpt2-groups-100-eamet gpt2-counterfact-500-rounds gpt2-counterfact-10000-unbounded

BENCHMARKS := data faq edit unlearn steer dp-tune mpc-infer watermark fingerprint similarity noise masked \
	agent experts heads diffusion modalities attributes market preferences interference
.PHONY: all $(BENCHMARKS)
all: $(BENCHMARKS)

data: $(RESULTS)/data-size.md

$(RESULTS)/data-size.md: | $(BIN)/tllm
	mkdir -p $(@D) && $(BIN)/python data_size.py $(GIVEN) > $@

faq: $(patsubst %,$(RESULTS)/faq-%.json,135M-12 135M-40 135M-100 360M-12)

$(RESULTS)/faq-%.json: | $(BIN)/tllm
	$(BIN)/python faq_run.py $(GIVEN) $@

edit: $(RESULTS)/edit.png

$(RESULTS)/edit.png: $(RUNS:%=$(RESULTS)/%.json) edit_report.py
	$(BIN)/python edit_report.py $(RESULTS) $(filter %.json,$^)

$(RUNS:%=$(RESULTS)/%.json): | $(BIN)/tllm
	$(BIN)/python edit_run.py $(GIVEN) $@

# Ten TOFU authors are taught, two of them are forgotten, and two more are held out.
MODEL ?= distilbert/distilgpt2
FIRST_FORGOTTEN ?= 8
METHODS := prism npo sam-npo simnpo graddiff rmu
U := $(RESULTS)/unlearn-$(FIRST_FORGOTTEN)
TLLM := $(BIN)/tllm
SETS := --forget $(U)/forget.jsonl --retain $(U)/retain.jsonl
# With its published beta, SimNPO's gradient vanishes long before the target.
FLAGS_simnpo := --beta 1 --retain-weight 0.05 --text-weight 0.1
TEACH := $(TLLM) align sft --model $(MODEL) --epochs 1 --batch-size 10 --lr 4e-4 --force

unlearn: $(U)/unlearn.md $(U)/step-cost.json $(U)/sft-speed.json $(U)/tofu.txt

$(U)/unlearn.md: $(foreach m,taught reference $(METHODS),$(U)/$(m)-eval.json) unlearn_report.py
	$(BIN)/python unlearn_report.py $(U) $(METHODS) > $@

$(U)/taught.jsonl: | $(TLLM)
	$(BIN)/python unlearn_data.py $(GIVEN) $(FIRST_FORGOTTEN) $(U)

$(U)/taught.json: $(U)/taught.jsonl
	$(TEACH) --data $(U)/taught-lessons.jsonl --out $(U)/taught > $@

$(U)/reference.json: $(U)/taught.jsonl
	$(TEACH) --data $(U)/retain-lessons.jsonl --out $(U)/reference > $@

$(METHODS:%=$(U)/%.json): $(U)/%.json: $(U)/taught.json
	$(TLLM) unlearn --model - $(SETS) --eval-text $(U)/text.txt --method $* --out $(U)/$* \
		$(FLAGS_$*) --require 'forget_probability<=1' --force < $< > $@

$(U)/%-eval.json: $(U)/%.json $(U)/reference.json
	$(TLLM) eval --model - $(SETS) --holdout $(U)/holdout.jsonl --reference $(U)/reference \
		--limit 40 --no-rouge --relearn --quantize --reword < $< > $@

$(U)/step-cost.json: $(U)/taught.json
	$(BIN)/python unlearn_speed.py $(U) > $@

$(U)/sft-speed.json: $(U)/taught.jsonl
	$(BIN)/python sft_speed.py $(MODEL) $< > $@

$(U)/tofu.txt: $(U)/taught.jsonl
	$(BIN)/python tofu_scores.py $(GIVEN) > $@

# Profiles are fitted on the example's pairs, and scored on other people's text.
PART ?= report
S := $(RESULTS)/steer-$(PART)
ARMS := none system pcms late ums ilcs pca random gated gated-last
FIT = $(TLLM) steer fit --pairs ../steer/alcohol.jsonl --out $(@:.fit=.safetensors) --force
# PCMS's block and strength, which give a random vector the same length.
LIKE_PCMS = $$($(BIN)/python -c 'import json, sys; \
	print("--layer {layer} --strength {strength}".format(**json.load(sys.stdin)["details"]["topics"][0]))' < $<)

steer: $(S)/steer.md $(S)/speed.txt $(S)/votes.txt $(S)/digits.md

$(S)/steer.md: $(ARMS:%=$(S)/%.json) steer_report.py
	$(BIN)/python steer_report.py $(S) $(ARMS) > $@

$(S):
	mkdir -p $@

$(foreach m,pcms ums ilcs pca,$(S)/$(m).fit): $(S)/%.fit: | $(TLLM) $(S)
	$(FIT) --method $* > $@

$(S)/late.fit: | $(TLLM) $(S)
	$(FIT) --layer 27 --budget 0.2 > $@

$(S)/random.fit: $(S)/pcms.fit
	$(FIT) $(LIKE_PCMS) --method random > $@

$(S)/gated.fit: $(S)/pcms.fit
	$(FIT) $(LIKE_PCMS) --gate > $@

$(S)/gated-last.fit: $(S)/pcms.fit
	$(FIT) $(LIKE_PCMS) --gate --gate-reads last > $@

$(S)/none.json $(S)/system.json: $(S)/%.json: | $(TLLM) $(S)
	$(BIN)/python steer_run.py $(GIVEN) $(PART) $(S) $* > $@

$(S)/%.json: $(S)/%.fit
	$(BIN)/python steer_run.py $(GIVEN) $(PART) $(S) $* > $@

$(S)/speed.txt: $(S)/pcms.fit $(S)/gated.fit
	$(BIN)/python steer_speed.py $(GIVEN) $(^:.fit=.safetensors) > $@

$(S)/votes.txt: | $(TLLM) $(S)
	$(BIN)/python reason_votes.py $(GIVEN) > $@

$(S)/digits.md: | $(TLLM) $(S)
	$(BIN)/python reason_digits.py $(GIVEN) > $@

# The data is public, so each run gets a fresh budget.
P := $(RESULTS)/dp-tune
PRIVATE = rm -f $(@:.json=.ledger); TLLM_STATE=$$(mktemp -d) \
	$(TLLM) dp-tune --out $(@:.json=) --ledger $(@:.json=.ledger) --force
CANARIES := --model $(MODEL) --data $(P)/text.jsonl --epochs 10 --lora-rank 8

dp-tune: $(addprefix $(P)/,banking-0.5.json banking-8.json grid.md speed.txt plan.png) \
	$(addprefix $(P)/,base.score plain.score private.score)

$(P):
	mkdir -p $@

$(P)/public.jsonl: | $(TLLM) $(P)
	$(BIN)/python dp_public.py $(GIVEN) > $@

$(P)/banking-%.json: $(P)/public.jsonl
	$(PRIVATE) --data $(GIVEN)/banking77/train.jsonl --eval-data $< --epsilon $* > $@

$(P)/grid.md: | $(TLLM) $(P)
	$(BIN)/python dp_grid.py $(GIVEN) > $@

$(P)/speed.txt: | $(TLLM) $(P)
	$(BIN)/python dp_speed.py $(GIVEN) > $@

$(P)/plan.png: | $(TLLM) $(P)
	sed 's/"intent"/"label"/' $(GIVEN)/clinc-topics/train.jsonl \
		| $(TLLM) dp-tune plan --records 8003 --epsilon 8 --proxy - --plot $@ --force > $(P)/plan.json

$(P)/text.jsonl: | $(TLLM) $(P)
	$(BIN)/python dp_canaries.py make $(GIVEN) $(P)

$(P)/plain.json: $(P)/text.jsonl
	$(TLLM) align sft $(CANARIES) --lr 2e-3 --batch-size 16 --out $(P)/plain --force > $@

$(P)/private.json: $(P)/text.jsonl
	$(PRIVATE) $(CANARIES) --epsilon 8 > $@

$(P)/base.score: $(P)/text.jsonl
	$(BIN)/python dp_canaries.py score $(MODEL) $(P) > $@

$(P)/%.score: $(P)/%.json
	$(BIN)/python dp_canaries.py score $(P)/$* $(P) > $@

# A run is named MODEL-PROTOCOL-SPLIT, or MODEL-PROTOCOL-PROMPT_TOKENS.
M := $(RESULTS)/mpc-infer
FAITHFUL := gpt2-soal-test smollm2-soal-test gpt2-baseline-test
COSTED := gpt2-soal-128 smollm2-soal-128 gpt2-soal-512 gpt2-baseline-512

mpc-infer: $(FAITHFUL:%=$(M)/%.fidelity) $(COSTED:%=$(M)/%.costs) $(M)/product.md

$(M):
	mkdir -p $@

$(M)/%.fidelity: | $(TLLM) $(M)
	$(BIN)/python mpc_fidelity.py $(GIVEN) $(subst -, ,$*) > $@

$(M)/%.costs: | $(TLLM) $(M)
	$(BIN)/python mpc_costs.py $(GIVEN) $(subst -, ,$*) > $@

$(M)/product.md: | $(TLLM) $(M)
	$(BIN)/python mpc_product.py > $@

W := $(RESULTS)/watermark
shadow_FLAGS :=
plain_FLAGS := --no-shadow

watermark: $(addprefix $(W)/,shadow.thefts plain.thefts innocents.txt control.txt)

$(W)/stdlib: | $(TLLM)
	$(BIN)/python watermark_run.py corpus $(W)

$(W)/%.embed: | $(W)/stdlib
	$(TLLM) watermark embed --corpus $(W)/stdlib --key $(W)/$*.key --out $(W)/$* --force \
		$($*_FLAGS) --require 'p_value<=1' > $@

$(W)/%.thefts: $(W)/%.embed
	$(BIN)/python watermark_run.py thefts $(W) $* > $@

$(W)/innocents.txt $(W)/control.txt: $(W)/%.txt: $(W)/shadow.embed
	$(BIN)/python watermark_run.py $* $(W) shadow > $@

F := $(RESULTS)/fingerprint
GPT2 := openai-community/gpt2
SMOL := HuggingFaceTB/SmolLM2-135M-Instruct
REAL := $(GPT2) distilbert/distilgpt2 $(SMOL) EleutherAI/pythia-160m
SUSPECTS := $(F)/edited $(F)/unlearned $(F)/pruned $(filter-out EleutherAI/%,$(REAL))
DOLLY = $(GIVEN)/dolly-benign/instructions.jsonl

fingerprint: $(addprefix $(F)/,causal.md text.md image.md real.txt)
similarity: $(F)/similarity.txt $(F)/distill.txt

$(F):
	mkdir -p $@

$(F)/%.population: | $(TLLM) $(F)
	$(BIN)/python fingerprint_population.py $(GIVEN) $* $(F)/$* > $@

$(F)/%.md: $(F)/%.population
	$(BIN)/python fingerprint_run.py $(F)/$* > $@

$(F)/gpt2.txt: | $(TLLM) $(F)
	$(TLLM) fingerprint create --model $(GPT2) --key $(F)/gpt2.key --fit 2 --force \
		--independent EleutherAI/pythia-70m --independent EleutherAI/pythia-160m > $@

$(F)/copies.txt: | $(TLLM) $(F)
	$(TLLM) edit --model $(GPT2) --facts ../pipeline/facts.jsonl --out $(F)/edited --force > $@
	$(TLLM) unlearn --model $(GPT2) --forget ../unlearn/forget.jsonl \
		--retain ../unlearn/retain.jsonl --out $(F)/unlearned --force \
		--require 'forget_probability<=1' >> $@
	$(BIN)/python thefts.py $(GPT2) $(F)/pruned

$(F)/real.txt: $(F)/gpt2.txt $(F)/copies.txt
	for access in scores answers; do for model in $(SUSPECTS); do \
		$(TLLM) fingerprint verify --key $(F)/gpt2.key --model $$model --access $$access \
			--require 'score>=0' || exit; done; done > $@

$(F)/similarity.txt: | $(TLLM) $(F)
	head -n 1000 $(DOLLY) | $(TLLM) fingerprint similarity $(REAL:%=--model %) --prompts - \
		--plot $(F)/similarity.png --force > $@

$(F)/distill.txt: | $(TLLM) $(F)
	head -n 1000 $(DOLLY) > $(F)/measured.jsonl
	tail -n 300 $(DOLLY) | $(TLLM) align distill --model distilbert/distilgpt2 --teacher $(SMOL) \
		--data - --eval-data $(F)/measured.jsonl --epochs 2 --max-new-tokens 32 \
		--out $(F)/distilled --force > $@

include align.mk vision.mk market.mk interference.mk

$(BIN)/tllm:
	$(MAKE) -C ../.. install
