# One model has a claim of every kind. Each later operation is tried on it alone, and repaired.
I := $(RESULTS)/interference
OPERATIONS := edit unlearn steer watermark sft dp-tune q8_0 q4_0
AUTHORS := --forget ../unlearn/forget.jsonl --retain ../unlearn/retain.jsonl
REPAIR = $(TLLM) repair --require 'broken>=0' --force
export TLLM_STATE = $(abspath $(RESULTS))/state
LAST := --model $(I)/edited
interference: $(I)/interference.md $(I)/harness.txt

$(I)/interference.md: $(OPERATIONS:%=$(I)/%.repair) audit/interference.py
	$(RUN) audit.interference table $(filter %.repair,$^) > $@

$(I)/texts: | $(TLLM)
	$(RUN) audit.interference texts $(GIVEN) $(I) && touch $@

$(I)/marked.json: $(I)/texts
	$(TLLM) watermark embed --model $(SMALL) --corpus ../../ops/core --key $(I)/owner.key \
		--out $(I)/marked --force > $@

$(I)/taught.json: $(I)/marked.json
	cat ../unlearn/*.jsonl $(I)/others-*.jsonl | $(TLLM) align sft --model $(I)/marked --data - \
		--epochs 15 --no-keep-claims --out $(I)/taught --force > $@

$(I)/edited.json: $(I)/taught.json
	$(TLLM) steer fit --model $(I)/taught --pairs ../steer/alcohol.jsonl --force \
			--out $(I)/alcohol.safetensors \
		| $(TLLM) steer bake --profile - --no-keep-claims --out $(I)/steered --force \
		| $(TLLM) unlearn --model - $(AUTHORS) --no-keep-claims --out $(I)/unlearned --force \
		| $(TLLM) edit --model - --facts $(I)/facts.jsonl --no-keep-claims --out $(I)/edited --force > $@

edit_STEP = edit $(LAST) --facts $(I)/more-facts.jsonl
unlearn_STEP = unlearn $(LAST) --forget $(I)/others-forget.jsonl --retain ../unlearn/retain.jsonl
steer_STEP = steer fit $(LAST) --pairs ../steer/spiders.jsonl --out $(I)/spiders.safetensors \
	--force | $(TLLM) steer bake --profile -
watermark_STEP = watermark embed $(LAST) --corpus ../../ops/core --key $(I)/second.key
sft_STEP = align sft $(LAST) --data $(I)/requests.jsonl --epochs 1
dp-tune_STEP = dp-tune $(LAST) --data $(I)/private.jsonl --epsilon 8 --epochs 1 \
	--ledger $$(mktemp -d)/ledger

$(I)/q%.repair: $(I)/edited.json
	$(REPAIR) $(LAST) --quantize q$* --out $(I)/q$*-repaired > $@

$(I)/%.repair: $(I)/edited.json
	$(TLLM) $($*_STEP) --out $(I)/$* --force | $(REPAIR) --model - --out $(I)/$*-repaired > $@

# lm-eval gets an environment of its own, which borrows tllm's torch and transformers.
SITE = -c 'import sysconfig; print(sysconfig.get_path("purelib"))'
$(I)/harness.txt: $(I)/edited.json
	$(BIN)/python -m venv $(I)/peer
	$(BIN)/python $(SITE) > $$($(I)/peer/bin/python $(SITE))/borrowed.pth
	$(I)/peer/bin/pip install --quiet lm-eval==0.4.13 pytablewriter==1.2.1
	$(RUN) audit.harness $(I)/facts.jsonl $(I)/task
	for model in unlearned edited; do $(I)/peer/bin/lm_eval --model hf --device cpu --tasks facts \
		--include_path $(I)/task --model_args pretrained=$(I)/$$model || exit; done > $@

# An FAQ's replies after a tune: with protection, without, and by TRL before and after a repair.
K := $(RESULTS)/keeping
TUNED := kept free trl trl-repaired
SFT = $(TLLM) align sft --model $(K)/faq --data $(K)/taught.jsonl --force
keeping: $(K)/scores.jsonl

$(K)/scores.jsonl: $(TUNED:%=$(K)/%.json)
	$(RUN) audit.keeping score edit/faqs/test-12.jsonl $(K)/held-out.jsonl $(K)/faq $(TUNED:%=$(K)/%) > $@

$(K)/faq.json: | $(TLLM)
	$(RUN) audit.keeping rows $(GIVEN) $(K) test
	$(TLLM) edit --model $(SMOL) --facts $(K)/faq.jsonl --out $(K)/faq --force > $@

$(K)/kept.json: $(K)/faq.json
	$(SFT) --out $(K)/kept > $@

$(K)/free.json: $(K)/faq.json
	$(SFT) --no-keep-claims --out $(K)/free > $@

$(K)/trl.json: $(K)/faq.json
	$(BIN)/python -m venv $(K)/peer
	$(BIN)/python $(SITE) > $$($(K)/peer/bin/python $(SITE))/borrowed.pth
	$(K)/peer/bin/pip install --quiet --no-deps trl==1.21.0
	$(K)/peer/bin/python -m audit.trl_tune $(K)/faq $(K)/taught.jsonl $(K)/trl > $@

$(K)/trl-repaired.json: $(K)/trl.json
	$(REPAIR) --model $(K)/trl --lineage $(K)/faq --out $(K)/trl-repaired > $@
