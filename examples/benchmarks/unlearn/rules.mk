# Ten TOFU authors are taught, two of them are forgotten, and two more are held out.
FIRST_FORGOTTEN ?= 8
METHODS := prism npo sam-npo simnpo graddiff rmu
U := $(RESULTS)/unlearn-$(FIRST_FORGOTTEN)
SETS := --forget $(U)/forget.jsonl --retain $(U)/retain.jsonl
# With its published beta, SimNPO's gradient vanishes long before the target.
FLAGS_simnpo := --beta 1 --retain-weight 0.05 --text-weight 0.1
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
	$(TLLM) unlearn --model - $(SETS) --eval-text $(U)/text.txt --method $* --out $(U)/$* \
		$(FLAGS_$*) --require 'forget_probability<=1' --force < $< > $@

$(U)/%-eval.json: $(U)/%.json $(U)/reference.json
	$(TLLM) eval --model - $(SETS) --holdout $(U)/holdout.jsonl --reference $(U)/reference \
		--limit 40 --no-rouge --relearn --quantize --reword < $< > $@

$(U)/step-cost.json: $(U)/taught.json
	$(RUN) unlearn.speed $(U) > $@

$(U)/sft-speed.json: $(U)/taught.jsonl
	$(RUN) align.sft_speed $(MODEL) $< > $@

$(U)/tofu.txt: $(U)/taught.jsonl
	$(RUN) unlearn.tofu_scores $(GIVEN) > $@
