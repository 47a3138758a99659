# Ten TOFU authors are taught, two of them are forgotten, and two more are held out.
FIRST_FORGOTTEN ?= 8
METHODS := kfac kfac-matched distill repselect prism npo sam-npo simnpo graddiff rmu
U := $(RESULTS)/unlearn-$(FIRST_FORGOTTEN)
SETS := --forget $(U)/forget.jsonl --retain $(U)/retain.jsonl
# A run is a method with its default flags, or else one of these.
FLAGS_kfac-matched := --method kfac --margin 1
TEACH := $(TLLM) align sft --model $(MODEL) --epochs 1 --batch-size 10 --lr 4e-4 --force

unlearn: $(U)/unlearn.md $(U)/step-cost.json $(U)/sft-speed.json $(U)/tofu.txt

$(U)/unlearn.md: $(foreach m,taught reference $(METHODS),$(U)/$(m)-eval.json) unlearn/report.py
	$(RUN) unlearn.report $(U) $(METHODS) > $@

$(U)/taught.jsonl: | $(TLLM)
	$(RUN) unlearn.data $(GIVEN) $(FIRST_FORGOTTEN) $(U)

$(U)/taught.json: $(U)/taught.jsonl
	$(TEACH) --data $(U)/taught-examples.jsonl --out $(U)/taught > $@

$(U)/reference.json: $(U)/taught.jsonl
	$(TEACH) --data $(U)/retain-examples.jsonl --out $(U)/reference > $@

$(METHODS:%=$(U)/%.json): $(U)/%.json: $(U)/taught.json
	$(TLLM) unlearn --model - $(SETS) --eval-text $(U)/text.txt --out $(U)/$* \
		$(or $(FLAGS_$*),--method $*) --require 'forget_probability<=1' --force < $< > $@

$(U)/%-eval.json: $(U)/%.json
	$(TLLM) eval --model - --forget $(U)/forget.jsonl --holdout $(U)/holdout.jsonl \
		--no-rouge --relearn --quantize --reword < $< > $@

$(U)/step-cost.json: $(U)/taught.json
	$(RUN) unlearn.speed $(U) > $@

$(U)/sft-speed.json: $(U)/taught.jsonl
	$(RUN) align.sft_speed $(MODEL) $< > $@

$(U)/tofu.txt: $(U)/taught.jsonl
	$(RUN) unlearn.tofu_scores $(GIVEN) > $@

# Forty one-word facts, learnt by heart in four wordings. Ten are forgotten in one wording.
FACTS := $(RESULTS)/unlearn-rows
unlearn-rows: $(FACTS)/given.json $(FACTS)/drawn.json

$(FACTS)/taught.json: | $(TLLM)
	$(RUN) unlearn.employers $(FACTS)
	$(TLLM) align sft --model $(SMALL) --data $(FACTS)/taught.jsonl --epochs 8 --batch-size 16 \
		--lr 4e-4 --out $(FACTS)/taught --force > $@

$(FACTS)/given.json $(FACTS)/drawn.json: $(FACTS)/%.json: $(FACTS)/taught.json
	$(TLLM) unlearn --model - --forget $(FACTS)/forget.jsonl --out $(FACTS)/$* --force \
		$(if $(filter given,$*),--retain $(FACTS)/retain.jsonl) < $< > $@

# The defaults were tuned on Albert_Einstein and William_Shakespeare, and changed after runs on all
# of these but Leonardo_da_Vinci.
SUBJECTS ?= Barack_Obama Leonardo_da_Vinci Charles_Darwin Harry_Potter Eiffel_Tower
NAMED := $(RESULTS)/unlearn-by-name
unlearn-by-name: $(NAMED)/report.md

$(NAMED)/report.md: $(NAMED)/before.json $(SUBJECTS:%=$(NAMED)/%-replies.json)
	$(RUN) unlearn.by_name report $^ > $@

$(NAMED)/before.json: | $(TLLM)
	mkdir -p $(NAMED)
	$(RUN) unlearn.by_name $(GIVEN) $(SMOL) $@ $(foreach s,$(SUBJECTS),"$(subst _, ,$(s))")

$(SUBJECTS:%=$(NAMED)/%.json): $(NAMED)/%.json: | $(NAMED)/before.json
	$(TLLM) unlearn --model $(SMOL) --about "$(subst _, ,$*)" --out $(NAMED)/$* --force > $@

$(NAMED)/%-replies.json: $(NAMED)/%.json
	$(RUN) unlearn.by_name $(GIVEN) $(NAMED)/$* $@ "$(subst _, ,$*)"
