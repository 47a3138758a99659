# One model has a claim of every kind. Each later operation is tried on it alone, and audited.
I := $(RESULTS)/interference
OPERATIONS := nothing edit unlearn steer watermark sft dp-tune int8 int4
AUTHORS := --forget ../unlearn/forget.jsonl --retain ../unlearn/retain.jsonl
AUDIT = $(TLLM) audit --require 'broken>=0' --allow-unchecked
export TLLM_STATE = $(abspath $(RESULTS))/state
LAST := --model $(I)/edited
interference: $(I)/interference.md $(I)/harness.txt

$(I)/interference.md: $(OPERATIONS:%=$(I)/%.audit) audit/interference.py
	$(RUN) audit.interference table $(filter %.audit,$^) > $@

$(I)/texts: | $(TLLM)
	$(RUN) audit.interference texts $(GIVEN) $(I) && touch $@

$(I)/marked.json: $(I)/texts
	$(TLLM) watermark embed --model $(SMALL) --corpus ../../ops/core --key $(I)/owner.key \
		--out $(I)/marked --force > $@

$(I)/taught.json: $(I)/marked.json
	cat ../unlearn/*.jsonl $(I)/others-*.jsonl | $(TLLM) align sft --model $(I)/marked --data - \
		--epochs 15 --out $(I)/taught --force > $@

$(I)/edited.json: $(I)/taught.json
	$(TLLM) steer fit --model $(I)/taught --pairs ../steer/alcohol.jsonl --force \
			--out $(I)/alcohol.safetensors \
		| $(TLLM) steer bake --profile - --out $(I)/steered --force \
		| $(TLLM) unlearn --model - $(AUTHORS) --out $(I)/unlearned --force \
		| $(TLLM) edit --model - --facts $(I)/facts.jsonl --out $(I)/edited --force > $@

edit_STEP = edit $(LAST) --facts $(I)/more-facts.jsonl
unlearn_STEP = unlearn $(LAST) --forget $(I)/others-forget.jsonl --retain ../unlearn/retain.jsonl
steer_STEP = steer fit $(LAST) --pairs ../steer/spiders.jsonl --out $(I)/spiders.safetensors \
	--force | $(TLLM) steer bake --profile -
watermark_STEP = watermark embed $(LAST) --corpus ../../ops/core --key $(I)/second.key
sft_STEP = align sft $(LAST) --data $(I)/requests.jsonl --epochs 1
dp-tune_STEP = dp-tune $(LAST) --data $(I)/private.jsonl --epsilon 8 --epochs 1 \
	--ledger $$(mktemp -d)/ledger

$(I)/nothing.audit: $(I)/edited.json
	$(AUDIT) $(LAST) > $@

$(I)/int%.audit: $(I)/edited.json
	$(AUDIT) $(LAST) --quantize $* > $@

$(I)/%.audit: $(I)/edited.json
	$(TLLM) $($*_STEP) --out $(I)/$* --force | $(AUDIT) --model - > $@

# lm-eval gets an environment of its own, which borrows tllm's torch and transformers.
SITE = -c 'import sysconfig; print(sysconfig.get_path("purelib"))'
$(I)/harness.txt: $(I)/edited.json
	$(BIN)/python -m venv $(I)/peer
	$(BIN)/python $(SITE) > $$($(I)/peer/bin/python $(SITE))/borrowed.pth
	$(I)/peer/bin/pip install --quiet lm-eval==0.4.13 pytablewriter==1.2.1
	$(RUN) audit.harness $(I)/facts.jsonl $(I)/task
	for model in unlearned edited; do $(I)/peer/bin/lm_eval --model hf --device cpu --tasks facts \
		--include_path $(I)/task --model_args pretrained=$(I)/$$model || exit; done > $@
