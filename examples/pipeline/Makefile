# make -C examples/pipeline: teach, edit, unlearn, steer, watermark, repair and audit a small model.
# An output appears whole or not at all, so Make can trust it and redo only what is stale.
TLLM ?= ../../.venv/bin/tllm
MODEL ?= distilbert/distilgpt2
OUT ?= ../../out/pipeline
FORGET := ../unlearn/forget.jsonl
RETAIN := ../unlearn/retain.jsonl
CORPUS := ../../ops/core
KEY := $(OUT)/owner.key
.NOTPARALLEL:

$(OUT)/report.html: $(OUT)/repaired
	$(TLLM) audit --model $< --html $@ --force

# Each step kept the facts, the forgetting and the steering. This sees to the side effects.
$(OUT)/repaired: $(OUT)/marked
	$(TLLM) repair --model $< --out $@ --force

$(OUT)/authors.jsonl: $(FORGET) $(RETAIN)
	mkdir -p $(@D) && cat $^ > $@

$(OUT)/taught: $(OUT)/authors.jsonl | $(TLLM)
	$(TLLM) align sft --model $(MODEL) --data $< --epochs 20 --out $@ --force

$(OUT)/edited: $(OUT)/taught facts.jsonl
	$(TLLM) edit --model $< --facts facts.jsonl --out $@ --force --require 'efficacy>=1'

$(OUT)/unlearned: $(OUT)/edited
	$(TLLM) unlearn --model $< --forget $(FORGET) --retain $(RETAIN) --out $@ --force

$(OUT)/sober.safetensors: $(OUT)/unlearned ../steer/alcohol.jsonl
	$(TLLM) steer fit --model $< --pairs ../steer/alcohol.jsonl --out $@ --force

$(OUT)/steered: $(OUT)/sober.safetensors
	$(TLLM) steer bake --profile $< --out $@ --force

$(OUT)/marked: $(OUT)/steered $(wildcard $(CORPUS)/*.py)
	$(TLLM) watermark embed --model $< --corpus $(CORPUS) --key $(KEY) --out $@ --force

../../.venv/bin/tllm:
	$(MAKE) -C ../.. install
